"""Predict how long a job runs, from its user's earlier jobs.

Time limits say little, since most people give none or use one round limit for everything. So the
prediction is a weighted mean of the user's latest runs. Runs of the same size count most, and so do
newer runs. Where both jobs have a limit, what carries over is the part of the limit that was used.
"""

from __future__ import annotations

import bisect
from typing import Hashable, NamedTuple, Sequence

from nvlink_sched.queue.policy.host_masks import NEVER, RunningJob

_RUNS_KEPT = 20
_DECAY = 0.7
"""What a run counts, beside the run that followed it."""
_OTHER_SIZES = 1
"""What the user's runs of all sizes count together, beside the newest run of the same size."""
_UNFINISHED = 5
"""Run times have a heavy tail, so a run that is not over counts as this multiple of its age."""
_LEFT_PER_AGE = 1.5
"""For the same reason, plans expect a running job to need this multiple of its age again."""
_UNKNOWN_S = 4 * 3600
"""What plans expect of a new server with neither a limit nor a prediction."""
_PART_OF_LIMIT = 0.75


class Run(NamedTuple):
    began: float
    job_id: str
    ended: float | None
    """None while the job goes on."""
    limit_s: float


class _Summary(NamedTuple):
    """Weighted sums over some runs."""

    weight: float = 0
    seconds: float = 0
    unlimited_weight: float = 0
    unlimited_seconds: float = 0
    parts_of_limits: float = 0

    @classmethod
    def of(cls, runs: Sequence[Run], now: float) -> _Summary:
        weights = seconds = unlimited_weights = unlimited_seconds = parts = 0.0
        for newer, run in enumerate(reversed(runs)):
            length = (now - run.began) * _UNFINISHED if run.ended is None else run.ended - run.began
            length, weight = min(max(length, 60), run.limit_s), _DECAY**newer
            weights, seconds = weights + weight, seconds + weight * length
            if run.limit_s == NEVER:
                unlimited_weights += weight
                unlimited_seconds += weight * length
            else:
                parts += weight * length / run.limit_s
        return cls(weights, seconds, unlimited_weights, unlimited_seconds, parts)

    def total(self, limit_s: float) -> float:
        """The weighted sum of what each run predicts for a job with some limit."""
        if limit_s == NEVER:
            return self.seconds
        unlimited = min(self.unlimited_seconds, self.unlimited_weight * limit_s)
        return self.parts_of_limits * limit_s + unlimited


class History:
    """Each user's latest runs."""

    def __init__(self) -> None:
        self._runs: dict[tuple[Hashable, int | None], list[Run]] = {}
        """By user and number of GPUs, oldest first. The size None has the runs of all sizes."""
        self._summaries: dict[tuple[Hashable, int | None], _Summary] = {}
        self._summarised_at = 0.0

    def record(self, user: Hashable, gpus: int, run: Run) -> None:
        """Add a run, in place of any earlier record of its job."""
        for key in ((user, gpus), (user, None)):
            runs = [each for each in self._runs.get(key, ()) if each.job_id != run.job_id]
            bisect.insort(runs, run)
            self._runs[key] = runs[-_RUNS_KEPT:]
            self._summaries.pop(key, None)

    def predict(self, user: Hashable, gpus: int, limit_s: float, now: float) -> float | None:
        """The expected length of a job in seconds; None if its user has not run any."""
        alike, every = self._summary((user, gpus), now), self._summary((user, None), now)
        if not every.weight:
            return None
        total = alike.total(limit_s) + _OTHER_SIZES * every.total(limit_s) / every.weight
        return total / (alike.weight + _OTHER_SIZES)

    def _summary(self, key: tuple[Hashable, int | None], now: float) -> _Summary:
        if now != self._summarised_at:
            self._summaries, self._summarised_at = {}, now
        if key not in self._summaries:
            self._summaries[key] = _Summary.of(self._runs.get(key, ()), now)
        return self._summaries[key]


def time_left(job: RunningJob, now: float) -> float:
    """How long plans expect a running job to go on. A job that still runs has not failed early, so
    the time that it has run is not taken off its prediction."""
    expected = job.expected_s or (_UNKNOWN_S if job.ends == NEVER else NEVER)
    return min(max(expected, (now - job.began) * _LEFT_PER_AGE), (job.ends - now) * _PART_OF_LIMIT)


def likely_end(job: RunningJob, now: float, part_counted: float) -> float:
    """The end that estimated starts assume. Without a prediction, that is the time limit.

    :param part_counted: the part of the predicted time that counts.
    """
    if job.expected_s is None:
        return job.ends
    return min(
        job.ends, now + part_counted * max(job.began + job.expected_s - now, now - job.began)
    )
