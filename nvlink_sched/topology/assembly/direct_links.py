"""GPUs that NVLink joins directly, with no switch that could keep guests apart.

NVIDIA's vGPU user guide says that such GPUs must all go to one guest. A mesh serves any subset and
so splits them. A topology can offer them only whole instead.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import networkx

from nvlink_sched.model import topology as model
from nvlink_sched.topology import names
from nvlink_sched.topology.hardware import gpu_products


def keep_whole(kind: model.HostKind) -> model.HostKind:
    """Make each linked group a set, and drop the sets that would split a linked group."""
    linked = _unswitched(kind)
    if not linked:
        return kind
    members = {index for group in linked for index in group}
    others = (each for each in kind.sets if not any(model.splits(each, group) for group in linked))
    return dataclasses.replace(
        kind,
        gpus=tuple(
            dataclasses.replace(gpu, whole=gpu.whole or gpu.index in members) for gpu in kind.gpus
        ),
        sets=model.in_order({*linked, *others}),
        meshes=tuple(mesh for mesh in kind.meshes if members.isdisjoint(mesh)),
    )


def warning(kind: model.HostKind) -> str | None:
    nvidia = {gpu.index for gpu in kind.gpus if model.VENDORS.get(gpu.vendor_id) == "nvidia"}
    split = [names.ranges(group) for group in _unswitched(kind) if nvidia.issuperset(group)]
    if not split:
        return None
    return (
        f"Warning: GPUs {' and GPUs '.join(split)} are linked directly, and this topology lets "
        "several servers share them. NVIDIA supports passing such GPUs through only all to one "
        "guest. --never-split offers them only whole."
    )


def _unswitched(kind: model.HostKind) -> list[tuple[int, ...]]:
    """The GPUs that meshes connect, directly or through other GPUs as on a DGX-1."""
    # A tray of an NVL72 rack is a mesh too, but its links run through the rack's switches.
    if kind.cliques or gpu_products.has_grace(kind):
        return []
    graph: Any = networkx.Graph()
    for mesh in kind.meshes:
        networkx.add_path(graph, mesh)
    return sorted(tuple(sorted(members)) for members in networkx.connected_components(graph))
