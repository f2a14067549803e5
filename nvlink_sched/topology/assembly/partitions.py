"""Fabric Manager's partitions as sets of GPU indices."""

from __future__ import annotations

import itertools
from typing import Mapping

from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.assembly import join


def sets(
    survey: surveys.Survey,
    gpus: Mapping[int, surveys.Sighting],
    matrix: surveys.Matrix | None,
    partial: bool,
) -> set[tuple[int, ...]]:
    """With ``partial``, partitions that have a GPU out of sight are left out."""
    found: dict[int, tuple[surveys.Place, tuple[int, ...]]] = {}
    physical_ids: dict[int, int] = {}
    for partition in survey.partitions:
        indices = [_index(partition, member, gpus, partial) for member in partition.members]
        for index, member in zip(indices, partition.members):
            if index is not None and (
                physical_ids.setdefault(index, member.physical_id) != member.physical_id
            ):
                raise partition.place.error(f"GPU{index} has two physical ids. {join.ONE_HOST}")
        if None in indices:
            continue
        group = tuple(sorted(index for index in indices if index is not None))
        place, known = found.setdefault(partition.id, (partition.place, group))
        if known != group:
            raise partition.place.error(
                f"partition {partition.id} has other GPUs at {place}. {join.ONE_HOST}"
            )
        for one, other in itertools.combinations(group, 2):
            if matrix and not matrix.linked(one, other):
                raise matrix.rows[one].error(
                    f"row GPU{one}, column GPU{other} shows no NVLink, but partition "
                    f"{partition.id} at {partition.place} holds both. {join.ONE_HOST} If the "
                    "links are down only because no partition is active, leave the matrix out."
                )

    # The file keeps the id by which Fabric Manager knows a GPU, for the libvirt hook.
    for index, physical_id in physical_ids.items():
        if gpus[index].module_id not in (None, physical_id):
            survey.warn(
                f"GPU {index} has module id {gpus[index].module_id}, but Fabric Manager calls "
                f"its address {physical_id}. Fabric Manager's id is used."
            )
        gpus[index].module_id = physical_id
    return {group for _, group in found.values() if len(group) > 1}


def _index(
    partition: surveys.Partition,
    member: surveys.Member,
    gpus: Mapping[int, surveys.Sighting],
    partial: bool,
) -> int | None:
    if member.address:
        key, wanted, command = "address", str(member.address), join.QUERY
    else:
        key, wanted, command = "module_id", str(member.physical_id), "nvidia-smi -q"
    words = key.replace("_", " ")
    matches = [index for index, gpu in gpus.items() if str(getattr(gpu, key)) == wanted]
    if not matches and any(getattr(gpu, key) is None for gpu in gpus.values()):
        raise partition.place.error(
            f"Fabric Manager names GPUs by {words}, and no input gives each GPU its own. "
            f"Add the output of `{command}`."
        )
    if not matches:
        if partial:
            return None
        raise partition.place.error(
            f"partition {partition.id} has a GPU with {words} {wanted}, and the other inputs "
            f"have none. {join.ONE_HOST}"
        )
    owners = [index for index, gpu in gpus.items() if gpu.uuid and gpu.uuid == member.uuid]
    if owners and owners != matches:
        raise partition.place.error(
            f"the GPU with {words} {wanted} is GPU{matches[0]}, but has the UUID of "
            f"GPU{owners[0]}. {join.ONE_HOST}"
        )
    return matches[0]
