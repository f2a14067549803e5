"""The routes under /v1/shares: what the operator has granted each project."""

from __future__ import annotations

import collections
from typing import Iterable, Mapping

import flask
import sqlalchemy as sa
from werkzeug import exceptions as http

from nvlink_sched.cloud.calls import Calls
from nvlink_sched.files.text import quote
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.queue import job_needs, schema
from nvlink_sched.queue.api.calls import LISTING, Call, endpoint
from nvlink_sched.queue.store import rows
from nvlink_sched.queue.store.records import Grants

BLUEPRINT = flask.Blueprint("shares", __name__)

_WHOSE = {name: LISTING[name] for name in ("all_projects", "project_id")}


@BLUEPRINT.get("/shares")
@endpoint(query=_WHOSE)
def index(call: Call) -> schema.Shares:
    """List the projects that have a weight, a grant or a booking."""
    project_id = call.project_asked_about("share:show")
    fleet = call.service.watcher.recent(call.service.settings.interval_seconds).fleet
    with call.service.database.reading() as connection:
        return schema.Shares(_shares(call, connection, fleet, project_id))


@BLUEPRINT.patch("/shares/<project_id>")
@endpoint()
def change(call: Call, body: schema.ShareChange, project_id: str) -> schema.Share:
    """Change a project's share, from the next decision on. No running job or booking is ended.

    409 means that the guarantees of all projects would add up to more GPUs than there are.
    """
    call.require("share:set", project_id)
    _check_exists(call, "project", project_id)
    for user_id, caps in body.user_caps.items():
        if any(gpus is not None for gpus in caps.values()):
            _check_exists(call, "user", user_id)
    fleet = call.service.watcher.view().fleet
    granted = [
        model for own in (body.booking_allowance, body.guaranteed) for model in own if own[model]
    ]
    capped = [model for own in body.user_caps.values() for model in own if own[model] is not None]
    _check_models(fleet, granted + capped)

    with call.service.database.writing() as connection:
        everyones = rows.grants(connection)
        own = everyones.setdefault(project_id, Grants())
        own.weight = body.weight or own.weight
        own.guaranteed = _merged(own.guaranteed, body.guaranteed, removal=0)
        own.booking_allowance = _merged(own.booking_allowance, body.booking_allowance, removal=0)
        for user_id, caps in body.user_caps.items():
            if merged := _merged(own.user_caps.pop(user_id, {}), caps, removal=None):
                own.user_caps[user_id] = merged
        for model in body.guaranteed.keys() & own.guaranteed.keys():
            _check_guarantees(fleet, model, everyones)
        rows.set_grants(connection, project_id, own)
        return _shares(call, connection, fleet, project_id)[0]


def _check_exists(call: Call, kind: str, key: str) -> None:
    is_an_id = len(key) <= 64 and key.replace("-", "").isalnum()
    if not (is_an_id and Calls(call.service.logins.own).find("identity", f"/{kind}s/{key}")):
        raise http.NotFound(f"There is no {kind} {quote(key)}.")


def _check_models(fleet: Fleet, named: Iterable[str]) -> None:
    models = sorted(set(fleet.demands.models.values()))
    for model in named:
        if model not in models:
            raise http.BadRequest(
                f"The cloud has no GPU model {quote(model)}. It has: {', '.join(models)}."
            )


def _check_guarantees(fleet: Fleet, model: str, everyones: Mapping[str, Grants]) -> None:
    gpus = [gpu for _, gpu in fleet.gpus.values() if gpu.model == model]
    if any(gpu.is_slice for gpu in gpus):
        raise http.BadRequest(f"Only whole GPUs can be guaranteed, and {model} is a slice.")
    known = fleet.snapshot.projects or everyones
    total = sum(own.guaranteed.get(model, 0) for key, own in everyones.items() if key in known)
    if total > len(gpus):
        raise http.Conflict(
            f"The guarantees would add up to {total} {model} GPUs, and the queue has {len(gpus)}. "
            "Lower another project's first."
        )


def _merged(
    old: Mapping[str, int], changes: Mapping[str, int | None], removal: int | None
) -> dict[str, int]:
    return {m: n for m, n in {**old, **changes}.items() if n is not None and n != removal}


def _shares(
    call: Call, connection: sa.Connection, fleet: Fleet, project_id: str | None
) -> list[schema.Share]:
    """:param project_id: None for all."""
    grants, seeded = rows.grants(connection), call.service.settings.shares
    bookings = rows.RESERVATIONS.find(connection, rows.RESERVATION_IS_WANTED)
    in_use: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for (key, resource_class), gpus in fleet.usage.items():
        in_use[key][fleet.demands.models[resource_class]] = gpus

    def share(key: str) -> schema.Share:
        own = grants.get(key, Grants())
        return schema.Share(
            project_id=key,
            weight=own.weight or seeded.get(key, 1.0),
            guaranteed=own.guaranteed,
            in_use=in_use[key],
            booking_allowance=own.booking_allowance,
            booked=job_needs.booked_gpus(fleet, (b for b in bookings if b.project_id == key)),
            user_caps=own.user_caps,
        )

    everyone = {*grants, *seeded, *(each.project_id for each in bookings)}
    return list(map(share, [project_id] if project_id else sorted(everyone)))
