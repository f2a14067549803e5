"""Search for GPUs that are not free yet.

Backfill, preemption, reservations and guarantees all look at every group of every host, and at the
servers that are in its way. They differ in what such a group costs.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Optional, Sequence, Tuple

from nvlink_sched.queue.policy import needs
from nvlink_sched.queue.policy.host_masks import Allocation, HostMasks, RunningJob
from nvlink_sched.queue.policy.needs import JobNeed, ServerSlot
from nvlink_sched.queue.policy.settings import PolicySettings

Price = Callable[[HostMasks, int, Tuple[Allocation, ...]], Optional[Any]]
"""What a group costs, given the servers in its way. None rules it out."""

_COST = operator.attrgetter("cost")


class Plan(NamedTuple):
    slots: list[ServerSlot]
    at: float
    """When the units are free at the latest. NEVER if a server without a limit is in the way."""
    expected_at: float
    victims: tuple[RunningJob, ...] = ()

    @property
    def masks(self) -> dict[str, int]:
        return needs.masks(self.slots)


def _slots_on(host: HostMasks, need: JobNeed, closed: int, price: Price) -> list[ServerSlot]:
    """A host's groups that do not overlap, cheapest first."""
    reachable = host.free
    for allocation in host.allocations:
        reachable |= allocation.mask
    unusable = closed | ~(reachable & host.in_service)
    priced = []
    for mask in host.shape.groups(need.demand):
        if not mask & unusable:
            in_the_way = tuple([each for each in host.allocations if each.mask & mask])
            if (cost := price(host, mask, in_the_way)) is not None:
                priced.append(ServerSlot(cost, host, mask, in_the_way))
    priced.sort(key=_COST)

    slots: list[ServerSlot] = []
    taken = 0
    for slot in priced:
        if len(slots) == need.servers:
            break
        if slot.mask & taken:
            continue
        if need.demand.resources and not _has_resources(host, need, [*slots, slot]):
            # Other servers have this group's share of the CPUs or the memory.
            cost = price(host, slot.mask, host.allocations)
            slot = ServerSlot(cost, host, slot.mask, host.allocations)
            if cost is None or not _has_resources(host, need, [*slots, slot]):
                continue
        slots.append(slot)
        taken |= slot.mask
    slots.sort(key=_COST)
    return slots


def _has_resources(host: HostMasks, need: JobNeed, slots: Sequence[ServerSlot]) -> bool:
    """Whether a host has all else for a server in each slot, once those in the way have left."""
    leaving = {id(each): each for slot in slots for each in slot.in_the_way}
    spare, charged = host.spare_without(leaving.values()), host.shape.charged(need.demand)
    return all(not wanted or left >= wanted * len(slots) for left, wanted in zip(spare, charged))


def slots_by_host(
    need: JobNeed, hosts: Iterable[HostMasks], closed: Mapping[str, int], price: Price
) -> Iterator[list[ServerSlot]]:
    """For each host that has any, its slots for a job."""
    by_host = (_slots_on(host, need, closed.get(host.id, 0), price) for host in need.among(hosts))
    return filter(None, by_host)


def search(
    need: JobNeed, hosts: Iterable[HostMasks], closed: Mapping[str, int], price: Price
) -> list[ServerSlot] | None:
    return needs.gather(need, slots_by_host(need, hosts, closed, price))


def recalled_by(running_job: RunningJob, now: float, settings: PolicySettings) -> float:
    """When a job's GPUs are free at the latest, to someone who preempts it as soon as allowed."""
    if running_job.preemption_rank == math.inf:
        return running_job.ends
    notice_at = max(now, running_job.began + settings.min_run_s)
    return min(running_job.ends, notice_at + settings.preemption_s)
