"""Cordons, which are traits of a host's root provider."""

from __future__ import annotations

import time
from typing import Collection

from openstack.connection import Connection

from nvlink_sched.cloud import host_traits
from nvlink_sched.model import cordons, traits


def write(
    connection: Connection, host_id: str, addresses: Collection[str], cordon: bool, reason: str = ""
) -> None:
    """Add or remove the cordons of some GPUs in one step, with the time and the reason."""
    names = {traits.cordon_trait(address) for address in addresses}
    old_notes = cordons.note_traits(host_traits.read(connection, host_id), addresses)
    if cordon:
        now = int(time.time())
        names |= {cordons.Note(address, False, now, reason).trait for address in addresses}
        old_notes -= names
        host_traits.create(connection, names)
        host_traits.change(connection, host_id, add=names, remove=old_notes)
    else:
        host_traits.change(connection, host_id, remove=names | old_notes)
    host_traits.delete_unused(connection, old_notes)


def read(connection: Connection, host_id: str) -> frozenset[str]:
    """The addresses that are cordoned now."""
    return traits.cordoned(host_traits.read(connection, host_id))
