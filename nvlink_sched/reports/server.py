"""One server's devices, from a snapshot. The middleware gives the same to the server's owner."""

from __future__ import annotations

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Server
from nvlink_sched.model import attached


def describe(fleet: Fleet, server: Server) -> attached.Description:
    cliques = [
        attached.describe(_devices(fleet, each), (), each.host).clique
        for each in fleet.snapshot.job_of(server)
        if each.host
    ]
    return attached.describe(_devices(fleet, server), cliques, server.host)


def _devices(fleet: Fleet, server: Server) -> list[attached.AttachedDevice]:
    consumer = fleet.snapshot.consumer_by_id.get(server.id)
    held = consumer.allocations if consumer else {}
    return [
        attached.AttachedDevice(
            each.address, each.resource_class, each.traits, each.id in fleet.gpus
        )
        for host in fleet.snapshot.hosts
        if host.name == server.host
        for each in host.devices
        for _ in range(held.get(each.id, {}).get(each.resource_class, 0))
    ]
