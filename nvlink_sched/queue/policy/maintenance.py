"""Keep jobs out of maintenance windows, and take them off a host whose window has begun."""

from __future__ import annotations

import math
from typing import Iterable, Sequence

from nvlink_sched.model import windows
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import NEVER, Promise
from nvlink_sched.queue.policy.settings import PolicySettings

OWNER = "maintenance"
"""The owner of a window's promise, and so what its jobs are preempted for."""
_OVERRUN_S = 60


def promise(
    state: ClusterState, by_window: Iterable[Sequence[windows.Member]], settings: PolicySettings
) -> None:
    """Close each host for its window. Until then, preemptible jobs may borrow it."""
    periods: dict[tuple[float, float], dict[str, int]] = {}
    for members in by_window:
        turns = windows.turns(members, state.now)
        for host_id, window, *_ in members:
            if window.has_begun:
                period = (-NEVER, max(window.end, state.now + _OVERRUN_S))
            elif host_id in turns:
                period = (turns[host_id], turns[host_id] + window.length_s)
            else:
                continue
            if host_id in state.hosts:
                periods.setdefault(period, {})[host_id] = state.hosts[host_id].shape.everything
    state.windows = [
        Promise(
            masks,
            start,
            end,
            OWNER,
            is_booking=False,
            lent_below=math.inf,
            recall_s=settings.recall_s,
        )
        for (start, end), masks in periods.items()
    ]


def take_back(state: ClusterState, settings: PolicySettings) -> dict[str, str]:
    """Preempt the jobs on the hosts whose windows have begun, whatever their class.

    :returns: ``OWNER`` by the id of each such job.
    """
    begun = (each for each in state.windows if each.start == -NEVER)
    victims = {
        job.id for each in begun for job in state.on(each.masks) if job.yields_to_maintenance
    }
    state.note_preemption(victims, OWNER, state.now + settings.preemption_s)
    return dict.fromkeys(victims, OWNER)
