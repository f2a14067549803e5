"""The queue's part of a snapshot, from its records."""

from __future__ import annotations

from typing import Any, Iterable

from nvlink_sched.fleet.queue_state import QueueBooking, QueueJob
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import JobRecord, Phase, ReservationRecord


def jobs(
    open_jobs: Iterable[JobRecord], first: Iterable[str], settings: Any
) -> tuple[QueueJob, ...]:
    """:param first: the ids of the waiting jobs for which GPUs are held."""
    held_for = set(first)
    return tuple(
        _job(job, settings)
        for job in open_jobs
        if job.phase not in records.IN_LINE or job.all_servers or job.id in held_for
    )


def _job(job: JobRecord, settings: Any) -> QueueJob:
    progress, is_running = job.progress, job.phase is Phase.RUNNING
    return QueueJob(
        id=job.id,
        name=job.name,
        project_id=job.project_id,
        servers=tuple(job.all_servers),
        hold_keys=(job.starting_key, job.waiting_key),
        ends_at=job.deadline(progress.running_since, settings.stop_seconds) if is_running else None,
        restarts_left=0 if job.is_over else job.terms.max_restarts - progress.restarts,
        may_lose_ephemeral_disks=job.may_lose_ephemeral_disks,
        problems={key: c.problem.value for key, c in progress.cleanups.items() if c.problem},
    )


def bookings(reservations: Iterable[ReservationRecord]) -> tuple[QueueBooking, ...]:
    return tuple(
        QueueBooking(
            id=each.id,
            name=each.name,
            project_id=each.project_id,
            starts_at=each.starts_at,
            ends_at=each.ends_at,
            hosts=tuple(each.devices),
            is_at_risk=bool(each.message),
        )
        for each in reservations
        if each.phase in records.LIVE_BOOKINGS
    )
