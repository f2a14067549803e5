"""Carry the ledger forward, up to the last read of the cloud.

Placement says what each server holds, and Nova's record of actions says since when. So a time in
which the queue was down is recorded as exactly as any other time. The exceptions are a resize that
is confirmed or reverted within that time, and a reservation's use.
"""

from __future__ import annotations

import collections
import datetime
import math
from typing import Dict, Iterator, Mapping, Sequence

from nvlink_sched import exceptions
from nvlink_sched.cloud import history, reader
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.server_history import Period, ServerHistory
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.model import holds
from nvlink_sched.queue import schema
from nvlink_sched.queue.engine.context import Context
from nvlink_sched.queue.policy import fair_share
from nvlink_sched.queue.store import ledger
from nvlink_sched.queue.store.ledger import LedgerEntry
from nvlink_sched.queue.store.records import Booking, Devices, JobRecord, ReservationRecord
from nvlink_sched.queue.watcher import View
from nvlink_sched.reports import usage

Gpus = Dict[str, int]
"""Numbers of GPUs, by model."""

_FAR_FUTURE = datetime.datetime(9000, 1, 1, tzinfo=datetime.timezone.utc)
_RESIZES = ("resize", "confirmResize", "revertResize")


def carry_forward(
    context: Context,
    view: View,
    jobs: Sequence[JobRecord],
    reservations: Sequence[ReservationRecord],
) -> None:
    snapshot, half_life = view.snapshot, context.settings.half_life_seconds
    end = math.floor(datetime.datetime.fromisoformat(snapshot.taken_at).timestamp())
    with context.database.reading() as connection:
        span, open_entries = ledger.span(connection), ledger.open_entries(connection)
    start = span[1] if span else _start_of_last_month(end)
    if end <= start:
        return
    # While a cell is down, Nova silently leaves that cell's servers out of a list of changes.
    if snapshot.unseen:
        raise exceptions.Error(history.CELL_DOWN)

    idle = {
        each.id: _idle_gpus(snapshot, holds.closed_key(each.id), each.devices)
        for each in reservations
    }
    changed = {
        each.id: list(_booking_entries(each, idle[each.id], start, end)) for each in reservations
    }
    for job in (each for each in jobs if each.awaits_its_owners_servers):
        changed[job.id] = list(_unclaimed_entries(snapshot, job, start))
    of_servers = {key: own for key, own in open_entries.items() if key not in changed}
    changed.update(_server_entries(context, view, jobs, of_servers, start, end, is_first=not span))
    changed = {
        key: entries
        for key, entries in changed.items()
        if [e[4:] for e in entries]
        != [(e.model, e.gpus, start, None) for e in open_entries.get(key, ())]
    }

    parts = {
        view.demands.models[name]: count
        for host in snapshot.gpu_hosts
        for name, count in host.slices_per_gpu.items()
    }
    preemptible = {
        server for job in jobs if job.terms.preemptible for server in job.progress.servers
    }
    counted_from = max(start, end - half_life)
    with context.writing() as connection:
        ledger.extend(connection, start, end, changed)
        used = ledger.gpu_seconds(connection, counted_from, end, preemptible, parts)
        # Before its start a reservation is not billed, but it closes its GPUs to direct launches.
        for booking in (each for each in reservations if each.phase is Booking.BOOKED):
            ahead_s = min(end, booking.starts_at) - max(counted_from, booking.submitted_at)
            gpus = sum(count / parts.get(model, 1) for model, count in idle[booking.id].items())
            used[booking.project_id] = used.get(booking.project_id, 0) + gpus * max(0, ahead_s)
        before = ledger.decayed_usage(connection)
        decayed = fair_share.advanced(before, used, end - start, half_life)
        ledger.set_decayed_usage(connection, {key: n for key, n in decayed.items() if n >= 1})


def _start_of_last_month(now: float) -> float:
    last_month = schema.time_of(now).replace(day=1) - datetime.timedelta(days=1)
    return last_month.replace(day=1, hour=0, minute=0, second=0).timestamp()


def _idle_gpus(snapshot: Snapshot, key: str, devices: Devices) -> Gpus:
    """A hold's GPUs that are in service and that no server uses, and so nobody pays for."""
    idle = collections.Counter(
        gpu.model
        for host in snapshot.gpu_hosts
        if host.id in devices
        for gpu in host.gpus
        if host.inventory.device_state(gpu.id) == "held"
        and host.inventory.holds[gpu.id][0].key == key
    )
    return dict(idle)


def _booking_entries(
    booking: ReservationRecord, idle: Gpus, start: float, end: float
) -> Iterator[LedgerEntry]:
    """A reservation is billed for its idle GPUs, from its start to its end."""
    began = max(start, booking.starts_at, booking.submitted_at)
    ended = None if booking.phase is Booking.BOOKED else min(end, booking.ends_at)
    is_accepted = booking.phase not in (Booking.PENDING, Booking.REFUSED)
    if is_accepted and began < (ended or end):
        for model, count in sorted(idle.items()):
            yield LedgerEntry(
                server_id=booking.id,
                server_name=f"reservation {booking.name}"[:255],
                project_id=booking.project_id,
                user_id=booking.user_id,
                model=model,
                gpus=count,
                began=began,
                ended=ended,
            )


