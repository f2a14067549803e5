"""Requests for one GPU model take turns within a scheduler worker.

They would all choose the same best group, so a burst of n would lose about n^2 / 2 claims. This
only saves work: workers still race each other, and Placement decides between them.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator

PATIENCE_S = 300
"""After that a request goes ahead, so that one stuck call cannot stop the rest."""

_locks: dict[str, threading.Lock] = {}


@contextlib.contextmanager
def take(resource_class: str) -> Iterator[None]:
    lock = _locks.setdefault(resource_class, threading.Lock())
    held = lock.acquire(timeout=PATIENCE_S)
    try:
        yield
    finally:
        if held:
            lock.release()
