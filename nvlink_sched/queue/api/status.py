"""The read-only routes /v1/info, /v1/usage and /v1/status."""

from __future__ import annotations

import flask
import msgspec
from werkzeug import exceptions as http

from nvlink_sched.queue import schema
from nvlink_sched.queue.api.calls import LISTING, Call, endpoint
from nvlink_sched.queue.store import ledger, rows

BLUEPRINT = flask.Blueprint("figures", __name__)

_USAGE = {
    "start": "in RFC 3339, such as 2026-03-01T00:00:00Z",
    "end": "not included",
    "by": "project, user or server",
    **{name: LISTING[name] for name in ("all_projects", "project_id")},
}


@BLUEPRINT.get("/info")
@endpoint()
def info(call: Call) -> schema.Info:
    """Tell how to make a trust for a job."""
    call.require("job:create")
    service = call.service
    trustee = service.logins.own.current_user_id or ""
    return schema.Info(service.database.queue_id(), trustee, service.settings.trust_roles)


@BLUEPRINT.get("/usage")
@endpoint(query=_USAGE)
def usage(call: Call) -> schema.Usage:
    """Sum the ledger up for a period."""
    project_id = call.project_asked_about("usage:show")
    start, end = (_time(call, name) for name in ("start", "end"))
    by = call.query.get("by", "project")
    if by not in ledger.GROUPINGS:
        raise http.BadRequest(f"by must be {_USAGE['by']}.")
    with call.service.database.reading() as connection:
        span = ledger.span(connection)
        found = ledger.totals(connection, start, min(end, span[1]), by, project_id) if span else []
    since, until = map(schema.optional_time, span or (None, None))
    return schema.Usage(since, until, found)


def _time(call: Call, name: str) -> float:
    try:
        found: schema.Time = msgspec.convert(call.query.get(name), schema.Time)
    except msgspec.ValidationError:
        raise http.BadRequest(f"{name} must be a time {_USAGE['start']}.") from None
    return found.timestamp()


@BLUEPRINT.get("/status")
@endpoint()
def status(call: Call) -> schema.Status:
    """Show waits, holds and fair share across projects."""
    call.require("status:show")
    with call.service.database.reading() as connection:
        return rows.last_cycle(connection).status
