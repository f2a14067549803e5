"""The devices that one server has, described for its owner."""

from __future__ import annotations

import collections
from typing import Any, Iterable, NamedTuple, Sequence

from nvlink_sched.model import roster, slices, traits
from nvlink_sched.model.gpu_groups import GpuGroups
from nvlink_sched.model.providers import Provider


class AttachedDevice(NamedTuple):
    address: str
    resource_class: str
    traits: frozenset[str]
    is_gpu: bool


class Row(NamedTuple):
    name: str
    """``gpu0``, ``slice0``, ``nic0`` or ``device0``: the server's own devices, in PCI order."""
    model: str
    linked_to: list[str]
    """The server's GPUs that this one has NVLink to."""
    beside: list[str]
    """The server's other devices on the same rail or card."""
    address: str | None
    """On the host."""
    host_gpu: int | None = None
    """The GPU's number on the host."""


class Description(NamedTuple):
    devices: list[Row]
    one_group: bool | None
    """Whether its GPUs of each model are one NVLink group; None without GPUs."""
    job_servers: int
    """How many servers of its server group, or else of its create request, have a host."""
    job_shares_clique: bool
    host: str | None
    clique: str | None


def describe(
    devices: Iterable[AttachedDevice], job_cliques: Sequence[str | None], host: str | None
) -> Description:
    """:param job_cliques: the clique of each placed server of the job, this one too."""
    ordered = sorted(devices, key=lambda device: (not device.is_gpu, device.address))
    named = dict(zip(_names(ordered), ordered))
    gpus = {name: device for name, device in named.items() if device.is_gpu}
    models = [
        GpuGroups(
            [Provider(key, gpu.traits) for key, gpu in gpus.items() if gpu.resource_class == name]
        )
        for name in sorted({gpu.resource_class for gpu in gpus.values()})
    ]
    linked = [group for groups in models for group in _fully_linked(groups)]

    def row(name: str, device: AttachedDevice) -> Row:
        others = [other for other in named if other != name]
        places = set(traits.places(device.traits))
        return Row(
            name=name,
            model=traits.model_name(device.resource_class, device.traits),
            linked_to=[
                other for other in others if any({name, other} <= group for group in linked)
            ],
            beside=[
                other for other in others if places.intersection(traits.places(named[other].traits))
            ],
            address=device.address,
            host_gpu=roster.number_of(device.address, device.traits),
        )

    return Description(
        devices=[row(name, device) for name, device in named.items()],
        one_group=all(each.is_group(each.among(gpus)) for each in models) if models else None,
        job_servers=len(job_cliques),
        job_shares_clique=len(set(job_cliques)) == 1 and None not in job_cliques,
        host=host,
        clique=next((each.clique for each in models), None),
    )


def for_tenant(found: Description) -> Description:
    """Without what tells hosts apart."""
    rows = [row._replace(address=None, host_gpu=None) for row in found.devices]
    return found._replace(devices=rows, host=None, clique=None)


def as_json(found: Description) -> dict[str, Any]:
    return {**found._asdict(), "devices": [row._asdict() for row in found.devices]}


def _names(devices: Iterable[AttachedDevice]) -> Iterable[str]:
    counts: collections.Counter[str] = collections.Counter()
    for device in devices:
        on_rail = (traits.tie(device.traits) or "").startswith(traits.RAIL)
        kind = "gpu" if device.is_gpu else "nic" if on_rail else "device"
        kind = "slice" if slices.on_its_gpu(device.traits) else kind
        yield f"{kind}{counts[kind]}"
        counts[kind] += 1


def _fully_linked(groups: GpuGroups) -> list[frozenset[str]]:
    """The groups in which each GPU reaches every other.

    Where GPUs are in meshes, those are the links. A set that joins several meshes, as the whole
    of a DGX-1 does, is only a way to take them together.
    """
    meshes = [group.gpus for group in groups.all if group.kind == "mesh"]
    return meshes or [group.gpus for group in groups.all]
