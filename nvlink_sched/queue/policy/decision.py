"""What a decision says."""

from __future__ import annotations

import dataclasses
import enum
from typing import Mapping, NamedTuple

from nvlink_sched.queue.policy.fair_share import Standing
from nvlink_sched.queue.policy.hold_price import IdleAccount
from nvlink_sched.queue.policy.needs import JobNeed, ServerSlot
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.plans import Plan


class Memory(NamedTuple):
    """What one decision leaves to the next, besides its holds."""

    oldest_since: Mapping[str, float] = {}
    """By job id, since when the job has been the oldest of its project and class."""
    idle: IdleAccount = IdleAccount()
    first: tuple[str, ...] = ()
    """The ids of the first jobs, whose holds can become promises."""


class Blocker(enum.Enum):
    """What kept a job from being considered for free GPUs at all."""

    NOT_YET = enum.auto()
    QUOTA = enum.auto()
    USER_CAP = enum.auto()
    SHARE = enum.auto()
    """Its project has had more than its share, and others wait for all the GPUs that are free."""
    BUSY = enum.auto()
    """The decision has started as many jobs as one may."""


class Start(NamedTuple):
    job: WaitingJob
    need: JobNeed
    slots: list[ServerSlot]


class PlannedStart(NamedTuple):
    job: WaitingJob
    need: JobNeed
    plan: Plan
    preempts: bool = False


@dataclasses.dataclass
class Decision:
    standings: Mapping[str, Standing] = dataclasses.field(default_factory=dict)
    """Of each project that has waiting jobs."""
    memory: Memory = dataclasses.field(default_factory=Memory)
    guaranteed: Mapping[str, Mapping[str, int]] = dataclasses.field(default_factory=dict)
    """The units that are set aside for guarantees, by project and host."""
    taken_back: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """By the id of each job that is preempted for a reservation or a window, its owner."""
    starts: list[Start] = dataclasses.field(default_factory=list)
    planned_starts: list[PlannedStart] = dataclasses.field(default_factory=list)
    waiting: list[WaitingJob] = dataclasses.field(default_factory=list)
    """The jobs that do not start, in the order of their turns."""
    blockers: dict[str, Blocker] = dataclasses.field(default_factory=dict)

    @property
    def victims(self) -> dict[str, str]:
        """By the id of each job that is being preempted, the job or reservation that it is for.

        A job that is under notice and is missing here may run on.
        """
        planned = reversed(self.planned_starts)
        found = {victim.id: each.job.id for each in planned for victim in each.plan.victims}
        return {**found, **self.taken_back}

    def held_for(self, planned: PlannedStart) -> dict[str, int]:
        """The units to close for a job. Those that it would borrow stay open to their owner."""
        masks = planned.plan.masks
        for project, lent in self.guaranteed.items():
            if project != planned.job.project:
                masks = {host: mask & ~lent.get(host, 0) for host, mask in masks.items()}
        return {host: mask for host, mask in masks.items() if mask}
