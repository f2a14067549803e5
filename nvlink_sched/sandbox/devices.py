"""The PCI devices of a simulated host, described as libvirt describes real ones."""

from __future__ import annotations

import uuid
from typing import Container, Iterator, NamedTuple

from nvlink_sched.model import slices
from nvlink_sched.model.topology import GpuSpec, HostKind, NicSpec, SlicedGpu

_GPU_CLASS, _AUDIO_CLASS, _INFINIBAND_CLASS = 0x030200, 0x040300, 0x020700

# Nova's own template cannot express a PCI domain, and GB300 GPUs differ by nothing else.
_DEVICE = """
<device>
  <name>pci_{name}</name>
  <parent>computer</parent>
  <driver><name>vfio-pci</name></driver>
  <capability type='pci'>
    <class>0x{function.pci_class:06x}</class>
    <domain>{0}</domain><bus>{1}</bus><slot>{2}</slot><function>{3}</function>
    <product id='0x{function.product_id}'>Simulated</product>
    <vendor id='0x{function.vendor_id}'>Simulated</vendor>
    <iommuGroup number='{function.group}'>{members}</iommuGroup>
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


class Function(NamedTuple):
    """A GPU, one of its companions, or a NIC."""

    address: str
    vendor_id: str
    product_id: str
    pci_class: int
    group: int
    """Its IOMMU group. A GPU shares one with its companions, and a NIC has one to itself."""
    card: GpuSpec | NicSpec


def functions(kind: HostKind | None) -> Iterator[Function]:
    cards: list[GpuSpec | NicSpec] = [*kind.gpus, *kind.nics] if kind else []
    for group, card in enumerate(cards):
        pci_class = _GPU_CLASS if isinstance(card, GpuSpec) else _INFINIBAND_CLASS
        yield Function(card.address, card.vendor_id, card.product_id, pci_class, group, card)
        for companion in card.companions if isinstance(card, GpuSpec) else ():
            yield Function(*companion, _AUDIO_CLASS, group, card)


def numa_nodes(kind: HostKind | None) -> int:
    return max([2, *((gpu.numa_node or 0) + 1 for gpu in (kind.gpus if kind else ()))])


def describe(kind: HostKind | None, missing: Container[str] = ()) -> dict[str, str]:
    """libvirt's node device XML for each GPU, companion function and NIC, by PCI address."""
    sliced = {each.gpu.address: each for each in kind.sliced} if kind else {}
    found = {}
    of_host = list(functions(kind))
    for function in of_host:
        card = function.card
        has_sriov = function.address == card.address and card.device_type == "type-PF"
        more = "<capability type='virt_functions'/>" if has_sriov else ""
        if function.address in sliced:
            more += _mdev_types(sliced[function.address], function.address)
        members = [each.address for each in of_host if each.group == function.group]
        found[function.address] = _xml(function, members, more)
    for gpu, slicing in sliced.values():
        if gpu.address in missing or not slicing.vfs:
            continue
        parent = (
            f"<capability type='phys_function'>{_MEMBER.format(*_parts(gpu.address))}</capability>"
        )
        # As a real GPU does, it has more virtual functions than slices.
        for address in [*slicing.vfs, slices.function_after(slicing.vfs[-1], 1)]:
            vf = Function(address, gpu.vendor_id, gpu.product_id, _GPU_CLASS, len(found), gpu)
            more = parent + _mdev_types(sliced[gpu.address], address)
            found[address] = _xml(vf, [address], more)
    return {address: xml for address, xml in found.items() if address not in missing}


def _xml(function: Function, members: list[str], capabilities: str) -> str:
    node = function.card.numa_node
    parts = _parts(function.address)
    return _DEVICE.format(
        *(int(part, 16) for part in parts),
        name="_".join(parts),
        function=function,
        members="".join(_MEMBER.format(*_parts(each)) for each in members),
        sriov=capabilities,
        numa="" if node is None else f"<numa node='{node}'/>",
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
