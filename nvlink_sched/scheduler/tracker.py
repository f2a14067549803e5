"""What Nova's PCI tracker knows of a host. It can lag behind Placement."""

from __future__ import annotations

from typing import Any, Hashable

from nova.pci import utils

_OF_ONE_DEVICE = frozenset({"address", "count", "devices", "rp_uuid"})
_OF_PLACEMENT = frozenset({"resource_class", "traits", "rp_uuids"})


def _free_pools(host_state: Any) -> list[dict[str, Any]]:
    pools = host_state.pci_stats.pools if host_state.pci_stats else ()
    return [pool for pool in pools if pool["count"] > 0]


def colours(host_state: Any, numa: bool, unique: bool) -> dict[str, Hashable]:
    """For each free device's provider, all that Nova's filters would judge it by.

    ``unique`` is for another party's filter, which may judge by anything.
    """
    ignored = _OF_ONE_DEVICE if numa else _OF_ONE_DEVICE | {"numa_node"}
    return {
        pool["rp_uuid"]: pool["rp_uuid"]
        if unique
        else frozenset(item for item in pool.items() if item[0] not in ignored)
        for pool in _free_pools(host_state)
        if "rp_uuid" in pool
    }


def open_to(host_state: Any, request: Any) -> set[str | None]:
    """The providers that plain nova-compute may draw on for a move.

    It matches an alias by ids and device type, and disregards its class and traits.
    """
    aliases = [
        {key: value for key, value in alias.items() if key not in _OF_PLACEMENT}
        for alias in request.spec
    ]
    matching = (p for p in _free_pools(host_state) if utils.pci_device_prop_match(p, aliases))
    return {pool.get("rp_uuid") for pool in matching}
