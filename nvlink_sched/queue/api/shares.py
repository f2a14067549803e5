"""The routes under /v1/shares: what the operator has granted each project."""

from __future__ import annotations

import flask
import sqlalchemy as sa
from werkzeug import exceptions as http

from nvlink_sched.cloud.calls import Calls
from nvlink_sched.files.text import quote
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.queue import job_needs, schema
from nvlink_sched.queue.api import admission
from nvlink_sched.queue.api.calls import LISTING, Call, endpoint
from nvlink_sched.queue.store import rows

BLUEPRINT = flask.Blueprint("shares", __name__)

_WHOSE = {name: LISTING[name] for name in ("all_projects", "project_id")}


@BLUEPRINT.get("/shares")
@endpoint(query=_WHOSE)
def index(call: Call) -> schema.Shares:
    """List the projects that have a booking allowance or a booking."""
    project_id = call.project_asked_about("share:show")
    fleet = call.service.watcher.view(admission.RECENT_S).fleet
    with call.service.database.reading() as connection:
        return schema.Shares(_shares(connection, fleet, project_id))


@BLUEPRINT.patch("/shares/<project_id>")
@endpoint()
def change(call: Call, body: schema.ShareChange, project_id: str) -> schema.Share:
    """Set a project's booking allowance. 0 takes it away. Bookings that exist stay."""
    call.require("share:set", project_id)
    is_an_id = len(project_id) <= 64 and project_id.replace("-", "").isalnum()
    path = f"/projects/{project_id}"
    if not (is_an_id and Calls(call.service.logins.own).find("identity", path)):
        raise http.NotFound(f"There is no project {quote(project_id)}.")
    fleet = call.service.watcher.view().fleet
    models = sorted(set(fleet.demands.models.values()))
    for model, gpus in body.booking_allowance.items():
        if gpus and model not in models:
            raise http.BadRequest(
                f"The cloud has no GPU model {quote(model)}. It has: {', '.join(models)}."
            )
    with call.service.database.writing() as connection:
        for model, gpus in body.booking_allowance.items():
            rows.set_booking_allowance(connection, project_id, model, gpus)
        return _shares(connection, fleet, project_id)[0]


def _shares(connection: sa.Connection, fleet: Fleet, project_id: str | None) -> list[schema.Share]:
    """:param project_id: None for all."""
    allowances = rows.booking_allowances(connection)
    bookings = rows.RESERVATIONS.find(connection, rows.RESERVATION_IS_WANTED)
    everyone = {*allowances, *(each.project_id for each in bookings)}
    return [
        schema.Share(
            project_id=key,
            booking_allowance=allowances.get(key, {}),
            booked=job_needs.booked_gpus(fleet, (b for b in bookings if b.project_id == key)),
        )
        for key in ([project_id] if project_id else sorted(everyone))
    ]
