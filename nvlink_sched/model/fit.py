"""The one answer to "does this server fit on this host, and if not, why".

A ``Demand`` and a ``HostInventory`` go in. Choices, a count or an obstacle come out. The scheduler,
the middleware and the tool each build those two from what they can see, and decide nothing
themselves. ``verdict`` sums the answers of many hosts up for a tenant.
"""

from __future__ import annotations

import dataclasses
import enum
import sys
from typing import Hashable, Iterable, Mapping, NamedTuple

from nvlink_sched.model import choice, providers, selection, traits, windows
from nvlink_sched.model.demand import Demand, DeviceNeed
from nvlink_sched.model.inventory import HostInventory, Occupant

MAX_CHOICES = 256
"""The most choices that are listed for one host. NUMA nodes and NICs make a few dozen."""

_UNITS = {
    "VCPU": "vCPUs",
    "PCPU": "dedicated CPUs",
    "MEMORY_MB": "MiB of RAM",
    "DISK_GB": "GiB of disk",
}


class Cause(enum.Enum):
    NO_MODEL = "no-model"
    OUT_OF_SERVICE = "out-of-service"
    NO_CLIQUE = "no-clique"
    SET_ASIDE = "set-aside"
    TRAIT = "trait"
    AGGREGATE = "aggregate"
    TOO_SMALL = "too-small"
    MIXED = "mixed"
    NO_GROUP = "no-group"
    NO_DEVICE = "no-device"
    OFF_RAIL = "off-rail"
    SHORT = "short"
    # Only the scheduler can find these.
    TRACKER_LAGS = "tracker-lags"
    UNSAFE_MOVE = "unsafe-move"
    BARRED = "barred"


class Obstacle(NamedTuple):
    cause: Cause
    text: str
    """For an operator. The text continues a sentence that starts with the host's name."""


_MIXED = Obstacle(Cause.MIXED, "gives a slice only to a server that has no other GPU")


class Choice(NamedTuple):
    """One way to give a server its devices."""

    groups_lost: choice.GroupsLost
    providers: tuple[tuple[str, ...], ...]
    """For each of the demand's ``devices``, the provider of each unit, request by request."""
    kind: Hashable
    """Equal for choices that Nova's filters cannot tell apart."""
    slack: int = 0
    extra_nodes: int = 0

    @property
    def units(self) -> list[str]:
        return [provider for of_need in self.providers for provider in of_need]


class Rank(NamedTuple):
    """Orders the hosts that fit, lowest first. See ``selection.Cost``; then the fullest wins."""

    maintenance: int = 0
    """0 for a host without a window. Otherwise, the sooner its window starts, the higher."""
    groups_lost: choice.GroupsLost = ()
    slack: int = 0
    extra_nodes: int = 0
    free_gpus: int = 0


def choices(demand: Demand, inventory: HostInventory, limit: int = MAX_CHOICES) -> list[Choice]:
    """The best free devices of each kind that Nova's filters can tell apart, best first.

    Those filters test every candidate, and see only a device's NUMA node and tags. Two choices
    that agree in both get the same verdict, so offering the second would only cost time.
    """
    members = [inventory.devices.get(need.resource_class, ()) for need in demand.devices]
    found = selection.selections(
        demand.devices, _devices_by_need(demand, inventory), demand.isolate, limit
    )
    return [
        Choice(
            providers=tuple(
                tuple(own[at].id for at in taken) for own, taken in zip(members, each.positions)
            ),
            kind=each.kind,
            **each.cost._asdict(),
        )
        for each in found
    ]


def best(demand: Demand, inventory: HostInventory) -> Choice | None:
    return next(iter(choices(demand, inventory, limit=1)), None)


def rank(demand: Demand, inventory: HostInventory, chosen: Choice) -> Rank:
    return Rank(
        maintenance=windows.LATEST + 1 - inventory.windows[0].start if inventory.windows else 0,
        groups_lost=chosen.groups_lost,
        slack=chosen.slack,
        extra_nodes=chosen.extra_nodes,
        free_gpus=free_gpus(demand, inventory),
    )


def best_rank(demand: Demand, inventory: HostInventory) -> Rank:
    """The rank of a host that has a choice."""
    chosen = best(demand, inventory)
    assert chosen is not None
    return rank(demand, inventory, chosen)


def take(demand: Demand, inventory: HostInventory, chosen: Choice) -> HostInventory:
    return inventory.with_taken(chosen.units, charged(demand, inventory))


def place(
    demand: Demand,
    inventory: HostInventory,
    occupant_id: str = "",
    server_tags: Iterable[str] = (),
    is_running: bool = True,
) -> HostInventory:
    """The host after the scheduler's choice for a server that fits, which is its last occupant.

    :param server_tags: of a server that is moved. They can open a reservation to it.
    """
    opened = inventory.opened_for_move(server_tags)
    chosen = best(demand, opened)
    assert chosen is not None
    models = len(demand.gpu_needs)
    other_needs = {need.resource_class: need.amount for need in demand.devices[models:]}
    new = Occupant(
        id=occupant_id,
        gpus=frozenset().union(*chosen.providers[:models]),
        resources={**charged(demand, inventory), **other_needs},
        other_devices=tuple(unit for of_need in chosen.providers[models:] for unit in of_need),
        is_running=is_running,
    )
    left = dataclasses.replace(take(demand, opened, chosen), occupants=(*inventory.occupants, new))
    return left if opened is inventory else left.with_holds_closed()


