"""What every step of a cycle works with."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from typing import Any, Collection, ContextManager, Iterator, Mapping, NamedTuple

import sqlalchemy as sa
from openstack.connection import Connection
from oslo_log import log as logging

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection
from nvlink_sched.fleet.snapshot import Server, Snapshot
from nvlink_sched.queue import console, servers
from nvlink_sched.queue.logins import BadTrust, Logins
from nvlink_sched.queue.store import rows
from nvlink_sched.queue.store.database import Database
from nvlink_sched.queue.store.records import JobRecord

LOG = logging.getLogger(__name__)

SLOW_WORK_S = 30
"""After so long, a stage of a cycle leaves its other calls to Glance and Neutron to the next cycle.

Each such call can hang until it times out, and cancels and time limits must not wait for them all.
"""
_MOST_REMEMBERED = 100_000


@dataclasses.dataclass(frozen=True)
class Context:
    settings: Any
    """The options of ``[queue]``."""
    database: Database
    logins: Logins
    copy: str
    """This copy's name on the lease."""

    retagged: dict[str, tuple[Server, frozenset[str]]] = dataclasses.field(default_factory=dict)
    """By id, the record of each server whose move tags were changed, and the new tags."""
    _hints: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    _hint_locks: dict[str, threading.Lock] = dataclasses.field(default_factory=dict)

    def hold_hints(self, server_id: str) -> list[str]:
        """A server's hints never change, so Nova is asked once, however many jobs want to know."""
        if len(self._hint_locks) > _MOST_REMEMBERED:
            self._hint_locks.clear()
            self._hints.clear()
        with self._hint_locks.setdefault(server_id, threading.Lock()):
            if (hints := self._hints.get(server_id)) is None:
                hints = self._hints[server_id] = servers.hold_hints(self.logins.own, server_id)
        return hints

    def writing(self) -> ContextManager[sa.Connection]:
        return self.database.writing(self.copy)

    def check_lease(self) -> None:
        """Call this before a change to the cloud that follows no write to the database."""
        with self.writing():
            pass

    def save(self, job: JobRecord, *only_if: Any) -> bool:
        with self.writing() as database:
            return rows.JOBS.save(database, job, *only_if)

    @contextlib.contextmanager
    def as_owner(self, job: JobRecord) -> Iterator[Connection]:
        """Connect as the job's owner, or as the queue itself if the job has no trust that works."""
        with contextlib.ExitStack() as stack:
            cloud = self.logins.own
            with contextlib.suppress(BadTrust):
                if job.trust_id:
                    cloud = stack.enter_context(self.logins.as_tenant(job.trust_id))
            yield cloud


class CycleFacts(NamedTuple):
    """What a cycle has found out before the jobs take their steps."""

    snapshot: Snapshot | None
    """None where the fleet could not be read."""
    unheld_hosts: Collection[str] | None
    """The ids of the hosts whose holds could not be written; None if the cycle wrote no holds."""
    servers_of_jobs: Collection[str]
    slow_work_until: float
    readings: Mapping[str, console.Reports]
    """The consoles that have been read since the last cycle, by server id."""
    idle_for: Mapping[str, float]
    """For each server that reports, how long all its GPUs have been idle."""


@contextlib.contextmanager
def surviving(consequence: str) -> Iterator[None]:
    """End the block at an error, and log what follows from that."""
    try:
        yield
    except Exception as error:
        report(consequence, error)


def report(consequence: str, error: Exception) -> None:
    """Log a cloud's failure as one line. Any other error is our own bug, and gets a traceback."""
    line = str(error) if isinstance(error, exceptions.Error) else connection.describe(error)
    LOG.warning("%s: %s", consequence, line or error, exc_info=line is None)
