"""The fit engine's answers, kept for each kind of host in each state.

One decision imagines many futures for many hosts, and most of those are equal. So a host's units
are bits of a mask, its other resources a tuple, and ``fit`` is asked once about each such state.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Hashable, Iterable, Mapping, NamedTuple, Tuple

from nvlink_sched.model import choice, fit, traits
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.providers import Provider

Amounts = Tuple[int, ...]
"""An amount for each resource that ``HostShape.resources`` names."""


def plus(one: Amounts, other: Amounts) -> Amounts:
    return tuple(map(operator.add, one, other))


def minus(one: Amounts, other: Amounts) -> Amounts:
    return tuple(map(operator.sub, one, other))


@functools.lru_cache(maxsize=None)
def only_gpus(resource_class: str, size: int) -> Demand:
    """A demand for one group and nothing else. Answers are kept by a demand's identity."""
    return Demand({resource_class: size}, {})


@functools.lru_cache(maxsize=4096)
def _lasting(root_traits: frozenset[str]) -> frozenset[str]:
    passing = (traits.HOLD, traits.CORDON, traits.WINDOW)
    return frozenset(each for each in root_traits if not each.startswith(passing))


class Fits(NamedTuple):
    """The servers that land on a host one after another."""

    rank: fit.Rank
    """The host's rank for the first of the servers."""
    masks: tuple[int, ...]


class HostShape:
    """Hosts of one zone that are alike when they are empty and in service."""

    def __init__(self, inventory: HostInventory, capacity: Mapping[str, int]) -> None:
        self.zone = inventory.zone
        self.resources = tuple(sorted(inventory.spare))
        self.capacity = self.amounts(capacity)
        self._bits: dict[str, int] = {}
        devices, offset = {}, 0
        for name, members in sorted(inventory.devices.items()):
            # A kind of its own for each device makes the engine list every group.
            devices[name] = tuple(
                Provider(f"{name}/{at}", each.traits, each.capacity, kind=at)
                for at, each in enumerate(members)
            )
            for each in devices[name]:
                self._bits[each.id] = ((1 << each.capacity) - 1) << offset
                offset += each.capacity
        self.everything = (1 << offset) - 1
        self._inventory = dataclasses.replace(
            inventory, devices=devices, state="up", traits=_lasting(inventory.traits)
        )
        self._admits: dict[Demand, bool] = {}
        self._fits: dict[tuple[Demand, int, Amounts], Fits] = {}
        self._groups: dict[Demand, tuple[int, ...]] = {}
        self._charged: dict[Demand, Amounts] = {}
        self._cliques: dict[Demand, str | None] = {}
        self._masks = {
            name: sum(self._bits[each.id] for each in members) for name, members in devices.items()
        }

    @staticmethod
    def key(inventory: HostInventory, capacity: Mapping[str, int]) -> Hashable:
        """Equal for hosts of one shape."""
        devices = (
            (name, tuple((each.traits, each.capacity) for each in members))
            for name, members in inventory.devices.items()
        )
        own = _lasting(inventory.traits)
        metadata = (frozenset(each.items()) for each in inventory.aggregates.values() if each)
        parts: list[Iterable[Hashable]] = [devices, own, metadata, inventory.bounds.items()]
        parts.append(capacity.items())
        return inventory.zone, tuple(frozenset(each) for each in parts)

    @staticmethod
    def units(inventory: HostInventory) -> tuple[str, ...]:
        """For each bit, its provider on one host."""
        members = (each for _, devices in sorted(inventory.devices.items()) for each in devices)
        return tuple(each.id for each in members for _ in range(each.capacity))

    def amounts(self, by_class: Mapping[str, int]) -> Amounts:
        return tuple(by_class.get(name, 0) for name in self.resources)

    def mask_of(self, classes: Iterable[str]) -> int:
        return sum(self._masks.get(name, 0) for name in classes)

    def sizes(self, resource_class: str) -> frozenset[int]:
        """The sizes of the groups of one model."""
        return self._inventory.groups(resource_class).sizes()

    def admits(self, demand: Demand) -> bool:
        if demand not in self._admits:
            self._admits[demand] = fit.barrier(demand, self._inventory) is None
        return self._admits[demand]

    def clique(self, demand: Demand) -> str | None:
        if demand not in self._cliques:
            self._cliques[demand] = fit.clique(demand, self._inventory)
        return self._cliques[demand]

    def charged(self, demand: Demand) -> Amounts:
        if demand not in self._charged:
            self._charged[demand] = self.amounts(fit.charged(demand, self._inventory))
        return self._charged[demand]

    def groups(self, demand: Demand) -> tuple[int, ...]:
        """The ways to give one server its devices on an empty host."""
        if demand not in self._groups:
            found = fit.choices(demand, self._in_state(self.everything, ()))
            masks = (self._taken(each, self.everything) for each in found)
            self._groups[demand] = tuple(dict.fromkeys(masks))
        return self._groups[demand]

    def fits(self, demand: Demand, free: int, spare: Amounts) -> Fits:
        key = (demand, free, spare)
        if key not in self._fits:
            self._fits[key] = self._ask(demand, free, spare)
        return self._fits[key]

    def _ask(self, demand: Demand, free: int, spare: Amounts) -> Fits:
        left = minus(spare, self.charged(demand))
        if any(had > now < 0 for had, now in zip(spare, left)):
            return Fits(fit.Rank(), ())
        inventory = self._in_state(free, spare, tell_apart=False)
        best = fit.best(demand, inventory)
        if best is None:
            return Fits(fit.Rank(), ())
        mask = self._taken(best, free)
        others = self.fits(demand, free & ~mask, left).masks
        return Fits(fit.rank(demand, inventory, best), (mask, *others))

    def _in_state(self, free: int, spare: Amounts, tell_apart: bool = True) -> HostInventory:
        devices = {
            name: tuple(
                each._replace(
                    used=each.capacity - choice.size(free & self._bits[each.id]),
                    kind=each.kind if tell_apart else None,
                )
                for each in members
            )
            for name, members in self._inventory.devices.items()
        }
        return HostInventory("", devices, dict(zip(self.resources, spare)))

    def _taken(self, chosen: fit.Choice, free: int) -> int:
        mask = 0
        for unit in chosen.units:
            left = free & self._bits[unit] & ~mask
            mask |= left & -left
        return mask
