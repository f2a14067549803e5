"""What one host has to give."""

from __future__ import annotations

import collections
import dataclasses
import time
from functools import cached_property
from typing import AbstractSet, Any, Callable, Collection, Iterable, Mapping, NamedTuple, Sequence

from nvlink_sched.model import holds, hosts, providers, slices, traits
from nvlink_sched.model.providers import Device


class Bounds(NamedTuple):
    """The amounts of one resource that a single server can be given."""

    least: int
    most: int
    step: int


@dataclasses.dataclass(frozen=True, eq=False)
class Stock:
    """A caller leaves out what it does not know, or what Placement has already checked."""

    id: str
    """The UUID of the host's root provider."""
    devices: Mapping[str, tuple[Device, ...]]
    """By resource class, taken ones too, each class as ``in_order`` returns it."""
    spare: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Of resources other than PCI devices. Negative where the host is overcommitted."""
    traits: frozenset[str] = frozenset()
    state: str = "up"
    """Or ``down`` or ``disabled``."""
    bounds: Mapping[str, Bounds] = dataclasses.field(default_factory=dict)
    aggregates: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    """The metadata of each aggregate that it is in, by name."""
    held: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """The free units that ``devices`` shows as taken because of a hold, by the hold's key."""
    hold_by_key: Mapping[str, holds.Hold] = dataclasses.field(default_factory=dict)
    """The holds on free units, those that have been opened too."""

    def wiring(self, resource_class: str) -> hosts.Wiring:
        return hosts.wiring(tuple(gpu.traits for gpu in self.devices.get(resource_class, ())))

    def pool(self, resource_class: str) -> hosts.HostGpus:
        """The GPUs of one class, with their groups."""
        if resource_class not in self._pools:
            self._pools[resource_class] = providers.host_gpus(self.devices.get(resource_class, ()))
        return self._pools[resource_class]

    @cached_property
    def _pools(self) -> dict[str, hosts.HostGpus]:
        return {}

    @cached_property
    def anonymous(self) -> Mapping[str, tuple[Device, ...]]:
        """``devices`` without their UUIDs: equal for equal hosts in an equal state."""
        return {
            name: tuple(Device("", *device[1:]) for device in members)
            for name, members in self.devices.items()
        }

    def closed(self, on_devices: Mapping[str, Sequence[holds.Hold]]) -> Stock:
        """With its held devices out of everybody's reach."""
        if not on_devices:
            return self
        held: dict[str, tuple[str, ...]] = {}
        hold_by_key = {}
        for device in (each for members in self.devices.values() for each in members):
            own = on_devices.get(device.id, ())
            if not slices.on_its_gpu(device.traits):
                own = [*own[:1]] * device.spare
            for hold in own[: device.spare]:
                held[hold.key] = (*held.get(hold.key, ()), device.id)
                hold_by_key[hold.key] = hold
        units = [unit for of_key in held.values() for unit in of_key]
        return dataclasses.replace(self.taken(units, {}), held=held, hold_by_key=hold_by_key)

    def opened_for_move(self, server_tags: Iterable[str]) -> Stock:
        """As the move of a server with some tags sees it."""
        return self.opened(holds.keys_for_move(server_tags, self.hold_by_key.values()))

    def opened(self, keys: Collection[str], only_held: bool = False) -> Stock:
        """As a request with some keys sees it.

        :param only_held: of the devices that are handed out whole, it may take no others.
        """
        units = [unit for key in keys for unit in self.held.get(key, ())]
        stock = self
        if units:
            still_held = {key: of_key for key, of_key in self.held.items() if key not in keys}
            stock = dataclasses.replace(self.released(units, {}), held=still_held)
        if only_held:
            devices = (each for members in self.devices.values() for each in members)
            unheld = [each.id for each in devices for _ in range(providers.free_units(each))]
            stock = stock.taken(unheld, {})
        return stock

    def taken(self, units: Iterable[str], resources: Mapping[str, int]) -> Stock:
        """:param units: a provider's UUID for each device, so twice for two of its functions."""
        return self._changed(units, resources, -1)

    def released(self, units: Iterable[str], resources: Mapping[str, int]) -> Stock:
        return self._changed(units, resources, +1)

    def _changed(self, units: Iterable[str], resources: Mapping[str, int], sign: int) -> Stock:
        counts = collections.Counter(units)
        devices = {
            name: tuple(
                device._replace(spare=device.spare + sign * counts[device.id])
                if device.id in counts
                else device
                for device in members
            )
            for name, members in self.devices.items()
        }
        spare = {name: left + sign * resources.get(name, 0) for name, left in self.spare.items()}
        return dataclasses.replace(self, devices=devices, spare=spare)


def in_order(
    devices: Iterable[Device], out_of_service: AbstractSet[str] = frozenset()
) -> tuple[Device, ...]:
    """One class's devices, in an order that is the same on equal hosts.

    :param out_of_service: the UUIDs of providers that have nothing to give, such as cordoned ones.
    """
    ordered = sorted(devices, key=lambda device: (hosts.order(device.traits), device.id))
    return tuple(each._replace(spare=0) if each.id in out_of_service else each for each in ordered)


def of_summaries(
    summaries: providers.Summaries,
    classes: Collection[str],
    list_tree: Callable[[str], Iterable[Mapping[str, Any]]],
    get: Callable[[str], Any],
) -> dict[str, Stock]:
    """The hosts in a Placement answer that have some PCI device of these classes, by UUID.

    Held devices are closed.

    :param list_tree: gives the providers under a root. Summaries carry no names, so it is called
        for each host with a cordon.
    :param get: reads a path of Placement's API. It is called for each GPU on which a reservation's
        job has a slice.
    """

    def list_consumers(provider: str) -> Iterable[str]:
        return list(get(f"/resource_providers/{provider}/allocations")["allocations"])

    trees: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for uuid, summary in summaries.items():
        trees[summary["root_provider_uuid"]][uuid] = summary

    found, now = {}, time.time()
    for root, tree in trees.items():
        members = {name: providers.devices(tree, name).get(root) for name in classes}
        if not any(members.values()):
            continue
        root_traits = providers.shared_traits(frozenset(tree[root]["traits"]))
        cordoned: AbstractSet[str] = frozenset()
        if addresses := traits.cordoned(root_traits):
            cordoned = providers.cordoned_ids(root_traits, list_tree(root)).union(
                uuid
                for uuid, summary in tree.items()
                if slices.gpu_address(frozenset(summary["traits"])) in addresses
            )
        devices = {name: in_order(each, cordoned) for name, each in members.items() if each}
        stock = Stock(root, devices, _spare(tree, classes), root_traits)
        found[root] = stock.closed(holds.on_providers(root_traits, tree, now, list_consumers))
    return found


def _spare(tree: providers.Summaries, leave_out: Collection[str]) -> dict[str, int]:
    spare: dict[str, int] = {}
    for summary in tree.values():
        for name, held in summary["resources"].items():
            if name not in leave_out:
                spare[name] = spare.get(name, 0) + max(0, held["capacity"] - held["used"])
    return spare
