"""Bound the holds that have no known end, or one that is far away.

A job can wait for a server without a time limit, which may never leave. The GPUs that are held for
it meanwhile would be idle for ever, at no cost to its owner. So jobs that end within a day may use
them, and after a while all such holds are lifted, for three times as long as they lasted.

The whole cloud has one clock for this. With one for each job or project, members could take turns.
"""

from __future__ import annotations

from nvlink_sched.queue.policy.futures import Plan

HORIZON_S = 86400
_REST_FACTOR = 3


def is_open_ended(plan: Plan, now: float) -> bool:
    return not plan.is_sure or plan.at > now + HORIZON_S


def are_allowed(since: float | None, now: float, hold_s: float) -> bool:
    """:param since: when the first of such holds was made; None if none was since the last rest."""
    return now < (now if since is None else since) + hold_s


def carried_over(since: float | None, now: float, hold_s: float) -> float | None:
    """None once the rest is over."""
    return since if since is not None and now < since + (1 + _REST_FACTOR) * hold_s else None
