"""Keep a job out of the decision while it waits for others: ``--after``, or its sweep's limit."""

from __future__ import annotations

import collections
from typing import Sequence

from nvlink_sched.queue.engine import job_controller
from nvlink_sched.queue.engine.context import Context
from nvlink_sched.queue.lifecycle import Transition
from nvlink_sched.queue.policy.outlook import Reason
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import JobRecord, Phase


def blocked(context: Context, jobs: Sequence[JobRecord], now: float) -> dict[str, Reason]:
    """Why each such job waits, by its id. A job that would wait in vain fails here."""
    found = {}
    in_line = [job for job in jobs if job.phase in records.IN_LINE and not job.wants_cancel]
    unfinished = {key for job in jobs if not job.is_over for key in (job.id, job.array_id)}
    awaiting = [
        job
        for job in in_line
        if job.terms.after and not (job.progress.eligible_at or job.progress.queued_at)
    ]
    failures = {
        key: _failure(context, key)
        for key in {key for job in awaiting for key in job.terms.after} - unfinished
    }
    for job in awaiting:
        if why := next(filter(None, map(failures.get, job.terms.after)), None):
            job_controller.enter(context, job, Transition(Phase.FAILED, why), now)
        elif unfinished.isdisjoint(job.terms.after):
            job.progress.eligible_at = now
            context.save(job)
        else:
            found[job.id] = Reason.DEPENDENCY

    turns = collections.Counter(
        job.array_id for job in jobs if job.phase not in (*records.IN_LINE, *records.OVER)
    )
    for job in in_line:
        if (
            job.terms.array_limit
            and job.id not in found
            and job.phase in records.IN_LINE
            and not job.is_held
        ):
            turns[job.array_id] += 1
            if turns[job.array_id] > job.terms.array_limit:
                found[job.id] = Reason.ARRAY_LIMIT
    return found


def _failure(context: Context, key: str) -> str | None:
    """Why a job or a sweep that is over has not succeeded, if it has not."""
    with context.database.reading() as database:
        members = rows.JOBS.find(database, rows.job_or_sweep(key))
    if not members:
        return f"Job {key}, which it was to follow, has been purged."
    failed = next((job for job in members if not job.has_succeeded), None)
    return f"Job {failed.name}, which it was to follow, has not succeeded." if failed else None
