"""From surveys of hosts to the kinds of host in a topology file."""
