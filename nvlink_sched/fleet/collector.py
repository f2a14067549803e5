"""Tune Python's garbage collector for a process that reads large fleets."""

import gc

_OBJECTS_BETWEEN_COLLECTIONS = 500_000


def collect_rarely() -> None:
    """A large fleet is millions of objects. At Python's own threshold, looking for garbage among
    them takes as long as the work."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
