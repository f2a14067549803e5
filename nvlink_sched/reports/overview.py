"""The fleet at a glance, for the report and for Horizon: totals, findings and the map."""

from __future__ import annotations

import collections
from typing import NamedTuple, Sequence

from nvlink_sched.fleet import slots
from nvlink_sched.fleet.findings import Finding
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.reports import audit, capacity, hosts, picture


class Fragment(NamedTuple):
    """The hosts of one model whose largest free group has one size."""

    model: str
    largest_group: int
    hosts: int
    free_gpus: int
    free_of_model: int


class Box(NamedTuple):
    """One GPU on the map."""

    mark: str
    kind: str
    title: str


class Tile(NamedTuple):
    """One host on the map."""

    host: Host
    boxes: list[Box]


def findings(snapshot: Snapshot) -> list[Finding]:
    """The audit's, each host's problems, and what the snapshot could not see."""
    found = audit.findings(snapshot) + [
        Finding("traits", host=host.name, problem=f"{problem}.", remedy="Run nvlink-sched doctor.")
        for host in snapshot.gpu_hosts
        for problem in hosts.problems(host)
    ]
    return found + [
        Finding("unseen", problem=each, remedy="Mend the cell.") for each in snapshot.unseen
    ]


def totals(fleet: Fleet, found: Sequence[Finding]) -> dict[str, int]:
    rows = capacity.by_model(fleet)
    models = [row for row in rows if not row.slice_of]
    parts = [row for row in rows if row.slice_of]
    with_slices = (host for host in fleet.hosts if host.slices_per_gpu)
    sliced = sum(slot.cut_into > 0 for host in with_slices for slot in slots.of(host))
    of_slices = {
        "sliced": sliced,
        "slices": sum(row.gpus for row in parts),
        "slices free": sum(row.free for row in parts),
    }
    return {
        "hosts": len(fleet.hosts),
        "GPUs": sum(row.gpus for row in models) + sliced,
        "in use": sum(row.used for row in models),
        "free": sum(row.free for row in models),
        **({"held": held} if (held := sum(row.held for row in models)) else {}),
        "fit no flavor": sum(row.stranded for row in models),
        "out of service": sum(m.cordoned + m.reserved + m.offline + m.missing for m in models),
        **(of_slices if parts else {}),
        "to look into": len(found),
    }


def fragments(fleet: Fleet) -> list[Fragment]:
    free: dict[tuple[str, int], list[int]] = collections.defaultdict(list)
    of_model: dict[str, int] = collections.Counter()
    for host in fleet.hosts:
        inventory = host.inventory
        for name in inventory.managed_groups.keys() - host.slices_per_gpu.keys():
            groups, model = inventory.groups(name), fleet.demands.models[name]
            if inventory.state == "up" and (ids := groups.among(inventory.free_gpu_ids)):
                free[model, max(groups.sizes(ids), default=0)].append(len(ids))
                of_model[model] += len(ids)
    rows = (
        Fragment(model, size, len(counts), sum(counts), of_model[model])
        for (model, size), counts in free.items()
    )
    return sorted(rows, key=lambda row: (row.model, -row.largest_group))


def racks(
    snapshot: Snapshot, found: Sequence[Finding]
) -> list[tuple[tuple[str, str, str], list[Tile]]]:
    """The hosts by zone, model and clique."""
    faulty = {finding.consumer for finding in found}
    tiles = collections.defaultdict(list)
    for host in snapshot.gpu_hosts:
        row = hosts.summary(snapshot, host)
        tiles[row.zone, row.model, row.clique or ""].append(_tile(snapshot, host, faulty))
    return sorted(tiles.items())


def _tile(snapshot: Snapshot, host: Host, faulty: set[str]) -> Tile:
    cells = picture.cells(snapshot, host)
    boxes = []
    for slot, cell, mark in zip(slots.of(host), cells, picture.strip(cells)):
        title = f"{slot.name}: {cell.label or cell.holder or cell.state}"
        if cell.slices:
            free = sum(part.state == "free" for part in cell.slices)
            title = f"{slot.name}: {free} of {len(cell.slices)} {slot.model} slices free"
        if any(each.holder in faulty for each in (cell, *cell.slices)):
            boxes.append(Box("!", "fault", title))
        elif cell.holder and slot.gpu and slot.gpu.id in host.inventory.holds:
            boxes.append(Box(mark, "used fenced", f"{title}, fenced"))
        else:
            boxes.append(Box("" if cell.state == "free" else mark, cell.state, title))
    return Tile(host, boxes)
