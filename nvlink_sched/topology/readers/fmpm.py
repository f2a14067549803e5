"""Fabric Manager's partitions: ``fmpm -l``, whole or through ``grep``."""

from __future__ import annotations

import json
import re
from typing import Any

from nvlink_sched.model import topology as model
from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.readers.capture import Capture

_LINE = re.compile(r'"(partitionId|numGpus|physicalId)"\s*:\s*([0-9]{1,6})\s*,?')
_AGAIN = "Save the whole of `fmpm -l`."


def read(capture: Capture, survey: surveys.Survey) -> bool:
    if not re.search('"(partitionInfo|partitionId|physicalId)"', capture.text):
        return False
    start = re.search(
        r'\{\s*"(version|numPartitions|maxNumPartitions|partitionInfo)"', capture.text
    )
    found = _whole(capture, start.start()) if start else _filtered(capture)
    if len(found) > model.MAX_GROUPS + model.MAX_GPUS:
        raise found[0].place.error(f"more than the limit of {model.MAX_GROUPS} groups on one host.")
    if not found:
        raise surveys.Place(capture.source).error(
            "Fabric Manager lists no partition. It does so only with FABRIC_MODE=1."
        )
    survey.partitions += found
    return True


def _whole(capture: Capture, start: int) -> list[surveys.Partition]:
    place = capture.place(start)
    try:
        document, _ = json.JSONDecoder().raw_decode(capture.text, start)
        entries = document.get("partitionInfo") or []
        if document.get("numPartitions", len(entries)) != len(entries):
            raise place.error(f"numPartitions is not the number of partitions listed. {_AGAIN}")
        return [
            _partition(
                place,
                _integer(entry["partitionId"]),
                [_member(gpu) for gpu in entry["gpuInfo"]],
                entry.get("numGpus"),
            )
            for entry in entries
        ]
    except json.JSONDecodeError as error:
        raise capture.place(error.pos).error(f"the JSON is cut off or damaged. {_AGAIN}") from error
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise place.error(f"a partition lacks its id or its GPUs' ids. {_AGAIN}") from error


def _integer(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 32:
        raise TypeError(value)
    return value


def _member(gpu: Any) -> surveys.PartitionGpu:
    # From H100 on, the address is zeroed and the UUID may be empty.
    address = names.address(gpu.get("pciBusId") or "")
    return surveys.PartitionGpu(
        _integer(gpu["physicalId"]),
        None if address == "0000:00:00.0" else address,
        (gpu.get("uuid") or "").lower() or None,
    )


def _filtered(capture: Capture) -> list[surveys.Partition]:
    """``partitionId`` ends each partition as fmpm prints it, and starts it after ``tac``."""
    matches = [(place, _LINE.fullmatch(line)) for place, line in capture.lines]
    fields = [(place, match[1], int(match[2])) for place, match in matches if match]
    if fields and fields[0][1] != "partitionId":
        fields.reverse()
    if not fields or fields[0][1] != "partitionId":
        raise surveys.Place(capture.source).error(
            f"cannot tell where a partition starts and ends. {_AGAIN}"
        )
    starts = [n for n, (_, key, _) in enumerate(fields) if key == "partitionId"]
    found = []
    counts: list[int] = []
    for start, end in zip(starts, [*starts[1:], len(fields)]):
        place, _, partition_id = fields[start]
        members = [
            surveys.PartitionGpu(n) for _, key, n in fields[start:end] if key == "physicalId"
        ]
        counts = [n for _, key, n in fields[start:end] if key == "numGpus"]
        found.append(_partition(place, partition_id, members, counts[0] if counts else None))
    # If the output is cut off, the last partition could lose GPUs and still look valid.
    everyone = {member for partition in found for member in partition.members}
    if not counts and (len(found) == 1 or len(found[-1].members) not in (1, len(everyone))):
        raise found[-1].place.error(f"partition {found[-1].id} may be cut off. {_AGAIN}")
    return found


def _partition(
    place: surveys.Place, partition_id: int, members: list[surveys.PartitionGpu], count: object
) -> surveys.Partition:
    distinct = len({member.physical_id for member in members})
    if not members or distinct != len(members) or count not in (None, distinct):
        raise place.error(
            f"partition {partition_id} lists {distinct} distinct GPUs, which is not all of its "
            f"numGpus. {_AGAIN}"
        )
    return surveys.Partition(place, partition_id, tuple(members))
