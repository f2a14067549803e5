"""Hosts and their GPUs, as rows."""

from __future__ import annotations

from typing import NamedTuple

from nvlink_sched.fleet import owners, slots
from nvlink_sched.fleet.snapshot import Device, Host, Snapshot
from nvlink_sched.model import slices
from nvlink_sched.reports import closures, picture


class HostRow(NamedTuple):
    host: str
    zone: str
    state: str
    model: str
    gpus: int
    free: int
    largest_free_group: int
    map: str
    clique: str | None
    pins_moves: bool
    """Its nova-compute runs our compute part."""
    missing: int = 0
    """How many of ``gpus`` have vanished from Placement."""
    slices: int = 0
    free_slices: int = 0


class GpuRow(NamedTuple):
    gpu: int | None
    """The GPU's number on its host."""
    address: str | None
    model: str
    state: str
    cordoned: bool
    """A GPU that is missing can also be cordoned."""
    server: str | None
    consumer: str | None
    project: str | None
    cordoned_since: str | None = None
    cordon_reason: str | None = None
    held_for: str | None = None
    """The kind of its hold. A GPU that is in use and has one is fenced."""
    slice: int | None = None
    """A sliced GPU has a row for each slice. Their order means nothing."""
    user: str | None = None
    job: str | None = None
    kept_for: str | None = None
    """The job, reservation or project that its hold is for."""


def summary(snapshot: Snapshot, host: Host) -> HostRow:
    inventory = host.inventory
    by_class = inventory.managed_groups
    free = {gpu.id for gpu in host.gpus if inventory.device_state(gpu.id) == "free"}
    whole = [groups for name, groups in by_class.items() if name not in host.slices_per_gpu]
    cells = picture.cells(snapshot, host)
    parts = [part for cell in cells for part in cell.slices]
    return HostRow(
        host=host.name,
        zone=host.zone,
        state=inventory.state,
        model="+".join(sorted({slices.gpu_model(cell.model) for cell in cells})),
        gpus=len(cells),
        free=sum(len(groups.among(free)) for groups in whole),
        largest_free_group=max(
            (size for groups in whole for size in groups.sizes(free)), default=0
        ),
        map=picture.strip(cells),
        clique=next((groups.clique for groups in whole if groups.clique), None),
        pins_moves=all(groups.pins_moves for groups in by_class.values()),
        missing=sum(cell.state == slots.MISSING for cell in cells),
        slices=len(parts),
        free_slices=sum(part.state == "free" for part in parts),
    )


def heading(snapshot: Snapshot, host: Host) -> list[str]:
    row = summary(snapshot, host)
    clique = f", clique {row.clique}" if row.clique else ""
    compute = "compute plugin on" if row.pins_moves else "plain nova-compute"
    resources = (
        f"{name} {each.free} of {each.capacity}" for name, each in host.inventories.items()
    )
    free = [f"Free: {row.model} GPUs {row.free} of {row.gpus}"]
    free += [f"slices {row.free_slices} of {row.slices}"] if row.slices else []
    return [
        f"{row.host}: {row.state}, zone {row.zone}{clique}, {compute}",
        ", ".join([*free, *sorted(resources)]),
        *map(str, closures.of_host(snapshot, host)),
    ]


def drawing(snapshot: Snapshot, host: Host) -> str:
    """Its heading, then its GPUs with their groups and servers."""
    drawn = picture.draw(picture.cells(snapshot, host), picture.links(host))
    return "\n".join([*heading(snapshot, host), "", *drawn])


def gpus(snapshot: Snapshot, host: Host) -> list[GpuRow]:
    kept_for = {hold: owners.of_hold(snapshot, hold) for hold in host.inventory.all_holds}

    def row(slot: slots.Slot, gpu: Device | None, number: int) -> GpuRow:
        holder = gpu.consumer if gpu else None
        server = snapshot.server_of(holder)
        owner = owners.of_consumer(snapshot, holder)
        note = host.cordon_notes.get(slot.address or "")
        hold = host.inventory.hold_on(gpu.id) if gpu else None
        return GpuRow(
            gpu=slot.number,
            address=slot.address,
            model=slot.model,
            state=host.inventory.device_state(gpu.id) if gpu else slots.MISSING,
            cordoned=slot.address in host.cordoned,
            server=server.name if server else None,
            consumer=holder,
            project=owner.project or None,
            cordoned_since=note.since if note else None,
            cordon_reason=note.reason if note else None,
            held_for=hold.kind.value if hold else None,
            slice=number if slot.slices else None,
            user=owner.user or None,
            job=owner.job or None,
            kept_for=kept_for[hold] if hold else None,
        )

    return [
        row(slot, gpu, number)
        for slot in slots.of(host)
        for number, gpu in enumerate(slot.slices or [slot.gpu])
    ]
