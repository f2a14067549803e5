"""One decision: which jobs start, for which room is kept, and which are preempted.

Jobs are taken in turn. One that fits on free GPUs starts. For the first that does not, units are
chosen and promised to it from the time when they will all be free. Later jobs may still have those
units if their time limits end before then, so backfill never delays the promised start. Jobs that
can only run on other hosts, such as those of another model, have a first job of their own.
``open_holds`` has the limits of a promise whose time is not known.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
from typing import Iterable, Mapping, NamedTuple, Sequence

from nvlink_sched.queue.policy import futures, open_holds, order
from nvlink_sched.queue.policy.board import Board
from nvlink_sched.queue.policy.needs import Need, Slot
from nvlink_sched.queue.policy.order import Waiting
from nvlink_sched.queue.policy.shapes import Shape
from nvlink_sched.queue.policy.sites import NEVER, Claim, Stay

MOST_STARTS = 50
"""In one decision. Nova is asked for them one after another, and the next decision is soon."""
MOST_PREEMPTORS = 4
"""Jobs for which one decision looks for victims."""


class Rules(NamedTuple):
    weights: order.Weights = order.Weights()
    min_run_s: float = 600
    """Before a job may be preempted."""
    preemption_s: float = 240
    """From its notice until its GPUs are free."""
    open_hold_s: float = 3600


class Bar(enum.Enum):
    """What kept a job from being considered at all."""

    NOT_YET = enum.auto()
    QUOTA = enum.auto()
    BUSY = enum.auto()
    """``MOST_STARTS`` others came first."""


class Start(NamedTuple):
    job: Waiting
    need: Need
    slots: list[Slot]


class Keep(NamedTuple):
    job: Waiting
    need: Need
    plan: futures.Plan
    preempts: bool = False


@dataclasses.dataclass
class Decision:
    fair: Mapping[str, float]
    """Each waiting project's fair-share factor."""
    starts: list[Start] = dataclasses.field(default_factory=list)
    keeps: list[Keep] = dataclasses.field(default_factory=list)
    waiting: list[Waiting] = dataclasses.field(default_factory=list)
    """All that do not start, in turn."""
    bars: dict[str, Bar] = dataclasses.field(default_factory=dict)
    open_holds_since: float | None = None


def decide(
    board: Board,
    jobs: Sequence[Waiting],
    usage: Mapping[str, float],
    shares: Mapping[str, float],
    rules: Rules = Rules(),  # noqa: B008
    quotas: Mapping[str, Mapping[str, int]] | None = None,
    open_holds_since: float | None = None,
) -> Decision:
    """The board is left with the decision's starts and promises on it.

    :param usage: each project's decayed GPU time.
    :param quotas: what is left of each project's quota.
    :param open_holds_since: that of the last decision.
    """
    fair = order.fair_factors({j.project for j in jobs}, usage, shares, rules.weights.fair_share)
    since = open_holds.carried_over(open_holds_since, board.now, rules.open_hold_s)
    turns = Turns(board, Decision(fair, open_holds_since=since), rules, quotas or {})
    # One that waits for a server without a time limit has no promise, or it could block for ever.
    promised = {job.id for job in jobs if job.kept and board.comes_free(job.kept)}
    for job in order.in_turn(jobs, board.now, fair, rules.weights, promised):
        turns.take(job)
    return turns.decision


