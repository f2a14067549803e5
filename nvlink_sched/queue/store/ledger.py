"""The ledger's rows. What has been recorded for a past time is never changed."""

from __future__ import annotations

import json
from typing import Any, Collection, Iterable, Mapping, NamedTuple, Sequence

import sqlalchemy as sa

from nvlink_sched.queue import schema
from nvlink_sched.queue.store import tables

GROUPINGS = {
    "project": ("project_id", "model"),
    "user": ("project_id", "model", "user_id"),
    "server": ("project_id", "model", "user_id", "server_id"),
}

_ROW, _QUEUE = tables.ledger.c, tables.queue.c


class LedgerEntry(NamedTuple):
    server_id: str
    server_name: str
    project_id: str
    user_id: str
    model: str
    gpus: int
    began: float
    ended: float | None = None
    """None while the server has these GPUs."""


def span(connection: sa.Connection) -> tuple[float, float] | None:
    """The start and the end of the time that the ledger covers."""
    since, until = connection.execute(sa.select(_QUEUE.ledger_since, _QUEUE.ledger_until)).one()
    return None if since is None else (since, until)


def open_entries(connection: sa.Connection) -> dict[str, list[LedgerEntry]]:
    """The entries that have not ended, by server id."""
    query = sa.select(*(_ROW[name] for name in LedgerEntry._fields)).where(_ROW.ended.is_(None))
    found: dict[str, list[LedgerEntry]] = {}
    for entry in map(LedgerEntry._make, connection.execute(query.order_by(_ROW.model))):
        found.setdefault(entry.server_id, []).append(entry)
    return found


def extend(
    connection: sa.Connection,
    start: float,
    end: float,
    changed: Mapping[str, Sequence[LedgerEntry]],
) -> None:
    """Record a period that begins where the ledger ends.

    :param changed: for each server whose GPUs changed in the period, all its entries within it.
    """
    for server_id, entries in changed.items():
        assert all(start <= each.began <= end for each in entries)
        own = sa.update(tables.ledger).where(_ROW.server_id == server_id, _ROW.ended.is_(None))
        connection.execute(own.values(ended=start))
        if entries:
            connection.execute(sa.insert(tables.ledger), [each._asdict() for each in entries])
    since = sa.func.coalesce(_QUEUE.ledger_since, start)
    connection.execute(sa.update(tables.queue).values(ledger_since=since, ledger_until=end))


def _seconds(start: float, end: float) -> Any:
    began = sa.case((_ROW.began > start, _ROW.began), else_=start)
    ended = sa.case((_ROW.ended < end, _ROW.ended), else_=end)
    return sa.func.sum(sa.case((ended > began, (ended - began) * _ROW.gpus), else_=0))


def _touches(start: float, end: float) -> Any:
    return _ROW.ended.is_(None) | ((_ROW.ended > start) & (_ROW.began < end))


def totals(
    connection: sa.Connection, start: float, end: float, by: str, project_id: str | None
) -> list[schema.Use]:
    """Sum up a period, whose ``end`` must be no later than the ledger's end."""
    keys = [_ROW[name] for name in GROUPINGS[by]]
    now = sa.func.sum(sa.case((_ROW.ended.is_(None), _ROW.gpus), else_=0))
    query = sa.select(_seconds(start, end), now, sa.func.max(_ROW.server_name), *keys)
    query = query.where(_touches(start, end)).group_by(*keys).order_by(*keys)
    if project_id:
        query = query.where(_ROW.project_id == project_id)
    return [
        schema.Use(
            gpus_now=int(gpus),
            gpu_hours=round(float(seconds) / 3600, 4),
            server_name=name if by == "server" else "",
            **dict(zip(GROUPINGS[by], values)),
        )
        for seconds, gpus, name, *values in connection.execute(query)
    ]


def gpu_seconds(
    connection: sa.Connection,
    start: float,
    end: float,
    at_half_price: Collection[str],
    slices_per_gpu: Mapping[str, int],
) -> dict[str, float]:
    """Usage by project. A slice counts as its part of a GPU. ``at_half_price`` has server ids."""
    keys = (_ROW.project_id, _ROW.server_id, _ROW.model)
    query = sa.select(*keys, _seconds(start, end)).where(_touches(start, end)).group_by(*keys)
    rows: Iterable[Any] = connection.execute(query)
    found: dict[str, float] = {}
    for project, server, model, seconds in rows:
        parts = slices_per_gpu.get(model, 1) * (2 if server in at_half_price else 1)
        found[project] = found.get(project, 0) + float(seconds) / parts
    return found


def decayed_usage(connection: sa.Connection) -> dict[str, float]:
    """Each project's usage for fair share, as of the ledger's end."""
    return dict(json.loads(connection.scalar(sa.select(_QUEUE.decayed_usage)) or "{}"))


def set_decayed_usage(connection: sa.Connection, usage: Mapping[str, float]) -> None:
    connection.execute(sa.update(tables.queue).values(decayed_usage=json.dumps(usage)))
