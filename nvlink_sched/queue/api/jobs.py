"""The routes under /v1/jobs."""

from __future__ import annotations

import contextlib
import json
import secrets
import time
import uuid
from typing import Any, Iterator

import flask
import sqlalchemy as sa
from openstack import exceptions as sdk
from openstack.connection import Connection
from werkzeug import exceptions as http

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection as cloud_errors
from nvlink_sched.operations import jobs as launching
from nvlink_sched.queue import schema
from nvlink_sched.queue.api import admission, job_view
from nvlink_sched.queue.api.calls import LISTING, Call, endpoint
from nvlink_sched.queue.logins import BadTrust
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import JobRecord, Phase

BLUEPRINT = flask.Blueprint("jobs", __name__)

_BAD_TRUST = (
    "trust_id must name a trust from you to the queue, with impersonation, on this project."
)


@BLUEPRINT.post("/jobs")
@endpoint(status=201)
def submit(call: Call, body: schema.NewJob) -> schema.Job:
    """Submit a job.

    Make a trust for it first: see /v1/info. The queue deletes the trust when the job is over. A
    second request with the same trust gives the same job. 409 means that it can never fit.
    """
    call.require("job:create")
    call.require(f"job:priority:{body.priority}")
    database, settings = call.service.database, call.service.settings
    with database.reading() as connection:
        _check_room_for_one_more(call, connection)
    with _as_submitter(call, body.trust_id) as cloud:
        create_body = _create_body(cloud, body)
        terms = _terms(cloud, body, create_body)
        gpus = admission.admit_job(call, cloud, create_body, terms)
    limit_s = _within_bounds(call, body.time_limit_s or settings.max_time_limit_seconds)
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
        if earlier := rows.JOBS.find(connection, rows.JOBS.c.trust_id == body.trust_id):
            return job_view.of(earlier[0], rows.last_cycle(connection), settings)
        _check_trust_is_unused(connection, body.trust_id)
        _check_room_for_one_more(call, connection)
        if body.reservation_id:
            _enter_reservation(call, connection, job, body.reservation_id)
        rows.JOBS.add(connection, job, create_body=json.dumps(create_body))
    return job_view.of(job, records.LastCycle(), settings)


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
    )


def _check_trust_is_unused(connection: sa.Connection, trust_id: str) -> None:
    """The queue deletes a job's trust when the job is over, so two jobs cannot share one."""
    row = rows.JOBS.c
    uses_it = (row.trust_id == trust_id) | (row.resume_trust_id == trust_id)
    if rows.JOBS.count(connection, rows.JOB_IS_OPEN, uses_it):
        raise http.BadRequest("That trust is in use. Make a new one.")


def _check_room_for_one_more(call: Call, connection: sa.Connection) -> None:
    most = call.service.settings.max_jobs_per_project
    own = rows.JOBS.c.project_id == call.project_id
    if rows.JOBS.count(connection, own, rows.JOB_IS_LIVE) >= most:
        raise http.Conflict(f"A project has at most {most} jobs at once. Wait, or cancel some.")


@contextlib.contextmanager
def _as_submitter(call: Call, trust_id: str) -> Iterator[Connection]:
    try:
        with call.service.logins.as_tenant(trust_id) as cloud:
            acts_for = (cloud.current_user_id, cloud.current_project_id)
            if acts_for != (call.caller.user_id, call.project_id):
                raise http.BadRequest(_BAD_TRUST)
            yield cloud
    except BadTrust:
        raise http.BadRequest(_BAD_TRUST) from None
    except sdk.ServiceDisabledException:
        raise http.BadRequest(
            "The job names a network or an image, and the cloud has no such service."
        ) from None
    except sdk.ForbiddenException as error:
        raise http.Forbidden(f"With the roles of its trust: {cloud_errors.detail(error)}") from None


