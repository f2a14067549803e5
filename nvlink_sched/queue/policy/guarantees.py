"""Set GPUs aside for the projects that are guaranteed some.

A count would not do: other projects' servers could leave that many GPUs free and no group whole. So
each decision chooses certain GPUs. They are the GPUs that the project uses, and for the rest of its
guarantee the largest groups. Other projects' preemptible jobs may borrow them.
"""

from __future__ import annotations

import collections
import math
from typing import Collection, Mapping, Sequence

from nvlink_sched.model import choice
from nvlink_sched.queue.policy import needs, plans, prediction
from nvlink_sched.queue.policy.cluster_state import ClusterState, units_of
from nvlink_sched.queue.policy.host_masks import NEVER, Allocation, HostMasks, Promise
from nvlink_sched.queue.policy.host_shapes import only_gpus
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.settings import Project

_IF_KEPT = 1 / 8
"""What the wait for busy GPUs counts once they are set aside. Moving on loses the idle ones."""


def owner(project: str) -> str:
    """The owner of the promise to a project, which its jobs have among their keys."""
    return f"guarantee of {project}"


class Guarantees:
    def __init__(self, state: ClusterState, projects: Mapping[str, Project]) -> None:
        self._state = state
        self.units: dict[str, dict[str, int]] = {}
        """What is set aside, by project and host."""
        self.protected: set[str] = set()
        """The ids of the running jobs that are within their project's guarantee."""
        self._idle: dict[tuple[str, str], int] = collections.Counter()
        """By project and resource class, the part of the guarantee that is not in use."""
        granted = {key: each for key, each in sorted(projects.items()) if each.guaranteed}
        for key, project in granted.items():
            self.units[key] = {}
            for name, gpus in project.guaranteed.items():
                self._take_used(key, name, gpus)
        for key, project in granted.items():
            for name in project.guaranteed:
                self._take_idle(key, name, project.kept)

    def covers(self, project: str, need: JobNeed) -> bool:
        """Whether a job is within what is left of its project's guarantee."""
        return project in self.units and all(
            count * need.servers <= self._idle[project, name]
            for name, count in need.demand.gpus.items()
        )

    def spend(self, project: str, need: JobNeed) -> None:
        for name, count in need.demand.gpus.items():
            self._idle[project, name] -= count * need.servers

    def promise(self, asking: Collection[str]) -> None:
        """:param asking: the projects that want their GPUs back, which nobody new may borrow."""
        for key, masks in self.units.items():
            lent_below = 0 if key in asking else math.inf
            self._state.add_promise(
                Promise(masks, self._state.now, NEVER, owner(key), lent_below=lent_below)
            )

    def opened_to(self, job: WaitingJob) -> WaitingJob:
        if job.project not in self.units:
            return job
        own = (need._replace(keys=need.keys | {owner(job.project)}) for need in job.needs)
        return job._replace(needs=tuple(own))

    def _take_used(self, project: str, name: str, gpus: int) -> None:
        used = [
            (each.running_job, host.id, mask)
            for host in self._state.hosts.values()
            for each in host.allocations
            if each.running_job.project == project and not each.running_job.reservation
            if (mask := each.mask & host.shape.mask_of([name]))
        ]
        # What the project would lose last counts first.
        used.sort(key=lambda each: (-each[0].preemption_rank, each[0].began, each[0].id, each[1]))
        own, beyond = self.units[project], set()
        for job, host_id, mask in used:
            if gpus > 0:
                own[host_id] = own.get(host_id, 0) | mask
            gpus -= choice.size(mask)
            if gpus < 0:
                beyond.add(job.id)
        self.protected |= {job.id for job, _, _ in used} - beyond
        self._idle[project, name] = gpus

    def _take_idle(self, project: str, name: str, kept: Mapping[str, int]) -> None:
        state, own, missing = self._state, self.units[project], self._idle[project, name]
        with_a_window = units_of(state.windows)

        def price(host: HostMasks, mask: int, in_the_way: Sequence[Allocation]) -> object:
            jobs = (each.running_job for each in in_the_way)
            staying = [each for each in jobs if each.preemption_rank == math.inf]
            wait_s = max((prediction.time_left(each, state.now) for each in staying), default=0)
            new = choice.size(mask & ~kept.get(host.id, 0))
            wait_s *= 1 if new else _IF_KEPT
            is_due = host.id in with_a_window
            return wait_s, is_due, new, host.id not in own, len(in_the_way), choice.size(host.free)

        sizes = {size for shape in state.shapes for size in shape.sizes(name)}
        for size in sorted(sizes, reverse=True):
            if missing < size:
                continue
            closed = needs.union([units_of(state.promises), *self.units.values()])
            need = JobNeed(only_gpus(name, size), servers=missing // size)
            by_host = plans.slots_by_host(need, state.hosts.values(), closed, price)
            slots = sorted((slot for each in by_host for slot in each), key=lambda slot: slot.cost)
            for host_id, mask in needs.masks(slots[: need.servers]).items():
                own[host_id] = own.get(host_id, 0) | mask
                missing -= choice.size(mask)
