"""Choose the running jobs that are stopped so that a waiting job can start."""

from __future__ import annotations

from typing import Callable, Iterable, Sequence

from nvlink_sched.queue.policy import plans
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import NEVER, Allocation, HostMasks, RunningJob
from nvlink_sched.queue.policy.needs import JobNeed, ServerSlot
from nvlink_sched.queue.policy.plans import Plan

_MOST_SPARED = 16
"""Victims that a preemption tries to spare. Each costs a search of the hosts that are left."""


def plan(
    state: ClusterState,
    need: JobNeed,
    duration: float,
    may_preempt: Callable[[RunningJob], bool],
    at: float,
) -> Plan | None:
    """Choose the units whose jobs have the fewest GPUs, and among equals the newest jobs.

    For one server the result is the least possible. For several servers the cheapest groups are
    taken, and then each victim is spared if the job still fits without it.

    :param at: when a preemption that began now would be over. A job that ends by then is no victim.
    """
    closed = state.closed(need, state.now, at + duration)

    def search(
        hosts: Iterable[HostMasks], allowed: Callable[[RunningJob], bool]
    ) -> list[ServerSlot] | None:
        def price(_site: HostMasks, _mask: int, in_the_way: Sequence[Allocation]) -> object:
            running_jobs = {each.running_job for each in in_the_way if each.running_job.ends > at}
            if not all(map(allowed, running_jobs)):
                return None
            first_began = min((each.began for each in running_jobs), default=NEVER)
            return sum(each.gpus for each in running_jobs), len(running_jobs), -first_began

        return plans.search(need, hosts, closed, price)

    def victims_of(slots: Iterable[ServerSlot]) -> set[RunningJob]:
        return {
            each.running_job
            for slot in slots
            for each in slot.in_the_way
            if each.running_job.ends > at
        }

    chosen = search(state.hosts.values(), may_preempt)
    if chosen is None:
        return None
    victims = victims_of(chosen)
    near = [
        host
        for host in state.hosts.values()
        if host.free
        or any(t.running_job in victims or t.running_job.ends <= at for t in host.allocations)
    ]
    largest_first = sorted(victims, key=lambda each: (-each.gpus, each.began, each.id))
    for spared in largest_first[:_MOST_SPARED] if need.servers > 1 else ():
        if spared in victims and (without := search(near, (victims - {spared}).__contains__)):
            chosen, victims = without, victims_of(without)
    return Plan(chosen, at, victims=tuple(sorted(victims)))
