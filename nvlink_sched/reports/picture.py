"""A host's GPUs, groups and servers, drawn in ASCII.

GPU        0   1   2   3   4   5   6   7
address    18  2a  3a  5d  9a  ab  ba  db
held by    A   .   A   .   .   .   .   .
sets of 2  o-------o       O=======O
               O=======O       O=======O
sets of 4  o---o---o---o   O===O===O===O
"""

from __future__ import annotations

import itertools
import re
import string
from typing import Iterable, Iterator, NamedTuple, Sequence

from nvlink_sched.fleet import owners, slots
from nvlink_sched.fleet.snapshot import Device, Host, Snapshot

MARKS = {
    **{"free": ".", "cordoned": "#", "reserved": "-", "held": "+", "offline": "_"},
    **{slots.MISSING: "?", slots.SLICED: "/"},
}
KEY = (
    "O===O free group   o---o broken group   . free   # cordoned   - reserved   + held"
    "   _ offline   ? missing   / sliced"
)
_OVER_A_HOLDER = ("cordoned", slots.MISSING)


class Cell(NamedTuple):
    """One GPU, or one slice."""

    address: str
    holder: str | None = None
    """Its server's id. GPUs with the same holder get the same letter."""
    label: str = ""
    """What to call the holder, if not that."""
    state: str = "free"
    """``used``, or a key of ``MARKS``."""
    number: int | None = None
    model: str = ""
    slices: Sequence[Cell] = ()


class Link(NamedTuple):
    """One group."""

    kind: str
    """``set`` or ``mesh``."""
    gpus: Sequence[int]
    """Positions in the list of cells."""


def cells(snapshot: Snapshot, host: Host) -> list[Cell]:
    def of_device(gpu: Device) -> Cell:
        server = snapshot.server_of(gpu.consumer)
        label = server.name if server else ""
        if gpu.consumer in snapshot.migration_by_id:
            label += " (moving away)"
        if whose := str(owners.of_consumer(snapshot, gpu.consumer)):
            label = f"{label or gpu.consumer} ({whose})"
        holder = gpu.consumer or (gpu.id if gpu.used else None)
        return Cell(gpu.address, holder, label, host.inventory.device_state(gpu.id))

    def of_slot(slot: slots.Slot) -> Cell:
        cell = Cell(slot.address or "", state=slot.state(host))
        if slot.gpu and not slot.slices:
            cell = of_device(slot.gpu)
        parts = tuple(map(of_device, slot.slices))
        return cell._replace(number=slot.number, model=slot.model, slices=parts)

    return list(map(of_slot, slots.of(host)))


def links(host: Host) -> list[Link]:
    position = {slot.gpu.id: index for index, slot in enumerate(slots.of(host)) if slot.gpu}
    return [
        Link(group.kind, sorted(position[gpu] for gpu in group.gpus))
        for groups in host.inventory.managed_groups.values()
        for group in groups.all
    ]


def strip(gpus: Sequence[Cell]) -> str:
    """One character for each GPU, such as ``A.A.BBB#``. A cordon hides its server's letter."""
    marks = zip(gpus, _letters(gpus))
    return "".join(MARKS[c.state] if c.state in _OVER_A_HOLDER else mark for c, mark in marks)


def _letters(gpus: Sequence[Cell]) -> str:
    holders = dict.fromkeys(cell.holder for cell in gpus if cell.holder)
    letters = dict(zip(holders, itertools.cycle(string.ascii_uppercase + string.ascii_lowercase)))
    return "".join(letters[cell.holder] if cell.holder else MARKS[cell.state] for cell in gpus)


def draw(gpus: Sequence[Cell], groups: Iterable[Link]) -> list[str]:
    """The lines of the picture, then one for each holder. Labels are not escaped."""
    names = _short([cell.address for cell in gpus])
    numbers = ["" if cell.number is None else str(cell.number) for cell in gpus]
    width = max(map(len, names + numbers), default=0) + 2
    everything = [*gpus, *(part for cell in gpus for part in cell.slices)]
    marks = _letters(everything)
    hidden = ["" if mark == letter else mark for mark, letter in zip(strip(gpus), _letters(gpus))]
    by_title = {"GPU": numbers, "address": names, "held by": marks[: len(gpus)], "and": hidden}
    rows = [
        (title, "".join(each.ljust(width) for each in values))
        for title, values in by_title.items()
        if any(values)
    ]
    ordered = sorted(groups, key=lambda link: (len(link.gpus), link.kind, sorted(link.gpus)))
    for (size, kind), alike in itertools.groupby(ordered, lambda link: (len(link.gpus), link.kind)):
        title = f"{'sets' if kind == 'set' else 'meshes'} of {size}"
        lanes = _lanes(alike, marks, width)
        rows += zip(itertools.chain([title], itertools.repeat("")), lanes)
    of_slices = iter(marks[len(gpus) :])
    for cell in (cell for cell in gpus if cell.slices):
        own = "".join(itertools.islice(of_slices, len(cell.slices)))
        rows.append((f"slices of {cell.number}", f"{own}  {cell.model}"))
    margin = max(len(title) for title, _ in rows) + 2
    legend = {cell.holder: (mark, cell) for mark, cell in zip(marks, everything) if cell.holder}
    return [(title.ljust(margin) + row).rstrip() for title, row in rows] + [
        f"{mark} = {' '.join((cell.label or holder).split())}"
        for holder, (mark, cell) in legend.items()
    ]


def _lanes(groups: Iterable[Link], marks: str, width: int) -> Iterator[str]:
    """Groups that do not cross share a line."""
    lanes: list[str] = []
    for group in groups:
        first, *rest = sorted(group.gpus)
        dot, wire = "O=" if all(marks[gpu] == MARKS["free"] for gpu in group.gpus) else "o-"
        gaps = (later - earlier for earlier, later in zip((first, *rest), rest))
        shape = dot + "".join(wire * (gap * width - 1) + dot for gap in gaps)
        roomy = (index for index, lane in enumerate(lanes) if len(lane) < first * width)
        index = next(roomy, len(lanes))
        lanes[index : index + 1] = ["".join(lanes[index : index + 1]).ljust(first * width) + shape]
    yield from lanes


def _short(addresses: Sequence[str]) -> list[str]:
    """The bus, domain or slot where that alone tells the GPUs apart."""
    parts = [re.split("[:.]", address) for address in addresses]
    for index in (1, 0, 2):
        names = ["".join(each[index : index + 1]) for each in parts]
        if len(set(names) - {""}) == sum(map(bool, addresses)):
            return names
    return list(addresses)