def count(demand: Demand, inventory: HostInventory) -> int:
    """How many such servers land one after another, on a host that has no ``barrier``."""
    by_devices = selection.how_many(
        demand.devices, _devices_by_need(demand, inventory), demand.isolate
    )
    return min(by_devices, times(charged(demand, inventory), inventory.spare))


def times(asked: Mapping[str, int], spare: Mapping[str, int]) -> int:
    """How many times the amounts asked for fit into the spare amounts."""
    counts = (spare.get(name, 0) // amount for name, amount in asked.items() if amount > 0)
    return max(0, min(counts, default=sys.maxsize))


def charged(demand: Demand, inventory: HostInventory) -> Mapping[str, int]:
    """What one server takes of this host, other than PCI devices."""
    asked = demand.host_resources
    if demand.unpinned is not None and "PCPU" not in inventory.spare:
        asked = demand.unpinned
    if "DISK_GB" in inventory.spare:
        return asked
    # A host without a disk of its own uses a provider that it shares with others.
    return {name: amount for name, amount in asked.items() if name != "DISK_GB"}


def shortfall(demand: Demand, inventory: HostInventory) -> dict[str, int]:
    """How much is missing of each resource other than GPUs."""
    lacks = {
        name: n - inventory.spare.get(name, 0) for name, n in charged(demand, inventory).items()
    }
    for need in demand.devices[len(demand.gpu_needs) :]:
        lacks[need.resource_class] = need.amount - _spare_units(need, inventory)
    return {name: amount for name, amount in lacks.items() if amount > 0}


def free_gpus(demand: Demand, inventory: HostInventory) -> int:
    """GPUs or slices of the demand's models, whether or not they are in a free group."""
    members = (gpu for name in demand.gpus for gpu in inventory.devices.get(name, ()))
    return sum(gpu.free_gpus for gpu in members)


def free_sizes(need: DeviceNeed, inventory: HostInventory) -> frozenset[int]:
    """The sizes of the free groups among the GPUs that a need accepts."""
    return choice.sizes(
        *selection.usable_gpus(need, inventory.devices.get(need.resource_class, ()))
    )


def clique(demand: Demand, inventory: HostInventory) -> str | None:
    cliques = {inventory.groups(name).clique for name in demand.gpus}
    return cliques.pop() if len(cliques) == 1 else None


def pins_moves(demand: Demand, inventory: HostInventory) -> bool:
    """Whether nova-compute there gives a moved server the devices that it was allocated."""
    return all(inventory.groups(name).pins_moves for name in demand.gpus)


def is_tied(need: DeviceNeed, inventory: HostInventory) -> bool:
    """Whether it matters which of a need's devices a server gets on this host."""
    members = inventory.devices.get(need.resource_class, ())
    return need.is_gpu or any(traits.tie(device.traits) for device in members)


def fits(demand: Demand, inventory: HostInventory) -> bool:
    """Whether one such server lands on a host that has no ``barrier``."""
    return (
        best(demand, inventory) is not None
        and times(charged(demand, inventory), inventory.spare) > 0
    )


def admits_move(demand: Demand, inventory: HostInventory) -> bool:
    """Whether a server fits, and is sure to get its allocated devices when it moves here.

    Without our compute part, nova-compute takes any free devices, so it must have no others.
    """
    return fits(demand, inventory) and (
        pins_moves(demand, inventory)
        or all(
            sum(device.spare for device in inventory.devices.get(need.resource_class, ()))
            == need.amount
            for need in demand.devices
            if is_tied(need, inventory)
        )
    )


def has_model(demand: Demand, inventory: HostInventory) -> bool:
    return all(name in inventory.devices for name in demand.gpus)


def mixes_slices(demand: Demand, inventory: HostInventory) -> bool:
    return selection.mixes_slices([inventory.devices.get(name, ()) for name in demand.gpus])


def barrier(demand: Demand, inventory: HostInventory) -> Obstacle | None:
    """Why the host would not take such a server even if it were empty."""
    if not has_model(demand, inventory):
        return Obstacle(Cause.NO_MODEL, "has no GPUs of this model")
    if mixes_slices(demand, inventory):
        return _MIXED
    if inventory.state != "up":
        state = "in maintenance" if inventory.state == "maintenance" else inventory.state
        return Obstacle(Cause.OUT_OF_SERVICE, f"is {state}")
    if demand.one_clique and clique(demand, inventory) is None:
        return Obstacle(Cause.NO_CLIQUE, "is in no clique")
    if found := set_aside(demand, inventory):
        return found
    if lacking := demand.required - inventory.traits - {traits.INTERLOCK}:
        return Obstacle(Cause.TRAIT, f"lacks the trait {min(lacking)}")
    if forbidden := demand.forbidden & inventory.traits:
        return Obstacle(Cause.TRAIT, f"has the forbidden trait {min(forbidden)}")
    for key, value in demand.aggregate_specs.items():
        listed = ",".join(metadata.get(key, "") for metadata in inventory.aggregates.values())
        if value not in map(str.strip, listed.split(",")):
            return Obstacle(Cause.AGGREGATE, f"is in no aggregate with {key}={value}")
    return _too_small(demand, inventory)


def set_aside(demand: Demand, inventory: HostInventory) -> Obstacle | None:
    """Nova keeps a request off an isolated aggregate unless it requires the aggregate's traits."""
    required = demand.required | demand.alias_traits
    for name, metadata in inventory.aggregates.items():
        for key, value in metadata.items():
            prefix, _, trait = key.partition(":")
            if (prefix, value) == ("trait", "required") and trait not in required:
                text = f"is set aside by aggregate {name}, which asks for {trait}"
                return Obstacle(Cause.SET_ASIDE, text)
    return None


def _too_small(demand: Demand, inventory: HostInventory) -> Obstacle | None:
    for need in demand.devices:
        if need.resource_class not in inventory.devices:
            return Obstacle(Cause.TOO_SMALL, f"has no {need.resource_class}")
    for name, amount in charged(demand, inventory).items():
        bounds, unit = inventory.bounds.get(name), _UNITS.get(name, name)
        if name not in inventory.spare:
            return Obstacle(Cause.TOO_SMALL, f"has no {unit}")
        if bounds and amount > bounds.most:
            text = f"can give a server at most {bounds.most} {unit}, not {amount}"
            return Obstacle(Cause.TOO_SMALL, text)
        if bounds and (amount < bounds.least or amount % max(bounds.step, 1)):
            return Obstacle(Cause.TOO_SMALL, f"does not hand out {unit} in this amount")
    return None


def shortage(demand: Demand, inventory: HostInventory) -> Obstacle | None:
    """Why a host without a ``barrier`` cannot take such a server now."""
    if found := device_shortage(demand, inventory):
        return found
    for name, amount in shortfall(demand, inventory).items():
        return Obstacle(Cause.SHORT, f"is short of {amount} {_UNITS.get(name, name)}")
    return None


def device_shortage(demand: Demand, inventory: HostInventory) -> Obstacle | None:
    """Why there is no choice of devices."""
    if best(demand, inventory) is not None:
        return None
    if mixes_slices(demand, inventory):
        return _MIXED
    for need in demand.gpu_needs:
        if best(Demand.of([need]), inventory) is None:
            return Obstacle(Cause.NO_GROUP, _why_no_group(need, inventory))
    for need in demand.devices[len(demand.gpu_needs) :]:
        missing = need.amount - _spare_units(need, inventory)
        if missing > 0 and not is_tied(need, inventory):
            return Obstacle(Cause.NO_DEVICE, f"is short of {missing} {need.resource_class}")
    tied = [need for need in demand.devices if not need.is_gpu and is_tied(need, inventory)]
    if not tied:
        return Obstacle(Cause.NO_DEVICE, "has too few free devices that the aliases can take")
    wanted = " and ".join(f"{need.amount} free {need.alias}" for need in tied)
    return Obstacle(Cause.OFF_RAIL, f"has no free group of GPUs with {wanted} beside them")


def _why_no_group(need: DeviceNeed, inventory: HostInventory) -> str:
    members = inventory.devices.get(need.resource_class, ())
    group_masks, usable = selection.usable_gpus(need, members)
    free = choice.size(usable)
    if providers.are_slices(members):
        return "has no free slice" if need.amount == 1 else "gives a server only one slice"
    if any(gpu.capacity > 1 for gpu in members) and not free:
        return "offers these GPUs as pools of virtual functions, which are placed only as slices"
    if need.amount not in choice.sizes(group_masks, (1 << len(members)) - 1):
        return f"has no NVLink group of {need.amount}"
    if need.amount in inventory.groups(need.resource_class).sizes(inventory.free_gpu_ids):
        return f"has no free group of {need.amount} with the traits of the alias {need.alias}"
    if not free:
        return "has no free GPU"
    if free < need.amount:
        return f"has only {free} free GPU{'' if free == 1 else 's'}"
    return f"has {free} free GPUs, but no free group of {need.amount}"


def _spare_units(need: DeviceNeed, inventory: HostInventory) -> int:
    members = inventory.devices.get(need.resource_class, ())
    return sum(device.spare for device in members if any(need.accepts(device.traits)))


def _devices_by_need(demand: Demand, inventory: HostInventory) -> selection.DevicesByNeed:
    return tuple(inventory.anonymous.get(need.resource_class, ()) for need in demand.devices)
