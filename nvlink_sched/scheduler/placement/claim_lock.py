"""A lock for each GPU model, which a scheduler worker's requests hold while they claim.

The requests would all choose the same best group, so a burst of n would lose about n^2 / 2 claims.
The lock only saves work: workers still race each other, and Placement decides between them. So a
request whose call to a cell or to Placement stalls loses the lock to the next in line. When the
call returns, the request waits for the lock again before it reads a host or claims. Otherwise a
Placement that is merely slow would set every request racing, and become slower still.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import threading
import time
from typing import Iterator

PATIENCE_S = 1.0
"""How long the holder may be silent. The time halves with each holder in a row that stalls, so any
number of them keep the others waiting for twice this long.
"""


class _FairLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: collections.deque[object] = collections.deque()
        self._holder: object = None
        self._alive_at = 0.0
        self._patience = 0.0

    def wait(self, ticket: object, returning: bool = False) -> None:
        with self._changed:
            if self._holder is not ticket:
                self._waiting.insert(0 if returning else len(self._waiting), ticket)
                try:
                    while (seconds := self._time_to_wait(ticket)) != 0:
                        self._changed.wait(seconds)
                finally:
                    self._waiting.remove(ticket)
                    self._changed.notify_all()
                overtakes = self._holder is not None and not returning
                self._patience = self._patience / 2 if overtakes else PATIENCE_S
                self._holder = ticket
            self._alive_at = time.monotonic()

    def _time_to_wait(self, ticket: object) -> float | None:
        if self._waiting[0] is not ticket:
            return None
        if self._holder is None:
            return 0
        return max(0, self._alive_at + self._patience - time.monotonic())

    def keep_alive(self, ticket: object) -> None:
        if self._holder is ticket:
            self._alive_at = time.monotonic()

    def release(self, ticket: object) -> None:
        with self._changed:
            if self._holder is ticket:
                self._holder = None
            self._patience = PATIENCE_S
            self._changed.notify_all()


_locks: dict[str, _FairLock] = {}
_mine: contextvars.ContextVar[tuple[_FairLock, object] | None] = contextvars.ContextVar(
    "turn", default=None
)


@contextlib.contextmanager
def held(resource_class: str) -> Iterator[None]:
    lock, ticket = _locks.setdefault(resource_class, _FairLock()), object()
    lock.wait(ticket)
    token = _mine.set((lock, ticket))
    try:
        yield
    finally:
        _mine.reset(token)
        lock.release(ticket)


def keep_alive() -> None:
    """Say that this request has not stalled."""
    if mine := _mine.get():
        lock, ticket = mine
        lock.keep_alive(ticket)


def reacquire() -> None:
    """If this request has lost the lock, wait for it again, ahead of the other requests."""
    if mine := _mine.get():
        lock, ticket = mine
        lock.wait(ticket, returning=True)
