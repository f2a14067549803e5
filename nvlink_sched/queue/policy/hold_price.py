"""What a hold costs in idle GPU time, and how much of that a job and the cloud can afford."""

from __future__ import annotations

from typing import Callable, NamedTuple

from nvlink_sched.model import choice
from nvlink_sched.queue.policy.host_masks import RunningJob
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.plans import Plan

_ALLOWANCE_S = 8 * 3600
"""How long a new job may keep each of its GPUs idle, if it is expected to run for an hour."""
_LENGTH_POWER = 0.25
"""A shorter job may keep its GPUs idle for longer, since it soon gives them all back."""
_PER_SECOND_WAITED = 0.2
_PER_SECOND_WAITED_IF_FIRM = 0.5
_IDLE_PART = 0.25
"""The part of the GPUs that holds may keep idle in the long run."""
_CREDIT_PER_SECOND_WAITED = 0.05


def idle_gpu_seconds(plan: Plan, now: float, expected_end: Callable[[RunningJob], float]) -> float:
    """How long a plan's units are expected to be idle before the last of them is free."""
    total = 0.0
    for slot in plan.slots:
        total += choice.size(slot.mask & slot.host.free) * (plan.expected_at - now)
        for each in slot.in_the_way:
            idle_s = plan.expected_at - expected_end(each.running_job)
            total += choice.size(slot.mask & each.mask) * idle_s
    return total


def allowance_s(job: WaitingJob, now: float) -> float:
    """How long a hold may keep each of a job's GPUs idle, on average.

    This grows without bound as the job waits, so the job can wait out any server that ends. But it
    grows more slowly than the expected wait for a server that never ends.
    """
    brevity: float = (3600 / (job.expected_s or 3600)) ** _LENGTH_POWER
    usual = (_ALLOWANCE_S + _PER_SECOND_WAITED * (now - job.since)) * brevity
    return max(usual, _PER_SECOND_WAITED_IF_FIRM * (now - job.since)) if job.firm_since else usual


class IdleAccount(NamedTuple):
    """Bounds the idle time of all holds together.

    A member could otherwise keep the cloud idle with ever new jobs, or by making the servers in the
    way look as if they were about to end. Holds that keep more than ``_IDLE_PART`` of the GPUs idle
    run up a debt. Once that is too high, holds rest until it is paid off. The whole cloud has one
    account: with one for each job or project, members could take turns.
    """

    at: float = 0
    idle_part: float = 0
    """The part of a model's GPUs that the holds of the decision at that time kept idle."""
    debt_s: float = 0
    is_resting: bool = False

    def advanced(self, now: float, credit_s: float, longest_wait_s: float) -> IdleAccount:
        """The credit grows with the longest wait, so that even the whole cloud can drain."""
        debt_s = max(0, self.debt_s + (self.idle_part - _IDLE_PART) * max(0, now - self.at))
        most = credit_s * (1 - _IDLE_PART) + longest_wait_s * _CREDIT_PER_SECOND_WAITED
        return IdleAccount(now, 0, debt_s, debt_s >= most or (self.is_resting and debt_s > 0))
