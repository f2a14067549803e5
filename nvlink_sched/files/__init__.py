"""Careful reading and writing of the files that people hand us."""
