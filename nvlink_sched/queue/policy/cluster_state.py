"""The fleet while one decision is made: what is free now, and what has been promised."""

from __future__ import annotations

import itertools
from typing import Collection, Hashable, Iterable, Mapping, Sequence

from nvlink_sched.model import choice
from nvlink_sched.queue.policy import needs
from nvlink_sched.queue.policy.host_masks import NEVER, Allocation, HostMasks, Promise, RunningJob
from nvlink_sched.queue.policy.host_shapes import minus
from nvlink_sched.queue.policy.needs import JobNeed, ServerSlot


class ClusterState:
    def __init__(self, hosts: Iterable[HostMasks], promises: Iterable[Promise], now: float) -> None:
        self.now = now
        self.hosts = {host.id: host for host in hosts}
        self.promises = [each for each in promises if each.host in self.hosts]
        self._starts = sorted({each.start for each in self.promises})
        self._with_room = {host.id: host for host in self.hosts.values() if host.free}
        self._totals: dict[Hashable, list[int]] = {}
        """Free room only shrinks during a decision, so an old count still rules a job out."""

    def add_promises(self, promises: Iterable[Promise]) -> None:
        self.promises += promises
        self._starts = sorted({each.start for each in self.promises})

    def withdraw(self, owner: str) -> None:
        self.promises = [each for each in self.promises if each.owner != owner]

    def is_promised(self, job_id: str, reservation: str | None, before: float) -> bool:
        """Whether any of a running job's units is promised to another before some time."""
        return any(
            allocation.running_job.id == job_id and allocation.mask & promise.mask
            for promise in self.promises
            if promise.start < before and promise.owner != reservation
            for allocation in self.hosts[promise.host].allocations
        )

    def comes_free(self, masks: Mapping[str, int]) -> bool:
        """Whether every server on some units has a time limit. The masks are by host."""
        return not any(
            allocation.mask & mask and allocation.running_job.ends == NEVER
            for host, mask in masks.items()
            for allocation in self.hosts[host].allocations
        )

    def occupy(self, need: JobNeed, slots: Sequence[ServerSlot], running_job: RunningJob) -> None:
        for slot in slots:
            host = self.hosts[slot.host.id]
            used = host.shape.charged(need.demand)
            self.hosts[host.id] = self._with_room[host.id] = host._replace(
                free=host.free & ~slot.mask,
                spare=minus(host.spare, used),
                allocations=(*host.allocations, Allocation(running_job, slot.mask, used)),
            )

    def end_by(self, job_ids: Collection[str], end: float) -> None:
        """Note that some jobs are being preempted."""
        for host in self.hosts.values() if job_ids else ():
            if any(each.running_job.id in job_ids for each in host.allocations):
                allocations = (
                    t._replace(running_job=t.running_job._replace(ends=end))
                    if t.running_job.id in job_ids
                    else t
                    for t in host.allocations
                )
                self.hosts[host.id] = host._replace(allocations=tuple(allocations))

    def conflicts(self, need: JobNeed, start: float, end: float) -> dict[str, list[Promise]]:
        """By host, what is promised to others at some time in a period."""
        found: dict[str, list[Promise]] = {}
        for promise in self.promises:
            if promise.overlaps(start, end) and _is_closed_to(promise, need):
                found.setdefault(promise.host, []).append(promise)
        return found

    def closed(self, need: JobNeed, start: float, end: float) -> dict[str, int]:
        """By host, the units of ``conflicts``."""
        return self._masks(itertools.chain(*self.conflicts(need, start, end).values()))

    @staticmethod
    def _masks(promises: Iterable[Promise]) -> dict[str, int]:
        masks: dict[str, int] = {}
        for promise in promises:
            masks[promise.host] = masks.get(promise.host, 0) | promise.mask
        return masks

    def _fits_now(self, need: JobNeed, closed: dict[str, int]) -> list[list[ServerSlot]]:
        own = self._masks(each for each in self.promises if each.owner == need.reservation)
        promised = self._masks(self.promises)
        found = []
        for host in need.among(self._with_room.values()):
            free = host.free & ~closed.get(host.id, 0)
            if need.reservation:
                free &= own.get(host.id, 0)
            rank, masks = host.shape.fits(need.demand, free, host.spare)
            if masks:
                # Units that are promised for later serve only short jobs, so those take them first.
                cost = (not masks[0] & promised.get(host.id, 0), rank)
                found.append([ServerSlot(cost, host, mask) for mask in masks[: need.servers]])
        return found

    def place_now(self, need: JobNeed, duration: float) -> list[ServerSlot] | None:
        """Find free units that the job will leave before they are promised to anyone else."""
        end = self.now + duration
        key = (need.kind, tuple(start for start in self._starts if start < end))
        if key in self._totals and not needs.is_enough(need, self._totals[key]):
            return None
        closed = self.closed(need, self.now, end)
        chosen = needs.gather(need, self._fits_now(need, closed))
        if chosen is None:
            self._totals[key] = self._count_now(need, closed)
        return chosen

    def _count_now(self, need: JobNeed, closed: dict[str, int]) -> list[int]:
        by_host = self._fits_now(need._replace(servers=1 << 30), closed)
        return needs.tally(need, ((slots[0].host, len(slots)) for slots in by_host))

    def fits_but_for_promises(self, need: JobNeed, of_bookings: bool) -> bool:
        """Whether a job would fit now without the promises to waiting jobs.

        :param of_bookings: leave the promises to reservations out as well.
        """
        key = (need.kind, of_bookings)
        if key not in self._totals:
            conflicts = (
                each for each in self.promises if each.is_booking and _is_closed_to(each, need)
            )
            self._totals[key] = self._count_now(need, {} if of_bookings else self._masks(conflicts))
        return needs.is_enough(need, self._totals[key])

    def free_gpus(self, need: JobNeed) -> int:
        key = (need.kind, "free GPUs")
        if key not in self._totals:
            hosts, classes = need.among(self._with_room.values()), need.demand.gpus
            self._totals[key] = [sum(choice.size(s.free & s.shape.mask_of(classes)) for s in hosts)]
        return self._totals[key][0]

    def fits_when_empty(self, need: JobNeed, all_in_service: bool = False) -> bool:
        """Whether a job would fit if every server left."""
        key = (need.kind, "empty", all_in_service)
        if key not in self._totals:
            counts = []
            for host in need.among(self.hosts.values()):
                free = host.shape.everything if all_in_service else host.in_service
                fits = host.shape.fits(need.demand, free, host.shape.capacity)
                counts.append((host, len(fits.masks)))
            self._totals[key] = needs.tally(need, counts)
        return needs.is_enough(need, self._totals[key])


def _is_closed_to(promise: Promise, need: JobNeed) -> bool:
    return promise.owner != need.reservation and promise.owner not in need.keys