class Turns:
    def __init__(
        self,
        board: Board,
        decision: Decision,
        rules: Rules,
        quotas: Mapping[str, Mapping[str, int]],
    ) -> None:
        self.decision = decision
        self._board = board
        self._rules = rules
        self._quotas = quotas
        self._spent: dict[tuple[str, str], int] = collections.Counter()
        self._shapes = {site.shape for site in board.sites.values()}
        self._spoken_for: set[Shape] = set()
        self._behind_a_first: set[Need] = set()
        self._without_a_plan: set[Need] = set()
        self._preemptors = 0
        self._could_not_preempt: set[tuple[Need, float]] = set()
        stays = (each.stay for site in board.sites.values() for each in site.tenants)
        self._lowest = min((each.standing for each in stays), default=NEVER)

    def take(self, job: Waiting) -> None:
        within_quota = [need for need in job.needs if self._is_within_quota(job, need)]
        if job.not_before > self._board.now:
            self.decision.bars[job.id] = Bar.NOT_YET
        elif not within_quota:
            self.decision.bars[job.id] = Bar.QUOTA
        elif len(self.decision.starts) >= MOST_STARTS:
            self.decision.bars[job.id] = Bar.BUSY
            # What is free may be this job's next time, and must not go to a direct launch.
            self._keep_if_first(job, within_quota)
        elif self._start(job, within_quota):
            return
        elif not job.needs[0].reservation and not self._preempt(job, within_quota):
            self._keep_if_first(job, within_quota)
        self.decision.waiting.append(job)

    def _cost(self, job: Waiting, need: Need) -> Mapping[str, int]:
        return job.quota[job.needs.index(need)] if job.quota else {}

    def _is_within_quota(self, job: Waiting, need: Need) -> bool:
        left = self._quotas.get(job.project)
        return not left or all(
            name not in left or self._spent[job.project, name] + amount <= left[name]
            for name, amount in self._cost(job, need).items()
        )

    def _spend(self, job: Waiting, need: Need) -> None:
        for name, amount in self._cost(job, need).items():
            self._spent[job.project, name] += amount

    def _start(self, job: Waiting, options: Iterable[Need]) -> bool:
        for need in options:
            if slots := self._board.place_now(need, job.duration):
                now = self._board.now
                stay = Stay(job.id, need.gpus, now + job.duration, reservation=need.reservation)
                self._board.occupy(need, slots, stay)
                self._spend(job, need)
                self.decision.starts.append(Start(job, need, slots))
                return True
        return False

    def _preempt(self, job: Waiting, options: Iterable[Need]) -> bool:
        if not job.may_preempt or (job.standing <= self._lowest and not job.has_preempted):
            return False
        now, rules = self._board.now, self._rules

        def may_preempt(stay: Stay) -> bool:
            has_had_its_run = stay.began + rules.min_run_s <= now
            return stay.standing < job.standing and has_had_its_run and not stay.reservation

        for need in options:
            if self._preemptors >= MOST_PREEMPTORS:
                break
            if (need, job.standing) in self._could_not_preempt:
                continue
            self._preemptors += 1
            at = now + rules.preemption_s
            plan = futures.by_preempting(self._board, need, job.duration, may_preempt, at)
            if plan and (plan.victims or job.has_preempted):
                self._board.end_by({each.id for each in plan.victims}, at)
                self._keep(Keep(job, need, plan, preempts=True))
                return True
            self._could_not_preempt.add((need, job.standing))
        return False

    def _keep_if_first(self, job: Waiting, options: Iterable[Need]) -> None:
        keeps = []
        for need in options if job.may_hold else ():
            if self._is_first(need) and self._board.fits_when_empty(need):
                plan = futures.by_waiting(self._board, need, job.duration, job.kept)
                if plan and self._may_keep(plan):
                    keeps.append(Keep(job, need, plan))
                else:
                    self._without_a_plan.add(need)
        if keeps:
            best = min(keeps, key=lambda each: (not each.plan.is_sure, each.plan.at))
            self._spoken_for.update(filter(best.need.suits, self._shapes))
            self._keep(best)

    def _may_keep(self, plan: futures.Plan) -> bool:
        now, since = self._board.now, self.decision.open_holds_since
        is_open = open_holds.is_open_ended(plan, now)
        return not is_open or open_holds.are_allowed(since, now, self._rules.open_hold_s)

    def _is_first(self, need: Need) -> bool:
        """Whether no earlier job that waits could run where this one can."""
        if need.reservation or need in self._without_a_plan or need.kind in self._behind_a_first:
            return False
        if any(map(need.suits, self._spoken_for)):
            self._behind_a_first.add(need.kind)
            return False
        return True

    def _keep(self, keep: Keep) -> None:
        job, plan = keep.job, keep.plan
        now = self._board.now
        # Its GPUs may come free sooner than planned, and a preemptor has no use for backfill.
        start = now if keep.preempts else plan.at
        if open_holds.is_open_ended(plan, now):
            start = max(start, now + open_holds.HORIZON_S)
            if self.decision.open_holds_since is None:
                self.decision.open_holds_since = now
        end = plan.at + job.duration if plan.is_sure else NEVER
        self._board.promise(
            Claim(slot.site.id, slot.mask, start, end, job.id, is_booking=False)
            for slot in plan.slots
        )
        self._spend(job, keep.need)
        self.decision.keeps.append(keep)
