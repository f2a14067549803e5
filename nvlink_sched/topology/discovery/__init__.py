"""Inspect the host that this runs on. Nothing here changes the host."""
