"""The one model of a host: which of its devices are free, held, cordoned, missing or offline.

The scheduler and the middleware build it from Placement's answer, in ``summaries``. The tool and
the queue build it from a snapshot. A caller leaves out the fields that it does not know.
"""

from __future__ import annotations

import collections
import dataclasses
from functools import cached_property
from typing import Any, Callable, Collection, Iterable, Mapping, NamedTuple, Sequence

from nvlink_sched.model import gpu_groups, holds, roster, slices, traits, windows
from nvlink_sched.model.gpu_groups import GpuGroups
from nvlink_sched.model.holds import Hold
from nvlink_sched.model.providers import Provider
from nvlink_sched.model.windows import Window


class Bounds(NamedTuple):
    """The amounts of one resource that a single server can be given."""

    least: int
    most: int
    step: int


class Occupant(NamedTuple):
    """What one server, migration or leaked allocation takes of a host."""

    id: str
    gpus: frozenset[str]
    resources: Mapping[str, int]
    """Everything but the GPUs, by resource class."""
    other_devices: tuple[str, ...] = ()
    """The provider of each PCI device that is not a GPU."""
    is_running: bool = True


class MissingGpu(NamedTuple):
    """A GPU that has vanished from Placement. Without a roster, its place is unknown."""

    number: int | None
    address: str | None
    resource_class: str
    model: str
    cut_into: int = 0
    """How many slices it should have."""


