"""The routes that show and change jobs."""

from __future__ import annotations

from typing import Any

import flask
from werkzeug import exceptions as http

from nvlink_sched.queue import schema, trusts
from nvlink_sched.queue.api import admission, job_view, submission, work
from nvlink_sched.queue.api.calls import LISTING, Call, endpoint
from nvlink_sched.queue.store import activity, logs, records, rows
from nvlink_sched.queue.store.records import JobRecord, Phase

BLUEPRINT = flask.Blueprint("jobs", __name__)


@BLUEPRINT.get("/jobs")
@endpoint(query=LISTING)
def index(call: Call) -> schema.Jobs:
    """List the jobs that are not over. name also takes the name or id of a sweep."""
    with call.service.database.reading() as connection:
        found, marker = call.page(connection, rows.JOBS, "job", rows.JOB_IS_LIVE, _is_named)
        last_cycle = rows.last_cycle(connection)
    return schema.Jobs(
        [job_view.of(job, last_cycle, call.service.settings) for job in found], marker
    )


def _is_named(name: str) -> Any:
    row = rows.JOBS.c
    return (row.name == name) | (row.array_name == name) | (row.array_id == name)


@BLUEPRINT.get("/jobs/<key>")
@endpoint()
def show(call: Call, key: str) -> schema.Job:
    """Show a job. One that waits has a place, a reason and perhaps an estimated start."""
    return _shown(call, key)


def _shown(call: Call, key: str) -> schema.Job:
    with call.service.database.reading() as connection:
        job = call.visible(connection, rows.JOBS, "job", key)
        shown = job_view.of(job, rows.last_cycle(connection), call.service.settings)
        shown.gpu_hours = activity.of_job(connection, job.id)
        if job.phase is Phase.RUNNING:
            known = {each.server_id: each for each in activity.reports(connection, shown.servers)}
            shown.activity = [
                known.get(each) or schema.ServerActivity(each, job.project_id, [], None)
                for each in shown.ranks or shown.servers
            ]
    return shown


@BLUEPRINT.get("/jobs/<key>/logs")
@endpoint(query={"rank": "from 0 (default: 0)", "since": "the last answer's next (default: 0)"})
def log(call: Call, key: str) -> schema.Log:
    """Give the output of one rank's command, of which the queue keeps the last 64 KiB."""
    rank, since = call.number("rank"), call.number("since")
    with call.service.database.reading() as connection:
        job = call.visible(connection, rows.JOBS, "job", key)
        call.require("job:logs", job.project_id)
        if job.terms.command is None:
            raise http.BadRequest("The job has no command. See 'openstack console log show'.")
        if rank >= job.terms.ask.count:
            raise http.BadRequest(f"The job's ranks are 0 to {job.terms.ask.count - 1}.")
        return logs.read(connection, job.id, rank, since)


@BLUEPRINT.get("/jobs/<key>/activity")
@endpoint()
def hourly_activity(call: Call, key: str) -> schema.JobActivity:
    """Show what a job's GPUs did, hour by hour."""
    with call.service.database.reading() as connection:
        job = call.visible(connection, rows.JOBS, "job", key)
        return schema.JobActivity(activity.of_job_by_hour(connection, job.id))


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
    is_repeated = body.trust_id in (job.trust_id, job.resume_trust_id) and not job.is_over
    if is_repeated and not trusts.is_standing(call.service.logins.own, body.trust_id):
        return _shown(call, key)
    _check_resumable(job)
    with submission.as_submitter(call, body.trust_id):
        admission.admit_resumption(call, job)
    longest = call.service.settings.max_time_limit_seconds
    last_s = job.progress.time_limit_s or longest
    limit_s = submission.within_bounds(call, body.time_limit_s or min(last_s, longest or last_s))
    if job.terms.command is not None:
        work.check_time_limit(limit_s, call.service.settings)
    is_standing = trusts.is_standing(call.service.logins.own, body.trust_id)

    with call.service.database.writing() as connection:
        _check_resumable(call.visible(connection, rows.JOBS, "job", key))
        if not is_standing:
            submission.check_trust_is_unused(connection, body.trust_id)
        submission.check_room(call, connection)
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
    if job.progress.kept_images:
        raise http.Conflict("Its disks have become images. Submit a new job with such an image.")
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
        limit_s = submission.within_bounds(call, job.progress.time_limit_s + body.by_s)
        rows.JOBS.change(connection, job.id, wants_limit_s=limit_s)
    return _shown(call, key)
