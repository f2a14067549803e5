"""A GPU is either ours or a source of vGPUs. Offered both ways, it is handed out twice."""

from __future__ import annotations

from typing import Iterable, Iterator

from nvlink_sched.doctor.evidence import Evidence, Finding, Service
from nvlink_sched.files.lists import listed
from nvlink_sched.model import slices
from nvlink_sched.novaconf import mediated
from nvlink_sched.topology import names

_CHOOSE = "or take the GPU out of device_spec and the topology."


def check(evidence: Evidence) -> Iterator[Finding]:
    for service in evidence.running("compute"):
        found = evidence.kind(service.host)
        gpus = [gpu.address for gpu in found[0].gpus if service.spec_for(gpu)] if found else []
        yield from _in_conf(service, gpus)

    for host in evidence.snapshot.gpu_hosts if evidence.snapshot else ():
        ours = [gpu.address for gpu in host.gpus]
        others = (device for device in host.devices if device not in host.gpus)
        parents = [d.address for d in others if d.resource_class == "VGPU" or d.address in ours]
        if both := _on_cards(ours, parents):
            problem = f"Placement offers {listed(both)} both whole and as vGPUs."
            remedy = f"List only other GPUs in each mdev type's device_addresses, {_CHOOSE}"
            yield Finding("gpu-also-vgpu", host.name, problem, remedy)


def _in_conf(service: Service, gpus: list[str]) -> Iterator[Finding]:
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