@dataclasses.dataclass(frozen=True, eq=False)
class HostInventory:
    id: str
    """The UUID of the host's root provider."""
    devices: Mapping[str, tuple[Provider, ...]]
    """By resource class, the used ones too. Equal hosts list them in the same order."""
    spare: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Of resources other than PCI devices. Negative where the host is overcommitted."""
    traits: frozenset[str] = frozenset()
    state: str = "up"
    """``up``, ``down``, ``disabled``, or ``maintenance`` where a window has disabled it."""
    name: str = ""
    zone: str = ""
    addresses: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """PCI addresses by device id."""
    bounds: Mapping[str, Bounds] = dataclasses.field(default_factory=dict)
    aggregates: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    """The metadata of each aggregate that the host is in, by name."""
    occupants: tuple[Occupant, ...] = ()
    holds: Mapping[str, Sequence[Hold]] = dataclasses.field(default_factory=dict)
    """By device id, a hold for each held unit, whether that is idle or still in use."""
    closed_units: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """By the key of a hold, the idle units that this hold keeps from the request."""
    hold_by_key: Mapping[str, Hold] = dataclasses.field(default_factory=dict)
    """The holds on idle units, also those that have been opened to the request."""

    @classmethod
    def build(
        cls,
        host_id: str,
        devices: Mapping[str, Iterable[Provider]],
        *,
        root_traits: frozenset[str] = frozenset(),
        addresses: Mapping[str, str] | None = None,
        is_up: bool = True,
        is_enabled: bool = True,
        **fields: Any,
    ) -> HostInventory:
        """Apply a host's cordons, holds and service state to what Placement counts."""
        cordoned, addresses = traits.cordoned(root_traits), addresses or {}

        def in_order(members: Iterable[Provider]) -> tuple[Provider, ...]:
            return tuple(
                each._replace(is_cordoned=True) if addresses.get(each.id) in cordoned else each
                for each in sorted(members, key=lambda p: (gpu_groups.order(p.traits), p.id))
            )

        state = "up" if is_up else "down"
        if is_up and (not is_enabled or traits.DISABLED in root_traits):
            has_begun = any(each.has_begun for each in windows.of_host(root_traits))
            state = "maintenance" if has_begun else "disabled"
        return cls(
            id=host_id,
            devices={name: in_order(members) for name, members in devices.items()},
            traits=root_traits,
            state=state,
            addresses=addresses,
            **fields,
        ).with_holds_closed()

    @cached_property
    def device_by_id(self) -> Mapping[str, Provider]:
        return {each.id: each for members in self.devices.values() for each in members}

    def device_state(self, device_id: str) -> str:
        """The one state of a GPU or a slice, as every view shows and counts it.

        A pool of virtual functions that are not slices counts as reserved: nothing places it.
        """
        device = self.device_by_id[device_id]
        if slices.has_vanished(device.traits, device.capacity):
            return "missing"
        if device.is_cordoned:
            return "cordoned"
        if device.used:
            return "offline" if self.state == "down" else "used"
        if not device._replace(held=0).free_gpus:
            return "reserved"
        if self.state != "up":
            return "offline"
        return "free" if device.free_gpus else "held"

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        """Its maintenance windows. The first has begun, or is the next."""
        return windows.of_host(self.traits)

    def is_in_service(self, device_id: str) -> bool:
        return self.state == "up" and not self.device_by_id[device_id].is_cordoned

    def comes_free(self, device_id: str) -> bool:
        """Whether anyone could have a device once its occupant has left."""
        device = self.device_by_id[device_id]
        return device.used <= device.capacity and device._replace(used=0).spare > 0

    def hold_on(self, device_id: str) -> Hold | None:
        """Of a device that has several units, the hold that is served first."""
        return next(iter(self.holds.get(device_id, ())), None)

    @property
    def all_holds(self) -> list[Hold]:
        return list(dict.fromkeys(hold for own in self.holds.values() for hold in own))

    @cached_property
    def free_gpu_ids(self) -> frozenset[str]:
        """Whatever the host's state. ``GpuGroups`` picks those of one model out of them."""
        return frozenset(each.id for each in self.device_by_id.values() if each.free_gpus)

    def groups(self, resource_class: str) -> GpuGroups:
        """The groups that the devices of one class form, whichever of them are free."""
        return GpuGroups(self.devices.get(resource_class, ()))

    @cached_property
    def managed_groups(self) -> Mapping[str, GpuGroups]:
        """As ``groups``, of the GPUs and slices that have our trait, by resource class."""
        managed = {
            name: tuple(each for each in members if traits.MANAGED in each.traits)
            for name, members in sorted(self.devices.items())
        }
        return {name: GpuGroups(gpus) for name, gpus in managed.items() if gpus}

    @cached_property
    def missing_gpus(self) -> list[MissingGpu]:
        """Those that a roster lists, or else those that the largest set is short of."""
        found = []
        for name, groups in self.managed_groups.items():
            first, all_traits = groups.gpus[0].traits, {gpu.traits for gpu in groups.gpus}
            unknown = MissingGpu(None, None, name, traits.model_name(name, first))
            if numbers := roster.numbers(all_traits):
                gone = numbers.keys() - {self.addresses[gpu.id] for gpu in groups.gpus}
                found += [
                    unknown._replace(
                        number=numbers[address], address=address, cut_into=slices.on_its_gpu(first)
                    )
                    for address in sorted(gone)
                ]
            else:
                largest = max(traits.set_size(each) or 0 for own in all_traits for each in own)
                found += [unknown] * (largest - len(groups.gpus))
        return found

    def addresses_of(self, device_ids: Iterable[str]) -> list[str]:
        """In PCI order."""
        wanted = set(device_ids)
        return [address for device, address in self.addresses.items() if device in wanted]

    @cached_property
    def anonymous(self) -> Mapping[str, tuple[Provider, ...]]:
        """Only what the choice of devices depends on, so that equal hosts share cached choices."""
        return {
            name: tuple(
                Provider(
                    id="",
                    traits=each.traits,
                    capacity=each.capacity,
                    used=each.capacity - each.spare,
                    kind=each.kind,
                    tracked_node=each.tracked_node,
                )
                for each in members
            )
            for name, members in self.devices.items()
        }

    def with_devices(self, change: Callable[[Provider], Provider], **fields: Any) -> HostInventory:
        """A copy with a change made to each device, and with other values of some fields."""
        devices = {name: tuple(map(change, members)) for name, members in self.devices.items()}
        return dataclasses.replace(self, devices=devices, **fields)

    def with_holds_closed(self) -> HostInventory:
        """The host as a request sees it to which no hold is open."""
        if not self.holds:
            return self
        closed_units: dict[str, tuple[str, ...]] = {}
        hold_by_key = {}

        def closed(device: Provider) -> Provider:
            own = self.holds.get(device.id, ())
            if not slices.on_its_gpu(device.traits):
                own = [*own[:1]] * device.capacity
            for hold in own[: device._replace(held=0).spare]:
                closed_units[hold.key] = (*closed_units.get(hold.key, ()), device.id)
                hold_by_key[hold.key] = hold
            return device._replace(held=len(own))

        return self.with_devices(closed, closed_units=closed_units, hold_by_key=hold_by_key)

    def opened(self, keys: Collection[str], only_held: bool = False) -> HostInventory:
        """The host as a request sees it that has the keys of some holds.

        :param only_held: the request may take only the GPUs, slices and NICs that are held for it.
        """
        units = collections.Counter(unit for key in keys for unit in self.closed_units.get(key, ()))
        if not (units or only_held):
            return self

        def opened(device: Provider) -> Provider:
            held = device.held
            if device.id in units:
                held = min(held, device.capacity - device.used) - units[device.id]
            return device._replace(held=held + (device.free_gpus if only_held else 0))

        still_closed = {key: own for key, own in self.closed_units.items() if key not in keys}
        return self.with_devices(opened, closed_units=still_closed)

    def opened_for_move(self, server_tags: Iterable[str]) -> HostInventory:
        """The host as the move of a server sees it, whose tags can open a reservation."""
        if not self.closed_units:
            return self
        return self.opened(holds.keys_for_move(server_tags, self.hold_by_key.values()))

    def with_taken(self, units: Iterable[str], resources: Mapping[str, int]) -> HostInventory:
        """:param units: a provider's id for each device, so twice for two of its functions."""
        return self._with_usage(units, resources, sign=1, occupants=self.occupants)

    def without(self, *leaving: Occupant) -> HostInventory:
        """The host after some occupants have left. Cordoned and held devices stay out of reach."""
        units = [unit for each in leaving for unit in (*each.gpus, *each.other_devices)]
        resources: collections.Counter[str] = collections.Counter()
        for each in leaving:
            resources.update(each.resources)
        gone = {each.id for each in leaving}
        staying = tuple(each for each in self.occupants if each.id not in gone)
        return self._with_usage(units, resources, sign=-1, occupants=staying).with_holds_closed()

    def _with_usage(
        self,
        units: Iterable[str],
        resources: Mapping[str, int],
        sign: int,
        occupants: tuple[Occupant, ...],
    ) -> HostInventory:
        counts = collections.Counter(units)

        def changed(device: Provider) -> Provider:
            count = counts.get(device.id)
            return device._replace(used=max(0, device.used + sign * count)) if count else device

        spare = {name: left - sign * resources.get(name, 0) for name, left in self.spare.items()}
        return self.with_devices(changed, spare=spare, occupants=occupants)
