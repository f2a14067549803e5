"""The source of a bill: the queue's ledger if it covers the period, or else Nova's records."""

from __future__ import annotations

import dataclasses
import decimal
from typing import IO, Callable, Mapping

import msgspec
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import projects, read_nova
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.server_history import Period
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.operations import billing, polling
from nvlink_sched.queue import client, schema

_LEDGER_LAG_S = 30


@dataclasses.dataclass(frozen=True)
class Bill:
    cloud: Connection
    period: Period
    project: str | None
    """A name or an id. None is every project that the caller may see."""
    by: str
    """``project``, ``user`` or ``server``."""
    prices: Mapping[str, decimal.Decimal]
    tell: Callable[[str], None]
    progress: IO[str]

    def lines(self, read_cloud: Callable[[], Snapshot], may_use_ledger: bool) -> list[billing.Line]:
        found = self._from_ledger() if may_use_ledger else None
        if found is None:
            found = self._from_nova(read_cloud)
        found.sort(key=lambda line: (line.project, line.project_id, line.model))
        return [billing.priced(line, self.prices) for line in found]

    def _from_nova(self, read_cloud: Callable[[], Snapshot]) -> list[billing.Line]:
        if self.by != "project":
            raise exceptions.Error(f"--by {self.by} needs the queue's ledger.")
        snapshot, (start, end) = read_cloud(), self.period
        project_id = self.project and projects.id_of(snapshot.projects, self.project)
        lines, resized = billing.statement(
            self.cloud, snapshot, self.period, project_id, self.progress
        )
        self.tell(f"From {start:%F %T} to {end:%F %T} UTC.")
        if resized:
            self.tell(f"Resized, and counted at their last flavor: {', '.join(resized)}.")
        return lines

    def _from_ledger(self) -> list[billing.Line] | None:
        """None where there is no ledger that covers the period."""
        try:
            queue, names = client.Client(self.cloud), read_nova.project_names(self.cloud)
            usage = self._read_ledger(queue, self.project and projects.id_of(names, self.project))
        except client.NoQueue:
            return None
        except client.Unavailable as error:
            self.tell(f"Reading Nova's records instead of the ledger. {error}")
            return None
        since, until, (start, end) = usage.recorded_since, usage.recorded_until, self.period
        if not (since and until) or start < since:
            self.tell("Reading Nova's records, since the ledger does not go back that far.")
            return None
        self.tell(f"From {start:%F %T} to {min(end, until):%F %T} UTC, by the queue's ledger.")
        users = read_nova.user_names(Calls(self.cloud), (row.user_id for row in usage.rows))
        return [
            billing.Line(
                project=names.get(row.project_id, ""),
                user=users.get(row.user_id, ""),
                **msgspec.structs.asdict(row),
            )
            for row in usage.rows
        ]

    def _read_ledger(self, queue: client.Client, project_id: str | None) -> schema.Usage:
        """Wait a little for the ledger to reach the end of the period."""

        def read() -> schema.Usage:
            return queue.usage(*self.period, self.by, project_id)

        def caught_up() -> schema.Usage | None:
            until = (found := read()).recorded_until
            return found if until and until >= self.period.end else None

        return polling.until(caught_up, _LEDGER_LAG_S) or read()
