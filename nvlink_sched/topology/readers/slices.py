"""The tables of ``nvidia-smi mig``, ``mdevctl types`` and ``creatable_vgpu_types``."""

from __future__ import annotations

import re

from nvlink_sched.model import slices
from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.readers.capture import Capture

_ROW = r"\|\s*([0-9]{1,3})\s+MIG\s+(\S+)\s+[0-9]+\s+"
_PROFILE = re.compile(rf"{_ROW}[0-9]+/([0-9]{{1,2}})\s")
_INSTANCE = re.compile(rf"{_ROW}[0-9]+\s+[0-9]+:[0-9]+\s*\|$")
_PLACEMENTS = re.compile(r"GPU\s+[0-9]+\s+Profile ID\s+[0-9]+\s+Placements?\s*:")
_NOTHING_TO_LIST = re.compile("No (MIG-(enabled|supported) devices|GPU instances) found")
_CREATABLE = re.compile(r"([0-9]{1,6})\s*:\s*((?:NVIDIA|GRID)\s.*)")
_MDEV_TYPE = re.compile("nvidia-([0-9]{1,6})")
_MDEV_NAME = re.compile(r"Name:\s*(.*)")


def read_mig(capture: Capture, survey: surveys.Survey) -> bool:
    found = False
    instances: dict[int, dict[str, tuple[surveys.Place, str]]] = {}
    for place, line in capture.lines:
        if match := _PROFILE.match(line):
            survey.mig_profiles.setdefault(int(match[1]), {})[match[2]] = int(match[3])
        elif match := _INSTANCE.match(line):
            if slices.mig_profile(match[2]) != match[2]:
                raise place.error(f"the MIG profile {match[2][:30]} is not one that can be sold.")
            # Keyed by the row's text, so that a table that was pasted twice counts once.
            instances.setdefault(int(match[1]), {})["".join(line.split())] = (place, match[2])
        elif re.match(r"\|\s*[0-9]+\s+MIG\s", line):
            raise place.error("this row of `nvidia-smi mig` is cut off. Save the whole output.")
        else:
            # Placements add nothing to the counts of -lgip.
            match = _PLACEMENTS.match(line) or _NOTHING_TO_LIST.match(line)
        found = found or match is not None
    survey.mig_instances.update((index, list(own.values())) for index, own in instances.items())
    return found


def creatable(lines: list[str]) -> dict[int, str]:
    """The name of each vGPU type in the lines of ``creatable_vgpu_types``, by its number."""
    matches = filter(None, (_CREATABLE.fullmatch(line.strip()) for line in lines))
    return {int(match[1]): " ".join(match[2].split()) for match in matches}


def read_types(capture: Capture, survey: surveys.Survey) -> bool:
    found = []
    parent = number = None
    for place, line in capture.lines:
        for type_number, name in creatable([line]).items():
            found.append(surveys.VgpuType(place, None, type_number, name, form=slices.VF))
        if address := names.address(line):
            parent, number = address, None
        elif match := _MDEV_TYPE.fullmatch(line):
            number = int(match[1])
        elif parent and number and (match := _MDEV_NAME.fullmatch(line)):
            found.append(surveys.VgpuType(place, parent, number, match[1], form=slices.MDEV))
            number = None
    survey.vgpu_types += found
    return bool(found)
