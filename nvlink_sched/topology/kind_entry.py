"""Read and check one entry of a topology file's ``kinds``."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Mapping

from nvlink_sched.files import text
from nvlink_sched.files.yamlfile import Node
from nvlink_sched.model import slices
from nvlink_sched.model import topology as model
from nvlink_sched.topology import names
from nvlink_sched.topology.hardware import slice_profiles


def _address(node: Node) -> str:
    node.matching(names.ADDRESS, 'a PCI address such as "0000:18:00.0"')
    address = names.address(node.string()) or ""
    if not names.nova_accepts(address):
        raise node.error(f"Nova takes no PCI domain above ffff, so it cannot use {address}.")
    return address


def _pci_id(node: Node) -> str:
    node.matching("(0[xX])?[0-9a-fA-F]{4}", 'four hex digits such as "10de"')
    return node.string()[-4:].lower()


def _slug(node: Node) -> str:
    return node.matching(f"(?ai){names.SLUG.pattern}", names.SLUG.description).lower()


def _companions(node: Node) -> tuple[model.Companion, ...]:
    entries = (item.fields(model.Companion._fields) for item in node.items())
    return tuple(
        model.Companion(_address(e["address"]), _pci_id(e["vendor_id"]), _pci_id(e["product_id"]))
        for e in entries
    )


_GPU_FIELDS: dict[str, Callable[[Node], Any]] = {
    "index": lambda node: node.integer(maximum=model.MAX_INDEX),
    "address": _address,
    "model": _slug,
    "vendor_id": _pci_id,
    "product_id": _pci_id,
    "device_type": lambda node: node.matching(
        "|".join(model.DEVICE_TYPES), " or ".join(model.DEVICE_TYPES)
    ),
    "numa_node": lambda node: node.integer(maximum=model.MAX_ID),
    "module_id": lambda node: node.integer(maximum=model.MAX_ID),
    "memory_mib": lambda node: node.integer(minimum=1),
    "architecture": _slug,
    "resource_class": lambda node: node.matching(*names.CLASS),
    "companions": _companions,
    "rail": lambda node: node.integer(maximum=model.MAX_ID),
}
_REQUIRED = ("index", "address", "model", "vendor_id", "product_id")

_NIC_FIELDS = tuple(field.name for field in dataclasses.fields(model.NicSpec))
_NIC_REQUIRED = ("address", "model", "vendor_id", "product_id", "rail")

SHAREABLE = tuple(
    key for key in _GPU_FIELDS if key not in ("index", "address", "module_id", "companions", "rail")
)
"""The fields of a GPU that may stand in ``defaults``."""
NIC_SHAREABLE = tuple(key for key in SHAREABLE if key in _NIC_FIELDS)
"""The fields of a NIC that may stand in ``nic_defaults``."""

_VERSION_2_KEYS = ("nics", "nic_defaults", "whole")


def read(node: Node) -> model.HostKind:
    fields = node.fields(
        ("name", "gpus"),
        ("hosts", "cliques", "driver", "defaults", "sets", "meshes", *_VERSION_2_KEYS, "slices"),
    )
    defaults = fields["defaults"].fields(optional=SHAREABLE) if "defaults" in fields else {}
    gpus = _gpus(fields["gpus"], defaults)
    sets = _groups(fields["sets"], "set", gpus) if "sets" in fields else ()
    meshes = _groups(fields["meshes"], "mesh", gpus) if "meshes" in fields else ()
    if "whole" in fields:
        for members in _whole(fields["whole"], gpus, sets, meshes):
            sets += (members,)
            gpus.update({index: dataclasses.replace(gpus[index], whole=True) for index in members})
    if len(sets) + len(meshes) > model.MAX_GROUPS:
        raise node.error(f"more than the limit of {model.MAX_GROUPS} groups on one host.")
    if "slices" in fields:
        gpus.update(_sliced_gpus(fields["slices"], gpus))
    listed = fields["hosts"].items() if "hosts" in fields else []
    hosts = tuple(host.matching(*names.NAME) for host in listed)
    kind = model.HostKind(
        name=fields["name"].matching(*names.NAME),
        gpus=tuple(gpus[index] for index in sorted(gpus)),
        sets=sets,
        meshes=meshes,
        hosts=hosts,
        cliques=_cliques(fields["cliques"], set(hosts)) if "cliques" in fields else {},
        driver=fields["driver"].matching(*names.NAME) if "driver" in fields else None,
        nics=_nics(fields["nics"], fields.get("nic_defaults"), gpus) if "nics" in fields else (),
    )
    _check_whole_sets(fields.get("slices", node), kind)
    return kind


def version(kind: model.HostKind) -> int:
    """The oldest format version that can describe a kind."""
    if kind.sliced:
        return 3
    return 2 if any(gpu.rail is not None or gpu.whole for gpu in kind.gpus) else 1


def _gpus(node: Node, defaults: Mapping[str, Node]) -> dict[int, model.GpuSpec]:
    if not 1 <= len(node.items()) <= model.MAX_GPUS:
        raise node.error(f"a host has 1 to {model.MAX_GPUS} GPUs, not {len(node.items())}.")
    gpus = {}
    lines: dict[tuple[str, object], int] = {}
    for item in node.items():
        fields = {**defaults, **item.fields(optional=_GPU_FIELDS)}
        for key in _REQUIRED:
            if key not in fields:
                where = " here or under defaults" if key in SHAREABLE else ""
                raise item.error(f"this GPU has no {key}. Add it{where}.")
        gpu = model.GpuSpec(**{key: _GPU_FIELDS[key](value) for key, value in fields.items()})
        for key in ("index", "address", "module_id"):
            value = getattr(gpu, key)
            if value is not None and (key, value) in lines:
                raise item.error(
                    f"the GPU on line {lines[key, value]} has {key} {value} too. "
                    "Each GPU needs its own."
                )
            lines[key, value] = item.line
        gpus[gpu.index] = gpu
    return gpus


def _nics(
    node: Node, defaults: Node | None, gpus: Mapping[int, model.GpuSpec]
) -> tuple[model.NicSpec, ...]:
    if len(node.items()) > model.MAX_NICS:
        raise node.error(f"more than the limit of {model.MAX_NICS} NICs on one host.")
    shared = defaults.fields(optional=NIC_SHAREABLE) if defaults else {}
    owners = {gpu.address: f"GPU {gpu.index}" for gpu in gpus.values()}
    for gpu in gpus.values():
        owners.update((each.address, f"a companion of GPU {gpu.index}") for each in gpu.companions)
    nics = []
    for item in node.items():
        fields = {**shared, **item.fields(optional=_NIC_FIELDS)}
        for key in _NIC_REQUIRED:
            if key not in fields:
                where = " here or under nic_defaults" if key in NIC_SHAREABLE else ""
                raise item.error(f"this NIC has no {key}. Add it{where}.")
        nic = model.NicSpec(**{key: _GPU_FIELDS[key](value) for key, value in fields.items()})
        if nic.address in owners:
            raise item.error(f"{owners[nic.address]} has address {nic.address} too. Correct one.")
        if all(gpu.rail != nic.rail for gpu in gpus.values()):
            raise item.error(
                f"no GPU is on rail {nic.rail}, so no server could get this NIC. "
                "Give its GPU that rail, or leave the NIC out."
            )
        owners[nic.address] = f"the NIC on line {item.line}"
        nics.append(nic)
    return tuple(sorted(nics, key=lambda nic: (nic.rail, nic.address)))


def _whole(
    node: Node,
    gpus: Mapping[int, model.GpuSpec],
    sets: tuple[tuple[int, ...], ...],
    meshes: tuple[tuple[int, ...], ...],
) -> tuple[tuple[int, ...], ...]:
    """Read the whole groups. Only a larger set may overlap one, and must contain all of it."""
    groups = _groups(node, "whole group", gpus)
    for group in groups:
        exclusive = [*meshes, *(other for other in groups if other != group)]
        clashes = [other for other in exclusive if set(other) & set(group)]
        clashes += [other for other in sets if other == group or model.splits(other, group)]
        if clashes:
            raise node.error(
                f"GPUs {list(group)} are offered only whole, so {list(clashes[0])} cannot be "
                "another group. Keep one."
            )
    return groups


def _groups(
    node: Node, kind: str, gpus: Mapping[int, model.GpuSpec]
) -> tuple[tuple[int, ...], ...]:
    lines: dict[tuple[int, ...], int] = {}
    for item in node.items():
        if not isinstance(item.value, list) or not 1 <= len(item.value) <= model.MAX_GPUS:
            raise item.error(f"a {kind} is a list of this host's GPU indices, such as [0, 1].")
        members = [member.integer(maximum=model.MAX_INDEX) for member in item.items()]
        for index in members:
            if index not in gpus:
                raise item.error(
                    f"{kind} {members} names GPU {index}, "
                    f"but this host has GPUs {names.ranges(gpus)}."
                )
            if members.count(index) > 1:
                raise item.error(f"{kind} {members} names GPU {index} twice.")
        models = sorted({gpus[index].model for index in members})
        if len(models) > 1:
            raise item.error(
                f"{kind} {members} mixes {' and '.join(models)}. A group is of one model: split it."
            )
        group = tuple(sorted(members))
        if group in lines:
            raise item.error(f"{kind} {members} is also on line {lines[group]}. Keep one.")
        lines[group] = item.line
    # One GPU alone is always a group, so it needs no trait.
    return tuple(group for group in lines if len(group) > 1)


def _cliques(node: Node, hosts: set[str]) -> dict[str, str]:
    cliques: dict[str, str] = {}
    for clique, members in node.mapping().items():
        Node(node.source, members.key_line or node.line, "a clique", clique).matching(*names.SLUG)
        for member in members.items():
            host = member.text()
            if host not in hosts:
                raise member.error(f"{text.quote(host)} is not among this kind's hosts. Add it.")
            if cliques.setdefault(host, clique) != clique:
                raise member.error(f"{host} is in clique {cliques[host]} too. Keep one.")
    return cliques


def _sliced_gpus(node: Node, gpus: Mapping[int, model.GpuSpec]) -> dict[int, model.GpuSpec]:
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
        slicing = _slicing(item, fields, gpu)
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


def _slicing(item: Node, fields: Mapping[str, Node], gpu: model.GpuSpec) -> slices.Slicing:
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
    first_vf = _address(fields["first_vf"]) if "first_vf" in fields else None
    vgpu_type = fields["vgpu_type"].integer(minimum=1)
    return slices.Slicing(profile, count, vgpu_type, form=form, first_vf=first_vf)


def impossible_slices(kind: model.HostKind) -> dict[int, str]:
    """A sentence for each GPU, by index, whose slices a file may have but no host can make."""
    return {
        gpu.index: f"GPU {gpu.index} ({gpu.model}) {problem} Correct it with `topology slice`."
        for gpu, slicing in kind.sliced
        if (problem := slice_profiles.problem(gpu, slicing))
    }


def require_possible_slices(node: Node, kind: model.HostKind) -> None:
    """:param node: the kind's ``slices``, which ``read`` has read."""
    problems = impossible_slices(kind)
    for item in node.items():
        if problem := problems.get(item.mapping()["gpu"].integer()):
            raise item.error(problem)


def _check_whole_sets(node: Node, kind: model.HostKind) -> None:
    sliced = tuple(each.gpu.index for each in kind.sliced)
    for group in kind.whole_sets:
        if model.splits(sliced, group):
            raise node.error(
                f"GPUs {list(group)} are offered only whole, so slicing some would strand the "
                "others. Slice all of them, or none."
            )


def slice_rows(kind: model.HostKind) -> list[dict[str, object]]:
    """The rows of a kind's ``slices``, in the form that ``read`` accepts."""
    return [
        {"gpu": gpu.index, **{key: value for key, value in vars(slicing).items() if value}}
        for gpu, slicing in kind.sliced
    ]
