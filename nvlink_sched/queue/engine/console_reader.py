"""Read the guests' consoles in the background, within a budget of calls to Nova."""

from __future__ import annotations

import dataclasses
import time
from concurrent import futures
from typing import Iterable, Sequence

from openstack import exceptions as sdk

from nvlink_sched.cloud import calls, writes
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.queue import console
from nvlink_sched.queue.engine.context import Context, surviving
from nvlink_sched.queue.store.records import JobRecord, Phase

_MOST_PERIODS = 10
"""A server that reports nothing is read ever less often, down to once in this many periods."""
_PATIENCE_S = 1
"""A cycle waits this long for its reads. A call to a host that has just died takes a minute."""
_LONGEST_SAVED_UP_S = 30


@dataclasses.dataclass
class _Server:
    asked_at: float = 0
    silent_reads: int = 0
    pending: futures.Future[console.Reports | None] | None = None


class ConsoleReader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._pool = futures.ThreadPoolExecutor(calls.WORKERS)
        self._servers: dict[str, _Server] = {}
        self._allowance, self._counted_at = 0.0, 0.0

    def read(self, snapshot: Snapshot, jobs: Sequence[JobRecord]) -> dict[str, console.Reports]:
        """Ask for the most overdue consoles. Returns those that have arrived, by server."""
        now = time.time()
        self._servers = {
            each.id: self._servers.get(each.id) or _Server()
            for each in snapshot.servers
            if each.status == "ACTIVE" and each.host in snapshot.hosts_up and snapshot.held(each.id)
        }
        rate = self._context.settings.console_reads_per_second
        most = rate * max(_LONGEST_SAVED_UP_S, self._context.settings.interval_seconds)
        self._allowance = min(most, self._allowance + (now - self._counted_at) * rate)
        self._counted_at = now

        room = min(self._allowance, most - sum(bool(s.pending) for s in self._servers.values()))
        started = []
        for key in self._due(jobs, now)[: max(0, int(room))]:
            started.append(self._pool.submit(self._read_one, key))
            self._servers[key].asked_at, self._servers[key].pending = now, started[-1]
        self._allowance -= len(started)
        futures.wait(started, _PATIENCE_S)
        return dict(self._arrived())

    def _due(self, jobs: Sequence[JobRecord], now: float) -> list[str]:
        """The last reads of jobs that are stopping come first."""
        period_s = self._context.settings.activity_seconds
        due_at = {
            key: each.asked_at + period_s * min(1 + each.silent_reads, _MOST_PERIODS)
            for key, each in self._servers.items()
            if not each.pending
        }
        for job in jobs:
            run = job.progress.run
            for key in due_at.keys() & {rank.server for rank in (run.ranks if run else ())}:
                asked_at = self._servers[key].asked_at
                is_last = job.phase is Phase.STOPPING and asked_at < job.progress.stopping_since
                due_at[key] = -1 if is_last else asked_at
        return sorted((key for key in due_at if due_at[key] <= now), key=due_at.__getitem__)

    def _arrived(self) -> Iterable[tuple[str, console.Reports]]:
        for key, server in self._servers.items():
            if server.pending and server.pending.done():
                reports, server.pending = server.pending.result(), None
                if reports:
                    server.silent_reads = 0 if reports.activity else server.silent_reads + 1
                    yield key, reports

    def _read_one(self, server_id: str) -> console.Reports | None:
        """None where Nova did not answer. A guest without a console has reported nothing."""
        asked_at, path = time.time(), f"/servers/{server_id}/action"
        with surviving(f"The console of server {server_id} was not read"):
            try:
                request: dict[str, object] = {"os-getConsoleOutput": {}}
                text = writes.send(self._context.logins.own, "compute", "POST", path, request)[
                    "output"
                ]
            except sdk.HttpException as error:
                if error.status_code not in (404, 409, 501):
                    raise
                text = ""
            return console.reports(text, asked_at)
        return None
