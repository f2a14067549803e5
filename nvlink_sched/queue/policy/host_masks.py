"""The policy's private cache of each ``HostInventory``, with a bit for each unit of a device."""

from __future__ import annotations

import math
from typing import Callable, Hashable, Iterable, Mapping, NamedTuple

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.model import choice
from nvlink_sched.model.inventory import HostInventory, Occupant
from nvlink_sched.queue.policy.host_shapes import Amounts, HostShape, plus

NEVER = math.inf
"""The end of a server without a time limit."""


class RunningJob(NamedTuple):
    """How long a job has its GPUs, and who may preempt it. A server without a job is one too."""

    id: str
    gpus: int = 0
    """The job's GPUs on all of its hosts."""
    ends: float = NEVER
    """When the GPUs are free at the latest."""
    preemption_rank: float = math.inf
    """Only a job of a higher rank may preempt this job. Infinite if it is not preemptible."""
    began: float = 0
    """When its servers became active, or will."""
    reservation: str | None = None
    project: str = ""
    expected_s: float | None = None
    """Its length as ``prediction`` had it at the start."""
    preempted_for: str | None = None
    """The job or reservation for which it is being preempted."""
    quota: tuple[tuple[Hashable, int], ...] = ()
    """What it gives back of its project's limits when it ends."""
    yields_to_maintenance: bool = False
    """The queue can stop it, and start it again, without a loss."""


class Allocation(NamedTuple):
    """One server on one host."""

    running_job: RunningJob
    mask: int
    used: Amounts


class HostMasks(NamedTuple):
    id: str
    shape: HostShape
    units: tuple[str, ...]
    """The provider of each bit of a mask."""
    in_service: int
    """No bit where the host is down or disabled, and none for a cordoned device."""
    free: int
    spare: Amounts
    allocations: tuple[Allocation, ...] = ()

    def mask_of(self, providers: Iterable[str]) -> int:
        wanted = set(providers)
        return sum(1 << bit for bit, unit in enumerate(self.units) if unit in wanted)

    def providers(self, mask: int) -> list[str]:
        return sorted({self.units[bit] for bit in choice.bits(mask)})

    def spare_without(self, allocations: Iterable[Allocation]) -> Amounts:
        spare = self.spare
        for each in allocations:
            spare = plus(spare, each.used)
        return spare


class Stay(NamedTuple):
    """For how long a job would have some units, and whether it can be made to leave them."""

    longest_s: float
    expected_s: float
    priority: int = 0
    """The index of its class."""
    preemption_rank: float = math.inf


class Promise(NamedTuple):
    """Units that are promised to someone, and the terms on which others may use them meanwhile."""

    masks: Mapping[str, int]
    """By host."""
    start: float
    """Another job must be sure to have left by then."""
    end: float
    owner: str
    is_booking: bool = True
    """The promise is for a reservation, a guarantee or an operator's hold, and not for a job."""
    expected_by: float = NEVER
    """Another job must also be expected to have left by then."""
    trusted_priority: float = 0
    """A job of a lower class is expected to run to its limit."""
    lent_below: float = 0
    """A preemptible job of a lower rank is sure to leave within ``recall_s``."""
    recall_s: float = 0

    def closes(self, stay: Stay, start: float) -> bool:
        """Whether the units are closed to a job that would start at some time."""
        longest_s = stay.longest_s
        if stay.preemption_rank < self.lent_below:
            if not self.recall_s:
                return False
            longest_s = min(longest_s, self.recall_s)
        is_trusted = stay.priority >= self.trusted_priority
        expected_s = min(stay.expected_s, longest_s) if is_trusted else longest_s
        is_late = start + longest_s > self.start or start + expected_s > self.expected_by
        return is_late and start < self.end


def of_fleet(fleet: Fleet, job_of: Callable[[Occupant], RunningJob | None]) -> list[HostMasks]:
    """Held devices count as free here, since holds reach the policy as promises.

    :param job_of: None for a server without a job.
    """
    shapes: dict[Hashable, HostShape] = {}
    hosts = []
    for record in fleet.hosts:
        inventory = fleet.inventories[record.id]
        capacity = {name: each.capacity for name, each in record.inventories.items()}
        key = HostShape.key(inventory, capacity)
        if key not in shapes:
            shapes[key] = HostShape(inventory, capacity)
        hosts.append(of_inventory(inventory, shapes[key], job_of))
    return hosts


def of_inventory(
    inventory: HostInventory, shape: HostShape, job_of: Callable[[Occupant], RunningJob | None]
) -> HostMasks:
    units = HostShape.units(inventory)
    bits: dict[str, list[int]] = {}
    for bit, unit in enumerate(units):
        bits.setdefault(unit, []).append(1 << bit)

    in_service = free = 0
    for device_id in filter(inventory.is_in_service, bits):
        in_service |= sum(bits[device_id])
        free |= sum(bits[device_id][inventory.device_by_id[device_id].used :])

    allocations = []
    for occupant in inventory.occupants:
        mask = 0
        for provider in (*occupant.gpus, *occupant.other_devices):
            # A GPU that Placement has granted twice keeps its last bit for both.
            own = bits.get(provider) or [0]
            mask |= own.pop(0) if len(own) > 1 else own[0]
        running_job = job_of(occupant) or RunningJob(occupant.id, len(occupant.gpus))
        allocations.append(Allocation(running_job, mask, shape.amounts(occupant.resources)))
        free &= ~mask
    return HostMasks(
        id=inventory.id,
        shape=shape,
        units=units,
        in_service=in_service,
        free=free,
        spare=shape.amounts(inventory.spare),
        allocations=tuple(allocations),
    )
