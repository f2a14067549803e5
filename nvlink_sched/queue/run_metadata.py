"""The metadata by which a server learns its part in a run. ``guest.runner`` reads it."""

from __future__ import annotations

from typing import Any, Sequence

from nvlink_sched.queue.store.records import JobRecord

RUN_KEY = "nvlink_run"
"""Without this key, a guest runs no command."""

_ADDRESSES_IN_A_VALUE = 6
"""A value has 255 characters, and an IPv6 address up to 39."""
_OTHER_KEYS = 8
"""Those of ``values``, and the notice."""


def most_items(size: int) -> int:
    """How many items of metadata the queue may add to each server of a job of this size."""
    return _OTHER_KEYS + -(-size // _ADDRESSES_IN_A_VALUE)


def values(
    job: JobRecord, run: int, rank: int, addresses: Sequence[str], gpus: int, settings: Any
) -> dict[str, str]:
    starts = range(0, len(addresses), _ADDRESSES_IN_A_VALUE)
    found = {
        RUN_KEY: run,
        "nvlink_job": job.id,
        "nvlink_rank": rank,
        "nvlink_size": len(addresses),
        "nvlink_gpus": gpus,
        "nvlink_notice_seconds": settings.notice_seconds,
        "nvlink_array_index": job.terms.array_index,
        **{
            f"nvlink_hosts_{number}": " ".join(addresses[start : start + _ADDRESSES_IN_A_VALUE])
            for number, start in enumerate(starts)
        },
    }
    return {key: str(value) for key, value in found.items() if value is not None}
