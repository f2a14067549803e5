"""The fleet at a glance, for the report and for Horizon: totals, findings and the map."""

from __future__ import annotations

import collections
from typing import NamedTuple, Sequence

from nvlink_sched.fleet import slots
from nvlink_sched.fleet.findings import Finding
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.reports import capacity, closures, hosts, picture, states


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
    holder: str | None
    """The id of the server or the migration that has the whole GPU."""


class Tile(NamedTuple):
    """One host on the map."""

    host: Host
    boxes: list[Box]
    words: str
    """What a search of the map finds it by."""
    held_for: list[str]


def totals(fleet: Fleet, found: Sequence[Finding]) -> dict[str, int]:
    gpus, parts = states.census(fleet)
    of_slices = {
        "sliced": states.total(gpus, slots.SLICED),
        "slices": states.total(parts),
        "slices free": states.total(parts, "free"),
    }
    return {
        "hosts": len(fleet.hosts),
        "GPUs": states.total(gpus),
        "in use": states.total(gpus, "used"),
        "free": states.total(gpus, "free"),
        **({"held": held} if (held := states.total(gpus, "held")) else {}),
        "fit no flavor": sum(row.stranded for row in capacity.by_model(fleet) if not row.slice_of),
        "out of service": states.total(gpus, *states.OUT_OF_SERVICE),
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
    cells, closed = picture.cells(snapshot, host), list(closures.of_host(snapshot, host))
    boxes, words = [], [host.name, host.state, *(each.reason for each in closed)]
    for slot, cell, mark in zip(slots.of(host), cells, picture.strip(cells)):
        said = [cell.label or cell.holder or "", "" if cell.state == "used" else cell.state]
        if cell.slices:
            free = sum(part.state == "free" for part in cell.slices)
            said.append(f"{free} of {len(cell.slices)} {slot.model} slices free")
        own = [each for each in closed if slot.address in each.gpus]
        said += (
            each.reason if each.kind == "cordon" else f"kept for {each.reason}" for each in own
        )
        kinds = [cell.state]
        if cell.holder and slot.gpu and slot.gpu.id in host.inventory.holds:
            kinds.append("fenced")
        if any(each.holder in faulty for each in (cell, *cell.slices)):
            kinds, mark = [*kinds, "fault"], "!"
        title = f"{slot.name}: {', '.join(filter(None, said))}"
        mark = "" if cell.state == "free" else mark
        boxes.append(Box(mark, " ".join(kinds), title, cell.holder))
        words += [cell.address, *kinds]
        words += (text for each in (cell, *cell.slices) for text in (each.state, each.label))
    held_for = [each.reason for each in closed if each.gpus and each.kind != "cordon"]
    return Tile(host, boxes, " ".join(dict.fromkeys(filter(None, words))).lower(), held_for)
