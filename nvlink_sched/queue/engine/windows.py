"""The queue's part in maintenance windows: it plans around them, and carries them out."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from typing import Iterator, Sequence

from nvlink_sched.cloud import reader
from nvlink_sched.fleet import maintenance
from nvlink_sched.fleet.queue_state import QueueState
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.operations.maintenance.window_runner import WindowRunner
from nvlink_sched.queue import holders
from nvlink_sched.queue.engine.context import LOG, Context, surviving
from nvlink_sched.queue.engine.snapshot import QueueSnapshot
from nvlink_sched.queue.policy import maintenance as policy
from nvlink_sched.queue.policy.settings import PolicySettings
from nvlink_sched.queue.store.database import NotTheDecider
from nvlink_sched.queue.store.records import JobRecord, ReservationRecord


def promise(
    queue: QueueSnapshot, reservations: Sequence[ReservationRecord], settings: PolicySettings
) -> None:
    snapshot = queue.view.snapshot
    if any(host.inventory.windows for host in snapshot.hosts):
        state = QueueState("deciding", bookings=holders.bookings(reservations))
        by_window = maintenance.members_by_window(dataclasses.replace(snapshot, queue=state))
        policy.promise(queue.state, by_window.values(), settings)


class Windows:
    """Steps run in a thread, since a window on many hosts must not hold up a cycle."""

    def __init__(self, context: Context) -> None:
        self._context, cloud = context, context.logins.own
        self._runner = WindowRunner(cloud, lambda: reader.read(cloud), self._tell, self._surviving)
        self._stepping: threading.Thread | None = None

    def step(
        self,
        snapshot: Snapshot,
        jobs: Sequence[JobRecord],
        reservations: Sequence[ReservationRecord],
    ) -> None:
        is_busy = self._stepping and self._stepping.is_alive()
        if is_busy or not maintenance.needs_attention(snapshot):
            return
        own = holders.jobs(jobs, (), self._context.settings)
        state = QueueState("deciding", own, holders.bookings(reservations))

        def run() -> None:
            with self._surviving("No maintenance window has gone on"):
                self._runner.step(dataclasses.replace(snapshot, queue=state))

        self._stepping = threading.Thread(target=run, daemon=True)
        self._stepping.start()

    def _tell(self, text: str) -> None:
        """The runner tells of each change before it makes it, so the lease is checked here."""
        self._context.check_lease()
        LOG.info("%s", text)

    @contextlib.contextmanager
    def _surviving(self, consequence: str) -> Iterator[None]:
        with contextlib.suppress(NotTheDecider), surviving(consequence):
            yield
