"""The ``slices`` of one entry of a topology file's ``kinds``, read and checked."""

from __future__ import annotations

import dataclasses
from typing import Callable, Mapping

from nvlink_sched.files.yamlfile import Node
from nvlink_sched.model import slices
from nvlink_sched.model import topology as model
from nvlink_sched.topology import names
from nvlink_sched.topology.hardware import slice_profiles


def read(
    node: Node, gpus: Mapping[int, model.GpuSpec], address: Callable[[Node], str]
) -> dict[int, model.GpuSpec]:
    """The sliced GPUs, by index."""
    found: dict[int, model.GpuSpec] = {}
    models_by_type: dict[int, str] = {}
    for item in node.items():
        fields = item.fields(("gpu", "profile", "vgpu_type"), ("count", "form", "first_vf"))
        index = fields["gpu"].integer(maximum=model.MAX_INDEX)
        if index not in gpus:
            raise item.error(f"there is no GPU {index}. This host has GPUs {names.ranges(gpus)}.")
        if index in found:
            raise item.error(f"GPU {index} is sliced twice. Nova takes one profile a GPU.")
        gpu = gpus[index]
        slicing = _slicing(item, fields, gpu, address)
        if problem := slice_profiles.problem_on_opening(gpu, slicing):
            raise item.error(f"GPU {index} ({gpu.model}) {problem}")
        name = slicing.model(gpu.model)
        if models_by_type.setdefault(slicing.vgpu_type, name) != name:
            raise item.error(
                f"vgpu_type {slicing.vgpu_type} is also that of "
                f"{models_by_type[slicing.vgpu_type]}. Each profile has a number of its own."
            )
        found[index] = dataclasses.replace(gpu, slicing=slicing)
    return found


def _slicing(
    item: Node, fields: Mapping[str, Node], gpu: model.GpuSpec, address: Callable[[Node], str]
) -> slices.Slicing:
    profile = fields["profile"].matching(*names.PROFILE).lower()
    count = (
        fields["count"].integer(minimum=1)
        if "count" in fields
        else slice_profiles.most(gpu, profile)
    )
    if not count:
        if problem := slice_profiles.why_not(gpu, profile):
            raise item.error(f"GPU {gpu.index} ({gpu.model}) {problem}")
        raise item.error(f"it is not known how many of {profile} a {gpu.model} holds. Add count.")
    form = slices.VF
    if "form" in fields:
        form = fields["form"].matching("|".join(slices.FORMS), " or ".join(slices.FORMS))
    first_vf = address(fields["first_vf"]) if "first_vf" in fields else None
    return slices.Slicing(profile, count, fields["vgpu_type"].integer(minimum=1), form, first_vf)


def impossible(kind: model.HostKind) -> dict[int, str]:
    """A sentence for each GPU, by index, whose slices ``read`` takes but no host can make."""
    return {
        gpu.index: f"GPU {gpu.index} ({gpu.model}) {problem} Correct it with `topology slice`."
        for gpu, slicing in kind.sliced
        if (problem := slice_profiles.problem(gpu, slicing))
    }


def require_possible(node: Node, kind: model.HostKind) -> None:
    """:param node: the kind's ``slices``, which ``read`` has read."""
    problems = impossible(kind)
    for item in node.items():
        if problem := problems.get(item.mapping()["gpu"].integer()):
            raise item.error(problem)


def check_whole_sets(node: Node, kind: model.HostKind) -> None:
    sliced = tuple(each.gpu.index for each in kind.sliced)
    for group in kind.whole_sets:
        if model.splits(sliced, group):
            raise node.error(
                f"GPUs {list(group)} are offered only whole, so slicing some would strand the "
                "others. Slice all of them, or none."
            )


def rows(kind: model.HostKind) -> list[dict[str, object]]:
    """What ``read`` reads back."""
    return [
        {"gpu": gpu.index, **{key: value for key, value in vars(slicing).items() if value}}
        for gpu, slicing in kind.sliced
    ]
