"""Whose turn it is.

A higher class goes first. Within a class, a job that has been promised a start keeps it, overdue
jobs are next, and the others go by urgency. That is a product, so that no factor needs the fleet's
size:

    (time waited + half an hour) * GPUs ** size / expected length ** brevity * fair share

Urgency alone would let a stream of short jobs pass a long job for ever. So a job is *overdue* once
it has been the oldest of its project and class for a time. That clock starts only when the job
before it has left the queue, so a backlog does not turn the order into first come, first served.
"""

from __future__ import annotations

import math
from typing import Callable, Collection, Hashable, Iterable, Mapping, NamedTuple

from nvlink_sched.queue.policy.fair_share import Standing
from nvlink_sched.queue.policy.host_masks import NEVER, RunningJob, Stay
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.settings import Weights

CLASSES = ("low", "normal", "high")

_HEAD_START_S = 1800
_UNKNOWN_S = 12 * 3600
"""A job of a user without a history ranks as half its limit, and at most as this long."""


class WaitingJob(NamedTuple):
    id: str
    project: str
    needs: tuple[JobNeed, ...]
    """One for each flavor that will do, best first."""
    since: float
    duration: float = NEVER
    """The longest time from the create request until the GPUs are free again."""
    expected_s: float | None = None
    """The same time as ``prediction`` has it; None without a history."""
    priority: str = "normal"
    preemptible: bool = False
    not_before: float = 0
    kept: Mapping[str, int] = {}
    """By host, the units that the last decision kept for it."""
    has_preempted: bool = False
    quota: tuple[Mapping[Hashable, int], ...] = ()
    """For each need, what it takes of the project's limits."""
    may_hold: bool = True
    """Whether GPUs may be held for the job. If not, it only starts on GPUs that are free."""
    may_preempt: bool = True
    firm_since: float | None = None
    """Set once the job has long been overdue. Its hold may then cost more, and yields less."""

    @property
    def preemption_rank(self) -> float:
        return preemption_rank(self.priority, self.preemptible)

    @property
    def stay(self) -> Stay:
        return Stay(
            longest_s=self.duration,
            expected_s=self.expected_s or self.duration,
            priority=CLASSES.index(self.priority),
            preemption_rank=self.preemption_rank if self.preemptible else math.inf,
        )

    def cost(self, need: JobNeed) -> Mapping[Hashable, int]:
        """What the job takes of its project's limits if it starts with one of its needs."""
        return self.quota[self.needs.index(need)] if self.quota else {}

    def running(self, need: JobNeed, now: float, start_s: float = 0) -> RunningJob:
        """The job once it has been given GPUs. Its servers take ``start_s`` to become active."""
        return RunningJob(
            id=self.id,
            gpus=need.gpus,
            ends=now + self.duration,
            preemption_rank=self.stay.preemption_rank,
            began=now + start_s,
            reservation=need.reservation,
            project=self.project,
            expected_s=self.expected_s,
            quota=tuple(self.cost(need).items()),
        )


def preemption_rank(priority: str, preemptible: bool) -> float:
    """A preemptible job yields to a higher class, and to its own class's jobs that are not."""
    return CLASSES.index(priority) + (0 if preemptible else 0.5)


def urgency(job: WaitingJob, now: float, weights: Weights) -> float:
    """The job's urgency, before its project's fair share is applied."""
    length = max(1, job.expected_s or min(job.duration / 2, _UNKNOWN_S))
    waited = max(0, now - job.since) + _HEAD_START_S
    return float(waited * job.needs[0].gpus ** weights.size / length**weights.brevity)


def oldest(jobs: Iterable[WaitingJob], counts: Callable[[WaitingJob], bool]) -> list[WaitingJob]:
    """The job that has waited longest in each project and class, among the jobs that count."""
    found: dict[tuple[str, str], WaitingJob] = {}
    for job in jobs:
        other = found.get((job.project, job.priority))
        if (other is None or (job.since, job.id) < (other.since, other.id)) and counts(job):
            found[job.project, job.priority] = job
    return list(found.values())


def patience_s(overdue_s: float, standing: Standing, projects: int) -> float:
    """How long a project's oldest job waits before it is overdue.

    An overdue job starts out of turn. That must be rarer where many projects wait, and must not
    give a project more than its share.
    """
    return overdue_s * projects * standing.penalty


def in_turn(
    jobs: Iterable[WaitingJob],
    now: float,
    standings: Mapping[str, Standing],
    weights: Weights,
    promised: Collection[str],
    overdue: Mapping[str, float],
) -> list[WaitingJob]:
    """Sort jobs by their turn.

    Jobs with a reservation are first. Jobs that have preempted are next, or their victims would
    take the GPUs back.

    :param promised: the ids of the jobs that have been promised a start.
    :param overdue: by job id, since when the job has been overdue.
    """

    def key(job: WaitingJob) -> tuple[object, ...]:
        return (
            not job.needs[0].reservation,
            not job.has_preempted,
            -CLASSES.index(job.priority),
            job.id not in promised,
            overdue.get(job.id, NEVER),
            -urgency(job, now, weights) * standings[job.project].factor,
            job.id,
        )

    return sorted(jobs, key=key)
