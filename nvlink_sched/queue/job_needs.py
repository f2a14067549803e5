"""Turn what a job or a reservation asks for into the policy's needs, and into quota."""

from __future__ import annotations

import collections
import dataclasses
from typing import Iterable

from openstack.connection import Connection

from nvlink_sched.cloud import quotas
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import fit
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.store.records import Ask, GroupPolicy, ReservationRecord
from nvlink_sched.reports import usage


def job_need(fleet: Fleet, ask: Ask, flavor: Flavor) -> JobNeed:
    if ask.image_traits:
        required = {f"trait:{name}": "required" for name in ask.image_traits}
        flavor = dataclasses.replace(flavor, extra_specs={**flavor.extra_specs, **required})
    demand = fleet.demands.of(flavor, ask.volume_backed)
    found = JobNeed(demand, ask.count, ask.segment_size or 0, ask.zone)
    return _in_group(fleet, found, ask.group) if ask.group else found


def _in_group(fleet: Fleet, alone: JobNeed, group: GroupPolicy) -> JobNeed:
    snapshot = fleet.snapshot
    members = next((each.members for each in snapshot.groups if each.id == group.id), ())
    servers = filter(None, map(snapshot.server_by_id.get, members))
    on_host = collections.Counter(each.host for each in servers)
    inventories = fleet.inventories.values()
    occupied = [inventory for inventory in inventories if on_host[inventory.name]]
    if alone.demand.one_clique and occupied:
        cliques = {fit.clique(alone.demand, inventory) for inventory in occupied}
        near = (each.id for each in inventories if fit.clique(alone.demand, each) in cliques)
        alone = alone._replace(hosts=frozenset(near))
    occupied_ids = frozenset(inventory.id for inventory in occupied)
    if group.policy == "affinity":
        return alone._replace(one_host=True, hosts=occupied_ids or alone.hosts)
    if group.policy == "anti-affinity":
        return alone._replace(per_host=group.max_per_host, avoid=occupied_ids)
    return alone


def quota_cost(wanted: JobNeed, flavor: Flavor) -> dict[str, int]:
    each = quotas.cost(flavor, wanted.demand.gpus)
    return {name: amount * wanted.servers for name, amount in each.items()}


def cost_of_unshelving(wanted: JobNeed, flavor: Flavor, counts_shelved: bool) -> dict[str, int]:
    """:param counts_shelved: whether shelved servers have kept their cores and RAM."""
    kept = ("instances", "cores", "ram") if counts_shelved else ("instances",)
    return {name: n for name, n in quota_cost(wanted, flavor).items() if name not in kept}


def booked_gpus(
    fleet: Fleet, reservations: Iterable[ReservationRecord]
) -> collections.Counter[str]:
    """The reservations' GPUs, summed by model."""
    total: collections.Counter[str] = collections.Counter()
    for ask in (each.ask for each in reservations):
        for model, count in usage.gpus_of(ask.flavors[0], fleet.demands).items():
            total[model] += count * ask.count
    return total


def quota(cloud: Connection, fleet: Fleet, project_id: str) -> quotas.Quota:
    limits = fleet.gpu_limits(project_id)
    used = {name: fleet.usage.get((project_id, name), 0) for name in limits}
    return quotas.without_gpus(cloud, project_id).with_gpus(limits, used)
