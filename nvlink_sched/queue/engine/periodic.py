"""What the deciding copy does now and then, beside its cycles."""

from __future__ import annotations

import time
from typing import Sequence

import sqlalchemy as sa
from openstack import exceptions as sdk

from nvlink_sched.cloud import history
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.queue import schema, servers
from nvlink_sched.queue.engine import actions, job_controller
from nvlink_sched.queue.engine.context import LOG, Context, surviving
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import JobRecord, ReservationRecord
from nvlink_sched.queue.watcher import View


def delete_orphaned_trusts(context: Context, suspects: set[str]) -> set[str]:
    """Delete the trusts of clients that died before they had submitted their job.

    :param suspects: what the last call returned. A trust goes when two calls find it without a job.
    """
    cloud, queue_id = context.logins.own, context.database.queue_id()
    trustee = cloud.current_user_id
    listed = Calls(cloud).get("identity", "/OS-TRUST/trusts", trustee_user_id=trustee)["trusts"]
    with context.database.reading() as connection:
        query = sa.select(rows.JOBS.c.trust_id, rows.JOBS.c.resume_trust_id)
        open_jobs = connection.execute(query.where(rows.JOB_IS_OPEN))
        in_use = {trust_id for job in open_jobs for trust_id in job}
    # The same user may be the trustee of another region's queue.
    orphans = {each["id"] for each in listed if each.get(schema.TRUST_MARK) == queue_id} - in_use
    for trust_id in orphans & suspects:
        LOG.info("Deleting trust %s, which no job has.", trust_id)
        job_controller.delete_trust(context, trust_id)
    return orphans - suspects


def cancel_work_of_deleted_projects(
    context: Context,
    view: View,
    jobs: Sequence[JobRecord],
    reservations: Sequence[ReservationRecord],
) -> None:
    """Cancel a deleted project's jobs and reservations, which would otherwise keep their GPUs."""
    listed, calls = view.snapshot.projects, Calls(context.logins.own)
    live_jobs = [job for job in jobs if job.phase not in records.OVER]
    owners = {job.project_id for job in live_jobs} | {each.project_id for each in reservations}
    if not listed:
        return
    for project_id in owners.difference(listed):
        if calls.find("identity", f"/projects/{project_id}") is not None:
            continue
        LOG.info("Project %s is deleted, so its jobs and reservations are cancelled.", project_id)
        with context.writing() as connection:
            for job in (each for each in live_jobs if each.project_id == project_id):
                job.wants_cancel = rows.JOBS.change(connection, job.id, wants_cancel=True)
            for booking in (each for each in reservations if each.project_id == project_id):
                booking.wants_cancel = True
                rows.RESERVATIONS.change(connection, booking.id, wants_cancel=True)


def shelve_long_stopped(context: Context, view: View, jobs: Sequence[JobRecord]) -> None:
    """Shelve long-stopped servers. Any change, even a failed shelve, restarts a server's clock."""
    after_s: float = context.settings.shelve_stopped_after_seconds
    if not after_s:
        return
    holding = {gpu.consumer for _, gpu in view.fleet.gpus.values()}
    holding -= {server for job in jobs for server in job.all_servers}
    old = [
        each.id
        for each in view.snapshot.servers
        if each.status == "SHUTOFF"
        and each.id in holding
        and history.time_of(each.updated_at).timestamp() < time.time() - after_s
    ]
    for server in servers.read(context.logins.own, old).values():
        if server.status == "SHUTOFF" and may_shelve(server):
            with surviving(f"Server {server.id} stays on its host"):
                shelve(context, server)


def may_shelve(server: servers.ServerStatus) -> bool:
    """For a server without a job."""
    return server.is_reachable and not (server.task or server.locked or server.flavor.ephemeral_gib)


def shelve(context: Context, server: servers.ServerStatus) -> None:
    actions.tidy_images(context, server.id, server.project_id, is_deleted=False)
    try:
        actions.ask(context, server.id, "shelve")
    except sdk.HttpException as error:
        # Where Glance refuses the image, Nova leaves the server too busy for its owner to start.
        after = servers.read(context.logins.own, [server.id]).get(server.id)
        if after and after.task == "shelving" and error.status_code != 409:
            actions.ask(context, server.id, "os-resetState", {"state": "error"})
            actions.ask(context, server.id, "os-stop")
        raise
    actions.give_images(context, server.id, server.project_id)
