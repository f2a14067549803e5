"""Whom a waiting job may preempt, and the plan in which it does."""

from __future__ import annotations

import math
from typing import Callable, Hashable, Iterable

from nvlink_sched.queue.policy import quota, victims
from nvlink_sched.queue.policy.cluster_state import ClusterState, units_of
from nvlink_sched.queue.policy.guarantees import Guarantees
from nvlink_sched.queue.policy.host_masks import RunningJob
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.plans import Plan
from nvlink_sched.queue.policy.settings import PolicySettings


class Preemptions:
    """The searches for victims in one decision."""

    def __init__(
        self, state: ClusterState, guarantees: Guarantees, settings: PolicySettings
    ) -> None:
        self._state, self._guarantees, self._settings = state, guarantees, settings
        self._at = state.now + settings.preemption_s
        ranks = (each.preemption_rank for each in state.running_jobs.values())
        self._lowest_rank = min(ranks, default=math.inf)
        self._failed: dict[Hashable, int] = {}
        """For jobs that are alike, the fewest servers for which no victims were enough."""

    def yields_to(self, job: WaitingJob) -> Callable[[RunningJob], bool]:
        """Tells whether a running job yields to a waiting job, once it has had its minimum run."""
        rank = job.preemption_rank if job.may_preempt else 0
        protected = self._guarantees.protected
        return lambda other: (
            other.preemption_rank < rank
            and (other.id not in protected or other.project == job.project)
        )

    def could_preempt(self, job: WaitingJob, need: JobNeed) -> bool:
        """A quick test, which rules most jobs out."""
        rank = math.inf if self._guarantees.covers(job.project, need) else job.preemption_rank
        return job.may_preempt and (job.has_preempted or rank > self._lowest_rank)

    def plan(self, job: WaitingJob, need: JobNeed, lacking: quota.Cost, stays: bool) -> Plan | None:
        """Plan a start for the time when a preemption that began now would be over.

        :param lacking: what the victims must also give back of the project's limits.
        :param stays: consider only the units that are kept for the job.
        """
        state, stay = self._state, job.stay
        conflicts = state.conflicts(need, stay, state.now)
        conflicts += (p for p in state.conflicts(need, stay, self._at) if p not in conflicts)
        if stays:
            closed = units_of(conflicts)
            others = {host: ~mask | closed.get(host, 0) for host, mask in job.kept.items()}
            return self._search(job, need, lacking, job.kept, others)
        key = (need.kind, need.segment, job.preemption_rank, *map(id, conflicts))
        if lacking or job.project in self._guarantees.units:
            reclaims = self._guarantees.covers(job.project, need)
            key += (job.project, reclaims, frozenset(lacking.items()))
        if need.servers >= self._failed.get(key, math.inf):
            return None
        found = self._search(job, need, lacking, state.hosts, units_of(conflicts))
        if found is None:
            self._failed[key] = need.servers
        return found

    def _search(
        self,
        job: WaitingJob,
        need: JobNeed,
        lacking: quota.Cost,
        host_ids: Iterable[str],
        closed: dict[str, int],
    ) -> Plan | None:
        state, running_jobs = self._state, self._state.running_jobs.values()
        candidates = {each.id: each for each in filter(self._may_stop(job, need), running_jobs)}
        leaving = {each.id for each in running_jobs if each.ends <= self._at}
        own = [each for each in running_jobs if each.project == job.project] if lacking else []
        own = [each for each in own if each.id in leaving or each.id in candidates]

        def for_quota() -> list[RunningJob] | None:
            own.sort(key=lambda j: (j.id not in leaving, j.preemption_rank, j.gpus, -j.began))
            return quota.cover(lacking, own)

        if (givers := for_quota()) is None:
            return None
        hosts = [state.hosts[each] for each in host_ids]
        free = leaving.union(each.id for each in givers)
        slots = victims.search(need, hosts, closed, candidates.values(), free)
        if slots is None:
            return None
        # The jobs that give their GPUs may give enough quota too.
        stopped = {each.running_job.id for slot in slots for each in slot.in_the_way}
        leaving |= stopped
        stopped.update(each.id for each in for_quota() or ())
        chosen = (candidates[key] for key in sorted(stopped & candidates.keys()))
        noticed = tuple(each for each in chosen if each.ends > self._at or each.preempted_for)
        return Plan(slots, self._at, self._at, noticed)

    def _may_stop(self, job: WaitingJob, need: JobNeed) -> Callable[[RunningJob], bool]:
        """Tells whether a running job may be given notice now.

        A project takes its guaranteed GPUs back at once, whatever the class of the borrower.
        """
        now, yields = self._state.now, self.yields_to(job)
        reclaims, protected = self._guarantees.covers(job.project, need), self._guarantees.protected

        def may_stop(other: RunningJob) -> bool:
            if other.preemption_rank == math.inf or other.began > now:
                return False
            is_borrower = other.project != job.project and other.id not in protected
            has_had_its_run = other.began + self._settings.min_run_s <= now
            return (reclaims and is_borrower) or (has_had_its_run and yields(other))

        return may_stop
