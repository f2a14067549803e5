"""The fit engine's answers for many hosts, summed up: how many servers fit, or why too few do."""

from __future__ import annotations

import dataclasses
import sys
from typing import Iterable, NamedTuple, Sequence

from nvlink_sched.model import (
    choice,
    fit,
    holds,
    jobs,
    providers,
    refusals,
    selection,
    slices,
    traits,
)
from nvlink_sched.model.demand import Demand, DeviceNeed
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.refusals import Code, Refusal

_LACK_OF_GPUS = (Code.NO_GROUP, Code.OFF_RAIL, Code.TOO_MANY, Code.NO_CLIQUE)


class Verdict(NamedTuple):
    model: str
    servers: int
    """How many fit, if nothing else is launched."""
    servers_in_one_clique: int
    refusal: Refusal | None
    """Why the servers asked about do not fit."""


def judge(demand: Demand, inventories: Sequence[HostInventory], servers: int = 1) -> Verdict:
    """:param inventories: the enabled hosts that the request may go to, those that are down too."""
    anywhere = dataclasses.replace(demand, one_clique=False)
    counts = [
        jobs.HostCount(inventory.id, fit.clique(demand, inventory), fit.count(demand, inventory))
        for inventory in inventories
        if fit.barrier(anywhere, inventory) is None
    ]
    in_all, together = total(counts, one_clique=False), total(counts, one_clique=True)
    rule = jobs.CliqueRule() if demand.one_clique else None
    most = together if demand.one_clique else in_all
    found = None
    if most < servers:
        found = refusal(demand, inventories, servers, most if in_all else None, rule)
    if demand.one_clique:
        in_all = sum(each.servers for each in counts if each.clique)
    return Verdict(model_name(demand.gpu_needs[0], inventories), in_all, together, found)


def total(counts: Iterable[jobs.HostCount], one_clique: bool) -> int:
    return jobs.plan(counts, sys.maxsize, jobs.CliqueRule() if one_clique else None, False).fit


def refusal(
    demand: Demand,
    inventories: Sequence[HostInventory],
    servers: int,
    most: int | None,
    rule: jobs.CliqueRule | None,
    causes: Iterable[fit.Cause] = (),
) -> Refusal:
    """What to tell the tenant of a request that does not fit. The most basic cause comes first.

    :param most: how many of the servers fit; None where no host could take even one.
    :param causes: why the scheduler dropped hosts.
    """
    found = _shortage(demand, inventories, servers, most, rule, causes)
    kinds = _holds_in_the_way(demand, inventories, servers) if found.code in _LACK_OF_GPUS else None
    if not kinds:
        return found
    is_reserved = not kinds <= {holds.Kind.WAITING, holds.Kind.STARTING}
    return found._replace(message=refusals.because_of_holds(found.message, is_reserved))


def _holds_in_the_way(
    demand: Demand, inventories: Sequence[HostInventory], servers: int
) -> set[holds.Kind]:
    """The kinds of the holds that close GPUs to a request which would fit without any hold."""
    if not any(inventory.closed_units for inventory in inventories):
        return set()
    kinds: set[holds.Kind] = set()
    counts = []
    for inventory in (each for each in inventories if fit.barrier(demand, each) is None):
        count = fit.count(demand, inventory.opened(inventory.closed_units))
        counts.append(jobs.HostCount(inventory.id, fit.clique(demand, inventory), count))
        if inventory.closed_units and count > fit.count(demand, inventory):
            kinds.update(inventory.hold_by_key[key].kind for key in inventory.closed_units)
    return kinds if total(counts, demand.one_clique) >= servers else set()


def _shortage(
    demand: Demand,
    inventories: Sequence[HostInventory],
    servers: int,
    most: int | None,
    rule: jobs.CliqueRule | None,
    causes: Iterable[fit.Cause],
) -> Refusal:
    has_slice = any(slices.name_of(model_name(need, inventories)) for need in demand.gpu_needs)
    if has_slice and demand.size > 1:
        return Refusal(Code.MISCONFIGURED, refusals.ONE_SLICE)
    for need in reversed(demand.gpu_needs):
        model = model_name(need, inventories)
        sizes = frozenset().union(*(fit.free_sizes(need, inventory) for inventory in inventories))
        if need.amount not in sizes:
            return Refusal(Code.NO_GROUP, refusals.no_group(model, need.amount, sizes))

    if most is None:
        lacking = {
            obstacle and obstacle.cause
            for obstacle in (fit.device_shortage(demand, inventory) for inventory in inventories)
        }
        if fit.Cause.OFF_RAIL in lacking and None not in lacking:
            return Refusal(Code.OFF_RAIL, refusals.off_rail(model, need.amount))
        if fit.Cause.BARRED in causes:
            return Refusal(Code.BARRED, refusals.barred(model, need.amount))
        if fit.Cause.UNSAFE_MOVE in causes:
            return Refusal(Code.UNSAFE_MOVE, refusals.unsafe_move(model, need.amount))
        if fit.Cause.TRACKER_LAGS in causes:
            return Refusal(Code.LAGGING, refusals.LAGGING)
        return Refusal(Code.NO_ROOM, refusals.no_room(model, need.amount))
    if rule is None:
        return Refusal(Code.TOO_MANY, refusals.too_many(model, need.amount, servers, most))
    if rule.occupied:
        return Refusal(Code.CLIQUE_FULL, refusals.clique_full(model, need.amount, servers, most))
    job_size = max(servers, rule.job_size)
    return Refusal(Code.NO_CLIQUE, refusals.no_clique(model, need.amount, job_size, most))


def model_name(need: DeviceNeed, inventories: Iterable[HostInventory]) -> str:
    """What the GPUs' traits call them, or else the alias."""
    gpus = (
        gpu
        for inventory in inventories
        for gpu in inventory.devices.get(need.resource_class, ())[:1]
    )
    names = (name for gpu in gpus for name in traits.facts(traits.MODEL, gpu.traits))
    return next(names, need.alias)


def ceiling(demand: Demand, inventory: HostInventory) -> int:
    """An upper bound on the servers that fit on a host. A refusal can safely rest on it.

    It leaves out all that the image, a volume or a heartbeat could change: an image can turn
    shared CPUs into dedicated ones, a volume replaces the disk, and a host can come back up.
    """
    # Another provider, such as a shared disk, could have any other trait.
    capabilities = {trait for trait in demand.required if trait.startswith("COMPUTE_")}
    if not capabilities <= inventory.traits or fit.best(demand, inventory) is None:
        return 0
    asked, spare = (
        {
            "cpus": amounts.get("VCPU", 0) + amounts.get("PCPU", 0),
            "memory": amounts.get("MEMORY_MB", 0),
        }
        for amounts in (demand.unpinned or demand.host_resources, inventory.spare)
    )
    return min(
        fit.times(asked, spare), *(_most_groups(need, inventory) for need in demand.gpu_needs)
    )


def _most_groups(need: DeviceNeed, inventory: HostInventory) -> int:
    members = inventory.devices[need.resource_class]
    if providers.are_slices(members):
        return sum(each.free_gpus for each in members)
    return choice.most_groups(*selection.usable_gpus(need, members), need.amount)
