"""How many servers of a flavor fit: an estimate to show, and a ceiling to refuse by."""

from __future__ import annotations

import sys
from typing import Iterable, Mapping, NamedTuple

from nvlink_sched.api.ask import Ask
from nvlink_sched.api.stock import Host, Stock
from nvlink_sched.model import choice, hosts, jobs, refusals, traits


class Verdict(NamedTuple):
    model: str
    servers: int
    servers_in_one_clique: int
    reason: str
    """The scheduler's sentence, where the servers asked about do not fit."""


def ceilings(stock: Stock, ask: Ask, only: str | None = None) -> list[jobs.Room]:
    """For each host, a number of servers that no scheduler could exceed.

    It leaves out all that the image, a volume or a heartbeat could change.
    """
    rooms = []
    for host in stock.hosts(ask, ask.gpus[0], only):
        # An image can turn shared CPUs into dedicated ones.
        cpus, spare_cpus = (
            amounts.get("VCPU", 0) + amounts.get("PCPU", 0)
            for amounts in (ask.resources, host.spare)
        )
        asked = {"cpus": cpus, "memory": ask.resources.get("MEMORY_MB", 0)}
        room = _times(asked, {"cpus": spare_cpus, "memory": host.spare.get("MEMORY_MB", 0)})
        groups = (most_groups(host.gpus[gpus.resource_class], gpus.amount) for gpus in ask.gpus)
        rooms.append(jobs.Room(host.id, _clique(host), min(room, *groups)))
    return rooms


def total(rooms: Iterable[jobs.Room], one_clique: bool) -> int:
    return jobs.plan(rooms, sys.maxsize, jobs.CliqueRule() if one_clique else None, False).fit


def estimate(stock: Stock, ask: Ask, servers: int = 1) -> Verdict:
    found = stock.hosts(ask, ask.gpus[0])
    rooms = [jobs.Room(host.id, _clique(host), _how_many(stock, ask, host)) for host in found]
    anywhere, together = total(rooms, one_clique=False), total(rooms, one_clique=True)

    # The scheduler gives its reasons in this order.
    for gpus in reversed(ask.gpus):
        pools = [host.gpus[gpus.resource_class] for host in stock.hosts(ask, gpus)]
        named = (name for pool in pools for name in traits.facts(traits.MODEL, pool.gpus[0].traits))
        model = next(named, gpus.alias)
        sizes = {size for pool in pools for size in pool.sizes()}
        if gpus.amount not in sizes:
            return Verdict(model, 0, 0, refusals.no_group(model, gpus.amount, sizes))
    reason = ""
    if not anywhere:
        reason = refusals.no_room(model, gpus.amount)
    elif ask.one_clique and together < servers:
        reason = refusals.no_clique(model, gpus.amount, servers, together)
    elif anywhere < servers:
        reason = refusals.too_many(model, gpus.amount, servers, anywhere)
    if ask.one_clique:
        anywhere = sum(room.servers for room in rooms if room.clique)
    return Verdict(model, anywhere, together, reason)


def _how_many(stock: Stock, ask: Ask, host: Host) -> int:
    groups = min(host.gpus[gpus.resource_class].how_many(gpus.amount) for gpus in ask.gpus)
    if not groups or host.id in stock.down:
        return 0
    if not ask.required <= host.traits or ask.forbidden & host.traits:
        return 0
    # Nova falls back to VCPU on a host without a dedicated CPU set.
    pinned = ask.pinned_resources if "PCPU" in host.spare else None
    resources = {**(pinned or ask.resources), **ask.other_devices}
    big_enough = stock.big_enough(resources)
    if big_enough is not None and host.id not in big_enough:
        return 0
    if "DISK_GB" not in host.spare:  # Its disk is a provider that it shares with others.
        resources.pop("DISK_GB", None)
    return min(groups, _times(resources, host.spare))


def _times(asked: Mapping[str, int], spare: Mapping[str, int]) -> int:
    times = (spare.get(name, 0) // amount for name, amount in asked.items() if amount > 0)
    return min(times, default=sys.maxsize)


def _clique(host: Host) -> str | None:
    cliques = {pool.clique for pool in host.gpus.values()}
    return cliques.pop() if len(cliques) == 1 else None


def most_groups(pool: hosts.HostGpus, amount: int) -> int:
    """Where groups overlap, a filter can steer the scheduler to more than ``how_many``."""
    if amount == 1:
        return choice.size(pool.free)
    whole = [s for s in pool.layout.sets if choice.size(s) == amount and s & pool.free == s]
    counted, usable = 0, 0
    for free in [*whole, *(mesh & pool.free for mesh in pool.layout.meshes)]:
        if choice.size(free) >= amount:
            counted += choice.size(free) // amount
            usable |= free
    return min(counted, choice.size(usable) // amount)
