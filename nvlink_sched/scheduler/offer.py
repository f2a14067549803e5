"""What one host can give a request, and the allocation candidates that say so."""

from __future__ import annotations

import itertools
from typing import AbstractSet, Any, Dict, Hashable, Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched.model import choice, hosts, providers, sharing
from nvlink_sched.scheduler import demand

Candidate = Dict[str, Any]

MAX_CANDIDATES = 256
"""Unlike candidates a host hands to Nova's filters. NUMA nodes and NICs make a few dozen."""


class Pick(NamedTuple):
    """One way to meet every need."""

    damage: choice.Damage
    providers: tuple[tuple[str, ...], ...]
    """For each need, the provider of each of its request groups."""
    look: Hashable
    """All that Nova's filters can tell it apart by: they treat picks of one look alike."""


class Offer:
    def __init__(self, root: str, needs: Sequence[demand.Need], isolate: bool) -> None:
        self.root = root
        self.needs = needs
        self.bases: list[Candidate] = []
        """Placement's candidates for everything but the PCI devices."""
        self.room = 0
        """How many such servers the host's other resources hold."""
        self.gpus: dict[str, hosts.HostGpus] = {}
        self.devices: dict[str, providers.Device] = {}
        self.colours: Mapping[str, Hashable] | None = None
        """By provider, for the devices that Nova's PCI tracker has free; None until known."""
        self._isolate = isolate
        self._members: dict[str, list[str]] = {}

    def stock(
        self, need: demand.Need, found: list[providers.Device], cordoned: AbstractSet[str]
    ) -> None:
        self.devices.update((device.id, device) for device in found)
        self._members[need.resource_class] = sorted(device.id for device in found)
        if need.is_gpu:
            self.gpus[need.resource_class] = providers.host_gpus(found, cordoned)

    @property
    def clique(self) -> str | None:
        cliques = {gpus.clique for gpus in self.gpus.values()}
        return cliques.pop() if len(cliques) == 1 else None

    def _table(self, need: demand.Need) -> tuple[Sequence[str], choice.Layout, int]:
        """A need's units by bit, their layout, and the mask of those that can serve it."""
        if need.is_gpu:
            gpus = self.gpus[need.resource_class]
            units, layout, free = [gpu.id for gpu in gpus.gpus], gpus.layout, gpus.free
        else:
            most = 1 if self._isolate else need.amount
            members = self._members[need.resource_class]
            units = [uuid for uuid in members for _ in range(min(most, self.devices[uuid].spare))]
            free = (1 << len(units)) - 1
            layout = choice.Layout(meshes=(free,))
        for bit in choice.bits(free):
            uuid = units[bit]
            tracked = self.colours is None or uuid in self.colours
            if not tracked or not any(want <= self.devices[uuid].traits for want in need.wants):
                free &= ~(1 << bit)
        return units, layout, free

    def _picks_for(self, need: demand.Need) -> Iterator[Pick]:
        """The best way of each look to meet one need, best first."""
        units, layout, free = self._table(need)
        known = self.colours or {}
        colours = tuple(
            (known.get(uuid), tuple(want <= self.devices[uuid].traits for want in need.wants))
            for uuid in units
        )
        seen = set()
        for option in choice.options(layout, free, need.amount, colours):
            for shares in sharing.shares(option.mask, [r.count for r in need.requests], colours):
                shades = ([colours[bit] for bit in share] for share in shares)
                look = tuple(frozenset((one, each.count(one)) for one in each) for each in shades)
                if look not in seen:
                    seen.add(look)
                    ids = tuple(units[bit] for share in shares for bit in share)
                    yield Pick(option.damage if need.is_gpu else (), (ids,), look)

    def picks(self) -> list[Pick]:
        """The best pick of each look, best first."""
        if self.room < 1:
            return []
        combinations = itertools.product(
            *(itertools.islice(self._picks_for(need), MAX_CANDIDATES) for need in self.needs)
        )
        found = [
            Pick(
                tuple(sorted((loss for part in parts for loss in part.damage), reverse=True)),
                tuple(part.providers[0] for part in parts),
                tuple(part.look for part in parts),
            )
            for parts in itertools.islice(combinations, MAX_CANDIDATES)
        ]
        return sorted(found, key=lambda pick: pick.damage)

    def promise(self) -> list[tuple[choice.Damage, int] | None]:
        """The host's rank for each GPU model by Placement alone; None where it has no group."""
        gpu_needs = (need for need in self.needs if need.is_gpu)
        return [self.gpus[need.resource_class].rank(need.amount) for need in gpu_needs]

    def has_spare(self, uuid: str) -> bool:
        return uuid in self.devices and self.devices[uuid].spare > 0

    def how_many(self) -> int:
        """How many such servers fit, as far as Placement and the PCI tracker can tell."""
        counts = [self.room]
        for need in self.needs:
            if need.is_gpu:
                _, layout, free = self._table(need)
                counts.append(choice.how_many(layout, free, need.amount))
            else:
                members = self._members[need.resource_class]
                counts.append(sum(self.devices[uuid].spare for uuid in members) // need.amount)
        return min(counts)

    def rank(self, pick: Pick) -> tuple[choice.Damage, int]:
        free = sum(choice.size(gpus.free) for gpus in self.gpus.values())
        return choice.host_rank(pick.damage, free)

    def take(self, pick: Pick) -> None:
        self.room -= 1
        for need, ids in zip(self.needs, pick.providers):
            if need.is_gpu:
                self.gpus[need.resource_class] = self.gpus[need.resource_class].take(ids)
            for uuid in ids:
                device = self.devices[uuid]
                self.devices[uuid] = device._replace(spare=device.spare - 1)

    def candidate(self, base: Candidate, pick: Pick) -> Candidate:
        allocations = dict(base["allocations"])
        mappings = dict(base["mappings"])
        for need, ids in zip(self.needs, pick.providers):
            for group, uuid in zip(need.groups, ids):
                mappings[group] = [uuid]
                allocations[uuid] = {"resources": {need.resource_class: ids.count(uuid)}}
        return {"allocations": allocations, "mappings": mappings}
