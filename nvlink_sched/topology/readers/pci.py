"""Listings of a host's PCI devices, and of the RDMA names that its NICs have."""

from __future__ import annotations

import re
from typing import NamedTuple

from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.hardware import nic_products
from nvlink_sched.topology.readers.capture import Capture, number

_RDMA_SYMLINK = re.compile(rf"/({names.ADDRESS})/infiniband/([\w.-]+)")
_IBDEV2NETDEV = re.compile(rf"^({names.ADDRESS})\s+([\w.-]+)\s+\(.*==>")
_HEX = "[0-9a-fA-F]{4}"
_START = re.compile(rf"({names.ADDRESS})\s")
_NAMED = re.compile(rf"[^\[]{{1,80}}\[({_HEX})\]:\s(.{{0,300}}?)\[({_HEX}):({_HEX})\]")
_NUMERIC = re.compile(rf"\s*({_HEX}):\s()({_HEX}):({_HEX})")
_WITHOUT_IDS = re.compile(rf"\s*([A-Za-z0-9][A-Za-z0-9 -]{{2,60}}?)(?: \[{_HEX}\])?:\s+(\S.*)")
_GROUP = re.compile(r"(?i)IOMMU Group ([0-9]+):?\s*")
"""Scripts print the IOMMU group before each device, or as a line above the group's devices."""
_BUSES = re.compile(r"Bus: primary=\w\w,\s+secondary=([0-9a-f]{2}),\s+subordinate=([0-9a-f]{2})")
# The ids behind the names that lspci prints without -nn, for the devices that matter.
_CLASSES = {
    "Ethernet controller": "0200",
    "Infiniband controller": "0207",
    "Network controller": "0280",
    "VGA compatible controller": "0300",
    "3D controller": "0302",
    "Display controller": "0380",
    "Host bridge": "0600",
    "PCI bridge": "0604",
    "Bridge": "0680",
    "Processing accelerators": "1200",
}
_VENDORS = {
    "NVIDIA Corporation": surveys.NVIDIA,
    "Advanced Micro Devices, Inc. [AMD/ATI]": surveys.AMD,
    "Mellanox Technologies": nic_products.MELLANOX,
    "Broadcom Inc. and subsidiaries": "14e4",
    "Intel Corporation": "8086",
}
_GPUS = {
    "A100 SXM4 40GB": "20b0",
    "A100 SXM4 80GB": "20b2",
    "H100 SXM5 80GB": "2330",
    "H200 SXM 141GB": "2335",
    "A800-SXM4-80GB": "20f3",
    "H800": "2324",
    "H20": "2329",
    "H20 HBM3e": "232c",
    "H100 SXM5 94GB": "2339",
    "B200": "2901",
    "HGX B200 168GB": "2909",
    "HGX GB200": "2941",
    "B300 SXM6 AC": "3182",
}
_PRODUCTS = {**{f"[{name}": value for name, value in _GPUS.items()}, **nic_products.IDS_BY_NAME}


def read_rdma(capture: Capture, survey: surveys.Survey) -> bool:
    """Read RDMA devices' addresses from ``ls -l /sys/class/infiniband`` or ``ibdev2netdev -v``."""
    found = False
    for place, line in capture.lines:
        if match := _RDMA_SYMLINK.search(line) or _IBDEV2NETDEV.match(line):
            address, name = names.address(match[1]) or "", match[2].lower()
            if survey.rdma_devices.setdefault(name, address) != address:
                raise place.error(
                    f"{name} is at {address} here, and at {survey.rdma_devices[name]} in another "
                    "input. Give each host's files a folder of their own."
                )
            found = True
    return found


class _Bridge(NamedTuple):
    address: str
    first_bus: str
    last_bus: str
    """The range of buses below the bridge, each with its domain: ``0000:16``."""


