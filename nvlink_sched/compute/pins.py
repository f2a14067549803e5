"""Tie a server's PCI requests to the providers of its allocation."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import nova.conf
from nova import exception
from nova.compute import pci_placement_translator as translator

from nvlink_sched.model import matching, traits

CONF = nova.conf.CONF


def is_ours(resource_classes: Iterable[str], named_traits: Iterable[str]) -> bool:
    adopted = {name.upper() for name in CONF.nvlink.resource_classes}
    return traits.MANAGED in named_traits or not adopted.isdisjoint(resource_classes)


def _resource_class(request: Any) -> str:
    alias = request.spec[0]
    named, ids = alias.get("resource_class"), (alias.get("vendor_id"), alias.get("product_id"))
    return str(translator.get_resource_class(named, *ids)) if named or all(ids) else ""


class Pins:
    """The providers for each PCI request of one claim.

    Other devices than GPUs are pinned too: an alias that names only a class would otherwise match
    a GPU, since nova-compute disregards classes.
    """

    def __init__(self, requests: Iterable[Any], allocations: Mapping[str, Any], tree: Any) -> None:
        self._waiting: dict[tuple[str, int], list[list[str]]] = {}
        self._given: dict[str, list[str]] = {}
        by_class: dict[str, list[Any]] = {}
        for request in requests:
            if request.alias_name:
                by_class.setdefault(_resource_class(request), []).append(request)
        # An evacuated server's allocation also names providers of the host that it left.
        here = {uuid: held for uuid, held in allocations.items() if tree and tree.exists(uuid)}
        for resource_class, alike in by_class.items():
            units = [
                uuid
                for uuid, held in sorted(here.items())
                for _ in range(held["resources"].get(resource_class, 0))
            ]
            self._share(resource_class, alike, units, tree)

    def _share(self, resource_class: str, requests: list[Any], units: list[str], tree: Any) -> None:
        wants = [
            translator.get_traits(request.spec[0].get("traits", ""))
            for request in requests
            for _ in range(request.count)
        ]
        order = matching.assign(wants, [tree.data(uuid).traits for uuid in units])
        if order is None or len(units) != len(wants):
            if any(is_ours([resource_class], want) for want in wants):
                raise exception.ComputeResourcesUnavailable(
                    reason=f"The server needs {len(wants)} of {resource_class}, but its allocation "
                    f"has {len(units)} here, so they might not be one NVLink group"
                )
            return
        shared = iter(units[position] for position in order)
        for request in requests:
            own = [next(shared) for _ in range(request.count)]
            self._waiting.setdefault((request.alias_name, request.count), []).append(own)

    def providers(self, request: Any) -> list[str] | None:
        """A move builds its requests anew, so they are known by alias and count, not by id."""
        waiting = self._waiting.get((request.alias_name, request.count))
        if waiting and request.request_id not in self._given:
            self._given[request.request_id] = waiting.pop(0)
        return self._given.get(request.request_id)
