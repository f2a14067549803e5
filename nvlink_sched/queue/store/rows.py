"""Read and write jobs, reservations and the last cycle's outcome, in a caller's transaction."""

from __future__ import annotations

import functools
import json
from typing import Any, Generic, Mapping, Sequence, TypeVar

import msgspec
import sqlalchemy as sa

from nvlink_sched.queue.store import records, tables

Record = TypeVar("Record", records.JobRecord, records.ReservationRecord)

_AS_JSON = ("terms", "progress", "ask", "devices")


class Rows(Generic[Record]):
    def __init__(self, table: sa.Table, kind: type[Record], saved: Sequence[str]) -> None:
        """:param saved: the fields that ``save`` writes, which belong to the deciding copy."""
        self.c = table.c
        self._table = table
        self._kind: type[Record] = kind
        self._saved = saved

    def find(
        self, connection: sa.Connection, *where: Any, limit: int | None = None
    ) -> list[Record]:
        """The records that match, oldest first."""
        names = self._kind.__struct_fields__
        query = sa.select(*(self.c[name] for name in names)).where(*where)
        found = []
        for row in connection.execute(query.order_by(self.c.submitted_at, self.c.id).limit(limit)):
            fields = dict(zip(names, row))
            for name in fields.keys() & _AS_JSON:
                fields[name] = _terms(fields[name]) if name == "terms" else json.loads(fields[name])
            found.append(msgspec.convert(fields, self._kind))
        return found

    def get(self, connection: sa.Connection, record_id: str) -> Record | None:
        return next(iter(self.find(connection, self.c.id == record_id)), None)

    def after(self, record: Record) -> Any:
        """The condition for the next page."""
        at = self.c.submitted_at
        return (at > record.submitted_at) | ((at == record.submitted_at) & (self.c.id > record.id))

    def count(self, connection: sa.Connection, *where: Any) -> int:
        return connection.scalar(sa.select(sa.func.count(self.c.id)).where(*where)) or 0

    def add(self, connection: sa.Connection, record: Record, **more: Any) -> None:
        connection.execute(sa.insert(self._table).values(**_values(record), **more))

    def change(self, connection: sa.Connection, record_id: str, *where: Any, **values: Any) -> bool:
        chosen = sa.update(self._table).where(self.c.id == record_id, *where)
        return bool(connection.execute(chosen.values(**values)).rowcount)

    def delete(self, connection: sa.Connection, *where: Any) -> int:
        return connection.execute(sa.delete(self._table).where(*where)).rowcount

    def save(self, connection: sa.Connection, record: Record, *where: Any) -> bool:
        """Write the deciding copy's fields, and keep the tenant's requests, which may be newer."""
        values = _values(record)
        return self.change(connection, record.id, *where, **{k: values[k] for k in self._saved})


@functools.lru_cache(maxsize=32768)
def _terms(text: str) -> records.Terms:
    """Each cycle reads the same terms again. Readers share the result, and must not change it."""
    return msgspec.convert(json.loads(text), records.Terms)


def _values(record: msgspec.Struct) -> dict[str, Any]:
    plain = msgspec.to_builtins(record)
    return {key: json.dumps(value) if key in _AS_JSON else value for key, value in plain.items()}


JOBS = Rows(
    tables.jobs,
    records.JobRecord,
    saved=("phase", "terms", "progress", "trust_id", "gpus", "started_at", "preemptions"),
)
RESERVATIONS = Rows(
    tables.reservations, records.ReservationRecord, saved=("phase", "devices", "is_used", "message")
)

_NOT_OVER = [each.value for each in records.Phase if each not in records.OVER]
JOB_IS_OPEN = JOBS.c.is_open == sa.true()
JOB_IS_LIVE = JOB_IS_OPEN & (JOBS.c.phase.in_(_NOT_OVER) | JOBS.c.resume_trust_id.is_not(None))
RESERVATION_IS_LIVE = RESERVATIONS.c.phase.in_([each.value for each in records.LIVE_BOOKINGS])
RESERVATION_IS_WANTED = RESERVATION_IS_LIVE & RESERVATIONS.c.wants_cancel.is_(False)


