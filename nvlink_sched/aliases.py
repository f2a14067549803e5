"""Which of Nova's PCI requests are for our GPUs, the same in the API, scheduler and compute."""

from __future__ import annotations

from typing import Any, Iterable

import nova.conf
from nova.compute import pci_placement_translator as translator

from nvlink_sched.model import traits

CONF = nova.conf.CONF


def resource_class(request: Any) -> str:
    """Empty for an alias with neither a class nor ids, which Placement cannot serve."""
    alias = request.spec[0]
    named, ids = alias.get("resource_class"), (alias.get("vendor_id"), alias.get("product_id"))
    return str(translator.get_resource_class(named, *ids)) if named or all(ids) else ""


def wants(request: Any) -> frozenset[str]:
    return frozenset(translator.get_traits(request.spec[0].get("traits", "")))


def is_managed(resource_classes: Iterable[str], named_traits: Iterable[str]) -> bool:
    adopted = {name.upper() for name in CONF.nvlink.resource_classes}
    return traits.MANAGED in named_traits or not adopted.isdisjoint(resource_classes)


def is_ours(request: Any) -> bool:
    return is_managed([resource_class(request)], wants(request))


def by_class(requests: Iterable[Any]) -> dict[str, list[Any]]:
    """The requests that come from a flavor, not from a port, and ask for something."""
    found: dict[str, list[Any]] = {}
    for request in requests:
        if request.alias_name and request.count > 0:
            found.setdefault(resource_class(request), []).append(request)
    return found
