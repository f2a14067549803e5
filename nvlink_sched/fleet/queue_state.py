"""What the queue adds to a snapshot: the jobs and reservations that have or hold GPUs."""

# The codecs evaluate the fields' annotations, which Python 3.8 can only do in this spelling.
# ruff: noqa: UP006, UP045
from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Literal, Mapping, Optional, Tuple


@dataclasses.dataclass(frozen=True)
class QueueJob:
    """ends_at is the Unix time at which a running job's limit ends. problems is by server id."""

    id: str
    name: str
    project_id: str
    servers: Tuple[str, ...] = ()
    hold_keys: Tuple[str, ...] = ()
    ends_at: Optional[float] = None
    restarts_left: int = 0
    may_lose_ephemeral_disks: bool = False
    problems: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class QueueBooking:
    """Times are Unix times, and hosts are ids of root providers."""

    id: str
    name: str
    project_id: str
    starts_at: float
    ends_at: float
    hosts: Tuple[str, ...] = ()
    is_at_risk: bool = False


@dataclasses.dataclass(frozen=True)
class QueueState:
    """A stalled queue answers but does not decide. A silent or absent queue has told of no job."""

    health: Literal["deciding", "stalled", "silent", "absent"]
    jobs: Tuple[QueueJob, ...] = ()
    bookings: Tuple[QueueBooking, ...] = ()

    @cached_property
    def job_by_server(self) -> Mapping[str, QueueJob]:
        return {server: job for job in self.jobs for server in job.servers}

    @cached_property
    def job_by_hold_key(self) -> Mapping[str, QueueJob]:
        return {key: job for job in self.jobs for key in job.hold_keys}

    def bookings_on(self, host_id: str) -> list[QueueBooking]:
        return [each for each in self.bookings if host_id in each.hosts]
