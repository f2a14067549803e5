"""The PCI devices of a simulated host, described as libvirt describes real ones."""

from __future__ import annotations

import uuid
from typing import Container

from nvlink_sched.model import slices
from nvlink_sched.model.topology import Companion, GpuSpec, HostKind, NicSpec, SlicedGpu

_GPU_CLASS, _AUDIO_CLASS, _INFINIBAND_CLASS = 0x030200, 0x040300, 0x020700

# Nova's own template cannot express a PCI domain, and GB300 GPUs differ by nothing else.
_DEVICE = """
<device>
  <name>pci_{name}</name>
  <parent>computer</parent>
  <driver><name>vfio-pci</name></driver>
  <capability type='pci'>
    <class>0x{pci_class:06x}</class>
    <domain>{0}</domain><bus>{1}</bus><slot>{2}</slot><function>{3}</function>
    <product id='0x{function.product_id}'>Simulated</product>
    <vendor id='0x{function.vendor_id}'>Simulated</vendor>
    <iommuGroup number='{group}'>{members}</iommuGroup>
    {sriov}{numa}
  </capability>
</device>
"""
_MEMBER = "<address domain='0x{}' bus='0x{}' slot='0x{}' function='0x{}'/>"
_MDEV_TYPES = (
    "<capability type='mdev_types'><type id='{}'><name>Simulated</name><deviceAPI>vfio-pci"
    "</deviceAPI><availableInstances>{}</availableInstances></type></capability>"
)
_MDEV = """
<device>
  <name>{name}</name>
  <parent>pci_{parent}</parent>
  <capability type='mdev'><type id='{mdev_type}'/><iommuGroup number='0'/></capability>
</device>
"""


def describe(kind: HostKind | None, missing: Container[str] = ()) -> dict[str, str]:
    """libvirt's node device XML for each GPU, companion function and NIC, by PCI address.

    A GPU shares an IOMMU group with its companions. A NIC has a group to itself.
    """
    cards: list[GpuSpec | NicSpec] = [*kind.gpus, *kind.nics] if kind else []
    sliced = {each.gpu.address: each for each in kind.sliced} if kind else {}
    found = {}
    for group, card in enumerate(cards):
        functions: dict[GpuSpec | NicSpec | Companion, int] = {card: _INFINIBAND_CLASS}
        if isinstance(card, GpuSpec):
            functions = {card: _GPU_CLASS, **dict.fromkeys(card.companions, _AUDIO_CLASS)}
        for function, pci_class in functions.items():
            has_sriov = function is card and card.device_type == "type-PF"
            more = "<capability type='virt_functions'/>" if has_sriov else ""
            if function.address in sliced:
                more += _mdev_types(sliced[function.address], function.address)
            members = [each.address for each in functions]
            found[function.address] = _xml(function, card, pci_class, group, members, more)
    for gpu, slicing in sliced.values():
        if gpu.address in missing or not slicing.vfs:
            continue
        parent = (
            f"<capability type='phys_function'>{_MEMBER.format(*_parts(gpu.address))}</capability>"
        )
        # As a real GPU does, it has more virtual functions than slices.
        for address in [*slicing.vfs, slices.function_after(slicing.vfs[-1], 1)]:
            vf = Companion(address, gpu.vendor_id, gpu.product_id)
            more = parent + _mdev_types(sliced[gpu.address], address)
            found[address] = _xml(vf, gpu, _GPU_CLASS, len(found), [address], more)
    return {address: xml for address, xml in found.items() if address not in missing}


def _xml(
    function: GpuSpec | NicSpec | Companion,
    card: GpuSpec | NicSpec,
    pci_class: int,
    group: int,
    members: list[str],
    capabilities: str,
) -> str:
    parts = _parts(function.address)
    return _DEVICE.format(
        *(int(part, 16) for part in parts),
        name="_".join(parts),
        pci_class=pci_class,
        function=function,
        group=group,
        members="".join(_MEMBER.format(*_parts(each)) for each in members),
        sriov=capabilities,
        numa="" if card.numa_node is None else f"<numa node='{card.numa_node}'/>",
    )


def _mdev_types(sliced: SlicedGpu, address: str) -> str:
    """The slices' parents report no available instances, since their mdevs are made in advance."""
    if not sliced.is_mediated or (sliced.slicing.vfs and address == sliced.gpu.address):
        return ""
    return _MDEV_TYPES.format(sliced.slicing.mdev_type, int(address not in sliced.functions))


def mediated(kind: HostKind | None) -> dict[str, tuple[SlicedGpu, str]]:
    """By the UUID of each mediated device, its GPU and the address of its parent."""
    found = {}
    sliced_gpus = [each for each in kind.sliced if each.is_mediated] if kind else []
    for sliced in sliced_gpus:
        for number in range(sliced.slicing.count):
            parent = sliced.functions[number % len(sliced.functions)]
            found[str(uuid.uuid5(uuid.NAMESPACE_OID, f"{parent} {number}"))] = sliced, parent
    return found


def describe_mediated(kind: HostKind | None, missing: Container[str]) -> dict[str, str]:
    """libvirt's node device XML for each mediated device, by its name."""
    found = {}
    for key, (sliced, parent) in mediated(kind).items():
        name, of = f"mdev_{key.replace('-', '_')}", "_".join(_parts(parent))
        if sliced.gpu.address not in missing:
            found[name] = _MDEV.format(name=name, parent=of, mdev_type=sliced.slicing.mdev_type)
    return found


def _parts(address: str) -> list[str]:
    return address.replace(".", ":").split(":")
