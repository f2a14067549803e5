"""Finds the other functions of a GPU's card, such as its audio, in what libvirt says of a host."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from defusedxml import ElementTree

_DISPLAY_CLASS, _BRIDGE_CLASS = 0x03, 0x06


class Function(NamedTuple):
    """One PCI function of a host."""

    address: str
    iommu_group: str | None
    is_virtual: bool
    base_class: int


def parse(xml: str) -> Function:
    """Read libvirt's node device XML."""
    pci = ElementTree.fromstring(xml).findall("capability[@type='pci']")[0]
    parts = (int(pci.findtext(part, "0")) for part in ("domain", "bus", "slot", "function"))
    group = pci.find("iommuGroup")
    return Function(
        address="{:04x}:{:02x}:{:02x}.{:x}".format(*parts),
        iommu_group=None if group is None else group.get("number"),
        is_virtual=pci.find("capability[@type='phys_function']") is not None,
        base_class=int(pci.findtext("class", "0"), 16) >> 16,
    )


def card(address: str) -> str:
    """What the addresses of one card's functions have in common."""
    return address.rpartition(".")[0]


def of(gpu: Function, functions: Iterable[Function]) -> list[Function]:
    """The ordinary functions of a GPU's card, which may be its companions.

    Virtual functions can have addresses on the card too, but each is a device for another guest.
    """
    return sorted(
        function
        for function in functions
        if card(function.address) == card(gpu.address)
        and function.address != gpu.address
        and not (function.is_virtual or gpu.is_virtual)
        and function.base_class not in (_DISPLAY_CLASS, _BRIDGE_CLASS)
    )


def share_a_group(gpu: Function, function: Function) -> bool:
    """Whether the IOMMU cannot tell the two apart, so that only one guest can use either."""
    return gpu.iommu_group is not None and gpu.iommu_group == function.iommu_group
