"""What a waiting job is told: its place, why it waits, and when it should start."""

from __future__ import annotations

import enum
import heapq
from typing import Hashable, NamedTuple

from nvlink_sched.model import choice
from nvlink_sched.queue.policy import order
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.decide import Blocker, Decision, PlannedStart
from nvlink_sched.queue.policy.host_masks import NEVER
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.order import WaitingJob


class Reason(enum.Enum):
    GPUS = "gpus"
    FRAGMENTATION = "fragmentation"
    QUOTA = "quota"
    FAIR_SHARE = "fair-share"
    RESERVATION = "reservation"
    MAINTENANCE = "maintenance"
    TURN = "turn"
    PREEMPTING = "preempting"
    RETRY = "retry"
    PAUSED = "paused"
    CLEANUP = "cleanup"


class Outlook(NamedTuple):
    place: int | None
    """From 1, among the jobs for its GPU model."""
    reason: Reason
    start: float | None
    """None where that depends on a server without a time limit, or on a person."""


def of(state: ClusterState, decision: Decision, weights: order.Weights) -> dict[str, Outlook]:
    """By job id."""
    planned_starts = {each.job.id: each for each in decision.planned_starts}
    lines: dict[Hashable, _WaitingLine] = {}
    found = {}
    for job in decision.waiting:
        planned = planned_starts.get(job.id)
        need = planned.need if planned else job.needs[0]
        model = tuple(need.demand.gpus)
        if model not in lines:
            lines[model] = _WaitingLine(state, need)
        line = lines[model]
        line.length += 1
        reason = _why_not_in_line(state, decision, job)
        start = job.not_before if decision.blockers.get(job.id) is Blocker.NOT_YET else None
        if reason is None:
            line.first = line.first or job
            if planned and planned.preempts:
                reason = Reason.PREEMPTING
            elif _yields_to(job, line.first, decision, state.now, weights):
                reason = Reason.FAIR_SHARE
            else:
                reason = _shortage(state, need, planned, decision.blockers.get(job.id))
            start = line.serve(need.gpus, job.duration, planned)
        found[job.id] = Outlook(line.length, reason, start)
    return found


def _why_not_in_line(state: ClusterState, decision: Decision, job: WaitingJob) -> Reason | None:
    """Why a job is not in line for the next free GPUs at all."""
    blocker = decision.blockers.get(job.id)
    if blocker is Blocker.QUOTA:
        return Reason.QUOTA
    if job.needs[0].reservation:
        return Reason.RESERVATION
    if blocker is Blocker.NOT_YET:
        return Reason.RETRY
    return None if any(map(state.fits_when_empty, job.needs)) else Reason.MAINTENANCE


def _yields_to(
    job: WaitingJob, first: WaitingJob, decision: Decision, now: float, weights: order.Weights
) -> bool:
    """Whether a job is behind the first job only because of its project's usage."""
    has_had_more = decision.fair[job.project] < decision.fair[first.project]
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
    """The jobs for one model. It estimates by counting GPUs, as if any of them made a group."""

    def __init__(self, state: ClusterState, need: JobNeed) -> None:
        self.length = 0
        self.first: WaitingJob | None = None
        self._now = state.now
        self._comes_free: list[tuple[float, int]] = []
        booked = state.conflicts(need, state.now, NEVER)
        for host in state.hosts.values():
            gpus = host.shape.mask_of(need.demand.gpus) & host.in_service
            parts = [
                (state.now, host.free),
                *((t.running_job.ends, t.mask) for t in host.allocations),
            ]
            for promise in booked.get(host.id, ()):
                if promise.is_booking and promise.mask & gpus:
                    self._comes_free.append((promise.end, choice.size(promise.mask & gpus)))
                    gpus &= ~promise.mask
            self._comes_free += ((at, choice.size(m & gpus)) for at, m in parts if m & gpus)
        heapq.heapify(self._comes_free)

    def serve(self, gpus: int, duration: float, planned: PlannedStart | None) -> float | None:
        """When the next job has its GPUs, if all before it run to their limits."""
        at, missing = self._now, gpus
        while missing > 0 and self._comes_free:
            at, count = heapq.heappop(self._comes_free)
            missing -= count
        if missing < 0:
            heapq.heappush(self._comes_free, (at, -missing))
        if planned:
            at = planned.plan.at if planned.plan.is_sure else NEVER
        elif missing > 0:
            at = NEVER
        heapq.heappush(self._comes_free, (at + duration, gpus))
        return at if at < NEVER else None
