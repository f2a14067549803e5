"""The audit's findings, and what hosts report to Placement against the topology."""

from __future__ import annotations

import shlex
from typing import Iterator

from nvlink_sched.doctor import devices
from nvlink_sched.doctor.evidence import Evidence, Finding
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet import slots
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import traits
from nvlink_sched.model.topology import HostKind
from nvlink_sched.reports import audit, faults


def check(evidence: Evidence) -> Iterator[Finding]:
    snapshot = evidence.snapshot
    if snapshot is None:
        return
    named = [name for kind in evidence.kinds for name in kind.hosts]
    for name in named:
        if evidence.host(name) is None:
            problem = "The topology has this host, and Nova does not."
            remedy = "Use the name that `openstack compute service list` shows, or remove it."
            yield Finding("host-missing", name, problem, remedy)
    if not snapshot.gpu_hosts and not named:
        problem = f"No host reports a GPU with the trait {traits.MANAGED}."
        remedy = "Run doctor with the topology file and a compute's nova.conf."
        yield Finding("host-no-gpus", "Placement", problem, remedy)

    yield from _of_the_audit(evidence, snapshot)
    for host in snapshot.hosts:
        yield from _interlock(host)
        found = evidence.kind(host.name)
        # A kind that lists no hosts stands only for the hosts that have GPUs.
        if found and (found[0].hosts or host.gpus):
            yield from _against_kind(host, *found)
        elif host.gpus and evidence.topology:
            problem = "This host has NVLink GPUs, and is not in the topology."
            yield Finding("host-unlisted", host.name, problem, "Add it to the topology file.")


def _of_the_audit(evidence: Evidence, snapshot: Snapshot) -> Iterator[Finding]:
    for each in audit.findings(snapshot):
        # On a host without a roster, only the topology can tell which GPU has vanished.
        if not (each.kind == "gpu-vanished" and not each.gpus and evidence.kind(each.host)):
            yield Finding(each.kind, each.where, each.problem, each.remedy)


def _interlock(host: Host) -> Iterator[Finding]:
    if traits.INTERLOCK in host.traits:
        yield Finding(
            "interlock-defeated",
            host.name,
            f"This host has the trait {traits.INTERLOCK}, so a scheduler that lost the plugin "
            "would split servers here instead of refusing them.",
            f"Remove the trait from resource provider {host.id}.",
        )


def _against_kind(host: Host, kind: HostKind, name: str) -> Iterator[Finding]:
    reported = {d.address: d for d in host.devices if d.resource_class != "VGPU"}
    reported.update((gpu.address, gpu) for gpu in host.gpus)
    present = {gpu: reported[gpu.address] for gpu in kind.gpus if gpu.address in reported}
    if kind.gpus and not present:
        problem = "This host reports none of its GPUs to Placement."
        yield Finding("host-no-gpus", host.name, problem, devices.render(name))
        return

    in_the_audit = {slot.address for slot in slots.incomplete(host)}
    for gpu in kind.gpus:
        if gpu not in present and gpu.address not in in_the_audit:
            lost = sum(gpu.index in members for members in kind.sets)
            effect = f", which takes {lost} set{'s' * (lost > 1)} out of service" if lost else ""
            problem = f"GPU {gpu.index} at {gpu.address} ({gpu.model}) has vanished{effect}."
            yield Finding("gpu-vanished", host.name, problem, faults.LOOK_ON_THE_HOST)
    known = {gpu.address for gpu in kind.gpus}
    extra = [gpu.address for gpu in host.gpus if gpu.address not in known and not gpu.is_slice]
    if extra:
        problem = f"The topology does not have its GPU {listed(extra)}."
        remedy = f"Run `nvlink-sched topology discover --host {shlex.quote(name)}` on it again."
        yield Finding("gpu-unlisted", host.name, problem, remedy)

    changed = {gpu: d for gpu, d in present.items() if d.resource_class != gpu.placement_class}
    if changed:
        gpu, device = max(changed.items(), key=lambda item: item[1].used)
        problem = (
            f"Its {gpu.model} GPUs are {device.resource_class} in Placement, and "
            f"{gpu.placement_class} in the topology."
        )
        if device.used:
            problem += " With that class on a GPU in use, nova-compute would not start."
            remedy = "Run `nvlink-sched adopt`, which keeps the classes that are in use."
            yield Finding("class-in-use", host.name, problem, remedy)
        else:
            yield Finding("host-class", host.name, problem, devices.render(name))

    nics = [reported[nic.address] for nic in kind.nics if nic.address in reported]
    if absent := [nic.address for nic in kind.nics if nic.address not in reported]:
        problem = f"It does not report the topology's NIC {listed(absent)} to Placement."
        remedy = f"{devices.render(name)} A NIC that Neutron uses does not belong in the topology."
        yield Finding("nic-missing", host.name, problem, remedy)

    actual = {device.address: device.traits for device in (*present.values(), *nics)}
    wrong = devices.trait_differences(kind, name, actual)
    if wrong:
        problem = f"Its traits in Placement differ from the topology: {'; '.join(wrong[:4])}."
        yield Finding("host-traits", host.name, problem, devices.render(name))
