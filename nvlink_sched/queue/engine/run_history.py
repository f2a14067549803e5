"""Keep the history from which jobs' lengths are predicted."""

from __future__ import annotations

from typing import Any, Iterable

from nvlink_sched.queue.engine.context import Context
from nvlink_sched.queue.policy import prediction
from nvlink_sched.queue.policy.host_masks import NEVER
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import JobRecord, Phase

_JOBS_READ = 10_000


class RunHistory:
    """It is read from the database once, and then follows the jobs of each cycle.

    A job's length here is how long it has its GPUs, which includes its start and its stop.
    """

    def __init__(self, settings: Any) -> None:
        self._overhead_s = settings.start_seconds + settings.stop_seconds
        self._history = prediction.History()
        self._recorded: dict[str, prediction.Run] = {}

    @classmethod
    def read(cls, context: Context) -> RunHistory:
        history = cls(context.settings)
        with context.database.reading() as connection:
            history.follow(rows.latest_started(connection, _JOBS_READ))
        return history

    def follow(self, jobs: Iterable[JobRecord]) -> None:
        """Record the jobs that run or are over. A preempted job stays as it was when it ran."""
        before, self._recorded = self._recorded, {}
        for job in jobs:
            progress = job.progress
            if job.phase is Phase.RUNNING:
                began, ended = progress.running_since - progress.ran_s, None
            elif job.phase in records.OVER and progress.ran_s:
                began, ended = progress.running_since, progress.running_since + progress.ran_s
            else:
                continue
            limit_s = (progress.time_limit_s or NEVER) + self._overhead_s
            run = prediction.Run(began - self._overhead_s, job.id, ended, limit_s)
            self._recorded[job.id] = run
            if before.get(job.id) != run:
                self._history.record((job.project_id, job.user_id), job.gpus, run)

    def predict(self, job: JobRecord, duration: float, now: float) -> float | None:
        """:param duration: the longest time for which the job can have its GPUs."""
        return self._history.predict((job.project_id, job.user_id), job.gpus, duration, now)
