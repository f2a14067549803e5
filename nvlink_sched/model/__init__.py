"""GPUs, groups, traits and the choice of a group. Pure: no I/O, no Nova, no SDK."""
