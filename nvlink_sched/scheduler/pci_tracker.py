"""What Nova's PCI tracker knows of a host. It can lag behind Placement."""

from __future__ import annotations

from typing import Any, Hashable, Mapping, NamedTuple

from nova.pci import utils

from nvlink_sched.nova_common.types import HostState, PciRequest

_OF_ONE_DEVICE = frozenset({"address", "count", "devices", "rp_uuid"})
_OF_PLACEMENT = frozenset({"resource_class", "traits", "rp_uuids"})


class Tracked(NamedTuple):
    kind: Hashable
    """All that Nova's filters would judge the device by."""
    node: int | None = None
    address: str | None = None


def _free_pools(host_state: HostState) -> list[Mapping[str, Any]]:
    pools = host_state.pci_stats.pools if host_state.pci_stats else ()
    return [pool for pool in pools if pool["count"] > 0]


def free_devices(host_state: HostState, numa: bool, unique: bool) -> dict[str, Tracked]:
    """By provider UUID.

    :param numa: the server has a NUMA topology, so Nova's filters look at a device's node.
    :param unique: another party's filter is enabled, which may judge by anything.
    """
    ignored = _OF_ONE_DEVICE if numa else _OF_ONE_DEVICE | {"numa_node"}
    found = {}
    for pool in _free_pools(host_state):
        if "rp_uuid" in pool:
            tags = frozenset(item for item in pool.items() if item[0] not in ignored)
            kind = pool["rp_uuid"] if unique else tags
            found[pool["rp_uuid"]] = Tracked(kind, pool.get("numa_node"), pool.get("address"))
    return found


def open_to(host_state: HostState, request: PciRequest) -> set[str | None]:
    """The providers that plain nova-compute may draw on for a move.

    It matches an alias by ids and device type, and disregards its class and traits.
    """
    aliases = [
        {key: value for key, value in alias.items() if key not in _OF_PLACEMENT}
        for alias in request.spec
    ]
    matching = (p for p in _free_pools(host_state) if utils.pci_device_prop_match(p, aliases))
    return {pool.get("rp_uuid") for pool in matching}
