"""How many more servers would launch, and how many free GPUs none of them would get."""

from __future__ import annotations

import collections
from typing import Collection, Iterable, NamedTuple, Sequence

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import facts, fit, slices, traits
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory

GPU_STATES = ("free", "used", "cordoned", "reserved", "offline", "held", "missing")
"""``offline`` is a GPU of a host that is down, or an idle GPU of a host that is disabled."""


class FlavorRow(NamedTuple):
    place: str
    """The zone, clique or host; empty for the whole cloud."""
    flavor: str
    model: str
    gpus: int
    launchable: int
    in_one_clique: int | None
    """The largest job that fits, for a flavor with ``nvlink:clique=same``."""
    free_gpus: int
    """On the hosts that are open to this flavor. For a slice's flavor, these are slices."""
    stranded_gpus: int
    """The GPUs still free after every server of this flavor that fits has launched."""


class ModelRow(NamedTuple):
    model: str
    vendor: str | None
    architecture: str | None
    gpu_memory_mib: int | None
    gpus: int
    free: int
    used: int
    cordoned: int
    reserved: int
    offline: int
    stranded: int
    """Free GPUs that the flavor best suited to their host would not get."""
    held: int = 0
    """Idle, and kept for a job, a reservation or a defrag."""
    missing: int = 0
    slice_of: str | None = None
    """The model of their GPUs, in a row that counts slices."""


def matching_classes(fleet: Fleet, wanted: facts.Filter) -> set[str]:
    """The resource classes of the GPU models that a filter accepts."""
    wanted = wanted.among(set(fleet.demands.models.values()))
    return {name for name in fleet.demands.models if wanted.accepts(_facts(fleet, name))}


def _facts(fleet: Fleet, resource_class: str) -> facts.Facts:
    own = {gpu.traits for _, gpu in fleet.gpus.values() if gpu.resource_class == resource_class}
    marked = [each for each in own if traits.MANAGED in each]
    return facts.of_traits(fleet.demands.models[resource_class], marked or own)


def _place(inventory: HostInventory, demand: Demand, by: str) -> str:
    if by == "clique":
        return fit.clique(demand, inventory) or ""
    return {"zone": inventory.zone, "host": inventory.name}.get(by, "")


def by_flavor(
    fleet: Fleet,
    by: str = "flavor",
    flavors: Sequence[Flavor] | None = None,
    project_id: str | None = None,
) -> list[FlavorRow]:
    """How many more servers of each flavor would launch.

    Each row stands alone: what launches of one flavor takes room from the others.

    :param by: ``flavor``, ``zone``, ``clique`` or ``host``.
    :param project_id: leave out the flavors that it may not use, and stop at its GPU limits.
    """
    rows = []
    for flavor in fleet.flavors if flavors is None else flavors:
        if project_id and not (flavor.public or project_id in flavor.projects):
            continue
        demand = fleet.demands.of(flavor)
        places: dict[str, list[HostInventory]] = {
            _place(inventory, demand, by): []
            for inventory in fleet.inventories.values()
            if fit.has_model(demand, inventory)
        }
        for inventory in fleet.open_to(demand):
            places[_place(inventory, demand, by)].append(inventory)
        allowed = fleet.allowance(project_id, demand) if project_id else None
        for place, inventories in (places or {"": []}).items():
            counts = cliques(inventories, demand)
            servers, largest = sum(counts.values()), max(counts.values(), default=0)
            free = sum(fit.free_gpus(demand, inventory) for inventory in inventories)
            most = servers if allowed is None else min(servers, allowed)
            rows.append(
                FlavorRow(
                    place=place,
                    flavor=flavor.name,
                    model=fleet.model(demand),
                    gpus=demand.size,
                    launchable=most,
                    in_one_clique=min(largest, most) if demand.one_clique else None,
                    free_gpus=free,
                    stranded_gpus=free - servers * demand.size,
                )
            )
    return sorted(rows, key=lambda row: row.place)


def cliques(inventories: Iterable[HostInventory], demand: Demand) -> dict[str | None, int]:
    """How many servers fit in each clique, or under None where the flavor does not care."""
    counts: dict[str | None, int] = collections.Counter()
    for inventory in inventories:
        clique = fit.clique(demand, inventory) if demand.one_clique else None
        counts[clique] += fit.count(demand, inventory)
    return counts


def by_model(fleet: Fleet, classes: Collection[str] | None = None) -> list[ModelRow]:
    """The GPUs of each model, by state."""
    reach: dict[tuple[str, str], int] = collections.Counter()
    for demand in {fleet.demands.of(flavor) for flavor in fleet.flavors}:
        for inventory in fleet.open_to(demand):
            servers = fit.count(demand, inventory)
            for name, count in demand.gpus.items():
                reach[inventory.id, name] = max(reach[inventory.id, name], servers * count)

    rows = []
    for name in sorted(fleet.demands.models if classes is None else classes):
        own = [each for each in fleet.gpus.values() if each[1].resource_class == name]
        states = collections.Counter(host.inventory.device_state(gpu.id) for host, gpu in own)
        states["missing"] += sum(
            slot.absent for _, slot in fleet.incomplete if slot.resource_class == name
        )
        reached = sum(count for (_, of), count in reach.items() if of == name)
        known = _facts(fleet, name)
        rows.append(
            ModelRow(
                model=known.model,
                vendor=known.vendor,
                architecture=known.architecture,
                gpu_memory_mib=known.memory_mib,
                gpus=sum(states.values()),
                stranded=states["free"] - reached,
                slice_of=slices.gpu_model(own[0][1].model) if own[0][1].is_slice else None,
                free=states["free"],
                used=states["used"],
                cordoned=states["cordoned"],
                reserved=states["reserved"],
                offline=states["offline"],
                held=states["held"],
                missing=states["missing"],
            )
        )
    return rows


def caveats(fleet: Fleet, flavors: Iterable[Flavor]) -> list[str]:
    """What these flavors ask for beyond what was counted."""
    affected: dict[str, list[str]] = {}
    for flavor in flavors:
        for what in fleet.demands.of(flavor).unforeseen:
            affected.setdefault(what, []).append(flavor.name)
    return [
        f"Not checked for {', '.join(names)}: {what}. Fewer may launch."
        for what, names in affected.items()
    ]
