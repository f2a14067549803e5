"""Change GPUs between whole and sliced: cordon, drain, the steps on the host, check, return.

The topology file says what each GPU is to be, and Placement what it is. So a run needs no memory of
an earlier one but the cordon's reason. nova-compute does not start if a GPU changes its resource
class under a server, so the steps on the host are given only for GPUs that are cordoned and empty.
"""

from __future__ import annotations

import shlex
from typing import Iterator, NamedTuple

from nvlink_sched.fleet import slots
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import slices, traits
from nvlink_sched.model.topology import GpuSpec, HostKind, SlicedGpu

REASON = "nvlink-sched gpu convert"
SCRIPT = "/etc/nvlink-sched/slices.sh"


class GpuChange(NamedTuple):
    gpu: GpuSpec
    slot: slots.Slot | None
    """None while Placement does not have the GPU."""
    now: str
    wanted: str


class ConversionRow(NamedTuple):
    gpu: int
    address: str
    now: str
    wanted: str
    next: str
    """``cordon``, ``drain``, ``host``, ``return`` or ``done``."""
    servers: list[str]


def _described(model: str, count: int, is_mediated: bool) -> str:
    name = slices.name_of(model)
    return f"{count} of {name.label if name else model} ({slices.FORMS[is_mediated]})"


def _is_ours(host: Host, address: str) -> bool:
    note = host.cordon_notes.get(address)
    return note is not None and note.reason == REASON


def _compared(kind: HostKind, name: str, host: Host) -> Iterator[GpuChange]:
    present = {slot.address: slot for slot in slots.of(host) if slot.gpu}
    for gpu in kind.gpus:
        slot, now, wanted = present.get(gpu.address), "absent", "whole"
        if gpu.slicing:
            sliced = SlicedGpu(gpu, gpu.slicing)
            wanted = _described(sliced.each.model, gpu.slicing.count, sliced.is_mediated)
            own = kind.slice_traits(sliced)
        else:
            own = kind.gpu_traits(gpu, name)
        if slot and slot.gpu:
            is_mediated = traits.MEDIATED in slot.gpu.traits
            now = _described(slot.model, len(slot.slices), is_mediated) if slot.slices else "whole"
            if now == wanted and _is_ours(host, gpu.address) and not slot.gpu.traits >= set(own):
                now += ", with other traits"
        yield GpuChange(gpu, slot, now, wanted)


def changes(kind: HostKind, name: str, host: Host) -> list[GpuChange]:
    """The GPUs that differ from the topology. A whole GPU that has vanished does not count.

    :param name: the host's name in the topology.
    """
    return [
        each
        for each in _compared(kind, name, host)
        if each.now != each.wanted
        and (each.slot or each.gpu.slicing or _is_ours(host, each.gpu.address))
    ]


def plan(snapshot: Snapshot, kind: HostKind, name: str, host: Host) -> list[ConversionRow]:
    pending = {each.gpu.address for each in changes(kind, name, host)}
    rows = []
    for gpu, _, now, wanted in _compared(kind, name, host):
        in_use = [each for each in host.devices if each.address == gpu.address and each.used]
        servers = (snapshot.server_of(each.consumer) for each in in_use)
        if gpu.address not in pending:
            step = "return" if _is_ours(host, gpu.address) else ""
        elif gpu.address not in host.cordoned:
            step = "cordon"
        else:
            step = "drain" if in_use else "host"
        if step:
            names = [each.name if each else "an allocation without a server" for each in servers]
            rows.append(
                ConversionRow(
                    gpu.index, gpu.address, now=now, wanted=wanted, next=step, servers=names
                )
            )
    return rows


def host_steps(pending: list[GpuChange], name: str, topology_path: str) -> list[str]:
    """Shell commands for the host, and comments for what differs between deployments."""
    render = shlex.join(["nvlink-sched", "config", "render", topology_path, "--host", name])
    steps = ["# Stop nova-compute. Running servers stay up."]
    for gpu, slot, _, _ in pending:
        if slot is None or slot.slices:
            steps += [
                f"# Remove any mediated devices of {gpu.address}: mdevctl stop and undefine.",
                f"/usr/lib/nvidia/sriov-manage -d {gpu.address}",
                f"nvidia-smi mig -i {gpu.address} -dci; nvidia-smi mig -i {gpu.address} -dgi",
                f"nvidia-smi -i {gpu.address} -mig 0",
            ]
        if gpu.slicing:
            steps.append(f"driverctl unset-override {gpu.address}  # if vfio-pci holds it")
    return [
        *steps,
        f"# Apply the binding of `{render} --format bind`, or the form of it that you use.",
        f"{render} --format slices -o {SCRIPT} && sh {SCRIPT}",
        shlex.join(["nvlink-sched", "topology", "check", topology_path, "--host", name]),
        f"# Only if that passed: put the lines of `{render} --nova-conf FILE` into nova.conf.",
        "# Start nova-compute. A new profile also needs its alias on the controllers.",
    ]
