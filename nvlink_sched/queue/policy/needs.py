"""What a job asks of the fleet, and how its servers are gathered from the room on each host."""

from __future__ import annotations

import collections
from typing import Any, Hashable, Iterable, Mapping, NamedTuple, Sequence

from nvlink_sched.model import jobs
from nvlink_sched.model.demand import Demand
from nvlink_sched.queue.policy.host_masks import Allocation, HostMasks
from nvlink_sched.queue.policy.host_shapes import HostShape


class JobNeed(NamedTuple):
    demand: Demand
    servers: int = 1
    segment: int = 0
    """How many servers share a clique, if not all."""
    zone: str | None = None
    per_host: int | None = None
    one_host: bool = False
    hosts: frozenset[str] | None = None
    """The only hosts that will do."""
    avoid: frozenset[str] = frozenset()
    keys: frozenset[str] = frozenset()
    """The owners of the promises whose units the job may use."""
    reservation: str | None = None
    """The id of a reservation. The job then runs only on that reservation's units."""
    flavor_id: str = ""

    @property
    def gpus(self) -> int:
        return self.servers * self.demand.size

    @property
    def model(self) -> tuple[str, ...]:
        """The resource classes of its GPUs."""
        return tuple(self.demand.gpus)

    @property
    def parts(self) -> list[int]:
        return jobs.segments(self.servers, self.segment)

    @property
    def kind(self) -> JobNeed:
        """Equal for needs that differ only in how many servers they ask for."""
        return (
            self if self.servers == 1 and not self.segment else self._replace(servers=1, segment=0)
        )

    def suits(self, shape: HostShape) -> bool:
        return self.zone in (None, shape.zone) and shape.admits(self.demand)

    def among(self, hosts: Iterable[HostMasks]) -> list[HostMasks]:
        """The hosts that would take such a server, given room."""
        suited: dict[HostShape, bool] = {}
        found = []
        for host in hosts:
            if host.shape not in suited:
                suited[host.shape] = self.suits(host.shape)
            if suited[host.shape] and host.id not in self.avoid:
                found.append(host)
        return found if self.hosts is None else [each for each in found if each.id in self.hosts]

    def domain(self, host: HostMasks) -> Hashable:
        """Each part of the job stays among the hosts that agree in this."""
        if self.one_host:
            return host.id
        return host.shape.clique(self.demand) if self.demand.one_clique else None


class ServerSlot(NamedTuple):
    """A place for one server."""

    cost: Any
    """Less is better."""
    host: HostMasks
    mask: int
    in_the_way: tuple[Allocation, ...] = ()


def union(several: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """All the units of several masks by host."""
    found: dict[str, int] = {}
    for by_host in several:
        for host, mask in by_host.items():
            found[host] = found.get(host, 0) | mask
    return found


def masks(slots: Iterable[ServerSlot]) -> dict[str, int]:
    """The units of some slots, by host."""
    return union({slot.host.id: slot.mask} for slot in slots)


def size_class(gpus: int) -> int:
    """Waits are reported by a job's GPUs, rounded up to a power of two."""
    return 1 << (gpus - 1).bit_length()


def gather(
    need: JobNeed, by_host: Iterable[Sequence[ServerSlot]], by_sum: bool = False
) -> list[ServerSlot] | None:
    """Choose a slot for each server, so that the costliest slot costs least. Of cliques that are
    equal in that, the tightest is taken.

    :param by_host: each host's slots, which do not overlap, cheapest first.
    :param by_sum: the costs are numbers, and their sum is what counts.
    """
    domains: dict[Hashable, list[ServerSlot]] = {}
    for slots in filter(None, by_host):
        domains.setdefault(need.domain(slots[0].host), []).extend(slots[: need.per_host])
    for listed in domains.values():
        listed.sort(key=lambda slot: slot.cost)

    def cost(slots: Sequence[ServerSlot]) -> Any:
        return sum(slot.cost for slot in slots) if by_sum else slots[-1].cost

    chosen = []
    for size in need.parts:
        roomy = [listed for listed in domains.values() if len(listed) >= size]
        if not roomy:
            return None
        best = min(roomy, key=lambda listed: (cost(listed[:size]), len(listed)))
        chosen += best[:size]
        del best[:size]
    return chosen


def tally(need: JobNeed, counts: Iterable[tuple[HostMasks, int]]) -> list[int]:
    """How many servers each domain holds, from how many each host does. The roomiest is first."""
    totals: dict[Hashable, int] = collections.Counter()
    for host, count in counts:
        if count:
            totals[need.domain(host)] += min(count, need.per_host or count)
    return sorted(totals.values(), reverse=True)


def is_enough(need: JobNeed, totals: Sequence[int]) -> bool:
    """Whether ``gather`` would succeed where ``tally`` gave these totals."""
    if not need.segment:
        return bool(totals) and totals[0] >= need.servers
    whole, rest = divmod(need.servers, need.segment)
    places = sum(total // need.segment for total in totals)
    has_rest = not rest or places > whole or any(t % need.segment >= rest for t in totals)
    return places >= whole and has_rest
