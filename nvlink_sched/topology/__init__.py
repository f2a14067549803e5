"""The topology file, readers of vendor tools, and config rendering."""
