"""Choose the running jobs that are stopped so that a waiting job can start."""

from __future__ import annotations

import collections
import math
from typing import Collection, Iterable, Mapping, Sequence

from nvlink_sched.queue.policy import needs, plans
from nvlink_sched.queue.policy.host_masks import Allocation, HostMasks, RunningJob
from nvlink_sched.queue.policy.needs import JobNeed, ServerSlot

_MOST_SLOTS_PRICED = 20_000
"""Bounds the search for the least victims, which then gives the best set that it has found."""


def search(
    need: JobNeed,
    hosts: Collection[HostMasks],
    closed: Mapping[str, int],
    candidates: Collection[RunningJob],
    leaving: Collection[str],
) -> list[ServerSlot] | None:
    """Choose the units whose jobs are the least in class, and then have the fewest GPUs.

    :param candidates: the jobs that may be preempted.
    :param leaving: the ids of the jobs that are gone in time anyway, and so cost nothing.
    """
    newest_first = sorted(candidates, key=lambda each: (-each.began, each.id))
    for highest in sorted({each.preemption_rank for each in candidates}) or [0]:
        # The fractions only break ties: in favour of fewer jobs, and then of newer jobs.
        costs = {
            each.id: each.gpus + 1e-4 * (1 + 1e-3 * older / len(candidates))
            for older, each in enumerate(newest_first)
            if each.preemption_rank <= highest
        }
        costs.update(dict.fromkeys(leaving, 0))
        every = need._replace(servers=1 << 30) if need.servers > 1 else need
        by_host = list(plans.slots_by_host(every, hosts, closed, _price(costs)))
        if cheapest := needs.gather(need, by_host, by_sum=True):
            if need.servers == 1:
                return cheapest
            least = {key: costs[key] for key in _least(need, by_host, costs)}
            near = [slots[0].host for slots in by_host]
            # Fewer victims can leave too few CPUs, which only a new search shows.
            return plans.search(need, near, closed, _price(least)) or cheapest
    return None


def _price(costs: Mapping[str, float]) -> plans.Price:
    def price(_host: HostMasks, _mask: int, in_the_way: Sequence[Allocation]) -> float | None:
        ids = _ids(in_the_way)
        return sum(costs[key] for key in ids) if ids <= costs.keys() else None

    return price


def _ids(allocations: Iterable[Allocation]) -> set[str]:
    return {each.running_job.id for each in allocations}


def _least(
    need: JobNeed, by_host: Sequence[Sequence[ServerSlot]], costs: Mapping[str, float]
) -> set[str]:
    """The ids of the jobs in the way of the cheapest slots for several servers.

    The cheapest slots one by one are not the cheapest together, since one job can be in the way of
    several. So this is a branch and bound. A job's cost is spread over the slots that it could
    free, which gives a lower bound. Where the chosen slots pay only a part of a job's cost, one
    branch takes that job and the other spares it.
    """
    blocked = [[(slot, _ids(slot.in_the_way)) for slot in slots] for slots in by_host]
    reach = collections.Counter(key for own in blocked for _, ids in own for key in ids)
    parts = {key: min(count, need.servers) for key, count in reach.items()}
    best: set[str] = set()
    best_cost = math.inf
    branches: list[tuple[set[str], set[str]]] = [(set(), set())]
    for _ in range(1 + _MOST_SLOTS_PRICED // sum(map(len, blocked))):
        if not branches:
            break
        taken, spared = branches.pop()
        priced = (
            sorted(
                (
                    slot._replace(cost=sum(costs[key] / parts[key] for key in ids - taken))
                    for slot, ids in own
                    if spared.isdisjoint(ids)
                ),
                key=lambda slot: slot.cost,
            )
            for own in blocked
        )
        if (chosen := needs.gather(need, priced, by_sum=True)) is None:
            continue
        paid = collections.Counter(key for slot in chosen for key in _ids(slot.in_the_way))
        if (cost := sum(costs[key] for key in paid)) < best_cost:
            best, best_cost = set(paid), cost
        bound = sum(costs[key] for key in taken) + sum(slot.cost for slot in chosen)
        in_part = [
            key for key in paid if costs[key] and key not in taken and paid[key] < parts[key]
        ]
        if in_part and bound < math.floor(best_cost) - 0.9:
            key = max(sorted(in_part), key=costs.__getitem__)
            branches += [(taken, spared | {key}), (taken | {key}, spared)]
    return best
