"""The NVLink groups that a host's GPUs of one model form, as Placement's traits describe them."""

from __future__ import annotations

import functools
from typing import Container, Iterable, NamedTuple, Sequence

from nvlink_sched.model import choice, traits
from nvlink_sched.model.providers import Provider


class Group(NamedTuple):
    kind: str
    """``set`` or ``mesh``."""
    trait: str
    gpus: frozenset[str]


class Wiring(NamedTuple):
    """What the traits of a host's GPUs say, whichever of them are free."""

    group_masks: choice.GroupMasks
    groups: tuple[tuple[str, str, int], ...]
    clique: str | None
    problems: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def _group_traits(gpu_traits: frozenset[str]) -> tuple[str, ...]:
    return tuple(sorted(filter(traits.claims_a_group, gpu_traits)))


@functools.lru_cache(maxsize=4096)
def order(device_traits: frozenset[str]) -> tuple[tuple[str, ...], ...]:
    """A key that sorts the devices of equal hosts alike, whatever their UUIDs are."""
    nodes = tuple(traits.facts(traits.NUMA, device_traits))
    return _group_traits(device_traits), nodes, traits.places(device_traits)


@functools.lru_cache(maxsize=1024)
def wiring(traits_by_gpu: tuple[frozenset[str], ...]) -> Wiring:
    members: dict[str, int] = {}
    for bit, gpu_traits in enumerate(traits_by_gpu):
        for trait in _group_traits(gpu_traits):
            members[trait] = members.get(trait, 0) | 1 << bit

    groups = []
    problems = []
    for trait, mask in sorted(members.items()):
        stated = traits.set_size(trait)
        if traits.is_mesh(trait):
            groups.append(("mesh", trait, mask))
        elif stated is None:
            problems.append(f"{trait} is not a well-formed set or mesh trait")
        elif stated != choice.size(mask):
            problems.append(f"{trait} needs {stated} GPUs, but is on {choice.size(mask)}")
        else:
            groups.append(("set", trait, mask))

    cliques = {tuple(traits.facts(traits.CLIQUE, each)) for each in traits_by_gpu}
    named = sorted({name for names in cliques for name in names})
    agreed = len(cliques) == 1 and len(named) == 1 and named[0] != ""
    if named and not agreed:
        problems.append(f"its GPUs do not agree on one clique ({', '.join(named)})")

    def masks(kind: str) -> tuple[int, ...]:
        return tuple(sorted({m for k, _, m in groups if k == kind and choice.size(m) > 1}))

    never_alone = sum(1 << bit for bit, each in enumerate(traits_by_gpu) if traits.WHOLE in each)
    group_masks = choice.GroupMasks(masks("set"), masks("mesh"), never_alone)
    return Wiring(group_masks, tuple(groups), named[0] if agreed else None, tuple(problems))


class GpuGroups:
    """Only the wiring. ``HostInventory`` says which GPUs are free."""

    def __init__(self, gpus: Sequence[Provider]) -> None:
        """:param gpus: all of one resource class. The first is bit 0 of a mask."""
        self.gpus = gpus
        self.masks, self._groups, self.clique, self.problems = wiring(
            tuple(gpu.traits for gpu in gpus)
        )

    @property
    def all(self) -> list[Group]:
        """The sets and meshes that are complete. ``problems`` tells of the others."""
        return [
            Group(kind, trait, frozenset(self.gpus[bit].id for bit in choice.bits(mask)))
            for kind, trait, mask in self._groups
        ]

    def among(self, ids: Container[str]) -> list[str]:
        """The ids of the GPUs of this model that are among some devices."""
        return [gpu.id for gpu in self.gpus if gpu.id in ids]

    def mask(self, ids: Container[str] | None = None) -> int:
        """Of some GPUs, or by default of all."""
        return sum(1 << bit for bit, gpu in enumerate(self.gpus) if ids is None or gpu.id in ids)

    def sizes(self, ids: Container[str] | None = None) -> frozenset[int]:
        """The GPU counts that some GPUs can serve, or by default that the empty host can."""
        return choice.sizes(self.masks, self.mask(ids))

    def is_group(self, ids: Iterable[str]) -> bool:
        wanted = set(ids)
        mask = self.mask(wanted)
        return choice.size(mask) == len(wanted) and choice.is_group(self.masks, mask)

    def group_of(self, ids: Iterable[str]) -> Group | None:
        """The set that is exactly these GPUs, or else the smallest mesh that holds them."""
        wanted = frozenset(ids)
        holding = (
            group
            for group in self.all
            if group.gpus == wanted or (group.kind == "mesh" and wanted <= group.gpus)
        )
        return min(holding, key=lambda group: len(group.gpus), default=None)

    @property
    def pins_moves(self) -> bool:
        """Whether nova-compute gives a moved server the GPUs that Placement allocated."""
        return all(traits.PINNED_MOVES in gpu.traits for gpu in self.gpus)
