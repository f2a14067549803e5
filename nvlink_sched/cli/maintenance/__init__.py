"""The commands that take GPUs out of service or move servers."""
