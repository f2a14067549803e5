"""Search for GPUs that are not free yet.

Backfill, preemption and reservations all look at every group of every host, and at the servers that
are in its way. They differ in what such a group costs.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, NamedTuple, Optional, Sequence, Tuple

from nvlink_sched.queue.policy import needs
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import NEVER, Allocation, HostMasks, RunningJob
from nvlink_sched.queue.policy.host_shapes import minus
from nvlink_sched.queue.policy.needs import JobNeed, ServerSlot

Price = Callable[[HostMasks, int, Tuple[Allocation, ...]], Optional[Any]]
"""What a group costs, given the servers in its way. None rules it out."""


class Plan(NamedTuple):
    slots: list[ServerSlot]
    at: float
    """When the units are free at the latest, not counting servers without a time limit."""
    is_sure: bool = True
    """No server without a time limit is in the way."""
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
    priced.sort(key=lambda slot: slot.cost)

    slots: list[ServerSlot] = []
    taken, spare, charged = 0, host.spare, host.shape.charged(need.demand)
    gone: set[Allocation] = set()
    for slot in priced:
        if len(slots) == need.servers:
            break
        if slot.mask & taken:
            continue
        leaving = set(slot.in_the_way) - gone
        left = minus(host._replace(spare=spare).spare_without(leaving), charged)
        if any(amount < 0 < wanted for amount, wanted in zip(left, charged)):
            # Other servers have this group's share of the CPUs or the memory.
            leaving = set(host.allocations) - gone
            left = minus(host._replace(spare=spare).spare_without(leaving), charged)
            cost = price(host, slot.mask, host.allocations)
            if cost is None or any(amount < 0 < wanted for amount, wanted in zip(left, charged)):
                continue
            slot = ServerSlot(cost, host, slot.mask, host.allocations)
        slots.append(slot)
        taken, spare, gone = taken | slot.mask, left, gone | leaving
    return sorted(slots, key=lambda slot: slot.cost)


def search(
    need: JobNeed, hosts: Iterable[HostMasks], closed: Mapping[str, int], price: Price
) -> list[ServerSlot] | None:
    by_host = (_slots_on(host, need, closed.get(host.id, 0), price) for host in need.among(hosts))
    return needs.gather(need, by_host)


def for_booking(
    state: ClusterState, need: JobNeed, start: float, end: float, had: Mapping[str, int]
) -> list[ServerSlot] | None:
    """Choose units for a reservation that are sure to be free for its whole period.

    Units that are busy until then come first, so that free ones stay open to direct launches.

    :param had: by host, the reservation's units so far. It keeps those that are still good.
    """

    def price(host: HostMasks, mask: int, in_the_way: Sequence[Allocation]) -> object:
        others = (
            each.running_job
            for each in in_the_way
            if each.running_job.reservation != need.reservation
        )
        free_at = max((each.ends for each in others), default=-NEVER)
        rank = host.shape.fits(need.demand, host.free, host.spare).rank
        is_new = bool(mask & ~had.get(host.id, 0))
        return None if free_at > start else (is_new, -free_at, rank)

    closed = state.closed(need, start, end)
    own = (state.hosts[each] for each in had if each in state.hosts)
    return search(need, own, closed, price) or search(need, state.hosts.values(), closed, price)
