"""The policies that a replay compares."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

from nvlink_sched.queue.policy import decide
from nvlink_sched.queue.policy.backfill import Planner
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.decision import Decision, Memory, PlannedStart, Start
from nvlink_sched.queue.policy.host_masks import NEVER, Promise
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.settings import PolicySettings, Project

Policy = Callable[
    [ClusterState, Sequence[WaitingJob], Mapping[str, Project], PolicySettings, Memory], Decision
]
"""As ``decide.decide``. The waiting jobs are in the order of arrival."""

_UNKNOWN_START_S = 86400


def _start(state: ClusterState, job: WaitingJob, decision: Decision) -> bool:
    """Start a job where the scheduler alone would put it."""
    for need in job.needs:
        if slots := state.place_now(need, job.stay, by_lifetime=False):
            state.occupy(need, slots, job._replace(expected_s=None).running(need, state.now))
            decision.starts.append(Start(job, need, slots))
            return True
    return False


def retry(state: ClusterState, jobs: Sequence[WaitingJob], *_others: object) -> Decision:
    """No queue. Everybody retries without a pause, and the oldest job that fits wins."""
    decision = Decision()
    for job in jobs:
        _start(state, job, decision)
    return decision


def fifo(state: ClusterState, jobs: Sequence[WaitingJob], *_others: object) -> Decision:
    decision = Decision()
    for job in jobs:
        if not _start(state, job, decision):
            break
    return decision


def backfill(state: ClusterState, jobs: Sequence[WaitingJob], *_others: object) -> Decision:
    """The order of arrival, with a hold for the first job. Others may use the held GPUs if their
    limits end in time, or within a day where the first job's start is unknown."""
    decision = Decision()
    for job in jobs:
        if not (_start(state, job, decision) or decision.planned_starts):
            planner = Planner(state, job, PolicySettings(), may_preempt=lambda _other: False)
            if plan := planner.plan(job.needs[0], planner.latest_start(job.kept)):
                start = plan.at if plan.at < NEVER else state.now + _UNKNOWN_START_S
                state.add_promise(Promise(plan.masks, start, NEVER, job.id))
                decision.planned_starts.append(PlannedStart(job, job.needs[0], plan))
    return decision


BY_NAME: Mapping[str, Policy] = {
    "retry": retry,
    "fifo": fifo,
    "fifo-backfill": backfill,
    "queue": decide.decide,
}
