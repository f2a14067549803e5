"""One decision: which jobs start, which jobs GPUs are held for, and which are preempted.

Jobs are taken in turn. A job that fits on free GPUs starts. For the first job that does not, units
are chosen and promised from the time when they will all be free. Later jobs may still have those
units if their time limits end before then, so backfill never delays the promised start. Jobs that
can only run on other hosts, such as those of another model, have a first job of their own.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
from typing import Iterable, Mapping, NamedTuple, Sequence

from nvlink_sched.queue.policy import backfill, order, plans, preemption
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import NEVER, Promise, RunningJob
from nvlink_sched.queue.policy.host_shapes import HostShape
from nvlink_sched.queue.policy.needs import JobNeed, ServerSlot
from nvlink_sched.queue.policy.order import WaitingJob

MOST_STARTS = 50
"""The most starts in one decision. Nova is asked for one after another, and decisions are frequent.
"""
MOST_PREEMPTORS = 4
"""The most jobs for which one decision looks for victims."""


class PolicySettings(NamedTuple):
    weights: order.Weights = order.Weights()
    min_run_s: float = 600
    """How long a job runs before it may be preempted."""
    preemption_s: float = 240
    """The time from a preempted job's notice until its GPUs are free."""
    open_hold_s: float = 3600


class Blocker(enum.Enum):
    """What kept a job from being considered at all."""

    NOT_YET = enum.auto()
    QUOTA = enum.auto()
    BUSY = enum.auto()
    """``MOST_STARTS`` others came first."""


class Start(NamedTuple):
    job: WaitingJob
    need: JobNeed
    slots: list[ServerSlot]


class PlannedStart(NamedTuple):
    job: WaitingJob
    need: JobNeed
    plan: plans.Plan
    preempts: bool = False


@dataclasses.dataclass
class Decision:
    fair: Mapping[str, float]
    """Each waiting project's fair-share factor."""
    starts: list[Start] = dataclasses.field(default_factory=list)
    planned_starts: list[PlannedStart] = dataclasses.field(default_factory=list)
    waiting: list[WaitingJob] = dataclasses.field(default_factory=list)
    """The jobs that do not start, in the order of their turns."""
    blockers: dict[str, Blocker] = dataclasses.field(default_factory=dict)
    open_holds_since: float | None = None


def decide(
    state: ClusterState,
    jobs: Sequence[WaitingJob],
    usage: Mapping[str, float],
    shares: Mapping[str, float],
    settings: PolicySettings = PolicySettings(),  # noqa: B008
    quotas: Mapping[str, Mapping[str, int]] | None = None,
    open_holds_since: float | None = None,
) -> Decision:
    """Make a decision, and leave its starts and promises in ``state``.

    :param usage: each project's decayed GPU time.
    :param quotas: what is left of each project's quota.
    :param open_holds_since: that of the last decision.
    """
    fair = order.fair_factors({j.project for j in jobs}, usage, shares, settings.weights.fair_share)
    since = backfill.open_holds_since(open_holds_since, state.now, settings.open_hold_s)
    maker = DecisionMaker(state, Decision(fair, open_holds_since=since), settings, quotas or {})
    # One that waits for a server without a time limit has no promise, or it could block for ever.
    promised = {job.id for job in jobs if job.kept and state.comes_free(job.kept)}
    for job in order.in_turn(jobs, state.now, fair, settings.weights, promised):
        maker.take(job)
    return maker.decision


