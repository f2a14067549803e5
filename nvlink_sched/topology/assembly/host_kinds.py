"""Collapse equal hosts into kinds, and say how an unusual kind differs."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Container, Iterable, Iterator

from nvlink_sched import exceptions
from nvlink_sched.files.lists import listed
from nvlink_sched.model import topology as model
from nvlink_sched.topology import file, kind_entry, names
from nvlink_sched.topology.assembly import slice_cost
from nvlink_sched.topology.hardware import gpu_products

_SHOWN = 6


def collapse(kinds: Iterable[model.HostKind]) -> model.Topology:
    """If unequal kinds have the same name, the kind with the most hosts keeps the name."""
    equal: dict[object, model.HostKind] = {}
    hosts: set[str] = set()
    models = file.Models()
    for kind in kinds:
        if twice := hosts.intersection(kind.hosts):
            raise exceptions.Error(
                f"Two inputs describe host {min(twice)}. "
                "Leave one out, or see `topology add --replace`."
            )
        hosts.update(kind.hosts)
        key = (kind.name, kind.hardware)
        equal[key] = equal[key].joined(kind) if key in equal else kind

    taken = {kind.name for kind in equal.values()}
    named: dict[str, model.HostKind] = {}
    for kind in sorted(equal.values(), key=lambda kind: -len(kind.hosts)):
        if kind.name in named:
            kind = named_apart(kind, taken)
            taken.add(kind.name)
        named[kind.name] = kind
        models.add(dataclasses.replace(kind, name=_title(kind)))
    return model.Topology(tuple(named.values()))


def named_apart(kind: model.HostKind, taken: Container[str]) -> model.HostKind:
    """The kind, with a number after its name if the name is taken."""
    numbered = (f"{kind.name}-{number}" for number in itertools.count(2))
    name = next(each for each in itertools.chain([kind.name], numbered) if each not in taken)
    return dataclasses.replace(kind, name=name)


def mark_odd(topology: model.Topology) -> model.Topology:
    """Note on each kind how it differs from the commonest kind with the same GPU models."""
    marked = []
    for kind in topology.kinds:
        models = {gpu.model for gpu in kind.gpus}
        alike = (other for other in topology.kinds if models & {gpu.model for gpu in other.gpus})
        usual = max(alike, key=lambda other: len(other.hosts))
        if any(_differences(kind, usual)):
            kind = dataclasses.replace(kind, notes=(difference(kind, usual), *kind.notes))
        marked.append(kind)
    return model.Topology(tuple(marked))


def difference(odd: model.HostKind, usual: model.HostKind) -> str:
    found = list(_differences(odd, usual))
    more = f"; and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
    return f"Differs from {_title(usual)}: {'; '.join(found[:_SHOWN])}{more}."


def shortfalls(found: model.HostKind, kind: model.HostKind) -> Iterator[str]:
    """Each thing that ``kind`` offers and that the surveyed hosts, ``found``, do not have."""

    def device(gpu: model.GpuSpec) -> object:
        return gpu.index, gpu.address, gpu.product_id, gpu.device_type, gpu.module_id, gpu.rail

    devices = set(map(device, found.gpus))
    yield from (f"GPU {g.index} is another" for g in kind.gpus if device(g) not in devices)
    yield from (f"no {_nic(nic)}" for nic in kind.nics if nic not in found.nics)
    for group in (*kind.sets, *kind.meshes):
        is_linked = any(set(group) <= set(mesh) for mesh in found.meshes)
        if not is_linked and (group in kind.meshes or group not in found.sets):
            yield f"GPUs {names.ranges(group)} are not such a group"


def remarks(topology: model.Topology) -> Iterator[str]:
    """The notes and warnings that the operator should read about each kind."""
    for kind in topology.kinds:
        whole = kind.unsliced
        grouped = {index for group in whole.sets + whole.meshes for index in group}
        alone = {gpu.index for gpu in whole.gpus} - grouped
        for note in (*kind.notes, *slice_cost.remarks(kind)):
            yield f"{_title(kind)}: {note}"
        for problem in kind_entry.impossible_slices(kind).values():
            yield f"{_title(kind)}: `config render` refuses this file: {problem}"
        if gpu_products.has_grace(kind):
            yield f"{_title(kind)}: {gpu_products.GRACE_WARNING}"
        for group in whole.whole_sets:
            yield f"{_title(kind)}: Offered only whole, never singly: GPU {names.ranges(group)}."
        if loose := _without_a_clique(kind):
            yield (
                f"{kind.name}: Warning: {listed(loose)} has no clique, so no clique job lands "
                "there. Discover it again once its fabric is up, or write the clique in."
            )
        if alone:
            yield f"{_title(kind)}: In no group, so offered only singly: GPU {names.ranges(alone)}."
    yield from _mixed_models(topology)


def _without_a_clique(kind: model.HostKind) -> list[str]:
    known = (gpu_products.identify(gpu.vendor_id, gpu.product_id) for gpu in kind.gpus)
    is_a_tray = kind.cliques or any(product.on_trays for product in known)
    return [host for host in kind.hosts if is_a_tray and host not in kind.cliques]


def _mixed_models(topology: model.Topology) -> Iterator[str]:
    """Drivers and ECC change a GPU's memory by less than a tenth."""
    sizes: dict[str, set[int]] = {}
    for gpu in (gpu for kind in topology.kinds for gpu in kind.gpus):
        if gpu.model and gpu.memory_mib:
            sizes.setdefault(gpu.model, set()).add(gpu.memory_mib)
    for name, found in sizes.items():
        if min(found) < 0.9 * max(found):
            yield (
                f"Warning: model {name} has GPUs of {min(found)} and of {max(found)} MiB, and a "
                "tenant may get either. Give one kind another model name."
            )


def _title(kind: model.HostKind) -> str:
    if not kind.hosts:
        return kind.name
    hosts = ", ".join(kind.hosts) if len(kind.hosts) <= 3 else f"{len(kind.hosts)} hosts"
    return f"{kind.name} ({hosts})"


def _differences(odd: model.HostKind, usual: model.HostKind) -> Iterator[str]:
    # Compare by address if the inputs give addresses: a lost GPU shifts all later indices.
    ours = {gpu.address or str(gpu.index): gpu for gpu in odd.gpus}
    theirs = {gpu.address or str(gpu.index): gpu for gpu in usual.gpus}
    yield from (f"no GPU at {address}" for address in theirs if address not in ours)
    yield from (f"another GPU at {address}" for address in ours if address not in theirs)
    yield from (f"no {_nic(nic)}" for nic in usual.nics if nic not in odd.nics)
    yield from (f"another {_nic(nic)}" for nic in odd.nics if nic not in usual.nics)
    for word, mine, other in (("set", odd.sets, usual.sets), ("mesh", odd.meshes, usual.meshes)):
        yield from (f"no {word} {list(group)}" for group in other if group not in mine)
        yield from (f"another {word} {list(group)}" for group in mine if group not in other)
    for address in sorted(ours.keys() & theirs.keys()):
        for key, value in vars(ours[address]).items():
            expected = getattr(theirs[address], key)
            if key == "companions":
                value, expected = len(value), len(expected)
            if key == "slicing" and value != expected:
                value, expected = (
                    f"{each.count} of {each.profile}" if each else "none"
                    for each in (value, expected)
                )
                yield f"{address} has the slices {value}, not {expected}"
            elif value != expected:
                yield f"{address} has {key} {value}, not {expected}"


def _nic(nic: model.NicSpec) -> str:
    return f"{nic.model} NIC at {nic.address} on rail {nic.rail}"
