"""Take up the moves that an interrupted drain or defrag left unconfirmed."""

from __future__ import annotations

import collections
import dataclasses
from typing import Callable, Sequence

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import Move
from nvlink_sched.fleet.snapshot import Host, Snapshot

_MOVING = ("RESIZE", "VERIFY_RESIZE")


def take_up(
    snapshot: Snapshot, user_id: str | None, owns: Callable[[Move], bool]
) -> tuple[Fleet, list[Move]]:
    """The fleet as it will be after the unfinished moves that ``owns`` accepts, and those moves."""
    moves = list(filter(owns, begun(snapshot, user_id)))
    return Fleet(finished(snapshot, moves)), moves


def begun(snapshot: Snapshot, user_id: str | None) -> list[Move]:
    """This user's unfinished cold migrations. Resizes and other users' moves are left alone."""
    hosts = {host.name: host for host in snapshot.hosts}
    found = []
    for each in snapshot.migrations:
        server = snapshot.server_by_id.get(each.server_id)
        source = hosts.get(each.source or "")
        ours = (each.kind, each.user_id) == ("migration", user_id) and each.status != "reverting"
        # A migration can outlive a crash in any status, so check the server's status as well.
        if ours and server and server.status in _MOVING and source and source.gpus:
            held = [(host, gpu) for host, gpu in snapshot.held(server.id) if host is not source]
            destination = hosts.get(each.destination or "") or (held[0][0] if held else None)
            addresses = tuple(gpu.address for _, gpu in held)
            found.append(Move(server, source, destination, addresses, begun=True))
    return found


def finished(snapshot: Snapshot, moves: Sequence[Move]) -> Snapshot:
    """The cloud once these moves are confirmed, as far as a plan needs to know."""
    if not moves:
        return snapshot
    targets = {move.server.id: getattr(move.destination, "name", None) for move in moves}
    over = {each.id for each in snapshot.migrations if each.server_id in targets}
    released: collections.Counter[tuple[str, str]] = collections.Counter()
    for consumer in filter(None, map(snapshot.consumer_by_id.get, over)):
        for provider, amounts in consumer.allocations.items():
            for name, amount in amounts.items():
                released[provider, name] += amount

    def after_release(host: Host) -> Host:
        inventories = {
            name: dataclasses.replace(each, used=each.used - released[host.id, name])
            for name, each in host.inventories.items()
        }
        devices = tuple(
            dataclasses.replace(device, used=0, consumer=None)
            if (device.id, device.resource_class) in released
            else device
            for device in host.devices
        )
        return dataclasses.replace(host, inventories=inventories, devices=devices)

    return dataclasses.replace(
        snapshot,
        hosts=tuple(map(after_release, snapshot.hosts)),
        servers=tuple(
            dataclasses.replace(each, host=targets[each.id], status="ACTIVE", task_state=None)
            if each.id in targets
            else each
            for each in snapshot.servers
        ),
        migrations=tuple(each for each in snapshot.migrations if each.id not in over),
        consumers=tuple(each for each in snapshot.consumers if each.id not in over),
    )
