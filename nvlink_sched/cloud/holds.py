"""Write holds, which are traits of hosts' root providers."""

from __future__ import annotations

import time
from typing import Callable, Collection, Iterable, Mapping

from openstack.connection import Connection

from nvlink_sched.cloud import host_traits
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.model import holds, traits


def change(
    connection: Connection, host_id: str, add: Collection[str] = (), remove: Collection[str] = ()
) -> None:
    """Add and remove holds in one step, so that a device which changes hands is always held."""
    host_traits.create(connection, add)
    host_traits.change(connection, host_id, add, remove)
    host_traits.delete_unused(connection, remove)


def replace(
    connection: Connection, hold: holds.Hold, devices: Mapping[str, Collection[str]]
) -> None:
    """Hold devices (provider UUIDs, by host id) in place of earlier holds with the same key."""
    for host_id, ids in devices.items():
        change(connection, host_id, add=hold.traits(ids))
    release(connection, lambda each: each.key == hold.key and each != hold)


def release(connection: Connection, chosen: Callable[[holds.Hold], bool]) -> None:
    """Remove the chosen holds, and all lapsed holds, from every host."""
    now = time.time()
    found = {name: parsed[0] for name in names(connection) if (parsed := holds.parse(name))}
    remove(connection, (n for n, hold in found.items() if chosen(hold) or hold.has_lapsed(now)))


def remove(connection: Connection, hold_traits: Iterable[str]) -> None:
    """Remove the traits from whichever hosts have them."""
    for name in hold_traits:
        hosts = Calls(connection).get("placement", "/resource_providers", required=name)
        for host in hosts["resource_providers"]:
            host_traits.change(connection, host["uuid"], remove=[name])
        host_traits.delete_unused(connection, [name])


def names(connection: Connection) -> list[str]:
    """The traits of all holds, whether or not a host has them."""
    found = Calls(connection).get("placement", "/traits", name=f"startswith:{traits.HOLD}")
    return list(found["traits"])
