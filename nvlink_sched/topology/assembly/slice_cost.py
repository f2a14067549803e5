"""What slicing some GPUs costs in NVLink groups, and which GPUs cost least."""

from __future__ import annotations

from typing import Iterable, Iterator

from nvlink_sched.model import choice
from nvlink_sched.model import topology as model
from nvlink_sched.topology import names


def _mask(indices: Iterable[int]) -> int:
    return sum(1 << index for index in indices)


def _layout(kind: model.HostKind) -> choice.GroupMasks:
    return choice.GroupMasks(tuple(map(_mask, kind.sets)), tuple(map(_mask, kind.meshes)))


def cheapest(kind: model.HostKind, among: Iterable[int], count: int) -> list[int]:
    """The first ``count`` GPUs of ``among`` that the scheduler would give to one-GPU servers."""
    layout, wanted = _layout(kind), set(among)
    free = _mask(gpu.index for gpu in kind.gpus if gpu.index in wanted or not gpu.slicing)
    chosen: list[int] = []
    for _ in range(count):
        left = wanted.difference(chosen)
        chosen.append(min(left, key=lambda at: (choice.groups_lost(layout, free, 1 << at), at)))
        free &= ~(1 << chosen[-1])
    return sorted(chosen)


def remarks(kind: model.HostKind) -> Iterator[str]:
    for name in dict.fromkeys(each.gpu.model for each in kind.sliced):
        alike = [gpu.index for gpu in kind.gpus if gpu.model == name]
        sliced = [each.gpu.index for each in kind.sliced if each.gpu.model == name]
        lost = [
            f"set {list(group)}" if group in kind.sets else f"a part of mesh {list(group)}"
            for group in model.in_order({*kind.sets, *kind.meshes})
            if set(group) & set(sliced)
        ]
        cost = ", ".join(lost) or "no group"
        yield f"Sliced, and so without NVLink: GPU {names.ranges(sliced)}. That costs {cost}."
        better = cheapest(kind, alike, len(sliced))
        layout, everything = _layout(kind), _mask(alike)
        costs = [choice.groups_lost(layout, everything, _mask(each)) for each in (better, sliced)]
        if costs[0] < costs[1]:
            yield f"Slicing GPU {names.ranges(better)} instead would leave more groups whole."
