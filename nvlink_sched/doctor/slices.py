"""GPUs that several servers share: the topology's slices, and an operator's own vGPUs."""

from __future__ import annotations

import dataclasses
import shlex
from typing import Iterable, Iterator

from nvlink_sched.doctor import devices
from nvlink_sched.doctor.evidence import CONTROLLERS, Evidence, Finding, Service
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet import slots
from nvlink_sched.model import slices, versions
from nvlink_sched.model.topology import HostKind, SlicedGpu
from nvlink_sched.novaconf import mediated
from nvlink_sched.novaconf.pci_entries import Entry
from nvlink_sched.operations.maintenance import convert_plan
from nvlink_sched.topology import names

_CHOOSE = "or take the GPU out of device_spec and the topology."


def check(evidence: Evidence) -> Iterator[Finding]:
    """Check that nova.conf offers only the slices of a sliced GPU, and that Placement has them."""
    if evidence.topology is None:
        return
    by_name = {kind.name: kind for kind in evidence.topology.kinds}
    for service in evidence.running("compute"):
        if found := evidence.kind(service.host):
            yield from _compute(service, by_name[found[0].name], found[1])
    for service in evidence.running(*CONTROLLERS):
        yield from _aliases(service, list(evidence.topology.slice_models.values()))

    snapshot = evidence.snapshot
    if snapshot is None:
        return
    for host in snapshot.hosts:
        found = evidence.kind(host.name)
        if not (found and host.gpus):
            continue
        kind = by_name[found[0].name]
        in_the_audit = {slot.address for slot in slots.incomplete(host)}
        for change in convert_plan.changes(kind, found[1], host):
            if change.gpu.address in in_the_audit:
                continue
            if change.gpu.slicing or (change.slot and change.slot.slices):
                command = f"nvlink-sched gpu convert TOPOLOGY {shlex.quote(host.name)}"
                problem = (
                    f"GPU {change.gpu.index} is {change.now} in Placement, and {change.wanted} in "
                    "the topology."
                )
                yield Finding("slices-differ", host.name, problem, f"See `{command}`.")
        has_vfs = not all(each.is_mediated for each in kind.sliced)
        if has_vfs and not versions.takes_unmanaged_devices(snapshot.compute_version):
            problem = (
                "Its slices are virtual functions, and Nova starts those only from release 31."
            )
            yield Finding("slices-form", host.name, problem, "Give them form: mdev.")


def _aliases(service: Service, models: list[SlicedGpu]) -> Iterator[Finding]:
    have = {alias.alias_class for alias in service.aliases if not alias.fault}
    for each in (sliced.each for sliced in models if not sliced.is_mediated):
        if each.placement_class not in have:
            problem = f"No alias asks for {each.placement_class}, the class of {each.model} slices."
            remedy = "Use the lines of `nvlink-sched config render TOPOLOGY`."
            yield Finding("alias-missing", service.source, problem, remedy)


def _compute(service: Service, kind: HostKind, host: str) -> Iterator[Finding]:
    yield from _aliases(service, kind.sliced)
    used: set[Entry | None] = set()
    for sliced in kind.sliced:
        of_functions = [
            service.spec_for(dataclasses.replace(sliced.gpu, address=address))
            for address in sliced.functions
        ]
        used.update(of_functions)
        in_the_way = [service.spec_for(sliced.gpu), *(of_functions if sliced.is_mediated else ())]
        for entry in dict.fromkeys(filter(None, in_the_way)):
            problem = (
                f"This offers the sliced GPU {sliced.gpu.index} a second time. nova-compute then "
                "hands it out twice, or does not start."
            )
            yield Finding("slices-also-whole", entry.where, problem, devices.render(host))
        lacks = (
            _mdev_lacks(service, sliced)
            if sliced.is_mediated
            else _vf_lacks(of_functions, kind, sliced)
        )
        if lacks:
            problem = f"The slices of GPU {sliced.gpu.index} lack {listed(lacks)}."
            yield Finding("slices-config", service.source, problem, devices.render(host))
    for entry in service.device_specs:
        if not entry.fault and slices.on_its_gpu(entry.traits) and entry not in used:
            problem = f"This offers a slice that {host}'s topology does not have."
            yield Finding("spec-stray", entry.where, problem, devices.render(host))


