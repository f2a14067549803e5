"""``amd-smi list``, ``amd-smi static`` and ``rocm-smi``. ``matrix`` reads their link tables."""

from __future__ import annotations

import re
from typing import Mapping

from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.readers.capture import Capture, Values

_AMD_SMI_LINE = re.compile(r"([A-Z_]{1,40}):\s*(.*)")
# SIZE and NODE occur in several sections. The other keys occur once.
_SECTIONS = {"SIZE": "VRAM", "NODE": "NUMA"}
_KEYS = ("BDF", "DEVICE_ID", "MARKET_NAME", "PARTITION_ID", *_SECTIONS)
_ROCM_SMI_LINE = re.compile(r"(?i)GPU\[([0-9]{1,3})\]\s*:([^:]*):(.*)")


def read_amd_smi(capture: Capture, survey: surveys.Survey) -> bool:
    blocks: list[tuple[surveys.Place, int, dict[str, str]]] = []
    section = ""
    for place, line in capture.lines:
        if not (match := _AMD_SMI_LINE.fullmatch(line)):
            continue
        key, value = match.groups()
        if key == "GPU" and re.fullmatch("[0-9]{1,3}", value):
            blocks.append((place, int(value), {}))
        elif not value:
            section = key
        elif blocks and key in _KEYS and _SECTIONS.get(key, section) == section:
            blocks[-1][2].setdefault(key, value)
    sightings = [_amd_smi_sighting(*block, survey) for block in blocks if block[2]]
    if sightings:
        survey.listings.append(surveys.Listing(sightings))
    return bool(sightings)


def _amd_smi_sighting(
    place: surveys.Place, index: int, fields: Mapping[str, str], survey: surveys.Survey
) -> surveys.Sighting:
    values = Values(place, fields, survey.warn)
    if values.number("PARTITION_ID"):
        raise place.error(
            f"GPU {index} is a partition of a GPU, and only whole ones are passed through. "
            "Run `amd-smi set --compute-partition SPX`, and save the output again."
        )
    return surveys.Sighting(
        place,
        index,
        names.address(values.matching("BDF", f"({names.ADDRESS})") or ""),
        vendor_id=surveys.AMD,
        product_id=values.matching("DEVICE_ID", "0x([0-9a-f]{4})"),
        name=values.text("MARKET_NAME"),
        memory_mib=values.number("SIZE", "([1-9][0-9]{2,7}) ?MB"),
        numa_node=values.number("NODE", "([0-9]{1,3})|-1"),
    )


def read_rocm_smi(capture: Capture, survey: surveys.Survey) -> bool:
    """Read the lines of the form ``GPU[0] : key: value``."""
    sightings = []
    for place, line in capture.lines:
        match = _ROCM_SMI_LINE.fullmatch(line)
        if not match:
            continue
        key, value = match[2].strip().lower(), match[3].strip()
        values = Values(place, {key: value}, survey.warn)
        gpu = surveys.Sighting(
            place,
            int(match[1]),
            names.address(values.matching("pci bus", f"({names.ADDRESS})") or ""),
            vendor_id=surveys.AMD,
            product_id=values.matching("device id", "0x([0-9a-f]{4})"),
            name=values.text("card series"),
            memory_mib=(values.number("vram total memory (b)") or 0) >> 20 or None,
            numa_node=values.number("(topology) numa node", "([0-9]{1,3})|-1"),
        )
        sightings.append(gpu)
    if sightings:
        survey.listings.append(surveys.Listing(sightings))
    return bool(sightings)
