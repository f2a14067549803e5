"""The fleet while one decision is made: what is free now, and what has been promised."""

from __future__ import annotations

import collections
import math
from functools import cached_property
from typing import Collection, Hashable, Iterable, Mapping, Sequence

from nvlink_sched.model import choice
from nvlink_sched.queue.policy import needs, prediction
from nvlink_sched.queue.policy.host_masks import Allocation, HostMasks, Promise, RunningJob, Stay
from nvlink_sched.queue.policy.host_shapes import HostShape, minus
from nvlink_sched.queue.policy.needs import JobNeed, ServerSlot


class ClusterState:
    def __init__(self, hosts: Iterable[HostMasks], now: float) -> None:
        self.now = now
        self.hosts = {host.id: host for host in hosts}
        self.promises: list[Promise] = []
        self.windows: list[Promise] = []
        """The hosts that are promised to maintenance. They may be promised for other times too."""
        self._with_room = {host.id: host for host in self.hosts.values() if host.free}
        self._totals: dict[Hashable, list[int]] = {}
        """Free room only shrinks during a decision, so an old count still rules a job out."""
        self._current_totals: dict[Hashable, list[int]] = {}
        """Counts that are made anew after each start."""

    @cached_property
    def running_jobs(self) -> dict[str, RunningJob]:
        """By id."""
        allocations = (each for host in self.hosts.values() for each in host.allocations)
        return {each.running_job.id: each.running_job for each in allocations}

    @cached_property
    def shapes(self) -> dict[HostShape, int]:
        """How many hosts have each shape."""
        return collections.Counter(host.shape for host in self.hosts.values())

    def gpus(self, need: JobNeed) -> int:
        """How many GPUs the hosts that suit a need have of its model."""
        return sum(
            count * choice.size(shape.mask_of(need.demand.gpus))
            for shape, count in self.shapes.items()
            if need.suits(shape)
        )

    def add_promise(self, promise: Promise) -> None:
        self.promises.append(promise)

    def withdraw(self, owner: str) -> None:
        self.promises = [each for each in self.promises if each.owner != owner]
        self._totals.clear()

    def on(self, masks: Mapping[str, int]) -> list[RunningJob]:
        """The running jobs that have any of some units. The masks are by host."""
        return [
            allocation.running_job
            for host, mask in masks.items()
            for allocation in self.hosts[host].allocations
            if allocation.mask & mask
        ]

    def is_promised(self, job_id: str, keys: Collection[str | None], before: float) -> bool:
        """Whether a running job has units that are promised to another before some time.

        :param keys: the owners of the promises that are the job's own.
        """
        return any(
            job.id == job_id and job.preemption_rank >= promise.lent_below
            for promise in self.promises
            if min(promise.start, promise.expected_by) < before and promise.owner not in keys
            for job in self.on(promise.masks)
        )

    def would_meet_a_window(self, job_id: str, ends: float) -> bool:
        """Whether a running job that now ends before a window would run into it."""
        return any(
            job.id == job_id and job.ends <= window.start < ends
            for window in self.windows
            for job in self.on(window.masks)
        )

    def occupy(self, need: JobNeed, slots: Sequence[ServerSlot], running_job: RunningJob) -> None:
        for slot in slots:
            used = slot.host.shape.charged(need.demand)
            self._allocate(self.hosts[slot.host.id], Allocation(running_job, slot.mask, used))

    def take_free_units(self, masks: Mapping[str, int], running_job: RunningJob) -> None:
        """Give a job those of some units that are free, and nothing else of their hosts."""
        for host in map(self.hosts.__getitem__, masks):
            if mask := masks[host.id] & host.free:
                self._allocate(host, Allocation(running_job, mask, host.shape.amounts({})))

    def _allocate(self, host: HostMasks, allocation: Allocation) -> None:
        self.running_jobs[allocation.running_job.id] = allocation.running_job
        self._current_totals.clear()
        self.hosts[host.id] = self._with_room[host.id] = host._replace(
            free=host.free & ~allocation.mask,
            spare=minus(host.spare, allocation.used),
            allocations=(*host.allocations, allocation),
        )

    def note_preemption(self, job_ids: Collection[str], preempted_for: str, end: float) -> None:
        jobs = self.running_jobs
        for key in job_ids:
            jobs[key] = jobs[key]._replace(
                ends=min(end, jobs[key].ends), preempted_for=preempted_for
            )
        for host in self.hosts.values() if job_ids else ():
            if any(each.running_job.id in job_ids for each in host.allocations):
                changed = (a._replace(running_job=jobs[a.running_job.id]) for a in host.allocations)
                self.hosts[host.id] = host._replace(allocations=tuple(changed))

    def conflicts(self, need: JobNeed, stay: Stay, start: float) -> list[Promise]:
        """The promises whose units are closed to a job that would start at some time."""
        every = (*self.promises, *self.windows)
        return [p for p in every if _is_for_others(p, need) and p.closes(stay, start)]

    def place_now(
        self, need: JobNeed, stay: Stay, by_lifetime: bool = True
    ) -> list[ServerSlot] | None:
        """Find free units that the job will leave before anyone else needs them.

        :param by_lifetime: prefer the hosts that will be in use longest anyway. Long jobs then end
            up together, and the other hosts soon come free whole.
        """
        kind = need.kind
        if kind not in self._totals:
            self._totals[kind] = _tally(need, self._free_slots(need, {}))
        if not needs.is_enough(need, self._totals[kind]):
            return None
        conflicts = self.conflicts(need, stay, self.now)
        key = (kind, *map(id, conflicts))
        if key in self._totals and not needs.is_enough(need, self._totals[key]):
            return None
        closed = units_of(conflicts)
        # Direct launches cannot have booked units, and avoid hosts with a window. So a job takes
        # those first if it can keep them.
        # Other promised units it takes last, since it could delay their owner or be preempted.
        preferred = units_of(
            each
            for each in (*(p for p in self.promises if p.is_booking), *self.windows)
            if each.owner in need.keys or self.now + stay.longest_s < each.start
        )
        promised = units_of((*self.promises, *self.windows))

        def priced(slots: list[ServerSlot]) -> list[ServerSlot]:
            rank, host, mask, _ = slots[0]
            cost = (
                not mask & preferred.get(host.id, 0),
                bool(mask & promised.get(host.id, 0)),
                -self._lifetime(host) if by_lifetime else 0,
                rank,
            )
            return [ServerSlot(cost, host, slot.mask) for slot in slots[: need.servers]]

        by_host = self._free_slots(need, closed)
        chosen = needs.gather(need, map(priced, by_host))
        if chosen is None:
            self._totals[key] = _tally(need, by_host)
        return chosen

    def _lifetime(self, host: HostMasks) -> int:
        """The time that a host's servers have left, in doublings. Among equals, rank decides."""
        left = (prediction.time_left(each.running_job, self.now) for each in host.allocations)
        return int(math.log2(1 + sum(left)))

    def _free_slots(self, need: JobNeed, closed: Mapping[str, int]) -> list[list[ServerSlot]]:
        """For each host with room, all the servers that it would take. Their cost is its rank."""
        own = units_of(each for each in self.promises if each.owner == need.reservation)
        found = []
        for host in need.among(self._with_room.values()):
            free = host.free & ~closed.get(host.id, 0)
            if need.reservation:
                free &= own.get(host.id, 0)
            rank, masks = host.shape.fits(need.demand, free, host.spare)
            if masks:
                found.append([ServerSlot(rank, host, mask) for mask in masks])
        return found

    def fits_but_for_promises(self, need: JobNeed, of_bookings: bool) -> bool:
        """Whether a job would fit now without the promises to waiting jobs.

        :param of_bookings: leave the promises to reservations and guarantees out as well.
        """
        key = (need.kind, of_bookings)
        if key not in self._current_totals:
            bookings = (p for p in self.promises if p.is_booking and _is_for_others(p, need))
            closed = {} if of_bookings else units_of(bookings)
            self._current_totals[key] = _tally(need, self._free_slots(need, closed))
        return needs.is_enough(need, self._current_totals[key])

    def fits_but_for_windows(self, need: JobNeed, stay: Stay) -> bool:
        """Whether free units would do for a job, were it to end before their maintenance."""
        if not (self.windows and self.fits_but_for_promises(need, of_bookings=False)):
            return False
        closing = [each for each in self.windows if each.closes(stay, self.now)]
        key = (need.kind, "windows", *map(id, closing))
        if key not in self._current_totals:
            self._current_totals[key] = _tally(need, self._free_slots(need, units_of(closing)))
        return not needs.is_enough(need, self._current_totals[key])

    def free_gpus(self, need: JobNeed) -> int:
        key = (need.kind, "free GPUs")
        if key not in self._current_totals:
            hosts, classes = need.among(self._with_room.values()), need.demand.gpus
            free = (host.free & host.shape.mask_of(classes) for host in hosts)
            self._current_totals[key] = [sum(map(choice.size, free))]
        return self._current_totals[key][0]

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


def units_of(promises: Iterable[Promise]) -> dict[str, int]:
    """By host."""
    return needs.union(each.masks for each in promises)


def _tally(need: JobNeed, by_host: Iterable[Sequence[ServerSlot]]) -> list[int]:
    return needs.tally(need, ((slots[0].host, len(slots)) for slots in by_host))


def _is_for_others(promise: Promise, need: JobNeed) -> bool:
    return promise.owner != need.reservation and promise.owner not in need.keys
