"""The routes under /v1/reservations."""

from __future__ import annotations

import collections
import time
import uuid
from typing import Any, Mapping

import flask
from werkzeug import exceptions as http

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.queue import job_needs, schema
from nvlink_sched.queue.api import admission
from nvlink_sched.queue.api.calls import LISTING, Call, endpoint
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import Booking, ReservationRecord

BLUEPRINT = flask.Blueprint("reservations", __name__)

_CLOCKS_DIFFER_S = 300


@BLUEPRINT.post("/reservations")
@endpoint(status=202)
def create(call: Call, body: schema.NewReservation) -> schema.Reservation:
    """Ask for a booking. It is pending for two decisions, and then booked or refused.

    A project's bookings add up against its booking allowance, and against its quota.
    """
    call.require("reservation:create")
    settings, now = call.service.settings, time.time()
    start, end = body.start.timestamp(), body.end.timestamp()
    _check_period(settings, start - now, end - max(start, now))
    with call.service.logins.as_caller(call.token) as cloud:
        flavors = admission.flavors(cloud, [body.flavor])
    ask = records.Ask(flavors, body.count, body.availability_zone, body.segment_size)
    ask, _ = admission.admit(call, ask, caps={})
    booking = ReservationRecord(
        id=str(uuid.uuid4()),
        name=body.name,
        project_id=call.project_id,
        user_id=call.caller.user_id or "",
        submitted_at=now,
        starts_at=start,
        ends_at=end,
        ask=ask,
    )
    fleet = call.service.watcher.view(admission.RECENT_S).fleet
    quota = job_needs.quota(call.service.logins.own, fleet, call.project_id)
    with call.service.database.writing() as connection:
        row, most = rows.RESERVATIONS.c, settings.max_reservations_per_project
        others = rows.RESERVATIONS.find(
            connection, row.project_id == call.project_id, rows.RESERVATION_IS_WANTED
        )
        if len(others) >= most:
            raise http.Conflict(f"A project has at most {most} reservations. Delete one.")
        if not call.may("reservation:unlimited"):
            grants = rows.grants(connection).get(call.project_id, records.Grants())
            _check_allowance(fleet, booking, others, grants.booking_allowance)
        _check_quota(fleet, [booking, *others], quota.limits)
        rows.RESERVATIONS.add(connection, booking)
    return _view(booking)


def _check_allowance(
    fleet: Fleet,
    new: ReservationRecord,
    others: list[ReservationRecord],
    allowance: Mapping[str, int],
) -> None:
    """Reservations add up whatever their times, since each holds its GPUs as soon as it is made."""
    booked = job_needs.booked_gpus(fleet, others)
    for model, wanted in job_needs.booked_gpus(fleet, [new]).items():
        if model not in allowance:
            raise http.Forbidden(
                f"Your project has no allowance to book {model} GPUs. Submit a job instead, or "
                "ask your administrator for one ('nvlink-sched share set')."
            )
        if booked[model] + wanted > allowance[model]:
            raise http.Conflict(
                f"Your project may book {allowance[model]} {model} GPUs in all. It has booked "
                f"{booked[model]}, and this takes {wanted}."
            )


def _check_quota(
    fleet: Fleet, bookings: list[ReservationRecord], limits: Mapping[str, int]
) -> None:
    total: collections.Counter[str] = collections.Counter()
    for each in bookings:
        flavor = each.ask.flavors[0]
        total.update(job_needs.quota_cost(job_needs.job_need(fleet, each.ask, flavor), flavor))
    if excess := admission.excess(fleet, total, limits):
        raise http.Conflict(f"With this one, your project's reservations take {excess}.")


def _check_period(settings: Any, lead_s: float, length_s: float) -> None:
    shortest = settings.start_seconds + settings.stop_seconds
    longest, furthest = settings.max_reservation_seconds, settings.max_reservation_lead_seconds
    if not -_CLOCKS_DIFFER_S <= lead_s <= furthest:
        raise http.BadRequest(f"A reservation starts from now to {furthest / 86400:g} days ahead.")
    if not shortest < length_s <= longest:
        raise http.BadRequest(
            f"A reservation lasts more than {shortest:g} s, and at most {longest / 3600:g} hours."
        )


@BLUEPRINT.get("/reservations")
@endpoint(query=LISTING)
def index(call: Call) -> schema.Reservations:
    """List the reservations that are not over."""
    with call.service.database.reading() as connection:
        found, marker = call.page(
            connection, rows.RESERVATIONS, "reservation", rows.RESERVATION_IS_LIVE
        )
    return schema.Reservations(list(map(_view, found)), marker)


@BLUEPRINT.get("/reservations/<key>")
@endpoint()
def show(call: Call, key: str) -> schema.Reservation:
    """Show a reservation."""
    return _shown(call, key)


def _shown(call: Call, key: str) -> schema.Reservation:
    with call.service.database.reading() as connection:
        return _view(call.visible(connection, rows.RESERVATIONS, "reservation", key))


@BLUEPRINT.delete("/reservations/<key>")
@endpoint(status=202)
def delete(call: Call, key: str) -> schema.Reservation:
    """Cancel a reservation. Its waiting jobs fail, and its running jobs keep their time."""
    with call.service.database.writing() as connection:
        booking = call.visible(connection, rows.RESERVATIONS, "reservation", key)
        call.require("reservation:delete", booking.project_id)
        rows.RESERVATIONS.change(connection, booking.id, wants_cancel=True)
    return _shown(call, key)


def _view(booking: ReservationRecord) -> schema.Reservation:
    state: schema.ReservationState = booking.phase.value
    if booking.phase in records.LIVE_BOOKINGS and booking.wants_cancel:
        state = "cancelled"
    elif booking.phase is Booking.BOOKED and booking.starts_at <= time.time():
        state = "active"
    return schema.Reservation(
        id=booking.id,
        name=booking.name,
        project_id=booking.project_id,
        state=state,
        flavor=booking.ask.flavors[0].name,
        count=booking.ask.count,
        start=schema.time_of(booking.starts_at),
        end=schema.time_of(booking.ends_at),
        message=booking.message,
    )
