"""The route that takes a new job, or all the jobs of a sweep."""

from __future__ import annotations

import contextlib
import json
import secrets
import time
import uuid
from typing import Any, Iterator, Sequence

import flask
import msgspec
import sqlalchemy as sa
from openstack import exceptions as sdk
from openstack.connection import Connection
from werkzeug import exceptions as http

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection as cloud_errors
from nvlink_sched.files.text import quote
from nvlink_sched.operations import jobs as launching
from nvlink_sched.queue import schema, sweeps, trusts
from nvlink_sched.queue.api import admission, job_view, work
from nvlink_sched.queue.api.calls import Call, endpoint
from nvlink_sched.queue.logins import BadTrust
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import JobRecord

BLUEPRINT = flask.Blueprint("submission", __name__)

_BAD_TRUST = (
    "trust_id must name a trust from you to the queue, with impersonation, on this project."
)


@BLUEPRINT.post("/jobs")
@endpoint(status=201)
def submit(call: Call, body: schema.NewJob) -> schema.Job:
    """Submit a job.

    Make a trust for it first: see /v1/info. The queue deletes the trust when the job is over. A
    second request with the same trust gives the same job, unless the trust is a standing one. For
    a sweep, the answer is its first job. 409 means that it can never fit.
    """
    call.require("job:create")
    call.require(f"job:priority:{body.priority}")
    database, settings = call.service.database, call.service.settings
    limit_s = within_bounds(call, body.time_limit_s or settings.max_time_limit_seconds)
    work.check(body, limit_s, settings)
    with _as_bad_request():
        sweep = sweeps.parse(body.array, settings.max_jobs_per_project) if body.array else None
    with database.reading() as connection:
        check_room(call, connection)
        _check_after(call, connection, body.after)
    with as_submitter(call, body.trust_id) as cloud:
        create_body = {} if body.own_servers else _create_body(cloud, body)
        terms = _terms(cloud, body, create_body)
        gpus = admission.admit_job(call, cloud, create_body, terms)
    is_standing = trusts.is_standing(call.service.logins.own, body.trust_id)
    job = JobRecord(
        id=str(uuid.uuid4()),
        name=body.name,
        project_id=call.project_id,
        user_id=call.caller.user_id or "",
        trust_id=body.trust_id,
        submitted_at=time.time(),
        gpus=gpus,
        terms=terms,
        progress=records.Progress(time_limit_s=limit_s),
    )

    with database.writing() as connection:
        if not is_standing:
            if earlier := rows.JOBS.find(connection, rows.JOBS.c.trust_id == body.trust_id):
                return job_view.of(earlier[0], rows.last_cycle(connection), settings)
            check_trust_is_unused(connection, body.trust_id)
        if body.reservation_id:
            _enter_reservation(call, connection, job, body.reservation_id)
        new = _members(job, sweep) if sweep else [job]
        check_room(call, connection, len(new))
        for each in new:
            named = {**create_body, "server": {**create_body.get("server", {}), "name": each.name}}
            rows.JOBS.add(connection, each, create_body=json.dumps(named))
    return job_view.of(new[0], records.LastCycle(), settings)


def _members(job: JobRecord, sweep: sweeps.Sweep) -> list[JobRecord]:
    """The sweep takes the job's id and name. Its jobs are in the order of their indices."""
    return [
        msgspec.structs.replace(
            job,
            id=str(uuid.uuid4()),
            name=f"{job.name}_{index}",
            submitted_at=job.submitted_at + number * 1e-5,
            terms=msgspec.structs.replace(job.terms, array_index=index, array_limit=sweep.limit),
            array_id=job.id,
            array_name=job.name,
        )
        for number, index in enumerate(sweep.indices)
    ]


def _check_after(call: Call, connection: sa.Connection, keys: Sequence[str]) -> None:
    is_own = rows.JOBS.c.project_id == call.project_id
    for key in keys:
        found = rows.JOBS.find(connection, rows.job_or_sweep(key), is_own)
        if not found:
            raise http.BadRequest(f"This project has no job or sweep with the id {quote(key)}.")
        if failed := [job.name for job in found if job.is_over and not job.has_succeeded]:
            raise http.Conflict(f"Job {failed[0]} has not succeeded, so nothing can follow it.")


def _terms(cloud: Connection, new: schema.NewJob, create_body: dict[str, Any]) -> records.Terms:
    ask = records.Ask(
        flavors=admission.flavors(cloud, new.flavors),
        count=new.count,
        zone=new.availability_zone,
        segment_size=new.segment_size,
        volume_backed=bool(new.volume_gib),
        group=_group(cloud, create_body),
    )
    return records.Terms(
        ask=ask,
        hint=secrets.token_hex(16),
        priority=new.priority,
        preemptible=new.preemptible,
        delete_servers=new.delete_servers,
        discard_ephemeral=new.discard_ephemeral,
        start_timeout_s=new.start_timeout_s,
        max_wait_s=new.max_wait_s,
        command=(command := work.command_of(new)) and command[:255],
        max_restarts=new.restarts,
        idle_limit_s=new.idle_limit_s,
        after=new.after,
        own_servers=new.own_servers,
    )