def _unclaimed_entries(snapshot: Snapshot, job: JobRecord, start: float) -> Iterator[LedgerEntry]:
    """A job whose owner creates its servers is billed for the GPUs that wait for them."""
    assert job.progress.attempt is not None
    idle = _idle_gpus(snapshot, job.starting_key, job.progress.attempt.devices)
    for model, count in sorted(idle.items()):
        name = f"job {job.name}"[:255]
        yield LedgerEntry(job.id, name, job.project_id, job.user_id, model, count, began=start)


def _server_entries(
    context: Context,
    view: View,
    jobs: Sequence[JobRecord],
    open_entries: Mapping[str, Sequence[LedgerEntry]],
    start: float,
    end: float,
    is_first: bool,
) -> dict[str, list[LedgerEntry]]:
    """For each server that may have changed, all its entries within the period."""
    calls, demands = Calls(context.logins.own), view.demands
    has = billed(view.snapshot, jobs)
    had = {key: {each.model: each.gpus for each in own} for key, own in open_entries.items()}

    def wanted(server: ServerHistory) -> bool:
        return server.id in had or bool(usage.gpus_of(server.flavor, demands))

    period = Period(schema.time_of(start - reader.CLOCKS_DIFFER_S), _FAR_FUTURE)
    servers = history.read(calls, period, wanted, only_changed=not is_first)
    differing = {key for key in {*had, *has} if had.get(key) != has.get(key)}
    servers += history.read_some(calls, sorted(differing - {server.id for server in servers}))
    # A server that Nova has already archived keeps an empty list, so its bill ends at ``start``.
    found: dict[str, list[LedgerEntry]] = {key: [] for key in differing}
    for server in servers:
        of_flavor = usage.gpus_of(server.flavor, demands)
        before = None if is_first else had.get(server.id, {})
        found[server.id] = list(
            entries(server, of_flavor, before, has.get(server.id, {}), start, end)
        )
    return found


def billed(snapshot: Snapshot, jobs: Sequence[JobRecord]) -> dict[str, Gpus]:
    """By server, the GPUs that its project pays for now."""
    free = {
        key for job in jobs for key, each in job.progress.cleanups.items() if not each.is_billed
    }
    return {key: gpus for key, gpus in holdings(snapshot).items() if key not in free}


def holdings(snapshot: Snapshot) -> dict[str, Gpus]:
    """By server, the GPUs that it holds in Placement.

    Until a resize is confirmed, a server holds the GPUs of both flavors. An operator's move or
    evacuation holds two sets too, but the project pays for only one set.
    """
    found: dict[str, collections.Counter[str]] = {}
    for server in snapshot.servers:
        held = snapshot.held(server.id)
        if held and server.status != "BUILD":
            hosts = {host.name for host, _ in held}
            at = server.host if server.host in hosts else min(hosts)
            found[server.id] = collections.Counter(gpu.model for on, gpu in held if on.name == at)
    for move in snapshot.migrations:
        held = snapshot.held(move.id)
        if held and (move.kind == "resize" or move.server_id not in found):
            own = found.setdefault(move.server_id, collections.Counter())
            own.update(gpu.model for _, gpu in held)
    return {key: dict(gpus) for key, gpus in found.items()}


def _events(server: ServerHistory) -> Iterator[tuple[float, bool]]:
    """In order, each time at which a server's GPUs changed, and whether it had any from then."""
    resizes = [each.at for each in server.actions if each.name in _RESIZES]
    for held in server.held(_FAR_FUTURE):
        for at in (held.start, *(at for at in resizes if held.start <= at <= held.end)):
            yield at.timestamp(), True
        if held.end < _FAR_FUTURE:
            yield held.end.timestamp(), False


def entries(
    server: ServerHistory, of_flavor: Gpus, before: Gpus | None, now: Gpus, start: float, end: float
) -> Iterator[LedgerEntry]:
    """A server's entries within a period. Later events are left to the next period.

    :param before: what the server was billed for at the start; None where the ledger begins there.
    :param now: what the server is billed for at the end.
    """
    events = list(_events(server))
    changes = [
        (max(at, start), of_flavor if has_gpus else {})
        for at, has_gpus in events
        if at < end and (at >= start or before is None)
    ]
    last_at, has_gpus = events[-1] if events else (start, False)
    if last_at >= end:
        changes.append((end, now))
    elif now and not has_gpus:
        # Placement lags behind the last event, as it does while a shelved disk is uploaded.
        changes[-1:] = [(end, now)]
    else:
        changes[-1:] = [(max(last_at, start), now)]
    timeline = [(start, before or {}), *changes]

    merged = [each for at, each in enumerate(timeline) if not at or each[1] != timeline[at - 1][1]]
    for (began, gpus), following in zip(merged, [*merged[1:], None]):
        if following is None or began < following[0]:
            for model, count in sorted(gpus.items()):
                yield LedgerEntry(
                    server_id=server.id,
                    server_name=server.name,
                    project_id=server.project_id,
                    user_id=server.user_id,
                    model=model,
                    gpus=count,
                    began=began,
                    ended=following[0] if following else None,
                )
