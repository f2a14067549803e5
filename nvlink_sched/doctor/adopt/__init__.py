"""Plan how a cloud that already runs passthrough GPUs adopts this project."""
