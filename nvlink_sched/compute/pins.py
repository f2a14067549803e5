"""Tie a server's PCI requests to the providers of its allocation."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, List, Mapping, Tuple

from nova import exception

from nvlink_sched import aliases
from nvlink_sched.model import sharing

MAX_WAYS = 256

_Tie = Tuple[Any, List[str]]


class Pins:
    """The providers for each PCI request of one claim."""

    def __init__(self, ties: Iterable[_Tie], numa_policy: str | None) -> None:
        self._numa_policy = numa_policy
        self._waiting: dict[tuple[str, int], list[list[str]]] = {}
        self._given: dict[str, list[str]] = {}
        for request, uuids in ties:
            self._waiting.setdefault((request.alias_name, request.count), []).append(uuids)

    def tie(self, request: Any) -> list[str] | None:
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
    tracker: Any, requests: Iterable[Any], allocations: Mapping[str, Any], numa_policy: str | None
) -> list[Pins]:
    """The unlike ways to tie requests to an allocation: one, unless an alias is named twice.

    Other devices than GPUs are tied too. An alias that names only a class would otherwise match
    a GPU, since nova-compute disregards classes.
    """
    by_class = aliases.by_class(requests)
    each_class = [_ties(tracker, name, alike, allocations) for name, alike in by_class.items()]
    combined: Iterator[tuple[list[_Tie], ...]] = itertools.product(*each_class)
    return [
        Pins(itertools.chain(*ties), numa_policy) for ties in itertools.islice(combined, MAX_WAYS)
    ]


def _ties(
    tracker: Any, resource_class: str, requests: list[Any], allocations: Mapping[str, Any]
) -> list[list[_Tie]]:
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
    colours = [
        (nodes.get(uuid), tuple(want <= tree.data(uuid).traits for want in wants)) for uuid in units
    ]
    shared = sharing.shares((1 << len(units)) - 1, counts, colours)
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
