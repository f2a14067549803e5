"""What a waiting job is told: its place, why it waits, and when it is likely to start."""

from __future__ import annotations

import collections
import enum
import heapq
import math
from typing import Hashable, Iterator, NamedTuple

from nvlink_sched.model import choice
from nvlink_sched.queue.policy import backfill, order, prediction
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.decision import Blocker, Decision, PlannedStart
from nvlink_sched.queue.policy.host_masks import NEVER, Stay
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.settings import Weights

_LEAST_PART = 0.25


class Reason(enum.Enum):
    GPUS = "gpus"
    FRAGMENTATION = "fragmentation"
    QUOTA = "quota"
    USER_CAP = "user-cap"
    FAIR_SHARE = "fair-share"
    RESERVATION = "reservation"
    MAINTENANCE = "maintenance"
    TURN = "turn"
    PREEMPTING = "preempting"
    RETRY = "retry"
    PAUSED = "paused"
    HELD = "held"
    CLEANUP = "cleanup"
    DEPENDENCY = "dependency"
    ARRAY_LIMIT = "array-limit"


class Outlook(NamedTuple):
    place: int | None
    """From 1, among the jobs for its GPU model."""
    reason: Reason
    start: float | None
    """None where that depends on a person, or on a server with neither limit nor prediction."""


def of(state: ClusterState, decision: Decision, weights: Weights) -> dict[str, Outlook]:
    """By job id."""
    starts: dict[str, float | None] = dict(estimated_starts(state, decision))
    places: dict[Hashable, int] = collections.Counter()
    firsts: dict[Hashable, WaitingJob] = {}
    found = {}
    for job, need, planned in _with_plans(decision):
        places[need.model] += 1
        reason, blocker = _why_not_in_line(state, decision, job), decision.blockers.get(job.id)
        if reason is None:
            first = firsts.setdefault(need.model, job)
            if planned and planned.preempts:
                reason = Reason.PREEMPTING
            elif state.fits_but_for_windows(need, job.stay):
                reason = Reason.MAINTENANCE
                starts[job.id] = planned.plan.expected_at if planned else None
            elif blocker is Blocker.SHARE or _yields_to(job, first, decision, state.now, weights):
                reason = Reason.FAIR_SHARE
            else:
                reason = _shortage(state, need, planned, blocker)
        found[job.id] = Outlook(places[need.model], reason, starts.get(job.id))
    return found


def estimated_starts(state: ClusterState, decision: Decision) -> dict[str, float]:
    """By job id, for the jobs that have an estimate.

    Jobs of one server mostly pass jobs of several, and so the two wait in lines of their own. A job
    that is promised a start is ahead in both.
    """
    lines: dict[Hashable, _WaitingLine] = {}
    promised: dict[Hashable, list[PlannedStart]] = collections.defaultdict(list)
    found = {}
    for job, need, planned in _with_plans(decision):
        if decision.blockers.get(job.id) is Blocker.NOT_YET:
            found[job.id] = job.not_before
        elif _why_not_in_line(state, decision, job) is None:
            key = (need.model, need.servers > 1)
            if key not in lines:
                lines[key] = _WaitingLine(state, need)
                for ahead in promised[need.model]:
                    lines[key].serve(ahead.job, ahead.need, ahead)
            found[job.id] = lines[key].serve(job, need, planned)
            if planned and planned.plan.at <= state.now + backfill.PROMISE_S:
                promised[need.model].append(planned)
    return {key: at for key, at in found.items() if at < NEVER}


def _with_plans(decision: Decision) -> Iterator[tuple[WaitingJob, JobNeed, PlannedStart | None]]:
    planned_starts = {each.job.id: each for each in decision.planned_starts}
    for job in decision.waiting:
        planned = planned_starts.get(job.id)
        yield job, planned.need if planned else job.needs[0], planned


def _why_not_in_line(state: ClusterState, decision: Decision, job: WaitingJob) -> Reason | None:
    """Why a job is not in line for the next free GPUs at all."""
    blocker = decision.blockers.get(job.id)
    if blocker is Blocker.QUOTA:
        return Reason.QUOTA
    if blocker is Blocker.USER_CAP:
        return Reason.USER_CAP
    if job.needs[0].reservation:
        return Reason.RESERVATION
    if blocker is Blocker.NOT_YET:
        return Reason.RETRY
    return None if any(map(state.fits_when_empty, job.needs)) else Reason.MAINTENANCE


def _yields_to(
    job: WaitingJob, first: WaitingJob, decision: Decision, now: float, weights: Weights
) -> bool:
    """Whether a job is behind the first job only because of its project's usage."""
    has_had_more = decision.standings[job.project].factor < decision.standings[first.project].factor
    is_favoured = has_had_more and job.priority == first.priority
    return is_favoured and order.urgency(job, now, weights) > order.urgency(first, now, weights)


def _shortage(
    state: ClusterState, need: JobNeed, planned: PlannedStart | None, blocker: Blocker | None
) -> Reason:
    if blocker is Blocker.BUSY or (
        not planned and state.fits_but_for_promises(need, of_bookings=False)
    ):
        return Reason.TURN
    if state.fits_but_for_promises(need, of_bookings=True):
        return Reason.RESERVATION
    return Reason.FRAGMENTATION if state.free_gpus(need) >= need.gpus else Reason.GPUS


class _WaitingLine:
    """Jobs for one model. It estimates by counting GPUs, as if any of them made a group.

    A host's free GPUs are too few or the wrong ones for the jobs that wait, so they count only once
    the next server leaves that host.
    """

    def __init__(self, state: ClusterState, need: JobNeed) -> None:
        self._state = state
        self._part_counted = max(_LEAST_PART, math.sqrt(need.gpus / max(1, state.gpus(need))))
        """The more servers could make room, the sooner some do: most end well before their mean."""
        self._comes_free: list[tuple[float, int]] = []
        booked = [p for p in state.conflicts(need, Stay(NEVER, NEVER), state.now) if p.is_booking]
        for host in state.hosts.values():
            gpus = host.shape.mask_of(need.demand.gpus) & host.in_service
            parts = [
                (prediction.likely_end(each.running_job, state.now, self._part_counted), each.mask)
                for each in host.allocations
            ]
            parts.append((min(parts, default=(state.now,))[0], host.free))
            for promise in booked:
                if mask := promise.masks.get(host.id, 0) & gpus:
                    self._comes_free.append((promise.end, choice.size(mask)))
                    gpus &= ~mask
            self._comes_free += ((at, choice.size(m & gpus)) for at, m in parts if m & gpus)
        heapq.heapify(self._comes_free)

    def serve(self, job: WaitingJob, need: JobNeed, planned: PlannedStart | None) -> float:
        """When the next job has its GPUs, if all before it run as long as expected."""
        now = at = self._state.now
        missing = need.gpus
        while missing > 0 and self._comes_free:
            at, count = heapq.heappop(self._comes_free)
            missing -= count
        if missing < 0:
            heapq.heappush(self._comes_free, (at, -missing))
        if planned:
            ends = (
                prediction.likely_end(j, now, self._part_counted)
                for j in self._state.on(planned.plan.masks)
            )
            at = min(planned.plan.at, max(ends, default=planned.plan.at))
        elif missing > 0:
            at = NEVER
        length_s = job.expected_s * self._part_counted if job.expected_s else job.duration
        heapq.heappush(self._comes_free, (at + length_s, need.gpus))
        return at
