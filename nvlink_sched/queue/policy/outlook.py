"""What a waiting job is told: its place, why it waits, and when it should start."""

from __future__ import annotations

import enum
import heapq
from typing import Hashable, NamedTuple

from nvlink_sched.model import choice
from nvlink_sched.queue.policy import order
from nvlink_sched.queue.policy.board import Board
from nvlink_sched.queue.policy.decide import Bar, Decision, Keep
from nvlink_sched.queue.policy.needs import Need
from nvlink_sched.queue.policy.order import Waiting
from nvlink_sched.queue.policy.sites import NEVER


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


def of(board: Board, decision: Decision, weights: order.Weights) -> dict[str, Outlook]:
    """By job id."""
    keeps = {each.job.id: each for each in decision.keeps}
    lines: dict[Hashable, _Line] = {}
    found = {}
    for job in decision.waiting:
        keep = keeps.get(job.id)
        need = keep.need if keep else job.needs[0]
        model = tuple(need.demand.gpus)
        if model not in lines:
            lines[model] = _Line(board, need)
        line = lines[model]
        line.length += 1
        reason = _barred(board, decision, job)
        start = job.not_before if decision.bars.get(job.id) is Bar.NOT_YET else None
        if reason is None:
            line.first = line.first or job
            if keep and keep.preempts:
                reason = Reason.PREEMPTING
            elif _yields_to(job, line.first, decision, board.now, weights):
                reason = Reason.FAIR_SHARE
            else:
                reason = _shortage(board, need, keep, decision.bars.get(job.id))
            start = line.serve(need.gpus, job.duration, keep)
        found[job.id] = Outlook(line.length, reason, start)
    return found


def _barred(board: Board, decision: Decision, job: Waiting) -> Reason | None:
    """Why a job is not in line for the next free GPUs at all."""
    bar = decision.bars.get(job.id)
    if bar is Bar.QUOTA:
        return Reason.QUOTA
    if job.needs[0].reservation:
        return Reason.RESERVATION
    if bar is Bar.NOT_YET:
        return Reason.RETRY
    return None if any(map(board.fits_when_empty, job.needs)) else Reason.MAINTENANCE


def _yields_to(
    job: Waiting, first: Waiting, decision: Decision, now: float, weights: order.Weights
) -> bool:
    """Whether it would be ahead of the first job, but for its project's usage."""
    has_had_more = decision.fair[job.project] < decision.fair[first.project]
    is_favoured = has_had_more and job.priority == first.priority
    return is_favoured and order.urgency(job, now, weights) > order.urgency(first, now, weights)


def _shortage(board: Board, need: Need, keep: Keep | None, bar: Bar | None) -> Reason:
    if bar is Bar.BUSY or (not keep and board.fits_but_for_claims(need, of_bookings=False)):
        return Reason.TURN
    if board.fits_but_for_claims(need, of_bookings=True):
        return Reason.RESERVATION
    return Reason.FRAGMENTATION if board.free_gpus(need) >= need.gpus else Reason.GPUS


class _Line:
    """The jobs for one model. It estimates by counting GPUs, as if any of them made a group."""

    def __init__(self, board: Board, need: Need) -> None:
        self.length = 0
        self.first: Waiting | None = None
        self._now = board.now
        self._comes_free: list[tuple[float, int]] = []
        booked = board.barring(need, board.now, NEVER)
        for site in board.sites.values():
            gpus = site.shape.mask_of(need.demand.gpus) & site.in_service
            parts = [(board.now, site.free), *((t.stay.ends, t.mask) for t in site.tenants)]
            for claim in booked.get(site.id, ()):
                if claim.is_booking and claim.mask & gpus:
                    self._comes_free.append((claim.end, choice.size(claim.mask & gpus)))
                    gpus &= ~claim.mask
            self._comes_free += ((at, choice.size(m & gpus)) for at, m in parts if m & gpus)
        heapq.heapify(self._comes_free)

    def serve(self, gpus: int, duration: float, keep: Keep | None) -> float | None:
        """When the next job has its GPUs, if all before it run to their limits."""
        at, missing = self._now, gpus
        while missing > 0 and self._comes_free:
            at, count = heapq.heappop(self._comes_free)
            missing -= count
        if missing < 0:
            heapq.heappush(self._comes_free, (at, -missing))
        if keep:
            at = keep.plan.at if keep.plan.is_sure else NEVER
        elif missing > 0:
            at = NEVER
        heapq.heappush(self._comes_free, (at + duration, gpus))
        return at if at < NEVER else None
