"""Which of a host's GPUs are a group, and what taking one costs.

GPUs are bit positions and any collection of them is a mask. Equal hosts in an equal state then
have equal arguments, so a fleet of any size costs a few dozen evaluations.

The cost of a group is the *groups lost*: how many free groups of each size no longer exist once it
is taken. The largest size counts first. So a pair is taken from a quad that is already
broken rather than from a whole one, and a single GPU from a broken pair.
"""

from __future__ import annotations

import functools
import itertools
from typing import Hashable, Iterator, Mapping, NamedTuple, Sequence, Tuple

GroupsLost = Tuple[Tuple[int, int], ...]
"""(group size, free groups of that size lost), largest size first. Less is better."""

MAX_SUBSETS = 4096
"""The most subsets weighed for one mesh. Past this limit a choice may not be the best."""


class GroupMasks(NamedTuple):
    """The groups of one host's GPUs of one model."""

    sets: tuple[int, ...] = ()
    meshes: tuple[int, ...] = ()
    never_alone: int = 0
    """The GPUs that are not offered singly."""


class FreeGroup(NamedTuple):
    groups_lost: GroupsLost
    mask: int


def size(mask: int) -> int:
    return bin(mask).count("1")


def bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def is_group(group_masks: GroupMasks, mask: int) -> bool:
    if size(mask) < 2:
        return mask & ~group_masks.never_alone != 0
    return mask in group_masks.sets or any(mask & mesh == mask for mesh in group_masks.meshes)


def sizes(group_masks: GroupMasks, free: int) -> frozenset[int]:
    """Every GPU count that the free GPUs can serve."""
    found = {size(group) for group in group_masks.sets if group & free == group}
    widest = max((size(mesh & free) for mesh in group_masks.meshes), default=0)
    singles = [1] if free & ~group_masks.never_alone else []
    return frozenset(found.union(singles, range(2, widest + 1)))


@functools.lru_cache(maxsize=64)
def _whole(group_masks: GroupMasks, free: int) -> Mapping[int, int]:
    """How many free groups there are of each size worth keeping.

    In a mesh those are the mesh itself and the powers of two, which flavors come in.
    """
    counts: dict[int, int] = {}
    for group in group_masks.sets:
        if group & free == group:
            counts[size(group)] = counts.get(size(group), 0) + 1
    for mesh in filter(None, group_masks.meshes):
        full = size(mesh)
        for width in {full, *(1 << power for power in range(1, full.bit_length()))}:
            counts[width] = counts.get(width, 0) + size(mesh & free) // width
    return counts


def groups_lost(group_masks: GroupMasks, free: int, mask: int) -> GroupsLost:
    before, after = _whole(group_masks, free), _whole(group_masks, free & ~mask)
    lost = ((width, had - after.get(width, 0)) for width, had in sorted(before.items())[::-1])
    return tuple(item for item in lost if item[1])


def subsets(count: int, classes: Sequence[Sequence[int]]) -> Iterator[int]:
    """One mask for each way to take ``count`` devices from classes of interchangeable ones."""
    if not count:
        yield 0
        return
    if not classes:
        return
    first, others = classes[0], classes[1:]
    in_others = sum(map(len, others))
    for from_first in range(min(count, len(first)), max(0, count - in_others) - 1, -1):
        mask = sum(1 << bit for bit in first[:from_first])
        for rest in subsets(count - from_first, others):
            yield mask | rest


@functools.lru_cache(maxsize=8192)
def free_groups(
    group_masks: GroupMasks, free: int, count: int, kinds: tuple[Hashable, ...] = ()
) -> tuple[FreeGroup, ...]:
    """The free groups of ``count`` GPUs, fewest groups lost first.

    GPUs that are in the same groups and of the same kind are interchangeable, and subsets that
    differ only by such GPUs appear once.

    :param kinds: for each GPU, whatever else the caller tells it apart by, such as its NUMA node.
    """
    if count < 1:
        return ()
    groups = group_masks.sets + group_masks.meshes
    masks = {group for group in group_masks.sets if size(group) == count and group & free == group}
    for mesh in (~group_masks.never_alone,) if count == 1 else group_masks.meshes:
        alike: dict[Hashable, list[int]] = {}
        for bit in bits(mesh & free):
            memberships = tuple(group >> bit & 1 for group in groups)
            alike.setdefault((memberships, kinds and kinds[bit]), []).append(bit)
        masks.update(itertools.islice(subsets(count, list(alike.values())), MAX_SUBSETS))

    found = [FreeGroup(groups_lost(group_masks, free, mask), mask) for mask in masks]
    # Equals are taken from the lowest GPU up. Racing requests that would break the same large
    # group then collide in Placement, and the loser fills the gap instead of breaking another.
    return tuple(sorted(found, key=lambda option: (option.groups_lost, bits(option.mask))))


def slack(group_masks: GroupMasks, free: int, mask: int) -> int:
    """How many GPUs stay free in the fullest mesh that a group is part of."""
    left = (size(mesh & free & ~mask) for mesh in group_masks.meshes if mask & mesh == mask)
    return min(left, default=0)


def most_groups(group_masks: GroupMasks, free: int, count: int) -> int:
    """An upper bound on the disjoint free groups of a size. It is exact unless groups overlap."""
    if count == 1:
        return size(free & ~group_masks.never_alone)
    whole = [group for group in group_masks.sets if size(group) == count and group & free == group]
    counted, usable = 0, 0
    for members in [*whole, *(mesh & free for mesh in group_masks.meshes)]:
        if size(members) >= count:
            counted += size(members) // count
            usable |= members
    return min(counted, size(usable) // count)
