"""Keep only the groups that an operator documents and supports. No group is ever added."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Collection, Iterable

from nvlink_sched import exceptions
from nvlink_sched.model import topology as model


def to_groups(kind: model.HostKind, wanted: Iterable[Iterable[int]]) -> model.HostKind:
    """Exactly these groups, as sets."""
    sets = {tuple(sorted(set(group))) for group in wanted}
    singles = [(gpu.index,) for gpu in kind.gpus]
    for group in sorted(sets):
        if group not in (*kind.sets, *singles) and not any(
            set(group) <= set(mesh) for mesh in kind.meshes
        ):
            raise exceptions.Error(
                f"--only {','.join(map(str, group))} is not a group of {kind.name}, and --only "
                "cannot add one. `nvlink-sched topology show` lists the groups."
            )
    return _with_sets(kind, sets, "Narrowed to the groups that --only names.")


def to_sizes(kind: model.HostKind, sizes: Collection[int]) -> model.HostKind:
    """The groups of these sizes. A mesh serves every size, so it turns into sets."""
    sets = {group for group in kind.sets if len(group) in sizes}
    for mesh, size in itertools.product(kind.meshes, sizes):
        if size <= len(mesh):
            sets.update(itertools.islice(itertools.combinations(mesh, size), model.MAX_GROUPS + 1))
    listed = ", ".join(map(str, sorted(sizes)))
    return _with_sets(kind, sets, f"Narrowed to groups of {listed} GPUs.")


def _with_sets(kind: model.HostKind, sets: set[tuple[int, ...]], note: str) -> model.HostKind:
    # A GPU that is offered only whole has no smaller group to fall back on.
    kept = model.in_order(group for group in {*sets, *kind.whole_sets} if len(group) > 1)
    if len(kept) > model.MAX_GROUPS:
        raise exceptions.Error(
            f"That gives {kind.name} more than the limit of {model.MAX_GROUPS} groups. "
            "Name the ones you support with --only."
        )
    return dataclasses.replace(kind, sets=kept, meshes=(), notes=(*kind.notes, note))
