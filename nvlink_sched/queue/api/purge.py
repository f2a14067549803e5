"""The route /v1/purge. It leaves the ledger and the metrics' totals as they are."""

from __future__ import annotations

import time
from typing import Any, Iterator

import flask
from werkzeug import exceptions as http

from nvlink_sched.queue import schema
from nvlink_sched.queue.api.calls import Call, endpoint
from nvlink_sched.queue.store import logs, rows
from nvlink_sched.queue.store.records import JobRecord

BLUEPRINT = flask.Blueprint("purge", __name__)

_BATCH = 500


@BLUEPRINT.post("/purge")
@endpoint()
def purge(call: Call, body: schema.Purge) -> schema.Purged:
    """Delete the jobs and reservations that have been over for some time."""
    call.require("purge")
    database, before = call.service.database, time.time() - body.older_than_s
    snapshot = call.service.watcher.view().snapshot
    if snapshot.unseen:
        raise http.Conflict("A cell of Nova is down, so it is not known which jobs have servers.")

    purged = kept = 0
    for batch in _closed_jobs(call, before):
        old = [job for job in batch if (job.progress.ended_at or 0) < before]
        empty = [job.id for job in old if snapshot.server_by_id.keys().isdisjoint(job.all_servers)]
        purged, kept = purged + len(empty), kept + len(old) - len(empty)
        if body.apply and empty:
            with database.writing() as connection:
                row = rows.JOBS.c
                rows.JOBS.delete(connection, row.id.in_(empty), row.is_open.is_(False))
                logs.delete(connection, empty)

    past = (~rows.RESERVATION_IS_LIVE, rows.RESERVATIONS.c.ends_at < before)
    with database.writing() as connection:
        count = rows.RESERVATIONS.delete if body.apply else rows.RESERVATIONS.count
        return schema.Purged(jobs=purged, reservations=count(connection, *past), jobs_kept=kept)


def _closed_jobs(call: Call, submitted_before: float) -> Iterator[list[JobRecord]]:
    """Read closed jobs in batches, so that no transaction keeps the deciding copy waiting."""
    closed = [rows.JOBS.c.is_open.is_(False), rows.JOBS.c.submitted_at < submitted_before]
    after: list[Any] = []
    while True:
        with call.service.database.reading() as connection:
            batch = rows.JOBS.find(connection, *closed, *after, limit=_BATCH)
        if not batch:
            return
        yield batch
        after = [rows.JOBS.after(batch[-1])]
