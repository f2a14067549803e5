"""Keep account of what allocated GPUs do. A server that reports nothing is unknown, never idle."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from nvlink_sched.fleet.snapshot import Server, Snapshot
from nvlink_sched.queue import console, schema
from nvlink_sched.queue.engine import recording
from nvlink_sched.queue.engine.context import Context
from nvlink_sched.queue.store import activity
from nvlink_sched.queue.store.records import JobRecord

_FRESH_S = 300
"""How long a report says something about the present. The guest's clock must be this near ours."""


class Meter:
    """It counts in memory, and writes once in ``activity_seconds``."""

    def __init__(self, context: Context, now: float) -> None:
        self._context = context
        self._latest: dict[str, console.Activity] = {}
        self._seconds: dict[activity.Account, dict[str, float]] = {}
        self._errors: dict[str, schema.GpuErrors] = {}
        self._written_until = self._counted_until = now

    def take_in(
        self, snapshot: Snapshot, readings: Mapping[str, console.Reports], now: float
    ) -> None:
        latest = {**self._latest, **{key: each.activity for key, each in readings.items()}}
        self._latest = {
            server.id: report
            for server in snapshot.servers
            if (report := latest.get(server.id))
            and abs(now - report.at) < _FRESH_S
            and server.status == "ACTIVE"
        }
        for key in readings.keys() & self._latest.keys():
            count, held = sum(gpu.errors or 0 for gpu in self._latest[key].gpus), snapshot.held(key)
            if count and held:
                host = held[0][0]
                addresses = [gpu.address for _, gpu in held]
                self._errors[key] = schema.GpuErrors(
                    host.id, host.name, key, addresses, int(count), schema.time_of(now)
                )

    @property
    def idle_for(self) -> dict[str, float]:
        """For each server that reports, how long all its GPUs had been idle at its last report."""
        return {key: each.idle_s for key, each in self._latest.items()}

    def count(self, snapshot: Snapshot, jobs: Sequence[JobRecord], now: float) -> None:
        # The time of an outage is left out, and so is unknown.
        elapsed_s, self._counted_until = now - self._counted_until, now
        elapsed_s = elapsed_s if elapsed_s < _FRESH_S else 0
        job_of = {server: job.id for job in jobs for server in job.all_servers}
        billed = [
            (snapshot.server_by_id[key], gpus, self._latest.get(key))
            for key, gpus in recording.billed(snapshot, jobs).items()
            if key in snapshot.server_by_id
        ]
        for server, gpus, report in billed:
            for model, count in gpus.items():
                job_id = job_of.get(server.id, "")
                account = activity.Account(server.id, model, job_id, server.project_id)
                own = self._seconds.setdefault(account, dict.fromkeys(schema.GPU_STATES, 0))
                for state, share in shares(server, report, sum(gpus.values())):
                    own[state] += share * count * elapsed_s

        if now >= self._written_until + self._context.settings.activity_seconds:
            reports = (
                schema.ServerActivity(
                    server_id=server.id,
                    project_id=server.project_id,
                    gpus=report.gpus[: sum(gpus.values())] if report else [],
                    idle_s=report.idle_s if report else None,
                )
                for server, gpus, report in billed
            )
            with self._context.writing() as database:
                activity.add(database, self._written_until, now, self._seconds)
                activity.set_reports(database, reports, self._seconds)
                activity.note_errors(database, self._errors.values(), now)
            self._seconds, self._errors, self._written_until = {}, {}, now


def shares(
    server: Server, report: console.Activity | None, gpus: int
) -> Iterator[tuple[str, float]]:
    """The part of a server's GPUs that is in each state. A guest cannot report more than it has."""
    if server.status in schema.STOPPED_STATUSES:
        yield "stopped", 1
        return
    known = [gpu.active for gpu in (report.gpus[:gpus] if report else ()) if gpu.active is not None]
    yield "active", sum(known) / gpus
    yield "idle", (len(known) - sum(known)) / gpus
    yield "unknown", (gpus - len(known)) / gpus
