"""Control how stop signals reach a command that has something to undo."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Any, Callable, Iterator

_STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextlib.contextmanager
def _handled(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    heeded = [n for n in _STOPS if in_main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def interrupting() -> contextlib.AbstractContextManager[None]:
    """Within the block, SIGTERM (from a batch system) and SIGHUP act as Ctrl-C does."""
    return _handled(signal.default_int_handler)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delay a stop signal until the block has ended."""
    caught: list[int] = []
    try:
        with _handled(lambda number, _: caught.append(number)):
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])
