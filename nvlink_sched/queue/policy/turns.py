"""Give each waiting job its turn.

A job that fits on free GPUs starts, and a job that fits once others are preempted has them stopped.
For the first job that can do neither and can afford a hold, units are chosen and held. Later jobs
may still have those units on the terms of ``backfill``. Jobs that can only run on other hosts, such
as those of another model, have a first job of their own.
"""

from __future__ import annotations

import collections
from typing import Collection, Hashable, Mapping, Sequence

from nvlink_sched.model import choice
from nvlink_sched.queue.policy import backfill, hold_price, quota
from nvlink_sched.queue.policy.backfill import Planner
from nvlink_sched.queue.policy.cluster_state import ClusterState, units_of
from nvlink_sched.queue.policy.decision import Blocker, Decision, PlannedStart, Start
from nvlink_sched.queue.policy.guarantees import Guarantees
from nvlink_sched.queue.policy.host_masks import NEVER, Promise
from nvlink_sched.queue.policy.host_shapes import HostShape
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.plans import Plan
from nvlink_sched.queue.policy.preemption import Preemptions
from nvlink_sched.queue.policy.settings import PolicySettings, Project

MOST_STARTS = 50
"""The most starts in one decision. Nova is asked for one after another, and decisions are frequent.
"""
MOST_PREEMPTORS = 8
"""The most jobs that begin to preempt in one decision. A job that finds no victims is not one."""
_MOST_PLANS = 8
"""For each model, the most holds that one decision prices."""
_BRIEF = 0.1
"""A job that takes at most this part of the wait for a hold is too brief to matter to a share."""
_QUOTA_WAIT_S = 7 * 86400
"""Quota is kept for a new job if it is expected to come free within this time."""


