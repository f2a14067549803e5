"""rocm-smi's ``GPU[0] : key: value`` lines. Its link table is read by ``matrix``."""

from __future__ import annotations

import re

from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.readers.capture import Capture, number

_LINE = re.compile(r"(?i)GPU\[([0-9]{1,3})\]\s*:([^:]*):(.*)")


def read(capture: Capture, survey: surveys.Survey) -> bool:
    sightings = []
    for place, line in capture.lines:
        match = _LINE.fullmatch(line)
        if not match:
            continue
        key, value = match[2].strip().lower(), match[3].strip()
        gpu = surveys.Sighting(place, int(match[1]), vendor_id=surveys.AMD)
        if key == "pci bus":
            gpu.address = names.address(value)
        elif key == "(topology) numa node":
            gpu.numa_node = number(value)
        elif key == "card series" and value != "N/A":
            gpu.name = value
        elif key == "device id" and re.fullmatch("0x[0-9a-f]{4}", value.lower()):
            gpu.product_id = value[2:].lower()
        elif key == "vram total memory (b)":
            gpu.memory_mib = (number(value) or 0) >> 20 or None
        sightings.append(gpu)
    if sightings:
        survey.listings.append(surveys.Listing(sightings))
    return bool(sightings)
