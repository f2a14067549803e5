"""A real cloud on loopback with simulated GPUs."""
