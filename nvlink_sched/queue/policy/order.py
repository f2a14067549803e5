"""Whose turn it is.

A higher class goes first. Within a class, a job that has been promised a start keeps it, and the
others go by urgency. That is a product, so that no factor needs the fleet's size:

    (time waited + an hour) * GPUs ** size / duration ** brevity * fair share

Time waited has no bound, and every other factor has one. So each job comes first in its class.
"""

from __future__ import annotations

import math
from typing import Collection, Iterable, Mapping, NamedTuple

from nvlink_sched.queue.policy.host_masks import NEVER
from nvlink_sched.queue.policy.needs import JobNeed

CLASSES = ("low", "normal", "high")

_HEAD_START_S = 3600
_LONGEST_S = 7 * 86400
"""A longer job, or one without a time limit, ranks as if it were this long."""
_MILD, _STRONG = 1, 3
"""The most that fair share halves a job's urgency: see ``fair_factors``."""


class Weights(NamedTuple):
    size: float = 1.0
    brevity: float = 1.0
    fair_share: float = 30.0
    """How sharply urgency falls past a share: by this many halvings for each doubling of usage."""


class WaitingJob(NamedTuple):
    id: str
    project: str
    needs: tuple[JobNeed, ...]
    """One for each flavor that will do, best first."""
    since: float
    duration: float = NEVER
    """The time from the create request until the GPUs are free again."""
    priority: str = "normal"
    preemptible: bool = False
    not_before: float = 0
    kept: Mapping[str, int] = {}
    """By host, the units that the last decision kept for it."""
    has_preempted: bool = False
    quota: tuple[Mapping[str, int], ...] = ()
    """For each need, what it takes of the project's quota."""
    may_hold: bool = True
    """Whether GPUs may be held for the job. If not, it only starts on GPUs that are free."""
    may_preempt: bool = True

    @property
    def preemption_rank(self) -> float:
        return preemption_rank(self.priority, self.preemptible)


def preemption_rank(priority: str, preemptible: bool) -> float:
    """A preemptible job yields to a higher class, and to its own class's jobs that are not."""
    return CLASSES.index(priority) + (0 if preemptible else 0.5)


def fair_factors(
    projects: Iterable[str], usage: Mapping[str, float], shares: Mapping[str, float], weight: float
) -> dict[str, float]:
    """1 for a project that has had no more than its share, and less for one that has.

    A project's share is measured against the other waiting projects'. A strong pull towards it
    would starve large jobs, whose owners are always the heavy users. So having had more than the
    others costs a little, and having had more than that share of the whole cloud costs a lot.
    """
    owed = {project: shares.get(project, 1.0) for project in projects}
    all_shares = sum(owed.values())
    of_waiting, of_all = sum(usage.get(each, 0) for each in owed), sum(usage.values())

    def halvings(project: str, total: float, most: float) -> float:
        had = usage.get(project, 0) / total * all_shares / owed[project] if total else 0
        return min(most, weight * math.log2(max(had, 1)))

    return {
        each: 0.5 ** (halvings(each, of_waiting, _MILD) + halvings(each, of_all, _STRONG))
        for each in owed
    }


def urgency(job: WaitingJob, now: float, weights: Weights) -> float:
    """The job's urgency, before its project's fair share is applied."""
    # Put first, large jobs that nothing can backfill around would keep all others waiting.
    size = job.needs[0].gpus ** weights.size if job.duration < NEVER else 1
    length = min(max(job.duration, 1), _LONGEST_S) ** weights.brevity
    waited = max(0, now - job.since) + _HEAD_START_S
    return float(waited * size / length)


def in_turn(
    jobs: Iterable[WaitingJob],
    now: float,
    fair: Mapping[str, float],
    weights: Weights,
    promised: Collection[str],
) -> list[WaitingJob]:
    """Sort jobs by their turn.

    Jobs with a reservation are first. Jobs that have preempted are next, or their victims would
    take the GPUs back.

    :param promised: the ids of the jobs whose kept GPUs are sure to come free.
    """

    def key(job: WaitingJob) -> tuple[object, ...]:
        return (
            not job.needs[0].reservation,
            not job.has_preempted,
            -CLASSES.index(job.priority),
            job.id not in promised,
            -urgency(job, now, weights) * fair[job.project],
            job.id,
        )

    return sorted(jobs, key=key)
