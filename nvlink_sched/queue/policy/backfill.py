"""Plan the start of the first waiting job, around which later jobs are backfilled.

A job can wait for a server without a time limit, which may never leave. The GPUs that are held for
the job meanwhile would be idle for ever, at no cost to its owner. Such a hold is *open-ended*. Jobs
that end within a day may use its GPUs, and after a while all open-ended holds are lifted, for three
times as long as they lasted. The whole cloud has one clock for this. With a clock for each job or
project, members could take turns.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from nvlink_sched.model import choice
from nvlink_sched.queue.policy import plans
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import NEVER, Allocation, HostMasks
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.plans import Plan

HORIZON_S = 86400
_REST_FACTOR = 3


def plan(
    state: ClusterState, need: JobNeed, duration: float, kept: Mapping[str, int]
) -> Plan | None:
    """Choose the units that time limits free soonest, or else those likeliest to come free.

    A server without a limit may leave at any time or never, so the fewest such servers are waited
    for. Promised units count as busy until the promise ends, if the job would run into it.

    :param kept: by host, the units that are kept for the job already. They win a tie.
    """
    until = state.now
    while True:
        conflicts = state.conflicts(need, state.now, until + duration)

        def price(host: HostMasks, mask: int, in_the_way: Sequence[Allocation]) -> object:
            ends = [each.running_job.ends for each in in_the_way]
            ends += (c.end for c in conflicts.get(host.id, ()) if c.mask & mask)  # noqa: B023
            known = max((end for end in ends if end < NEVER), default=state.now)
            return ends.count(NEVER), known, -choice.size(mask & kept.get(host.id, 0))

        slots = plans.search(need, state.hosts.values(), {}, price)
        if slots is None:
            return None
        at = max(slot.cost[1] for slot in slots)
        if state.conflicts(need, state.now, max(at, until) + duration) == conflicts:
            return Plan(slots, at, is_sure=not any(slot.cost[0] for slot in slots))
        until = at


def is_open_ended(plan: Plan, now: float) -> bool:
    return not plan.is_sure or plan.at > now + HORIZON_S


def allows_open_holds(since: float | None, now: float, hold_s: float) -> bool:
    """:param since: when the first open-ended hold was made; None if there has been none."""
    return now < (now if since is None else since) + hold_s


def open_holds_since(since: float | None, now: float, hold_s: float) -> float | None:
    """The last decision's ``since``, or None once the pause after the holds is over."""
    return since if since is not None and now < since + (1 + _REST_FACTOR) * hold_s else None