def read_lspci(capture: Capture, survey: surveys.Survey) -> bool:
    """Read ``lspci``, best with ``-Dnn`` and ``-k`` or ``-vv``, or a list of IOMMU groups."""
    found = []
    bridges = []
    device = heading = None
    for place, line in capture.lines:
        group = heading
        if labelled := _GROUP.match(line):
            group, line = labelled[1], line[labelled.end() :]
            heading = None if line else group
        if start := _START.match(line):
            device = _device(place, start[1], line[start.end() :])
            if device:
                device.iommu_group = group
                found.append(device)
        elif not device or not line:
            continue
        elif buses := _BUSES.match(line):
            domain = device.address.partition(":")[0]
            bridges.append(_Bridge(device.address, f"{domain}:{buses[1]}", f"{domain}:{buses[2]}"))
        else:
            heading = heading if ": " in line else None  # A prompt ends the list of groups.
            _detail(device, line)
    if not any(device.class_id for device in found):
        return False  # Lines of some other output, which only begin with an address.

    for device in found:
        if bridges:
            device.switch = surveys.switch(_bridges_above(device, bridges))
        _merge(device, survey.devices.setdefault(device.address, device))
    for device in found:
        # lspci does not mark virtual functions. They follow their GPU on its bus.
        parent = survey.devices.get(device.address[:-4] + "00.0")
        if parent and parent.is_gpu and parent.address != device.address:
            survey.devices[device.address].is_virtual = device.class_id == parent.class_id
    return True


def _bridges_above(device: surveys.PciDevice, bridges: list[_Bridge]) -> list[str]:
    """From the root port down: a bridge's buses are always higher than those of its parent."""
    bus = device.address.rpartition(":")[0]
    return sorted(
        bridge.address
        for bridge in bridges
        # A bridge that the firmware left unconfigured claims bus 00.
        if bridge.address < bridge.first_bus <= bus <= bridge.last_bus
    )


def _merge(device: surveys.PciDevice, known: surveys.PciDevice) -> None:
    for key in ("class_id", "vendor_id", "product_id"):
        ours, theirs = getattr(device, key), getattr(known, key)
        if ours and theirs and ours != theirs and key != "class_id":
            raise device.place.error(
                f"{device.address} is another device at {known.place}. "
                "Give each host's files a folder of their own."
            )
        setattr(known, key, theirs or ours)
    for key, value in vars(device).items():
        if getattr(known, key) is None:
            setattr(known, key, value)
    known.virtual_functions = max(known.virtual_functions, device.virtual_functions)


def _device(place: surveys.Place, address: str, rest: str) -> surveys.PciDevice | None:
    if match := _NAMED.match(rest) or _NUMERIC.match(rest):
        description = match[2]
        class_id, vendor_id, product_id = (match[group].lower() for group in (1, 3, 4))
    elif match := _WITHOUT_IDS.match(rest):
        description = re.sub(r"\s\((rev|prog-if) .*", "", match[2])
        class_id, vendor_id, product_id = _ids_of_names(match[1], description)
    else:
        return None
    # The marketing name is in the last brackets: "GH100 [H100 SXM5 80GB]".
    name = re.search(r"\[([^\[\]]+)\]\s*$", description)
    return surveys.PciDevice(
        place,
        names.address(address) or "",
        class_id=class_id,
        vendor_id=vendor_id,
        product_id=product_id,
        name=name[1] if name else None,
        is_virtual="Virtual Function" in description,
    )


def _detail(device: surveys.PciDevice, line: str) -> None:
    if match := re.search("NUMA node:? ([0-9]{1,3})", line):
        device.numa_node = number(match[1])
    if match := re.search("IOMMU group:? ([0-9]+)", line):
        device.iommu_group = match[1]
    if match := re.search("Number of VFs: ([0-9]{1,5})", line):
        device.virtual_functions = int(match[1])
    if match := re.search("VF offset: ([0-9]{1,3}), stride: 1,", line):
        device.vf_offset = int(match[1])
    if match := re.fullmatch(r"Kernel driver in use: ([\w-]+)", line):
        device.driver = match[1]
    # Only root sees capabilities, and only the extended capabilities can show SR-IOV.
    if re.match(r"Capabilities: \[[0-9a-f]{3}", line):
        device.sriov = bool(device.sriov) or "SR-IOV" in line


def _ids_of_names(class_name: str, description: str) -> tuple[str, str, str]:
    """The class, vendor and product. Each is empty where its name is not known."""
    vendor = next((value for name, value in _VENDORS.items() if description.startswith(name)), "")
    # lspci gives the id itself for a product that its own list lacks.
    if unnamed := re.search(r"\bDevice ([0-9a-f]{4})$", description):
        product = unnamed[1]
    else:
        ending = description.rstrip("]")
        product = next((value for name, value in _PRODUCTS.items() if ending.endswith(name)), "")
    return _CLASSES.get(class_name, ""), vendor, product if vendor else ""
