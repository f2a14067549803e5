"""Companion functions, and the IOMMU problems that keep a GPU or a NIC from a guest."""

from __future__ import annotations

from typing import Mapping

from nvlink_sched.model import topology as model
from nvlink_sched.topology.survey import PciDevice

_BRIDGES = ("0600", "0604")


def companions(address: str, devices: Mapping[str, PciDevice]) -> tuple[model.Companion, ...]:
    """The other functions of a GPU's card. No other device may be taken from the host."""
    gpu = devices.get(address)
    return tuple(
        model.Companion(other.address, other.vendor_id, other.product_id)
        for _, other in sorted(devices.items())
        if gpu and _is_companion(other, gpu) and other.product_id
    )


def _is_companion(other: PciDevice, gpu: PciDevice) -> bool:
    return other.card == gpu.card and other is not gpu and not (other.is_gpu or other.is_virtual)


def problems(address: str, devices: Mapping[str, PciDevice], is_sliced: bool = False) -> list[str]:
    device = devices.get(address)
    if device is None:
        return []
    found = []
    other_cards = [
        f"{other.address} [{other.vendor_id}:{other.product_id}]"
        for _, other in sorted(devices.items())
        if other.iommu_group == device.iommu_group
        and other.card != device.card
        and other.class_id not in _BRIDGES
    ]
    if device.iommu_group == "":
        found.append("it is in no IOMMU group. Enable the IOMMU in the firmware and the kernel.")
    elif device.iommu_group and other_cards:
        found.append(
            f"its IOMMU group {device.iommu_group} also holds {', '.join(other_cards)}, so it "
            "cannot go to a guest alone. Enable ACS in the firmware, or move the card."
        )
    for _, other in sorted(devices.items()):
        if device.is_gpu and _is_companion(other, device) and not other.product_id:
            found.append(
                f"no input gives the ids of {other.address} on its card, which is left out. "
                "Add the output of `lspci -Dnn`."
            )
    if device.virtual_functions and not is_sliced:
        found.append(
            f"it has {device.virtual_functions} virtual functions enabled, and Nova cannot report "
            "both them and the device to Placement. Write 0 to its sriov_numvfs."
        )
    return found
