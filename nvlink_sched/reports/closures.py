"""Everything that keeps a GPU from ordinary launches: cordons, holds, windows, disabled hosts."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from nvlink_sched.fleet import owners
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import holds, times, windows


class Closure(NamedTuple):
    host: str
    kind: str
    """``cordon``, ``window``, ``disabled``, or the kind of a hold."""
    gpus: Sequence[str]
    """PCI addresses, one for each slice. None are listed where it is the whole host."""
    in_use: int
    """How many of those GPUs a server still has."""
    since: str | None
    until: str | None
    reason: str

    def __str__(self) -> str:
        until = f" until {self.until}" if self.until else ""
        if self.kind == "cordon":
            return f"Cordoned: {self.gpus[0]}{self.reason and f' ({self.reason})'}"
        if self.kind == "disabled":
            return f"Disabled{self.reason and f': {self.reason}'}"
        if self.kind == "window":
            return f"Maintenance from {self.since}{until}: {self.reason}"
        idle = len(self.gpus) - self.in_use
        return f"Held for {self.reason}{until}: {idle} idle, {self.in_use} fenced (still in use)"


def of_cloud(snapshot: Snapshot) -> list[Closure]:
    hosts = (host for host in snapshot.hosts if host.devices or host.cordoned)
    return [each for host in hosts for each in of_host(snapshot, host)]


def of_host(snapshot: Snapshot, host: Host) -> Iterator[Closure]:
    def whole_host(kind: str, since: str | None, until: str | None, reason: str) -> Closure:
        in_use = sum(bool(gpu.used) for gpu in host.gpus)
        return Closure(host.name, kind, [], in_use, since, until, reason)

    if not host.enabled and host.disabled_reason != windows.DISABLED_REASON:
        yield whole_host("disabled", None, None, host.disabled_reason)
    for window in host.inventory.windows:
        until = None if window.awaits_its_turn else times.iso(window.end)
        reason = f"{window.name} ({window.stage.value})"
        yield whole_host("window", times.iso(window.start), until, reason)
    for address in sorted(host.cordoned):
        note = host.cordon_notes.get(address)
        is_used = any(each.used for each in host.devices if each.address == address)
        since, reason = (note.since, note.reason) if note else (None, "")
        yield Closure(host.name, "cordon", [address], int(is_used), since, None, reason)
    bookings = snapshot.queue.bookings_on(host.id) if snapshot.queue else ()
    periods = {holds.closed_key(each.id): (each.starts_at, each.ends_at) for each in bookings}
    for hold in host.inventory.all_holds:
        if own := [gpu for gpu in host.gpus if host.inventory.hold_on(gpu.id) == hold]:
            start, end = periods.get(hold.key, (hold.starts, hold.until))
            yield Closure(
                host=host.name,
                kind=hold.kind.value,
                gpus=[gpu.address for gpu in own],
                in_use=sum(bool(gpu.used) for gpu in own),
                since=times.iso(start) if start else None,
                until=times.iso(end) if end else None,
                reason=owners.of_hold(snapshot, hold),
            )
