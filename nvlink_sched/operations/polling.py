"""Wait for something that a cloud is doing."""

from __future__ import annotations

import time
from typing import Callable, TypeVar

import tenacity

T = TypeVar("T")

_PAUSE = tenacity.wait_exponential(0.5, max=5, exp_base=1.3)


def until(probe: Callable[[], T], timeout_s: float) -> T | None:
    """The first true answer of ``probe``, or None. An exception from ``probe`` ends the wait.

    The first call is made at once, later calls ever less often, and the last at the timeout.
    """
    deadline = time.monotonic() + timeout_s
    polls = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda answer: not answer),
        stop=lambda _: time.monotonic() >= deadline,
        wait=lambda state: max(0, min(_PAUSE(state), deadline - time.monotonic())),
        retry_error_callback=lambda _: None,
    )
    return polls(probe)
