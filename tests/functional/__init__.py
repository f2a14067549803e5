"""Real Nova and Placement in one process, on Nova's own fixtures."""

# Nova monkey-patches on this import, which must come before any other.
import nova.tests.functional  # noqa: F401
