"""Keep the room that ``defrag`` makes for the project that it is made for."""

from __future__ import annotations

import time
from typing import Collection, Mapping

from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import holds as cloud_holds
from nvlink_sched.fleet.snapshot import Flavor, Snapshot
from nvlink_sched.model import holds

LONGEST_S = 7 * 86400


def for_flavor(project_id: str, flavor: Flavor, seconds: float) -> holds.Hold:
    if not 0 < seconds <= LONGEST_S:
        raise exceptions.Error("A hold lasts from 1s to 7d. For longer, make a reservation.")
    key = holds.key_for_flavor(project_id, flavor.id)
    return holds.Hold(holds.Kind.DEFRAG, key, round(time.time() + seconds))


def opened(snapshot: Snapshot, hold: holds.Hold) -> Snapshot:
    """Without what an earlier run has held for the same project and flavor."""
    return snapshot.without_holds(lambda each: each.key == hold.key)


def put(cloud: Connection, hold: holds.Hold, devices: Mapping[str, Collection[str]]) -> None:
    """In place of an earlier run's hold.

    :param devices: provider UUIDs, by host id.
    """
    for host_id, ids in devices.items():
        cloud_holds.change(cloud, host_id, add=hold.traits(ids))
    cloud_holds.release(cloud, lambda each: each.key == hold.key and each != hold)
