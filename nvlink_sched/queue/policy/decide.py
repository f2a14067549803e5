"""One decision: which jobs start, which jobs GPUs are held for, and which are preempted."""

from __future__ import annotations

import collections
from typing import Mapping, Sequence

from nvlink_sched.queue.policy import fair_share, maintenance, order, reservations
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.decision import Decision, Memory
from nvlink_sched.queue.policy.guarantees import Guarantees
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.settings import PolicySettings, Project
from nvlink_sched.queue.policy.turns import Turns

_FIRM_AFTER_S = 2 * 86400
"""See ``WaitingJob.firm_since``."""


def decide(
    state: ClusterState,
    jobs: Sequence[WaitingJob],
    projects: Mapping[str, Project],
    settings: PolicySettings = PolicySettings(),  # noqa: B008
    memory: Memory = Memory(),  # noqa: B008
) -> Decision:
    """Make a decision, and leave its starts and promises in ``state``.

    :param projects: by id. A project that is missing has the defaults.
    :param memory: that of the last decision.
    """
    now = state.now
    projects = {**dict.fromkeys((job.project for job in jobs), Project()), **projects}
    # 1. Keep the promises that stand above the order: reservations, windows and guarantees.
    victims = {**reservations.take_back(state, settings), **maintenance.take_back(state, settings)}
    guarantees = Guarantees(state, projects)
    jobs = [guarantees.opened_to(job) for job in jobs]

    # 2. Work out each project's standing, and which jobs are overdue.
    standings = fair_share.standings(projects, _wanted(state, jobs), settings.weights.fair_share)
    oldest = order.oldest(jobs, lambda job: _could_hold(state, job))
    oldest_since = {job.id: memory.oldest_since.get(job.id, now) for job in oldest}
    overdue = {}
    for job in oldest:
        patience_s = order.patience_s(settings.overdue_s, standings[job.project], len(standings))
        if (due := oldest_since[job.id] + patience_s) <= now:
            overdue[job.id] = due
    longest_wait_s = max((now - job.since for job in oldest), default=0)
    account = memory.idle.advanced(now, settings.open_hold_s, longest_wait_s)

    # 3. Give each job its turn.
    decision = Decision(standings, Memory(oldest_since, account), guarantees.units, victims)
    turns = Turns(state, decision, projects, guarantees, settings)
    promised = turns.prepare(jobs, memory.first)
    for job in order.in_turn(jobs, now, standings, settings.weights, promised, overdue):
        is_firm = now >= overdue.get(job.id, now) + _FIRM_AFTER_S
        turns.take(
            job._replace(firm_since=oldest_since[job.id] + _FIRM_AFTER_S) if is_firm else job
        )
    return decision


def _wanted(state: ClusterState, jobs: Sequence[WaitingJob]) -> dict[str, float]:
    """By project, the parts of the GPUs that its waiting jobs ask for, added up."""
    gpus: dict[object, int] = {}
    found: dict[str, float] = collections.defaultdict(float)
    for job in jobs:
        need = job.needs[0]
        if need.demand not in gpus:
            gpus[need.demand] = max(1, state.gpus(need))
        found[job.project] += need.gpus / gpus[need.demand] if job.not_before <= state.now else 0
    return found


def _could_hold(state: ClusterState, job: WaitingJob) -> bool:
    is_in_line = job.may_hold and job.not_before <= state.now and not job.needs[0].reservation
    return is_in_line and any(map(state.fits_when_empty, job.needs))
