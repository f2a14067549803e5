"""Find GPUs for a reservation, lend them until it begins, and take them back in time."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

from nvlink_sched.queue.policy import plans
from nvlink_sched.queue.policy.cluster_state import ClusterState, units_of
from nvlink_sched.queue.policy.host_masks import NEVER, Allocation, HostMasks, Promise, Stay
from nvlink_sched.queue.policy.needs import JobNeed, ServerSlot
from nvlink_sched.queue.policy.settings import PolicySettings

_MARGIN_S = 60
"""Notice is given this much before it must be, since decisions are some seconds apart."""


def find(
    state: ClusterState,
    need: JobNeed,
    start: float,
    end: float,
    had: Mapping[str, int],
    settings: PolicySettings,
) -> list[ServerSlot] | None:
    """Choose units for a reservation that are sure to be free for its whole period.

    Units for which nobody is preempted come first. Of those, units that are busy until the start
    come first, so that free ones stay open to direct launches.

    :param had: by host, the reservation's units so far. It keeps those that are still good.
    """

    def price(host: HostMasks, mask: int, in_the_way: Sequence[Allocation]) -> object:
        others = {
            a.running_job for a in in_the_way if a.running_job.reservation != need.reservation
        }
        free_at = max((plans.recalled_by(j, state.now, settings) for j in others), default=-NEVER)
        preempted = sum(each.gpus for each in others if each.ends > start)
        rank = host.shape.fits(need.demand, host.free, host.spare).rank
        is_new = bool(mask & ~had.get(host.id, 0))
        return None if free_at > start else (is_new, preempted, -free_at, rank)

    closed = units_of(state.conflicts(need, Stay(end - start, end - start), start))
    own = (state.hosts[each] for each in had if each in state.hosts)
    return plans.search(need, own, closed, price) or plans.search(
        need, state.hosts.values(), closed, price
    )


def promise(
    masks: Mapping[str, int], start: float, end: float, owner: str, settings: PolicySettings
) -> Promise:
    return Promise(masks, start, end, owner, lent_below=math.inf, recall_s=settings.recall_s)


def take_back(state: ClusterState, settings: PolicySettings) -> dict[str, str]:
    """Preempt the jobs on the units of reservations that are about to begin.

    :returns: by the id of each such job, the id of the reservation.
    """
    found, at = {}, state.now + settings.preemption_s
    for each in state.promises:
        if each.is_booking and each.recall_s and each.start <= at + _MARGIN_S:
            victims = {
                job.id
                for job in state.on(each.masks)
                if job.preemption_rank < each.lent_below
                and (job.ends > max(each.start, at) or job.preempted_for)
            }
            state.note_preemption(victims, each.owner, at)
            found.update(dict.fromkeys(victims, each.owner))
    return found