class DecisionMaker:
    def __init__(
        self,
        state: ClusterState,
        decision: Decision,
        settings: PolicySettings,
        quotas: Mapping[str, Mapping[str, int]],
    ) -> None:
        self.decision = decision
        self._state = state
        self._settings = settings
        self._quotas = quotas
        self._spent: dict[tuple[str, str], int] = collections.Counter()
        self._shapes = {host.shape for host in state.hosts.values()}
        self._shapes_with_a_hold: set[HostShape] = set()
        self._not_first: set[JobNeed] = set()
        self._without_a_plan: set[JobNeed] = set()
        self._preemptors = 0
        self._could_not_preempt: set[tuple[JobNeed, float]] = set()
        running_jobs = (
            each.running_job for host in state.hosts.values() for each in host.allocations
        )
        self._lowest_rank = min((each.preemption_rank for each in running_jobs), default=NEVER)

    def take(self, job: WaitingJob) -> None:
        within_quota = [need for need in job.needs if self._is_within_quota(job, need)]
        if job.not_before > self._state.now:
            self.decision.blockers[job.id] = Blocker.NOT_YET
        elif not within_quota:
            self.decision.blockers[job.id] = Blocker.QUOTA
        elif len(self.decision.starts) >= MOST_STARTS:
            self.decision.blockers[job.id] = Blocker.BUSY
            # What is free may be this job's next time, and must not go to a direct launch.
            self._hold_if_first(job, within_quota)
        elif self._start(job, within_quota):
            return
        elif not job.needs[0].reservation and not self._preempt(job, within_quota):
            self._hold_if_first(job, within_quota)
        self.decision.waiting.append(job)

    def _cost(self, job: WaitingJob, need: JobNeed) -> Mapping[str, int]:
        return job.quota[job.needs.index(need)] if job.quota else {}

    def _is_within_quota(self, job: WaitingJob, need: JobNeed) -> bool:
        left = self._quotas.get(job.project)
        return not left or all(
            name not in left or self._spent[job.project, name] + amount <= left[name]
            for name, amount in self._cost(job, need).items()
        )

    def _spend(self, job: WaitingJob, need: JobNeed) -> None:
        for name, amount in self._cost(job, need).items():
            self._spent[job.project, name] += amount

    def _start(self, job: WaitingJob, options: Iterable[JobNeed]) -> bool:
        for need in options:
            if slots := self._state.place_now(need, job.duration):
                now = self._state.now
                running_job = RunningJob(
                    job.id, need.gpus, now + job.duration, reservation=need.reservation
                )
                self._state.occupy(need, slots, running_job)
                self._spend(job, need)
                self.decision.starts.append(Start(job, need, slots))
                return True
        return False

    def _preempt(self, job: WaitingJob, options: Iterable[JobNeed]) -> bool:
        if not job.may_preempt or (
            job.preemption_rank <= self._lowest_rank and not job.has_preempted
        ):
            return False
        now, settings = self._state.now, self._settings

        def may_preempt(running_job: RunningJob) -> bool:
            has_had_its_run = running_job.began + settings.min_run_s <= now
            return (
                running_job.preemption_rank < job.preemption_rank
                and has_had_its_run
                and not running_job.reservation
            )

        for need in options:
            if self._preemptors >= MOST_PREEMPTORS:
                break
            if (need, job.preemption_rank) in self._could_not_preempt:
                continue
            self._preemptors += 1
            at = now + settings.preemption_s
            plan = preemption.plan(self._state, need, job.duration, may_preempt, at)
            if plan and (plan.victims or job.has_preempted):
                self._state.end_by({each.id for each in plan.victims}, at)
                self._hold_for(PlannedStart(job, need, plan, preempts=True))
                return True
            self._could_not_preempt.add((need, job.preemption_rank))
        return False

    def _hold_if_first(self, job: WaitingJob, options: Iterable[JobNeed]) -> None:
        planned_starts = []
        for need in options if job.may_hold else ():
            if self._is_first(need) and self._state.fits_when_empty(need):
                plan = backfill.plan(self._state, need, job.duration, job.kept)
                if plan and self._may_hold(plan):
                    planned_starts.append(PlannedStart(job, need, plan))
                else:
                    self._without_a_plan.add(need)
        if planned_starts:
            best = min(planned_starts, key=lambda each: (not each.plan.is_sure, each.plan.at))
            self._shapes_with_a_hold.update(filter(best.need.suits, self._shapes))
            self._hold_for(best)

    def _may_hold(self, plan: plans.Plan) -> bool:
        now, since = self._state.now, self.decision.open_holds_since
        is_open = backfill.is_open_ended(plan, now)
        return not is_open or backfill.allows_open_holds(since, now, self._settings.open_hold_s)

    def _is_first(self, need: JobNeed) -> bool:
        """Whether no earlier job that waits could run where this one can."""
        if need.reservation or need in self._without_a_plan or need.kind in self._not_first:
            return False
        if any(map(need.suits, self._shapes_with_a_hold)):
            self._not_first.add(need.kind)
            return False
        return True

    def _hold_for(self, planned: PlannedStart) -> None:
        job, plan = planned.job, planned.plan
        now = self._state.now
        # Its GPUs may come free sooner than planned, and a preemptor has no use for backfill.
        start = now if planned.preempts else plan.at
        if backfill.is_open_ended(plan, now):
            start = max(start, now + backfill.HORIZON_S)
            if self.decision.open_holds_since is None:
                self.decision.open_holds_since = now
        end = plan.at + job.duration if plan.is_sure else NEVER
        self._state.add_promises(
            Promise(slot.host.id, slot.mask, start, end, owner=job.id, is_booking=False)
            for slot in plan.slots
        )
        self._spend(job, planned.need)
        self.decision.planned_starts.append(planned)
