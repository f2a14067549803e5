"""Turn the shelved server of a sweep's finished job into an image.

A shelved server counts in its project's quota, so a sweep would stall on the jobs that it has done.
Nova deletes a shelved server's image with the server, unless the image is protected.
"""

from __future__ import annotations

import contextlib

from openstack import exceptions as sdk

from nvlink_sched.cloud import writes
from nvlink_sched.operations import jobs
from nvlink_sched.queue import servers
from nvlink_sched.queue.engine import actions
from nvlink_sched.queue.engine.context import LOG, Context
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import Cleanup, JobRecord


def replace_server(context: Context, job: JobRecord, server_id: str, record: Cleanup) -> bool:
    """Protect the server's image and delete the server, if that is wanted and loses nothing."""
    cloud = context.logins.own
    is_finished = job.array_id and job.phase in records.OVER and job.progress.exit_code is not None
    images = servers.shelf_images(cloud, server_id, job.project_id) if is_finished else []
    server = servers.read(cloud, [server_id]).get(server_id) if images else None
    is_on_the_shelf = (
        server and server.status == servers.SHELVED and not (server.task or server.locked)
    )
    if not (is_on_the_shelf and [each["status"] for each in images] == ["active"]):
        if record.kept_image:
            actions.change_image(context, record.kept_image, protected=False)
            record.kept_image = None
        return False
    record.kept_image = images[0]["id"]
    context.save(job)
    actions.change_image(context, images[0]["id"], protected=True)
    with context.as_owner(job) as owner, contextlib.suppress(sdk.NotFoundException):
        jobs.delete(owner, server_id)
    LOG.info("Deleted server %s, whose disk is image %s.", server_id, record.kept_image)
    return True


def finish(context: Context, job: JobRecord, image_id: str) -> None:
    """Once the server has gone."""
    with contextlib.suppress(sdk.NotFoundException):
        actions.change_image(context, image_id, protected=False, name=f"{job.name}-disk")
        job.progress.kept_images = sorted({*job.progress.kept_images, image_id})


def delete(context: Context, job: JobRecord) -> None:
    """For a cancel that deletes the job's servers. An image that its owner protects stays."""
    progress, left = job.progress, []
    for image_id in progress.kept_images:
        context.check_lease()
        try:
            with contextlib.suppress(sdk.NotFoundException):
                writes.send(context.logins.own, "image", "DELETE", f"/images/{image_id}")
        except (sdk.ForbiddenException, sdk.ConflictException):
            left.append(image_id)
    progress.kept_images, progress.is_deleting = left, not left
    progress.fate = "Its images are protected or in use." if left else "Its disks are deleted."
    context.save(job)
