"""Which resource class each GPU model keeps, and what the cloud looks like after adoption.

nova-compute does not start when a GPU in use changes class, and a server asks for the class of its
old alias for as long as the server lives. So an existing class is kept wherever possible.
"""

from __future__ import annotations

import collections
import dataclasses
import re
from typing import Iterator, NamedTuple

from nvlink_sched.doctor.evidence import Evidence
from nvlink_sched.fleet.snapshot import Device, Host, Snapshot
from nvlink_sched.model import traits
from nvlink_sched.model.topology import GpuSpec, HostKind, Topology
from nvlink_sched.novaconf.pci_entries import IDS
from nvlink_sched.topology import names


class AdoptedHost(NamedTuple):
    """A host that the topology and the cloud both have."""

    host: Host
    kind: HostKind
    name: str
    """The topology's name for the host."""

    @property
    def reported(self) -> dict[GpuSpec, Device]:
        devices = {d.address: d for d in self.host.devices if d.resource_class != "VGPU"}
        return {gpu: devices[gpu.address] for gpu in self.kind.gpus if gpu.address in devices}

    @property
    def reclassed(self) -> list[Device]:
        """The GPUs whose class in Placement is not the topology's."""
        found = self.reported.items()
        return [device for gpu, device in found if device.resource_class != gpu.placement_class]


def members(evidence: Evidence) -> list[AdoptedHost]:
    hosts = evidence.snapshot.hosts if evidence.snapshot else ()
    found = ((host, evidence.kind(host.name)) for host in hosts)
    return [AdoptedHost(host, *kind) for host, kind in found if kind]


def _classes_now(evidence: Evidence, member: AdoptedHost) -> Iterator[tuple[GpuSpec, str, int]]:
    """Each GPU, its current class, and whether a server holds the GPU."""
    reported = member.reported
    aliases = [a for service in evidence.running("api") for a in service.alias_by_name.values()]
    for gpu in member.kind.gpus:
        if gpu in reported:
            yield gpu, reported[gpu].resource_class, reported[gpu].used
        elif not reported:
            # Until PCI is in Placement, aliases go by ids alone.
            for alias in aliases:
                if all(alias.fields.get(key, "").lower() == getattr(gpu, key) for key in IDS):
                    yield gpu, alias.alias_class, 0
                    break


def kept(evidence: Evidence) -> Topology:
    """The topology, with each existing class that can serve a whole model."""
    weight: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    models = collections.defaultdict(set)
    for member in members(evidence):
        here = collections.defaultdict(list)
        for gpu, name, used in _classes_now(evidence, member):
            here[gpu.model].append((name, used))
            models[name].add(gpu.model)
        for model, found in here.items():
            # A class for each pair cannot be kept: a group is made of GPUs of one class.
            if len({name for name, _ in found}) == 1:
                weight[model][found[0][0]] += sum(1 + 1000 * used for _, used in found)

    chosen = {}
    for model, counts in weight.items():
        own = [name for name in sorted(counts) if len(models[name]) == 1]
        if usable := [name for name in own if re.fullmatch(names.CLASS.pattern, name)]:
            best = max(usable, key=counts.__getitem__)
            chosen[model] = None if best == traits.resource_class(model) else best

    def adopted(gpu: GpuSpec) -> GpuSpec:
        return dataclasses.replace(gpu, resource_class=chosen.get(gpu.model, gpu.resource_class))

    kinds = (dataclasses.replace(k, gpus=tuple(map(adopted, k.gpus))) for k in evidence.kinds)
    return Topology(tuple(kinds))


def afterwards(snapshot: Snapshot, found: list[AdoptedHost]) -> Snapshot:
    """The snapshot with each reported GPU in its groups, and with the other traits that it has."""
    hosts = {}
    for member in found:
        new = {
            device.id: dataclasses.replace(
                device,
                resource_class=gpu.placement_class,
                traits=frozenset(
                    [trait for trait in device.traits if not traits.claims_a_group(trait)]
                    + member.kind.gpu_traits(gpu, member.name)
                ),
            )
            for gpu, device in member.reported.items()
        }
        devices = tuple(new.get(device.id, device) for device in member.host.devices)
        hosts[member.host.id] = dataclasses.replace(member.host, devices=devices)
    return dataclasses.replace(snapshot, hosts=tuple(hosts.get(h.id, h) for h in snapshot.hosts))