def _vf_lacks(entries: list[Entry | None], kind: HostKind, sliced: SlicedGpu) -> list[str]:
    found = [entry for entry in entries if entry]
    wanted = set(kind.slice_traits(sliced))
    has = {
        "a device_spec each": len(found) == len(entries),
        "their class": all(e.class_of(sliced.gpu) == sliced.each.placement_class for e in found),
        "their traits": all(entry.traits >= wanted for entry in found),
        '"managed": "no"': all(
            str(e.fields.get("managed")).lower() in ("no", "false") for e in found
        ),
    }
    return [what for what, is_there in has.items() if not is_there]


def _mdev_lacks(service: Service, sliced: SlicedGpu) -> list[str]:
    name = sliced.slicing.mdev_type
    enabled = mediated.enabled_types(service.conf)
    addresses = mediated.of_type(service.conf, name, "device_addresses")
    named = mediated.of_type(service.conf, name, "mdev_class")
    marked = "".join(each.value for each in service.conf.all("nvlink", "mediated_slices"))
    has = {
        f"the enabled type {name}": enabled and name in enabled.as_list(),
        "their device_addresses": addresses and {*sliced.functions} <= {*addresses.as_list()},
        "their mdev_class": named and named.value == sliced.each.placement_class,
        "[nvlink] mediated_slices": all(address in marked for address in sliced.functions),
        "[nvlink] compute_plugin": service.is_on("nvlink", "compute_plugin"),
    }
    return [what for what, is_there in has.items() if not is_there]


def check_vgpus(evidence: Evidence) -> Iterator[Finding]:
    """Find GPUs that are offered both whole and as vGPUs, and so are handed out twice."""
    for service in evidence.running("compute"):
        found = evidence.kind(service.host)
        gpus = [gpu.address for gpu in found[0].gpus if service.spec_for(gpu)] if found else []
        yield from _vgpus_in_conf(service, gpus)

    if evidence.snapshot is None:
        return
    for host in evidence.snapshot.gpu_hosts:
        ours = [gpu.address for gpu in host.gpus]
        others = (device for device in host.devices if device not in host.gpus)
        parents = [d.address for d in others if d.resource_class == "VGPU" or d.address in ours]
        if both := _on_cards(ours, parents):
            problem = f"Placement offers {listed(both)} both whole and as vGPUs."
            remedy = f"List only other GPUs in each mdev type's device_addresses, {_CHOOSE}"
            yield Finding("gpu-also-vgpu", host.name, problem, remedy)


def _vgpus_in_conf(service: Service, gpus: list[str]) -> Iterator[Finding]:
    enabled = mediated.enabled_types(service.conf)
    if enabled is None or not gpus:
        return
    for mdev in enabled.as_list():
        setting = mediated.of_type(service.conf, mdev, "device_addresses")
        if setting is None or not setting.as_list():
            problem = (
                "An mdev type here has no device_addresses, so it applies to every GPU that "
                f"supports it, and {listed(gpus)} would be offered both whole and as vGPUs."
            )
            remedy = "List the vGPU cards under device_addresses in each [mdev_<type>] section."
            yield Finding("gpu-also-vgpu", enabled.where, problem, remedy)
        elif both := _on_cards(gpus, filter(None, map(names.address, setting.as_list()))):
            problem = f"This offers {listed(both)} as vGPUs, and device_spec offers it whole."
            yield Finding("gpu-also-vgpu", setting.where, problem, f"Remove it here, {_CHOOSE}")


def _on_cards(gpus: list[str], parents: Iterable[str]) -> list[str]:
    cards = set(map(slices.card_of, parents))
    return [address for address in gpus if slices.card_of(address) in cards]
