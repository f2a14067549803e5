"""Tie a server's PCI requests to the providers of its allocation."""

from __future__ import annotations

import itertools
from typing import Iterable, Iterator, List, Tuple

from nova import exception

from nvlink_sched import aliases
from nvlink_sched.compute import protocols
from nvlink_sched.model import selection, traits
from nvlink_sched.nova_common.types import PciRequest

MAX_WAYS = 256

_Tie = Tuple[PciRequest, List[str]]
"""A request, and the UUID of a provider for each device that it asks for."""


class Pins:
    """The providers for each PCI request of one claim."""

    def __init__(self, ties: Iterable[_Tie], numa_policy: str | None) -> None:
        self.allocation_first = False
        """See ``nova_common.pools``."""
        self._numa_policy = numa_policy
        self._waiting: dict[tuple[str, int], list[list[str]]] = {}
        self._given: dict[str, list[str]] = {}
        for request, uuids in ties:
            self._waiting.setdefault((request.alias_name, request.count), []).append(uuids)

    def tie(self, request: PciRequest) -> list[str] | None:
        """Give a request back what a move drops: its providers, and the flavor's NUMA policy.

        A move builds its requests anew, so they are known by alias and count, not by id.
        """
        waiting = self._waiting.get((request.alias_name, request.count))
        if waiting and request.request_id not in self._given:
            self._given[request.request_id] = waiting.pop(0)
        if self._numa_policy and request.request_id in self._given:
            request.numa_policy = self._numa_policy
        return self._given.get(request.request_id)


def ways(
    tracker: protocols.ResourceTracker,
    requests: Iterable[PciRequest],
    allocations: protocols.Allocations,
    numa_policy: str | None,
) -> list[Pins]:
    """The distinct ways to tie requests to an allocation. There is one, unless an alias repeats.

    Devices other than GPUs are tied too. An alias that names only a class would otherwise match a
    GPU, since nova-compute disregards classes.
    """
    by_class = aliases.by_class(requests)
    each_class = [_ties(tracker, name, alike, allocations) for name, alike in by_class.items()]
    combined: Iterator[tuple[list[_Tie], ...]] = itertools.product(*each_class)
    return [
        Pins(itertools.chain(*ties), numa_policy) for ties in itertools.islice(combined, MAX_WAYS)
    ]


def addresses(tracker: protocols.ResourceTracker, allocations: protocols.Allocations) -> list[str]:
    """The PCI addresses of the providers that an allocation names on this host."""
    tree = tracker.provider_tree
    providers = [tree.data(uuid) for uuid in allocations if tree and tree.exists(uuid)]
    return sorted(traits.provider_address(each.name) for each in providers if each.parent_uuid)


def _ties(
    tracker: protocols.ResourceTracker,
    resource_class: str,
    requests: list[PciRequest],
    allocations: protocols.Allocations,
) -> list[list[_Tie]]:
    """The distinct ways to share the allocated devices of one class between its requests."""
    tree = tracker.provider_tree
    # An evacuated server's allocation also names providers of the host that it left.
    units = [
        uuid
        for uuid, held in sorted(allocations.items())
        if tree and tree.exists(uuid)
        for _ in range(held["resources"].get(resource_class, 0))
    ]
    wants = [aliases.wants(request) for request in requests]
    counts = [request.count for request in requests]
    nodes = {pool.get("rp_uuid"): pool.get("numa_node") for pool in tracker.pci_tracker.stats.pools}
    # Two devices are of one kind if they are on one NUMA node and satisfy the same requests.
    kinds = [
        (nodes.get(uuid), tuple(want <= tree.data(uuid).traits for want in wants)) for uuid in units
    ]
    shared = selection.splits((1 << len(units)) - 1, counts, kinds)
    found = [
        [(request, [units[bit] for bit in share]) for request, share in zip(requests, shares)]
        for shares in itertools.islice(shared, MAX_WAYS)
    ]
    if found and len(units) == sum(counts):
        return found
    if any(map(aliases.is_ours, requests)):
        raise exception.ComputeResourcesUnavailable(
            reason=f"The server needs {sum(counts)} of {resource_class}, but its allocation has "
            f"{len(units)} here, so they might not be one NVLink group"
        )
    return [[]]
