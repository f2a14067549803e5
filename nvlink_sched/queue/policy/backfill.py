"""Plan the start of a waiting job, around which later jobs are backfilled.

Predictions choose the GPUs, and say which later jobs are likely to have left them in time. Only
time limits make a promise. Where they free the GPUs within ``PROMISE_S``, no later job may have
those GPUs unless its own limit ends first.
"""

from __future__ import annotations

import math
from typing import Callable, Iterable, Mapping, Sequence

from nvlink_sched.model import choice
from nvlink_sched.queue.policy import plans, prediction
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import NEVER, Allocation, HostMasks, Promise, RunningJob
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.plans import Plan
from nvlink_sched.queue.policy.settings import PolicySettings

PROMISE_S = 4 * 3600
_WINDOW = 2.5
"""A later job may use held GPUs if it is expected to take at most this multiple of the expected
wait for them. Most jobs take far less than their mean, and an idle GPU is a certain loss."""


class Planner:
    """Plans for one waiting job, to which GPUs come free when a job ends or it preempts the job."""

    def __init__(
        self,
        state: ClusterState,
        job: WaitingJob,
        settings: PolicySettings,
        may_preempt: Callable[[RunningJob], bool],
    ) -> None:
        self._state, self._job, self._settings = state, job, settings
        self._may_preempt = may_preempt

    def _ends(self, running_job: RunningJob) -> tuple[float, float]:
        """When a job gives its GPUs to the waiting job: as expected, and at the latest."""
        now, latest = self._state.now, running_job.ends
        if running_job.preemption_rank < math.inf and self._may_preempt(running_job):
            latest = plans.recalled_by(running_job, now, self._settings)
        return min(now + prediction.time_left(running_job, now), latest), latest

    def expected_end(self, running_job: RunningJob) -> float:
        return self._ends(running_job)[0]

    def waiting_for(self, running_jobs: Iterable[RunningJob]) -> tuple[float, float]:
        """When some jobs have all ended: as expected, and at the latest."""
        expected = latest = self._state.now
        for own_expected, own_latest in map(self._ends, running_jobs):
            expected, latest = max(expected, own_expected), max(latest, own_latest)
        return expected, latest

    def latest_start(self, masks: Mapping[str, int]) -> float:
        """When some units are sure to be free; NEVER for none."""
        return self.waiting_for(self._state.on(masks))[1] if masks else NEVER

    def plan(self, need: JobNeed, by: float = NEVER, stays: bool = False) -> Plan | None:
        """Choose the units that are expected to come free first.

        Among equals, the fewest servers of unknown length are waited for. Units that are promised
        to others count as busy until that promise ends, if the job would run into it.

        :param by: consider only units that are sure to be free by then.
        :param stays: consider only the units that are kept for the job, and free units.
        """
        state, kept, until = self._state, self._job.kept, self._state.now
        while True:
            conflicts = self._conflicts(need, until)
            by_host: dict[str, list[Promise]] = {}
            for each in conflicts:
                for host_id in each.masks:
                    by_host.setdefault(host_id, []).append(each)

            def price(host: HostMasks, mask: int, in_the_way: Sequence[Allocation]) -> object:
                jobs = [each.running_job for each in in_the_way]
                expected, latest = self.waiting_for(jobs)
                for promise in by_host.get(host.id, ()):  # noqa: B023
                    if promise.masks[host.id] & mask:
                        expected, latest = max(expected, promise.end), max(latest, promise.end)
                new = choice.size(mask & ~kept.get(host.id, 0))
                is_ruled_out = expected == NEVER or latest > by or (stays and new and in_the_way)
                unknown = sum(each.ends == NEVER and not each.expected_s for each in jobs)
                return None if is_ruled_out else (expected, latest, unknown, new)

            slots = plans.search(need, state.hosts.values(), {}, price)
            if slots is None:
                return None
            expected_at, at = (max(slot.cost[part] for slot in slots) for part in (0, 1))
            until = max(until, at if at < NEVER else expected_at)
            if self._conflicts(need, until) == conflicts:
                return Plan(slots, at, expected_at)

    def _conflicts(self, need: JobNeed, until: float) -> list[Promise]:
        """The promises that the job could run into, if it starts by some time."""
        now, stay = self._state.now, self._job.stay
        longer = stay._replace(
            longest_s=until - now + stay.longest_s, expected_s=until - now + stay.expected_s
        )
        return self._state.conflicts(need, longer, now)

    def promise(self, plan: Plan, in_the_way: Iterable[RunningJob]) -> Promise:
        """The terms on which later jobs may use what a plan keeps for the job.

        Predictions could be wrong time after time. So they are no longer trusted once all that is
        in the way of a firm job has started since the job became firm.
        """
        job, now, since = self._job, self._state.now, self._job.firm_since
        distrusts = since is not None and all(each.began > since for each in in_the_way)
        return Promise(
            masks=plan.masks,
            start=plan.at if plan.at <= now + PROMISE_S else NEVER,
            end=plan.at + job.duration,
            owner=job.id,
            is_booking=False,
            expected_by=min(plan.at, now + (plan.expected_at - now) * _WINDOW),
            trusted_priority=math.inf if distrusts else job.stay.priority,
            lent_below=job.preemption_rank if job.may_preempt else 0,
            recall_s=self._settings.recall_s,
        )
