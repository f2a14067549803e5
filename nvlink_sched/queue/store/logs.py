"""The end of each rank's output."""

from __future__ import annotations

import codecs
from typing import Any, Collection, Mapping

import sqlalchemy as sa

from nvlink_sched.queue import schema
from nvlink_sched.queue.store import tables

_ROW = tables.job_logs.c


def _of(job_id: str, rank: int) -> tuple[Any, ...]:
    return _ROW.job_id == job_id, _ROW.rank_number == rank


def append(
    connection: sa.Connection, job_id: str, rank: int, run: int, pieces: Mapping[int, bytes]
) -> None:
    """Add what is new in these pieces of a run's output, which are by their offsets."""
    old = connection.execute(sa.select(tables.job_logs).where(*_of(job_id, rank))).first()
    is_same_run = old is not None and old.run == run
    have, added = old.run_bytes if old and is_same_run else 0, []
    if old and not is_same_run:
        added.append(_remark(f"run {run}"))
    for offset, data in sorted(pieces.items()):
        if offset > have:
            added.append(_remark(f"{offset - have} bytes are only in {schema.GUEST_LOG}"))
        added.append(data[max(0, have - offset) :])
        have = max(have, offset + len(data))
    new = b"".join(added)
    if not new:
        return
    tail, length = (old.tail, old.length) if old else (b"", 0)
    values = {
        "run": run,
        "run_bytes": have,
        "length": length + len(new),
        "tail": (tail + new)[-schema.MAX_LOG_BYTES :],
    }
    if old:
        connection.execute(sa.update(tables.job_logs).where(*_of(job_id, rank)).values(values))
    else:
        connection.execute(
            sa.insert(tables.job_logs).values(job_id=job_id, rank_number=rank, **values)
        )


def _remark(text: str) -> bytes:
    return f"\n[{text}]\n".encode()


def read(connection: sa.Connection, job_id: str, rank: int, since: int) -> schema.Log:
    row = connection.execute(sa.select(_ROW.length, _ROW.tail).where(*_of(job_id, rank))).first()
    length, tail = row or (0, b"")
    first = length - len(tail)
    # A character whose last bytes have not arrived is left for the next call.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(tail[max(0, since - first) :])
    return schema.Log(text, dropped=max(0, first - since), next=length - len(decoder.getstate()[0]))


def delete(connection: sa.Connection, job_ids: Collection[str]) -> None:
    """Delete the logs of those of these jobs that no longer exist."""
    still_there = sa.select(tables.jobs.c.id).where(tables.jobs.c.id.in_(job_ids))
    gone = (_ROW.job_id.in_(job_ids), _ROW.job_id.not_in(still_there))
    connection.execute(sa.delete(tables.job_logs).where(*gone))
