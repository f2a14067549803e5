"""The commands that describe, configure and check hosts."""