def check_trust_is_unused(connection: sa.Connection, trust_id: str) -> None:
    """The queue may be about to delete a trust that is not a standing one."""
    if rows.JOBS.count(connection, rows.uses_trust(trust_id)):
        raise http.BadRequest("That trust is in use. Make a new one.")


def check_room(call: Call, connection: sa.Connection, more: int = 1) -> None:
    most = call.service.settings.max_jobs_per_project
    own = rows.JOBS.c.project_id == call.project_id
    if rows.JOBS.count(connection, own, rows.JOB_IS_LIVE) + more > most:
        raise http.Conflict(f"A project has at most {most} jobs at once. Wait, or cancel some.")


@contextlib.contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except exceptions.Error as error:
        raise http.BadRequest(str(error)) from None


@contextlib.contextmanager
def as_submitter(call: Call, trust_id: str) -> Iterator[Connection]:
    try:
        with call.service.logins.as_tenant(trust_id) as cloud:
            acts_for = (cloud.current_user_id, cloud.current_project_id)
            if acts_for != (call.caller.user_id, call.project_id):
                raise http.BadRequest(_BAD_TRUST)
            # An application credential may have fewer roles than its user has put in the trust.
            auth: Any = cloud.session.auth
            if lacking := set(auth.get_access(cloud.session).role_names) - set(call.caller.roles):
                raise http.Forbidden(
                    f"The trust has the role {min(lacking)}, and this login does not."
                )
            yield cloud
    except BadTrust:
        raise http.BadRequest(_BAD_TRUST) from None
    except sdk.ServiceDisabledException:
        raise http.BadRequest(
            "The job names a network, an image or a volume, and the cloud has no such service."
        ) from None
    except sdk.ForbiddenException as error:
        raise http.Forbidden(f"With the roles of its trust: {cloud_errors.detail(error)}") from None


def _create_body(cloud: Connection, new: schema.NewJob) -> dict[str, Any]:
    if ":" in (new.availability_zone or ""):
        raise http.BadRequest("The queue chooses the hosts. Give a zone without one.")
    with _as_bad_request():
        job = launching.Job(
            name=new.name,
            count=new.count,
            image=new.image or "",
            networks=None if new.networks is None else tuple(new.networks),
            key_name=new.key_name,
            security_groups=tuple(new.security_groups),
            server_group=new.server_group,
            zone=new.availability_zone,
            user_data=new.user_data,
            config_drive=new.config_drive,
            metadata=new.metadata,
            volume_gib=new.volume_gib,
            segment_size=new.segment_size,
        )
        body = launching.request(cloud, job)
        work.add_to(body["server"], cloud, new)
        return body


def _group(cloud: Connection, create_body: dict[str, Any]) -> records.GroupPolicy | None:
    if "os:scheduler_hints" not in create_body:
        return None
    group = cloud.compute.get_server_group(create_body["os:scheduler_hints"]["group"])
    max_per_host = int((group.rules or {}).get("max_server_per_host", 1))
    return records.GroupPolicy(group.id, group.policy, max_per_host)


def within_bounds(call: Call, limit_s: float) -> float | None:
    longest = call.service.settings.max_time_limit_seconds or schema.LONGEST_S
    if limit_s > longest:
        raise http.BadRequest(f"A time limit is at most {longest:.0f} s here.")
    return limit_s or None


def _enter_reservation(call: Call, connection: sa.Connection, job: JobRecord, key: str) -> None:
    booking = call.visible(connection, rows.RESERVATIONS, "reservation", key)
    ask, (flavor,) = job.terms.ask, booking.ask.flavors
    if booking.project_id != job.project_id or booking.phase is not records.Booking.BOOKED:
        raise http.Conflict(
            "That reservation is not booked for this project. See 'reservation list'."
        )
    is_within = ask.count <= booking.ask.count and ask.zone in (None, booking.ask.zone)
    if not is_within or flavor.id not in (each.id for each in ask.flavors):
        where = f" in zone {booking.ask.zone}" if booking.ask.zone else ", in no stated zone"
        raise http.Conflict(f"That reservation is for {booking.ask.count} x {flavor.name}{where}.")
    ask.flavors, job.terms.reservation_id = [flavor], booking.id
    job.terms.not_before, job.terms.not_after = booking.starts_at, booking.ends_at
