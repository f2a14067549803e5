"""The policies that a replay compares. Each gives the jobs that start now."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Sequence

from nvlink_sched.queue.policy import decide
from nvlink_sched.queue.policy.board import Board
from nvlink_sched.queue.policy.decide import Decision, Start
from nvlink_sched.queue.policy.order import Waiting
from nvlink_sched.queue.policy.sites import Stay


class Past(NamedTuple):
    """What a decision knows of the time before it."""

    usage: Mapping[str, float]
    shares: Mapping[str, float]
    open_holds_since: float | None


Policy = Callable[[Board, Sequence[Waiting], Past], Decision]
"""Takes the waiting jobs in the order of arrival."""


def _in_order(board: Board, jobs: Sequence[Waiting], is_strict: bool) -> Decision:
    starts = []
    for job in jobs:
        (need,) = job.needs
        if slots := board.place_now(need, job.duration):
            board.occupy(need, slots, Stay(job.id))
            starts.append(Start(job, need, slots))
        elif is_strict:
            break
    return Decision({}, starts)


def retry(board: Board, jobs: Sequence[Waiting], _past: Past) -> Decision:
    """No queue. Everybody retries without a pause, and the oldest job that fits wins."""
    return _in_order(board, jobs, is_strict=False)


def fifo(board: Board, jobs: Sequence[Waiting], _past: Past) -> Decision:
    return _in_order(board, jobs, is_strict=True)


def backfill(board: Board, jobs: Sequence[Waiting], _past: Past) -> Decision:
    """The queue's holds and backfill, in the order of arrival. No hold is ever lifted."""
    turns = decide.Turns(board, Decision({}), decide.Rules(), {})
    for job in jobs:
        turns.take(job)
    return turns.decision


def queue(board: Board, jobs: Sequence[Waiting], past: Past) -> Decision:
    return decide.decide(
        board, jobs, past.usage, past.shares, open_holds_since=past.open_holds_since
    )


BY_NAME: Mapping[str, Policy] = {
    "retry": retry,
    "fifo": fifo,
    "fifo-backfill": backfill,
    "queue": queue,
}