def _create_body(cloud: Connection, new: schema.NewJob) -> dict[str, Any]:
    if ":" in (new.availability_zone or ""):
        raise http.BadRequest("The queue chooses the hosts. Give a zone without one.")
    try:
        job = launching.Job(
            name=new.name,
            count=new.count,
            image=new.image,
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
        return launching.request(cloud, job)
    except exceptions.Error as error:
        raise http.BadRequest(str(error)) from None


def _group(cloud: Connection, create_body: dict[str, Any]) -> records.GroupPolicy | None:
    if "os:scheduler_hints" not in create_body:
        return None
    group = cloud.compute.get_server_group(create_body["os:scheduler_hints"]["group"])
    max_per_host = int((group.rules or {}).get("max_server_per_host", 1))
    return records.GroupPolicy(group.id, group.policy, max_per_host)


def _within_bounds(call: Call, limit_s: float) -> float | None:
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


@BLUEPRINT.get("/jobs")
@endpoint(query=LISTING)
def index(call: Call) -> schema.Jobs:
    """List the jobs that are not over."""
    with call.service.database.reading() as connection:
        found, marker = call.page(connection, rows.JOBS, "job", rows.JOB_IS_LIVE)
        last_cycle = rows.last_cycle(connection)
    return schema.Jobs(
        [job_view.of(job, last_cycle, call.service.settings) for job in found], marker
    )


@BLUEPRINT.get("/jobs/<key>")
@endpoint()
def show(call: Call, key: str) -> schema.Job:
    """Show a job. One that waits has a place, a reason and perhaps an estimated start."""
    return _shown(call, key)


def _shown(call: Call, key: str) -> schema.Job:
    with call.service.database.reading() as connection:
        job = call.visible(connection, rows.JOBS, "job", key)
        return job_view.of(job, rows.last_cycle(connection), call.service.settings)


@BLUEPRINT.patch("/jobs/<key>")
@endpoint()
def change(call: Call, body: schema.JobChange, key: str) -> schema.Job:
    """Hold or release a job that waits, or change its class. A held job gets no GPUs."""
    with call.service.database.writing() as connection:
        job = call.visible(connection, rows.JOBS, "job", key)
        call.require("job:change", job.project_id)
        if not (job.phase in records.IN_LINE or job.resume_trust_id) or job.wants_cancel:
            raise http.Conflict("Only a job that waits can be held, released or given a class.")
        rows.JOBS.change(
            connection,
            job.id,
            is_held=job.is_held if body.held is None else body.held,
            given_priority=body.priority or job.given_priority,
        )
    return _shown(call, key)


@BLUEPRINT.post("/jobs/<key>/cancel")
@endpoint(status=202)
def cancel(call: Call, body: schema.Cancellation, key: str) -> schema.Job:
    """Cancel a job. Servers that have run are shelved, unless their deletion is asked for.

    With delete_servers, this also deletes the servers that a job which is over has left behind.
    """
    with call.service.database.writing() as connection:
        job = call.visible(connection, rows.JOBS, "job", key)
        call.require("job:cancel", job.project_id)
        if not job.is_over:
            rows.JOBS.change(connection, job.id, wants_cancel=True)
        elif not (job.wants_cancel or body.delete_servers):
            raise http.Conflict(f"The job has already {job.phase.value}.")
        if body.delete_servers:
            rows.JOBS.change(connection, job.id, wants_deletion=True, is_open=True)
    return _shown(call, key)


@BLUEPRINT.post("/jobs/<key>/resume")
@endpoint(status=202)
def resume(call: Call, body: schema.Resumption, key: str) -> schema.Job:
    """Put a job that is over in the queue again, to go on with the same servers.

    Make a new trust for it first, as for a new job. It waits as a new job does.
    """
    with call.service.database.reading() as connection:
        job = call.visible(connection, rows.JOBS, "job", key)
    call.require("job:resume", job.project_id)
    call.require(f"job:priority:{job.terms.priority}", job.project_id)
    if job.project_id != call.project_id:
        raise http.Forbidden("Log in to the job's project to resume it.")
    if body.trust_id in (job.trust_id, job.resume_trust_id) and not job.is_over:
        return _shown(call, key)
    _check_resumable(job)
    with _as_submitter(call, body.trust_id):
        admission.admit_resumption(call, job)
    longest = call.service.settings.max_time_limit_seconds
    last_s = job.progress.time_limit_s or longest
    limit_s = _within_bounds(call, body.time_limit_s or min(last_s, longest or last_s))

    with call.service.database.writing() as connection:
        _check_resumable(call.visible(connection, rows.JOBS, "job", key))
        _check_trust_is_unused(connection, body.trust_id)
        _check_room_for_one_more(call, connection)
        rows.JOBS.change(
            connection,
            job.id,
            is_open=True,
            resume_trust_id=body.trust_id,
            wants_limit_s=limit_s,
            wants_cancel=False,
            given_priority=None,
        )
    return _shown(call, key)


def _check_resumable(job: JobRecord) -> None:
    if job.wants_cancel and not job.is_over:
        raise http.Conflict("The job is still being cancelled. Try again in a moment.")
    if not job.is_over:
        raise http.Conflict("Only a job that has ended, failed or been cancelled can be resumed.")
    is_deleting = job.wants_deletion or (job.progress.is_deleting and job.progress.cleanups)
    if job.terms.delete_servers or is_deleting:
        raise http.Conflict("The job was told to delete its servers. Submit a new one.")


@BLUEPRINT.post("/jobs/<key>/extend")
@endpoint(status=202)
def extend(call: Call, body: schema.Extension, key: str) -> schema.Job:
    """Ask for more time.

    The next decision answers: pending_time_limit_s is cleared, and either time_limit_s is raised or
    extension_refused says why not.
    """
    with call.service.database.writing() as connection:
        job = call.visible(connection, rows.JOBS, "job", key)
        call.require("job:extend", job.project_id)
        if job.is_over or job.phase is Phase.STOPPING or job.wants_cancel:
            raise http.Conflict("The job is over, or its servers are being stopped.")
        if job.progress.time_limit_s is None:
            raise http.Conflict("The job has no time limit.")
        if job.wants_limit_s is not None or job.resume_trust_id:
            raise http.Conflict(
                "An earlier request for this job is waiting for its answer. Try again."
            )
        limit_s = _within_bounds(call, job.progress.time_limit_s + body.by_s)
        rows.JOBS.change(connection, job.id, wants_limit_s=limit_s)
    return _shown(call, key)
