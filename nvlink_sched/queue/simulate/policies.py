"""The policies that a replay compares. Each gives the jobs that start now."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Sequence

from nvlink_sched.queue.policy import decide
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.decide import Decision, Start
from nvlink_sched.queue.policy.host_masks import RunningJob
from nvlink_sched.queue.policy.order import WaitingJob


class Past(NamedTuple):
    """What a decision knows of the time before it."""

    usage: Mapping[str, float]
    shares: Mapping[str, float]
    open_holds_since: float | None


Policy = Callable[[ClusterState, Sequence[WaitingJob], Past], Decision]
"""Takes the waiting jobs in the order of arrival."""


def _in_order(state: ClusterState, jobs: Sequence[WaitingJob], is_strict: bool) -> Decision:
    starts = []
    for job in jobs:
        (need,) = job.needs
        if slots := state.place_now(need, job.duration):
            state.occupy(need, slots, RunningJob(job.id))
            starts.append(Start(job, need, slots))
        elif is_strict:
            break
    return Decision({}, starts)


def retry(state: ClusterState, jobs: Sequence[WaitingJob], _past: Past) -> Decision:
    """No queue. Everybody retries without a pause, and the oldest job that fits wins."""
    return _in_order(state, jobs, is_strict=False)


def fifo(state: ClusterState, jobs: Sequence[WaitingJob], _past: Past) -> Decision:
    return _in_order(state, jobs, is_strict=True)


def backfill(state: ClusterState, jobs: Sequence[WaitingJob], _past: Past) -> Decision:
    """The queue's holds and backfill, in the order of arrival. No hold is ever lifted."""
    maker = decide.DecisionMaker(state, Decision({}), decide.PolicySettings(), {})
    for job in jobs:
        maker.take(job)
    return maker.decision


def queue(state: ClusterState, jobs: Sequence[WaitingJob], past: Past) -> Decision:
    return decide.decide(
        state, jobs, past.usage, past.shares, open_holds_since=past.open_holds_since
    )


BY_NAME: Mapping[str, Policy] = {
    "retry": retry,
    "fifo": fifo,
    "fifo-backfill": backfill,
    "queue": queue,
}
