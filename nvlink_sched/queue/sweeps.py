"""Sweeps: the value of ``--array``, such as ``1-30%4``, and a sweep shown as one job."""

from __future__ import annotations

import collections
import re
from typing import NamedTuple, Sequence

import msgspec

from nvlink_sched import exceptions
from nvlink_sched.files.text import quote
from nvlink_sched.queue import schema

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")
_MOST_UNDER_WAY = ("running", "starting", "preempted", "waiting", "failed", "cancelled", "ended")


class Sweep(NamedTuple):
    indices: list[int]
    limit: int | None
    """How many of its jobs may have GPUs at once."""


def parse(text: str, most: int) -> Sweep:
    """Slurm's form: numbers and ranges with commas, a step after ``:``, and a limit after ``%``."""
    listed, has_limit, limit = text.strip().partition("%")
    found = [_RANGE.fullmatch(each.strip()) for each in listed.split(",")]
    ranges = [range(int(m[1]), int(m[2] or m[1]) + 1, int(m[3] or 1)) for m in found if m]
    if (
        len(ranges) < len(found)
        or not all(ranges)
        or (has_limit and not re.fullmatch("[1-9][0-9]{0,8}", limit))
    ):
        raise exceptions.Error(
            f"{quote(text)} is no array. Write it as 1-30, 1-30%4 or 1,5,10-20:2."
        )
    if sum(map(len, ranges)) > most:
        raise exceptions.Error(f"A sweep has at most {most} jobs here. Split it.")
    return Sweep(sorted(set().union(*ranges)), int(limit) if has_limit else None)


def as_one(key: str, found: Sequence[schema.Job]) -> schema.Job:
    """The job that a name or id stands for, or a summary of the sweep that it stands for.

    A sweep has the state of its job that is most under way.
    """
    if key in (found[0].id, found[0].name) or not found[0].array_id:
        return found[0]
    counts: collections.Counter[str] = collections.Counter(job.state for job in found)
    states = [state for state in _MOST_UNDER_WAY if counts[state]]
    first = next(job for job in found if job.state == states[0])
    ends = [job.ended_at for job in found if job.ended_at]
    is_over, codes = len(ends) == len(found), [job.exit_code for job in found]
    return msgspec.structs.replace(
        first,
        id=first.array_id,
        name=first.array_name,
        message=", ".join(f"{counts[state]} {state}" for state in states) + ".",
        submitted_at=found[0].submitted_at,
        started_at=min(filter(None, (job.started_at for job in found)), default=None),
        ended_at=max(ends) if is_over else None,
        exit_code=next(filter(None, codes), None if None in codes else 0) if is_over else None,
        servers=[server for job in found for server in job.servers],
        kept_images=[image for job in found for image in job.kept_images],
        ranks=[],
        gpu_hours={},
        activity=[],
    )
