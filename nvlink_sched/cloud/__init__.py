"""Reads and changes a cloud through its public APIs."""
