"""Slices that are mediated devices. Nova's ``[devices]`` cannot give their providers our traits."""

from __future__ import annotations

import json
from typing import Any, Mapping

import nova.conf

from nvlink_sched import exceptions
from nvlink_sched.compute import protocols
from nvlink_sched.model import traits


def configured() -> dict[str, frozenset[str]]:
    """The traits for each parent device, by the end of its provider's name."""
    found = {}
    for line in nova.conf.CONF.nvlink.mediated_slices:
        try:
            entry = json.loads(line)
            for address in entry["addresses"]:
                name = "pci_" + address.replace(":", "_").replace(".", "_")
                found[name] = frozenset(entry["traits"].split(","))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise exceptions.Error(
                f"[nvlink] mediated_slices cannot be read: {line}. "
                "Write it with 'nvlink-sched config render'."
            ) from None
    return found


def mark(tree: protocols.ProviderTree, node: str, allocations: Mapping[str, Any]) -> None:
    """Put our traits on the providers of mediated slices, and remove unused, stale providers.

    :param allocations: the allocations of each consumer of the host.
    """
    wanted = {f"{node}_{name}": own for name, own in configured().items()}
    in_use = {uuid for consumer in allocations.values() for uuid in consumer["allocations"]}
    for uuid in tree.get_provider_uuids(node):
        provider = tree.data(uuid)
        if provider.name in wanted:
            foreign = {name for name in provider.traits if not name.startswith(traits.MANAGED)}
            tree.update_traits(uuid, foreign | wanted[provider.name])
        elif traits.MEDIATED in provider.traits and uuid not in in_use:
            # Nova keeps the provider of a device that it no longer reports, inventory and all.
            tree.remove(uuid)


def reserve_all(tree: protocols.ProviderTree, node: str) -> None:
    """Take our mediated slices out of service, just before Nova reports those that it finds.

    Nova rewrites the inventory of each device that libvirt lists, and leaves that of a vanished
    device as it was. So only the vanished stay reserved.
    """
    for uuid in tree.get_provider_uuids(node):
        provider = tree.data(uuid)
        if traits.MEDIATED in provider.traits:
            inventory = provider.inventory.items()
            tree.update_inventory(
                uuid, {name: {**each, "reserved": each["total"]} for name, each in inventory}
            )


def on_this_host(
    tree: protocols.ProviderTree, allocations: protocols.Allocations
) -> protocols.Allocations:
    """For a server with one of our slices, drop the allocations on the host that it is leaving.

    An evacuated server has allocations on both hosts, and Nova gives up on a slice that is not on
    this host.
    """
    here = {uuid: held for uuid, held in allocations.items() if tree.exists(uuid)}
    return here if any(traits.MEDIATED in tree.data(uuid).traits for uuid in here) else allocations
