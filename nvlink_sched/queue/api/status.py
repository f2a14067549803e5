"""The read-only routes /v1/info, /v1/usage, /v1/activity, /v1/holders and /v1/status."""

from __future__ import annotations

import time
from typing import Mapping, get_args

import flask
import msgspec
from werkzeug import exceptions as http

from nvlink_sched.fleet.queue_state import QueueState
from nvlink_sched.queue import holders, schema, trusts
from nvlink_sched.queue.api.calls import LISTING, Call, endpoint
from nvlink_sched.queue.store import activity, ledger, records, rows

BLUEPRINT = flask.Blueprint("figures", __name__)

_STALLED_S = 900
_USAGE = {
    "start": "in RFC 3339, such as 2026-03-01T00:00:00Z",
    "end": "not included",
    "by": "project, user or server",
    **{name: LISTING[name] for name in ("all_projects", "project_id")},
}


@BLUEPRINT.get("/info")
@endpoint(query={"standing": "true looks for the caller's standing trust"})
def info(call: Call) -> schema.Info:
    """Tell how to make a trust for a job, and what the caller may ask for."""
    call.require("job:create")
    service = call.service
    trustee = service.logins.own.current_user_id or ""
    found = schema.Info(service.database.queue_id(), trustee, service.settings.trust_roles)
    found.priorities = [p for p in get_args(schema.Priority) if call.may(f"job:priority:{p}")]
    if not call.may("reservation:create"):
        found.bookable_models = []
    elif not call.may("reservation:unlimited"):
        with service.database.reading() as connection:
            grants = rows.grants(connection).get(call.project_id, records.Grants())
        found.bookable_models = sorted(grants.booking_allowance)
    if call.flag("standing"):
        user_id = call.caller.user_id or ""
        own = trusts.standing(service.logins.own, found.queue_id, user_id, call.project_id)
        found.standing_trust_id = min(own, default=None)
    return found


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
        keys = ledger.GROUPINGS[by]
        states = activity.of_period(connection, keys, start, end, project_id)
    for row in found:
        _divide(row, states.get(tuple(getattr(row, key) for key in keys), {}))
    since, until = map(schema.optional_time, span or (None, None))
    return schema.Usage(since, until, found)


def _divide(row: schema.Use, hours: Mapping[str, float]) -> None:
    """Whatever the ledger has beyond the GPUs' known states is unknown."""
    left = row.gpu_hours
    for state in ("stopped", "active", "idle"):
        part = min(left, hours.get(state, 0))
        setattr(row, f"{state}_gpu_hours", part)
        left = round(left - part, 4)
    row.unknown_gpu_hours = left


def _time(call: Call, name: str) -> float:
    try:
        found: schema.Time = msgspec.convert(call.query.get(name), schema.Time)
    except msgspec.ValidationError:
        raise http.BadRequest(f"{name} must be a time {_USAGE['start']}.") from None
    return found.timestamp()


@BLUEPRINT.get("/activity")
@endpoint()
def gpu_activity(call: Call) -> schema.Activity:
    """Show what guests report of their GPUs, across projects."""
    call.require("activity:show")
    with call.service.database.reading() as connection:
        return schema.Activity(
            servers=activity.reports(connection),
            hours=activity.of_present_servers(connection),
            errors=activity.errors(connection),
        )


@BLUEPRINT.get("/activity/errors")
@endpoint()
def gpu_errors(call: Call) -> schema.Activity:
    """Show only the errors, which costs far less."""
    call.require("activity:show")
    with call.service.database.reading() as connection:
        return schema.Activity(servers=[], hours=[], errors=activity.errors(connection))


@BLUEPRINT.get("/holders")
@endpoint()
def gpu_holders(call: Call) -> QueueState:
    """Name the jobs and reservations that have or hold GPUs, across projects."""
    call.require("status:show")
    with call.service.database.reading() as connection:
        last = rows.last_cycle(connection).status
        jobs = rows.JOBS.find(connection, rows.JOB_IS_OPEN)
        reservations = rows.RESERVATIONS.find(connection, rows.RESERVATION_IS_LIVE)
    is_deciding = last.decided_at and last.decided_at.timestamp() > time.time() - _STALLED_S
    return QueueState(
        health="deciding" if is_deciding else "stalled",
        jobs=holders.jobs(jobs, last.kept_hosts, call.service.settings),
        bookings=holders.bookings(reservations),
    )


@BLUEPRINT.get("/status")
@endpoint()
def status(call: Call) -> schema.Status:
    """Show waits, holds and fair share across projects."""
    call.require("status:show")
    with call.service.database.reading() as connection:
        return rows.last_cycle(connection).status
