"""A host's devices from sysfs, which shows a PCI device whichever driver holds it."""

from __future__ import annotations

import os
from pathlib import Path

from nvlink_sched import exceptions
from nvlink_sched.model import slices
from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.readers.capture import number
from nvlink_sched.topology.readers.slices import creatable
from nvlink_sched.topology.survey import VgpuType

_IFF_UP = 0x1
_XGMI = 11


def _attribute(path: Path) -> str:
    """Empty where the kernel has no such attribute, or will not show it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def devices(root: str) -> dict[str, surveys.PciDevice]:
    folder = Path(root, "bus/pci/devices")
    try:
        return {entry.name: _device(entry) for entry in sorted(folder.iterdir())}
    except OSError as error:
        raise exceptions.Error(
            f"{folder}: cannot read: {error.strerror}. Run this on the GPU host itself."
        ) from error


def rdma_devices(root: str) -> dict[str, str]:
    """PCI address by a name such as ``mlx5_0``."""
    found = Path(root, "bus/pci/devices").glob("*/infiniband/*")
    return {path.name.lower(): path.parents[1].name for path in found}


def vgpu_types(root: str) -> list[VgpuType]:
    """What NVIDIA's vGPU driver offers on each function, and what it has made there."""
    found, folder = [], Path(root, "bus/pci/devices")
    for path in sorted(folder.glob("*/nvidia/current_vgpu_type")):
        place, address = surveys.Place(str(path)), path.parents[1].name
        if current := number(_attribute(path)):
            found.append(VgpuType(place, address, current, "", form=slices.VF, is_current=True))
        listed = creatable(_attribute(path.with_name("creatable_vgpu_types")).splitlines())
        found += (VgpuType(place, address, n, name, form=slices.VF) for n, name in listed.items())
    for path in sorted(folder.glob("*/mdev_supported_types/nvidia-*")):
        place, address = surveys.Place(str(path)), path.parents[1].name
        if type_number := number(path.name.partition("-")[2]):
            name = _attribute(path / "name")
            found.append(VgpuType(place, address, type_number, name, form=slices.MDEV))
    return found


def _device(folder: Path) -> surveys.PciDevice:
    def link(name: str) -> str:
        return os.path.basename(os.readlink(folder / name)) if (folder / name).is_symlink() else ""

    return surveys.PciDevice(
        surveys.Place(str(folder)),
        folder.name,
        class_id=_attribute(folder / "class")[2:6],
        vendor_id=_attribute(folder / "vendor")[2:],
        product_id=_attribute(folder / "device")[2:],
        numa_node=number(_attribute(folder / "numa_node")),
        iommu_group=link("iommu_group"),
        driver=link("driver") or None,
        # libvirt, and so Nova, calls a device a PF when it could have virtual functions.
        sriov=bool(number(_attribute(folder / "sriov_totalvfs"))),
        virtual_functions=number(_attribute(folder / "sriov_numvfs")) or 0,
        is_virtual=bool(link("physfn")),
        # The folder links to /sys/devices/pci0000:15/BRIDGE/BRIDGE/.../DEVICE.
        switch=surveys.switch(
            [part for part in folder.resolve().parts[:-1] if names.address(part)]
        ),
        interfaces_up=tuple(each.name for each in sorted(folder.glob("net/*")) if _is_up(each)),
        vf_offset=number(_attribute(folder / "sriov_offset")),
    )


def _is_up(interface: Path) -> bool:
    """Whether the host set an interface up, with or without a carrier. Unreadable flags mean up."""
    try:
        return bool(int(_attribute(interface / "flags"), 16) & _IFF_UP)
    except ValueError:
        return True


def read_kfd(root: str, survey: surveys.Survey) -> bool:
    """Add the AMD GPUs and xGMI links that amdgpu's KFD shows. Return False if it shows no GPU."""
    folder = Path(root, "class/kfd/kfd/topology/nodes")
    place = surveys.Place(str(folder))
    addresses = {}
    for entry in folder.glob("[0-9]*"):
        found = _kfd_properties(entry)
        if found.get("simd_count") and "location_id" in found:
            # A GPU in a partitioned mode is several nodes, numbered in the function's bits.
            bus, slot = found["location_id"] >> 8, found["location_id"] >> 3 & 31
            addresses[int(entry.name)] = f"{found.get('domain', 0):04x}:{bus:02x}:{slot:02x}.0"
    if not addresses:
        return False

    ordered = sorted(set(addresses.values()))
    index = {node: ordered.index(address) for node, address in addresses.items()}
    seen = set()
    for node in addresses:
        for link in map(_kfd_properties, (folder / str(node) / "io_links").glob("[0-9]*")):
            peer = index.get(link.get("node_to", -1))
            if link.get("type") == _XGMI and peer is not None and peer != index[node]:
                seen.add((index[node], peer))
    survey.matrices.append(surveys.Matrix.of_pairs(surveys.AMD, place, len(ordered), seen))

    gpus = []
    for position, address in enumerate(ordered):
        device = Path(root, "bus/pci/devices", address)
        memory = number(_attribute(device / "mem_info_vram_total")) or 0
        gpu = surveys.Sighting(place, position, address, vendor_id=surveys.AMD)
        gpu.name = _attribute(device / "product_name") or None
        gpu.memory_mib = memory >> 20 or None
        gpus.append(gpu)
    survey.listings.append(surveys.Listing(gpus))
    survey.driver = _attribute(Path(root, "module/amdgpu/version")) or None
    return True


def _kfd_properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _attribute(folder / "properties").splitlines())
    return {key: int(value) for key, _, value in pairs if value.isdecimal()}
