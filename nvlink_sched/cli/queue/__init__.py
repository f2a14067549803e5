"""The commands that talk to the queue."""
