"""What GPUs did while they were allocated. It is the tenants' word, and no bill rests on it."""

from __future__ import annotations

from typing import Any, Iterable, List, Mapping, NamedTuple, Sequence

import msgspec
import sqlalchemy as sa

from nvlink_sched.queue import schema
from nvlink_sched.queue.store import tables

ERRORS_KEPT_S = 7 * 86400
_IDS_PER_QUERY = 500
_HOURS_SHOWN = 168
_ROW = tables.activity.c


class Account(NamedTuple):
    server_id: str
    model: str
    job_id: str
    """Empty for a server without a job."""
    project_id: str


def add(
    connection: sa.Connection,
    began: float,
    ended: float,
    seconds: Mapping[Account, Mapping[str, float]],
) -> None:
    """Add a short period's GPU-seconds, by state, to the hour in which the period began."""
    hour, ledger = int(began // 3600), tables.ledger.c
    users = dict(
        connection.execute(
            sa.select(ledger.server_id, ledger.user_id).where(
                ledger.ended.is_(None) | (ledger.ended >= began - 3600)
            )
        )
        .tuples()
        .all()
    )
    key_columns = ("server_id", "model", "job_id")
    of_the_hour = (_ROW.hour == hour, _ROW.ended >= hour * 3600)
    listed = sa.select(*(_ROW[name] for name in key_columns)).where(*of_the_hour)
    present = set(connection.execute(listed).tuples())
    changed: list[dict[str, object]] = []
    new: list[dict[str, object]] = []
    for account, by_state in seconds.items():
        key = dict(zip(key_columns, account))
        amounts = {**dict.fromkeys(schema.GPU_STATES, 0), **by_state}
        if account[:3] in present:
            changed.append({f"given_{name}": v for name, v in (*key.items(), *amounts.items())})
        elif account.server_id in users:
            owner = {"project_id": account.project_id, "user_id": users[account.server_id]}
            new.append({**key, **owner, **amounts, "hour": hour, "began": began, "ended": ended})
    if changed:
        own = (_ROW[name] == sa.bindparam(f"given_{name}") for name in key_columns)
        sums = {state: _ROW[state] + sa.bindparam(f"given_{state}") for state in schema.GPU_STATES}
        update = sa.update(tables.activity).where(_ROW.hour == hour, *own)
        connection.execute(update.values(ended=ended, **sums), changed)
    if new:
        connection.execute(sa.insert(tables.activity), new)


def _hours(
    connection: sa.Connection, keys: Sequence[str], *where: Any, part: Any = 1
) -> dict[tuple[str, ...], dict[str, float]]:
    """GPU-hours by the values of ``keys``, and then by state."""
    columns = [_ROW[name] for name in keys]
    sums = [sa.func.sum(_ROW[state] * part) for state in schema.GPU_STATES]
    found = connection.execute(sa.select(*columns, *sums).where(*where).group_by(*columns))
    return {
        tuple(row[: len(keys)]): {
            state: round(float(seconds) / 3600, 4)
            for state, seconds in zip(schema.GPU_STATES, row[len(keys) :])
        }
        for row in found
    }


def of_period(
    connection: sa.Connection, keys: Sequence[str], start: float, end: float, project_id: str | None
) -> dict[tuple[str, ...], dict[str, float]]:
    """An hour that is only partly within the period counts in proportion."""
    began = sa.case((_ROW.began > start, _ROW.began), else_=start)
    ended = sa.case((_ROW.ended < end, _ROW.ended), else_=end)
    where = [_ROW.ended > start, _ROW.began < end, _ROW.ended > _ROW.began]
    if project_id:
        where.append(_ROW.project_id == project_id)
    return _hours(connection, keys, *where, part=(ended - began) / (_ROW.ended - _ROW.began))


def of_job(connection: sa.Connection, job_id: str) -> dict[str, float]:
    return _hours(connection, ["job_id"], _ROW.job_id == job_id).get((job_id,), {})


def of_job_by_hour(connection: sa.Connection, job_id: str) -> list[schema.JobHour]:
    found = sorted(_hours(connection, ["hour"], _ROW.job_id == job_id).items())
    return [
        schema.JobHour(schema.time_of(int(hour) * 3600), by_state)
        for (hour,), by_state in found[-_HOURS_SHOWN:]
    ]


class _Present(schema.ServerActivity):
    """A row of ``server_reports``. Its running totals spare each scrape a sum of all history."""

    hours: List[schema.ServerHours] = []  # noqa: RUF012, UP006


def _present(connection: sa.Connection) -> list[_Present]:
    texts = connection.scalars(sa.select(tables.server_reports.c.report))
    return [msgspec.json.decode(text, type=_Present) for text in texts]


def of_present_servers(connection: sa.Connection) -> list[schema.ServerHours]:
    return [each for server in _present(connection) for each in server.hours]


def set_reports(
    connection: sa.Connection,
    reports: Iterable[schema.ServerActivity],
    added: Mapping[Account, Mapping[str, float]],
) -> None:
    """:param added: the GPU-seconds that ``add`` has been given since the last call."""
    present = {each.server_id: _Present(*msgspec.structs.astuple(each)) for each in reports}
    totals = {(each.server_id, each.model): each for each in of_present_servers(connection)}
    for account, by_state in added.items():
        if total := totals.get((account.server_id, account.model)):
            for state, seconds in by_state.items():
                total.gpu_hours[state] += seconds / 3600
    # Only a server that is new, back from the shelf or resized has its history summed.
    unknown = sorted({each.server_id for each in added if each[:2] not in totals} & present.keys())
    keys = ("project_id", "user_id", "server_id", "model")
    for at in range(0, len(unknown), _IDS_PER_QUERY):
        own = _ROW.server_id.in_(unknown[at : at + _IDS_PER_QUERY])
        for (project, user, server, model), hours in _hours(connection, keys, own).items():
            totals.setdefault(
                (server, model), schema.ServerHours(project, user, server, model, hours)
            )
    for total in (each for each in totals.values() if each.server_id in present):
        present[total.server_id].hours.append(total)
    connection.execute(sa.delete(tables.server_reports))
    if new := [{"server_id": key, "report": _json(each)} for key, each in present.items()]:
        connection.execute(sa.insert(tables.server_reports), new)


def reports(
    connection: sa.Connection, server_ids: Sequence[str] | None = None
) -> list[schema.ServerActivity]:
    row = tables.server_reports.c
    query = sa.select(row.report).order_by(row.server_id)
    texts = connection.scalars(
        query if server_ids is None else query.where(row.server_id.in_(server_ids))
    )
    return [msgspec.json.decode(text, type=schema.ServerActivity) for text in texts]


def note_errors(connection: sa.Connection, found: Iterable[schema.GpuErrors], now: float) -> None:
    """Record errors, and forget old ones."""
    table = tables.gpu_errors
    connection.execute(sa.delete(table).where(table.c.at < now - ERRORS_KEPT_S))
    for each in found:
        key = {"server_id": each.server_id, "host_id": each.host_id}
        connection.execute(sa.delete(table).filter_by(**key))
        connection.execute(sa.insert(table).values(**key, at=now, report=_json(each)))


def errors(connection: sa.Connection) -> list[schema.GpuErrors]:
    texts = connection.scalars(
        sa.select(tables.gpu_errors.c.report).order_by(tables.gpu_errors.c.at)
    )
    return [msgspec.json.decode(text, type=schema.GpuErrors) for text in texts]


def _json(value: msgspec.Struct) -> str:
    return msgspec.json.encode(value).decode()
