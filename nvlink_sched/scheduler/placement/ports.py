"""Ask Placement about each port with a guaranteed bandwidth or packet rate by itself.

Asked about all at once, Placement lists every way to put them on a host's links: 4,096 for four
ports and eight links. One is enough, so the answers for the single ports are joined here.
"""

from __future__ import annotations

import itertools
from typing import AbstractSet, Callable, Iterator, Mapping, Sequence

from nvlink_sched.nova_common.types import AllocationRequest, RequestGroup, ResourceRequest
from nvlink_sched.scheduler.placement import queries

MAX_WAYS = 16
"""For one host. The others serve after a lost race, or where a filter rejects the first."""


class Ports:
    def __init__(self, shaped: ResourceRequest) -> None:
        self._shaped = shaped
        self._groups = queries.numbered_groups(shaped)
        # A port with both guarantees has two groups, which must be under one switch.
        self._ports = [
            tied
            for tied in queries.tied_groups(shaped)
            if all(_is_of_port(self._groups[suffix]) for suffix in tied)
        ]

    def queries(self) -> list[ResourceRequest]:
        """The request with one of its ports, for each of them."""
        if len(self._ports) < 2:
            return [self._shaped]
        every = {suffix for port in self._ports for suffix in port}
        return [queries.without_groups(self._shaped, every - port) for port in self._ports]

    def join(
        self,
        answers: Sequence[Sequence[AllocationRequest]],
        holds: Callable[[AllocationRequest], bool],
    ) -> list[AllocationRequest]:
        """:param answers: one host's candidates for each of ``queries``."""

        def completed(base: AllocationRequest, at: int) -> Iterator[AllocationRequest]:
            if at == len(answers):
                yield base
                return
            for links in _ways(answers[at], self._ports[at]):
                more = self._with_port(base, links)
                if more and holds(more):
                    yield from completed(more, at + 1)

        ways = (way for base in answers[0] for way in completed(base, 1))
        return list(itertools.islice(ways, MAX_WAYS))

    def _with_port(
        self, base: AllocationRequest, links: Mapping[str, str]
    ) -> AllocationRequest | None:
        used = {uuid for suffix, uuids in base["mappings"].items() if suffix for uuid in uuids}
        if self._shaped.group_policy == "isolate" and not used.isdisjoint(links.values()):
            return None
        allocations, mappings = dict(base["allocations"]), dict(base["mappings"])
        for suffix, uuid in links.items():
            amounts = dict(allocations[uuid]["resources"]) if uuid in allocations else {}
            for name, amount in self._groups[suffix].resources.items():
                amounts[name] = amounts.get(name, 0) + amount
            allocations[uuid], mappings[suffix] = {"resources": amounts}, [uuid]
        return {"allocations": allocations, "mappings": mappings}


def _is_of_port(group: RequestGroup) -> bool:
    return bool(group.resources) and all(name.startswith("NET_") for name in group.resources)


def _ways(candidates: Sequence[AllocationRequest], port: AbstractSet[str]) -> list[dict[str, str]]:
    """The provider of each of a port's groups, without repeats."""
    found = (tuple((suffix, c["mappings"][suffix][0]) for suffix in port) for c in candidates)
    return [dict(way) for way in dict.fromkeys(found)]