def requests_so_far(connection: sa.Connection) -> tuple[float, ...]:
    """Figures of which one rises with each submit, booking, cancel, extension or resumption."""
    job, booking = JOBS.c, RESERVATIONS.c
    asks = job.wants_cancel | job.wants_deletion | job.wants_limit_s.is_not(None)
    figures = (
        sa.select(sa.func.max(job.submitted_at)),
        sa.select(sa.func.count(job.id)).where(
            JOB_IS_OPEN, asks | job.resume_trust_id.is_not(None)
        ),
        sa.select(sa.func.max(booking.submitted_at)).where(RESERVATION_IS_LIVE),
    )
    found = connection.execute(sa.select(*(each.scalar_subquery() for each in figures))).one()
    return tuple(each or 0 for each in found)


def job_or_sweep(key: str) -> Any:
    return (JOBS.c.id == key) | (JOBS.c.array_id == key)


def uses_trust(trust_id: str) -> Any:
    return JOB_IS_OPEN & ((JOBS.c.trust_id == trust_id) | (JOBS.c.resume_trust_id == trust_id))


def create_body(connection: sa.Connection, job_id: str) -> Mapping[str, Any]:
    """The body of a job's create call. It is not in the record, since user data can be large."""
    text = connection.scalar(sa.select(JOBS.c.create_body).where(JOBS.c.id == job_id))
    return dict(json.loads(text or "{}"))


def last_cycle(connection: sa.Connection) -> records.LastCycle:
    text = connection.scalar(sa.select(tables.queue.c.bulletin))
    return msgspec.json.decode(text or "{}", type=records.LastCycle)


def save_last_cycle(connection: sa.Connection, last_cycle: records.LastCycle) -> None:
    connection.execute(
        sa.update(tables.queue).values(bulletin=msgspec.json.encode(last_cycle).decode())
    )


def job_totals(connection: sa.Connection) -> Sequence[Any]:
    """For each project and number of GPUs: jobs that have started, their waits and preemptions."""
    return connection.execute(sa.select(tables.job_totals)).all()


def add_to_totals(connection: sa.Connection, job: records.JobRecord, **amounts: float) -> None:
    """:param amounts: by the name of a column of ``job_totals``."""
    row = tables.job_totals.c
    own = sa.update(tables.job_totals).where(row.project_id == job.project_id, row.gpus == job.gpus)
    sums = {name: row[name] + amount for name, amount in amounts.items()}
    if not connection.execute(own.values(sums)).rowcount:
        first = {"started": 0, "waited_s": 0, "preemptions": 0, **amounts}
        new = sa.insert(tables.job_totals).values(project_id=job.project_id, gpus=job.gpus, **first)
        connection.execute(new)


def latest_started(connection: sa.Connection, most: int) -> list[records.JobRecord]:
    """Of the jobs that were submitted last, those that have started."""
    newest = sa.select(JOBS.c.submitted_at).order_by(JOBS.c.submitted_at.desc())
    since = connection.scalar(newest.offset(most).limit(1)) or 0
    return JOBS.find(connection, JOBS.c.submitted_at > since, JOBS.c.started_at.is_not(None))


def grants(connection: sa.Connection) -> dict[str, records.Grants]:
    """By project id."""
    found = connection.execute(sa.select(tables.shares))
    return {key: msgspec.json.decode(text, type=records.Grants) for key, text in found}


def set_grants(connection: sa.Connection, project_id: str, own: records.Grants) -> None:
    table = tables.shares
    connection.execute(sa.delete(table).where(table.c.project_id == project_id))
    if own != records.Grants():
        text = msgspec.json.encode(own).decode()
        connection.execute(sa.insert(table).values(project_id=project_id, grants=text))
