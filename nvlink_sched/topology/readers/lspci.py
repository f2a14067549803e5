"""``lspci -Dnn``, with whatever ``-k`` and ``-vv`` add."""

from __future__ import annotations

import re

from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.readers.capture import Capture, number

_HEX = "[0-9a-fA-F]{4}"
_START = re.compile(rf"({names.ADDRESS})\s")
_NAMED = re.compile(rf"[^\[]{{1,80}}\[({_HEX})\]:\s(.{{0,300}}?)\[({_HEX}):({_HEX})\]")
_NUMERIC = re.compile(rf"\s*({_HEX}):\s()({_HEX}):({_HEX})")


def read(capture: Capture, survey: surveys.Survey) -> bool:
    found = []
    device = None
    for place, line in capture.lines:
        if start := _START.match(line):
            device = _device(place, start[1], line[start.end() :])
            found += [device] if device else []
        elif device:
            _detail(device, line)

    for device in found:
        known = survey.devices.setdefault(device.address, device)
        if (known.vendor_id, known.product_id) != (device.vendor_id, device.product_id):
            raise device.place.error(
                f"{device.address} is another device at {known.place}. "
                "Give each host's files a folder of their own."
            )
        for key, value in vars(device).items():
            if getattr(known, key) is None:
                setattr(known, key, value)
    for device in found:
        # lspci does not mark virtual functions. They follow their GPU on its bus.
        parent = survey.devices.get(device.address[:-4] + "00.0")
        if parent and parent.is_gpu and parent.address != device.address:
            survey.devices[device.address].is_virtual = device.class_id == parent.class_id
    return bool(found)


def _device(place: surveys.Place, address: str, rest: str) -> surveys.PciDevice | None:
    match = _NAMED.match(rest) or _NUMERIC.match(rest)
    if not match:
        return None
    # The marketing name is in the last brackets: "GH100 [H100 SXM5 80GB]".
    name = re.search(r"\[([^\[\]]+)\]\s*$", match[2])
    return surveys.PciDevice(
        place,
        names.address(address) or "",
        class_id=match[1].lower(),
        vendor_id=match[3].lower(),
        product_id=match[4].lower(),
        name=name[1] if name else None,
    )


def _detail(device: surveys.PciDevice, line: str) -> None:
    if match := re.search("NUMA node:? ([0-9]{1,3})", line):
        device.numa_node = number(match[1])
    if match := re.search("IOMMU group:? ([0-9]+)", line):
        device.iommu_group = match[1]
    if match := re.fullmatch(r"Kernel driver in use: ([\w-]+)", line):
        device.driver = match[1]
    # Only root sees capabilities, and a list without the extended ones proves nothing.
    if re.match(r"Capabilities: \[[0-9a-f]{3}", line):
        device.sriov = bool(device.sriov) or "SR-IOV" in line
