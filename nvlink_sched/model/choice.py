"""The choice of a group on one host.

GPUs are bit positions and any collection of them is a mask. Equal hosts in an equal state then
have equal arguments, so a fleet of any size costs a few dozen evaluations.
"""

from __future__ import annotations

import functools
import itertools
from typing import Hashable, Iterator, NamedTuple, Sequence, Tuple

Damage = Tuple[Tuple[int, int], ...]
"""(group size, free groups of that size lost), largest size first. Less is better."""

MAX_SUBSETS = 4096
"""Unlike subsets weighed for one mesh. Past it the choice is valid, but may not be the best."""


class Layout(NamedTuple):
    """The groups of one host's GPUs of one model."""

    sets: tuple[int, ...] = ()
    meshes: tuple[int, ...] = ()


class Option(NamedTuple):
    damage: Damage
    mask: int


def size(mask: int) -> int:
    return bin(mask).count("1")


def bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def is_group(layout: Layout, mask: int) -> bool:
    if size(mask) < 2:
        return mask != 0
    return mask in layout.sets or any(mask & mesh == mask for mesh in layout.meshes)


def sizes(layout: Layout, free: int) -> frozenset[int]:
    """Every GPU count that the free GPUs can serve."""
    found = {size(group) for group in layout.sets if group & free == group}
    widest = max([min(free, 1), *(size(mesh & free) for mesh in layout.meshes)])
    return frozenset(found.union(range(1, widest + 1)))


def _whole(layout: Layout, free: int) -> dict[int, int]:
    """How many free groups there are of each size worth keeping.

    In a mesh those are the mesh itself and the powers of two, which flavors come in.
    """
    counts: dict[int, int] = {}
    for group in layout.sets:
        if group & free == group:
            counts[size(group)] = counts.get(size(group), 0) + 1
    for mesh in filter(None, layout.meshes):
        full = size(mesh)
        for width in {full, *(1 << power for power in range(1, full.bit_length()))}:
            counts[width] = counts.get(width, 0) + size(mesh & free) // width
    return counts


def spreads(count: int, rooms: Sequence[Sequence[int]]) -> Iterator[int]:
    """One mask for each way to share ``count`` between rooms of interchangeable GPUs."""
    if not count:
        yield 0
        return
    if not rooms:
        return
    elsewhere = sum(len(room) for room in rooms[1:])
    for here in range(min(count, len(rooms[0])), max(0, count - elsewhere) - 1, -1):
        mask = sum(1 << bit for bit in rooms[0][:here])
        for rest in spreads(count - here, rooms[1:]):
            yield mask | rest


@functools.lru_cache(maxsize=8192)
def options(
    layout: Layout, free: int, count: int, colours: tuple[Hashable, ...] = ()
) -> tuple[Option, ...]:
    """The free groups of ``count`` GPUs, least damage first.

    GPUs that share all their groups and their colour are interchangeable, and subsets that
    differ only by such GPUs appear once. ``colours`` has one entry a GPU, for whatever else the
    caller tells GPUs apart by, such as the NUMA node.
    """
    if count < 1:
        return ()
    groups = layout.sets + layout.meshes
    masks = {group for group in layout.sets if size(group) == count and group & free == group}
    for mesh in (free,) if count == 1 else layout.meshes:
        rooms: dict[Hashable, list[int]] = {}
        for bit in bits(mesh & free):
            likeness = (tuple(group >> bit & 1 for group in groups), colours and colours[bit])
            rooms.setdefault(likeness, []).append(bit)
        masks.update(itertools.islice(spreads(count, list(rooms.values())), MAX_SUBSETS))

    before = sorted(_whole(layout, free).items(), reverse=True)
    found = []
    for mask in masks:
        after = _whole(layout, free & ~mask)
        lost = ((width, had - after.get(width, 0)) for width, had in before)
        found.append(Option(tuple(item for item in lost if item[1]), mask))
    # Equals are taken from the lowest GPU up. Racing requests that would break the same large
    # group then collide in Placement, and the loser fills the gap instead of breaking another.
    return tuple(sorted(found, key=lambda option: (option.damage, bits(option.mask))))


def best(layout: Layout, free: int, count: int) -> Option | None:
    """The free group that leaves the most large groups whole."""
    found = options(layout, free, count)
    return found[0] if found else None


def how_many(layout: Layout, free: int, count: int) -> int:
    """How many requests for ``count`` GPUs land, one after another."""
    landed = 0
    while (option := best(layout, free, count)) is not None:
        free &= ~option.mask
        landed += 1
    return landed


def host_rank(damage: Damage, free_gpus: int) -> tuple[Damage, int]:
    """Orders hosts, lowest first: least damage, then the fullest host."""
    return damage, free_gpus
