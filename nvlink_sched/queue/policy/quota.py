"""What is left of each project's limits while one decision is made, and who waits for them.

The limits are Nova's quota, and the caps that the operator has put on users. A job waits for them
in its turn, as it does for GPUs: later jobs may have what it needs only on the terms of a promise.
"""

from __future__ import annotations

import collections
from typing import Hashable, Iterable, Mapping, NamedTuple

from nvlink_sched.queue.policy.host_masks import Promise, RunningJob, Stay
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.settings import Project

Cost = Mapping[Hashable, int]


class UserCap(NamedTuple):
    """The name of the limit on the GPUs of one model that a user's jobs may have."""

    user: str
    resource_class: str


class Quotas:
    def __init__(self, projects: Mapping[str, Project], now: float) -> None:
        self._projects, self._now = projects, now
        self._spent: dict[tuple[str, Hashable], int] = collections.Counter()
        self._kept: dict[str, list[tuple[Cost, Promise]]] = {}

    def lacking(self, project: str, cost: Cost, stay: Stay) -> dict[Hashable, int]:
        """By how much a job exceeds each limit, given what is kept for the jobs before it."""
        left = self._projects[project].quota
        if not left:
            return {}
        kept = [own for own, terms in self._kept.get(project, ()) if terms.closes(stay, self._now)]
        found = {}
        for name in cost.keys() & left.keys():
            taken = self._spent[project, name] + sum(each.get(name, 0) for each in kept)
            if (excess := taken + cost[name] - left[name]) > 0:
                found[name] = excess
        return found

    def spend(self, project: str, cost: Cost) -> None:
        for name, amount in cost.items():
            self._spent[project, name] += amount

    def is_kept(self, project: str, names: Iterable[Hashable]) -> bool:
        """Whether an earlier job waits for one of some limits."""
        return any(name in cost for cost, _ in self._kept.get(project, ()) for name in names)

    def keep(self, project: str, cost: Cost, terms: Promise) -> None:
        self._kept.setdefault(project, []).append((cost, terms))


def of_user(user: str, need: JobNeed) -> dict[Hashable, int]:
    """What a job takes of its user's caps."""
    return {UserCap(user, name): count * need.servers for name, count in need.demand.gpus.items()}


def caps_among(cost: Cost) -> dict[Hashable, int]:
    return {name: amount for name, amount in cost.items() if isinstance(name, UserCap)}


def cover(lacking: Cost, running_jobs: Iterable[RunningJob]) -> list[RunningJob] | None:
    """The first of some jobs that together give back what is lacking, without any to spare."""
    missing, chosen = collections.Counter(lacking), []
    for job in running_jobs:
        if any(missing[name] > 0 for name, _ in job.quota):
            chosen.append(job)
            missing.subtract(dict(job.quota))
    if any(amount > 0 for amount in missing.values()):
        return None
    for job in reversed(chosen[:]):
        if all(missing[name] + amount <= 0 for name, amount in job.quota):
            chosen.remove(job)
            missing.update(dict(job.quota))
    return chosen