class Turns:
    def __init__(
        self,
        state: ClusterState,
        decision: Decision,
        projects: Mapping[str, Project],
        guarantees: Guarantees,
        settings: PolicySettings,
    ) -> None:
        self._state, self._decision, self._settings = state, decision, settings
        self._guarantees = guarantees
        self._quotas = quota.Quotas(projects, state.now)
        self._preemptions = Preemptions(state, guarantees, settings)
        self._preemptors = 0
        self._promised: dict[str, float] = {}
        self._guarded: list[str] = []
        """The promised jobs, whose units are closed to preemptors though those come first."""
        self._shapes_with_a_hold: set[HostShape] = set()
        self._tried: set[Hashable] = set()
        """What has been planned in vain, and would be for a later job too."""
        self._plans: dict[Hashable, int] = collections.Counter()
        self._held_within_share: dict[Hashable, Plan] = {}
        """By model, a hold for a project that is within its share."""
        self._owed: dict[Hashable, int] = collections.Counter()
        """By model, the GPUs that such projects' other jobs wait for."""

    def prepare(self, jobs: Sequence[WaitingJob], first: Collection[str]) -> Mapping[str, float]:
        """Keep what the last decision gave. Returns each promised start, by job id.

        :param first: the ids of the last decision's first jobs.
        """
        state, now = self._state, self._state.now
        for job in jobs:
            if job.has_preempted:
                state.add_promise(Promise(job.kept, now, NEVER, job.id, is_booking=False))
        taken = units_of(state.promises)
        for job in (each for each in jobs if each.id in first and not each.has_preempted):
            if (at := self._planner(job).latest_start(job.kept)) <= now + backfill.PROMISE_S:
                self._promised[job.id] = at
                self._guarded.append(job.id)
                own = {host: mask & ~taken.get(host, 0) for host, mask in job.kept.items()}
                state.add_promise(Promise(own, now, NEVER, job.id, is_booking=False))
        self._guarantees.promise(asking={job.project for job in jobs if self._reclaims(job)})
        return self._promised

    def _reclaims(self, job: WaitingJob) -> bool:
        """Whether only GPUs are missing for a job that is within its project's guarantee."""
        return job.not_before <= self._state.now and any(
            self._guarantees.covers(job.project, need) and not self._lacking(job, need)
            for need in job.needs
        )

    def take(self, job: WaitingJob) -> None:
        decision = self._decision
        if job.has_preempted:
            self._state.withdraw(job.id)
        elif not job.needs[0].reservation:
            while self._guarded:
                self._state.withdraw(self._guarded.pop())
        within_quota = [need for need in job.needs if not self._lacking(job, need)]
        allowed = [need for need in within_quota if not self._is_owed_to_others(job, need)]
        if job.not_before > self._state.now:
            decision.blockers[job.id] = Blocker.NOT_YET
        elif not within_quota:
            if not self._preempt(job, job.needs):
                self._wait_for_quota(job)
        elif not allowed:
            decision.blockers[job.id] = Blocker.SHARE
            self._note_idle(within_quota[0], self._state.free_gpus(within_quota[0]))
        elif len(decision.starts) >= MOST_STARTS:
            decision.blockers[job.id] = Blocker.BUSY
            # What is free may be this job's next time, and must not go to a direct launch.
            self._hold_if_first(job, allowed)
        elif self._start(job, allowed):
            return
        elif not self._preempt(job, allowed):
            if allowed[0].model in self._held_within_share and self._is_within_its_share(job):
                self._owed[allowed[0].model] += allowed[0].gpus
            self._hold_if_first(job, allowed)
        decision.waiting.append(job)

    def _planner(self, job: WaitingJob) -> Planner:
        return Planner(self._state, job, self._settings, self._preemptions.yields_to(job))

    def _lacking(self, job: WaitingJob, need: JobNeed) -> quota.Cost:
        return self._quotas.lacking(job.project, job.cost(need), job.stay) if job.quota else {}

    def _spend(self, job: WaitingJob, need: JobNeed) -> None:
        self._quotas.spend(job.project, job.cost(need))
        if not need.reservation:
            self._guarantees.spend(job.project, need)

    def _is_within_its_share(self, job: WaitingJob) -> bool:
        return self._decision.standings[job.project].penalty == 1

    def _is_owed_to_others(self, job: WaitingJob, need: JobNeed) -> bool:
        """A project that took every gap between another's large jobs would exceed any share."""
        held = self._held_within_share.get(need.model)
        if held is None or job.preemptible or need.reservation or self._is_within_its_share(job):
            return False
        is_brief = job.stay.expected_s <= (held.expected_at - self._state.now) * _BRIEF
        if is_brief or self._guarantees.covers(job.project, need):
            return False
        free = self._state.free_gpus(need)
        return free - self._owed[need.model] < need.gpus <= free

    def _start(self, job: WaitingJob, options: Sequence[JobNeed]) -> bool:
        state = self._state
        for need in options:
            if slots := state.place_now(need, job.stay):
                state.occupy(need, slots, job.running(need, state.now, self._settings.start_s))
                self._spend(job, need)
                self._decision.starts.append(Start(job, need, slots))
                return True
        return False

    def _preempt(self, job: WaitingJob, options: Sequence[JobNeed]) -> bool:
        now = self._state.now
        # A job that has preempted stays with its GPUs, or a second set of jobs would be stopped.
        attempts = [(need, True) for need in options if job.has_preempted]
        for need, stays in (*attempts, *((need, False) for need in options)):
            if need.reservation or not self._preemptions.could_preempt(job, need):
                continue
            is_urgent = job.has_preempted or self._guarantees.covers(job.project, need)
            if self._preemptors >= MOST_PREEMPTORS and not is_urgent:
                continue
            if plan := self._preemptions.plan(job, need, self._lacking(job, need), stays):
                self._preemptors += not job.has_preempted
                self._state.note_preemption({each.id for each in plan.victims}, job.id, plan.at)
                # Its GPUs may come free sooner than planned, and it has no use for backfill.
                promise = Promise(plan.masks, now, plan.at + job.duration, job.id, is_booking=False)
                preempts = bool(plan.victims) or job.has_preempted
                self._hold(PlannedStart(job, need, plan, preempts), promise)
                return True
        return False

    def _wait_for_quota(self, job: WaitingJob) -> None:
        now, need = self._state.now, job.needs[0]
        lacking, cost = self._lacking(job, need), job.cost(need)
        # A user who is at their cap must not keep the project's quota from its other users.
        if caps := quota.caps_among(lacking):
            lacking, cost = caps, quota.caps_among(cost)
        self._decision.blockers[job.id] = Blocker.USER_CAP if caps else Blocker.QUOTA
        key = (job.project, frozenset(lacking.items()))
        if key in self._tried or not job.may_hold or self._quotas.is_kept(job.project, lacking):
            return
        self._tried.add(key)
        planner = self._planner(job)
        own = (each for each in self._state.running_jobs.values() if each.project == job.project)
        givers = quota.cover(lacking, sorted(own, key=planner.expected_end))
        if givers is not None and self._state.fits_when_empty(need):
            expected_at, at = planner.waiting_for(givers)
            if expected_at - now <= _QUOTA_WAIT_S + hold_price.allowance_s(job, now):
                terms = planner.promise(Plan([], at, expected_at), givers)
                self._quotas.keep(job.project, cost, terms)

    def _hold_if_first(self, job: WaitingJob, options: Sequence[JobNeed]) -> None:
        planned_starts = [
            PlannedStart(job, need, plan)
            for need in (options if job.may_hold else ())
            if (plan := self._plan_hold(job, need))
        ]
        if planned_starts:
            best = min(planned_starts, key=lambda each: each.plan.expected_at)
            if self._is_first(best.need):
                self._shapes_with_a_hold.update(filter(best.need.suits, self._state.shapes))
                memory = self._decision.memory
                self._decision.memory = memory._replace(first=(*memory.first, job.id))
            in_the_way = self._state.on(best.plan.masks)
            self._hold(best, self._planner(job).promise(best.plan, in_the_way))
            if self._is_within_its_share(job):
                self._held_within_share[best.need.model] = best.plan

    def _is_first(self, need: JobNeed) -> bool:
        """Whether no earlier job has a hold on hosts where this one could run."""
        return not any(map(need.suits, self._shapes_with_a_hold))

    def _plan_hold(self, job: WaitingJob, need: JobNeed) -> Plan | None:
        """Plan a hold, if the job may have one."""
        key = (need, job.preemption_rank)
        if need.reservation or (key in self._tried and not (job.kept or job.firm_since)):
            return None
        self._tried.add(key)
        now, planner = self._state.now, self._planner(job)
        is_first = self._is_first(need)
        promised = self._promised.get(job.id) if is_first else None
        if promised is not None and (plan := planner.plan(need, by=promised)):
            return plan
        # A job that has only minimum runs to wait for does not have to be first. Without a hold,
        # each of its victims would be followed by a new job with a minimum run of its own.
        may_try = self._preemptions.could_preempt(job, need) and self._preemptors < MOST_PREEMPTORS
        if may_try and (plan := planner.plan(need, by=now + self._settings.recall_s)):
            self._preemptors += 1
            self._tried.discard(key)
            return plan
        if not is_first or self._plans[need.model] >= _MOST_PLANS:
            return None
        self._plans[need.model] += 1
        plan = planner.plan(need, stays=True) if job.firm_since and job.kept else None
        plan = plan or planner.plan(need)
        return plan if plan and self._can_afford(job, plan, planner) else None

    def _can_afford(self, job: WaitingJob, plan: Plan, planner: Planner) -> bool:
        now, units = self._state.now, sum(choice.size(slot.mask) for slot in plan.slots)
        idle_s = hold_price.idle_gpu_seconds(plan, now, planner.expected_end) / units
        if self._decision.memory.idle.is_resting:
            return idle_s == 0
        return plan.at <= now + backfill.PROMISE_S or idle_s <= hold_price.allowance_s(job, now)

    def _hold(self, planned: PlannedStart, promise: Promise) -> None:
        self._state.add_promise(promise)
        self._spend(planned.job, planned.need)
        self._decision.planned_starts.append(planned)
        classes, slots = planned.need.demand.gpus, planned.plan.slots
        idle = (slot.mask & slot.host.free & slot.host.shape.mask_of(classes) for slot in slots)
        self._note_idle(planned.need, sum(map(choice.size, idle)))

    def _note_idle(self, need: JobNeed, gpus: int) -> None:
        memory = self._decision.memory
        part = max(memory.idle.idle_part, gpus / max(1, self._state.gpus(need)))
        self._decision.memory = memory._replace(idle=memory.idle._replace(idle_part=part))
