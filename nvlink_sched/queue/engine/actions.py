"""The calls by which the queue changes a server that exists."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Mapping

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched.cloud import writes
from nvlink_sched.model import times
from nvlink_sched.queue import servers
from nvlink_sched.queue.engine.context import LOG, Context, surviving

NOTICE_KEY = "nvlink_notice"
"""In a server's metadata, where the guest can read it: ``<cause> <UTC time>``."""


def ask(
    context: Context, server_id: str, action: str, body: Any = None, cloud: Connection | None = None
) -> None:
    """Send one of Nova's server actions; by default with the queue's login, which ignores locks."""
    context.check_lease()
    path = f"/servers/{server_id}/action"
    writes.send(cloud or context.logins.own, "compute", "POST", path, {action: body})
    LOG.info("Asked for %s of server %s.", action, server_id)


def notice(cause: str, stop: float) -> str:
    return f"{cause} {times.zulu(stop)}"


def give_notice(context: Context, server_ids: Iterable[str], text: str | None) -> None:
    """Set the notice, or withdraw it with None. A server that refuses metadata is skipped."""
    for server_id in server_ids:
        with surviving(f"The notice of server {server_id} is unchanged"):
            set_notice(context, server_id, text)


def set_notice(context: Context, server_id: str, text: str | None) -> None:
    if text is None:
        delete_metadata(context, server_id, NOTICE_KEY)
    else:
        set_metadata(context, server_id, {NOTICE_KEY: text})


def set_metadata(context: Context, server_id: str, values: Mapping[str, str]) -> None:
    """The server's other items stay."""
    _send_metadata(context, "POST", f"/servers/{server_id}/metadata", {"metadata": values})


def delete_metadata(context: Context, server_id: str, key: str) -> None:
    _send_metadata(context, "DELETE", f"/servers/{server_id}/metadata/{key}")


def _send_metadata(context: Context, method: str, path: str, body: Any = None) -> None:
    context.check_lease()
    with contextlib.suppress(sdk.NotFoundException):
        writes.send(context.logins.own, "compute", method, path, body)


def tidy_images(context: Context, server_id: str, project_id: str, is_deleted: bool) -> None:
    """Delete the images of failed shelves, and give the project the images that the queue owns.

    Call this only while Nova is not shelving the server.
    """
    cloud = context.logins.own
    for image in servers.shelf_images(cloud, server_id, project_id):
        is_the_queues = image["owner"] != project_id
        # Nova deletes a shelved server's image with it, if whoever deletes it can see the image.
        if image["status"] in ("queued", "saving", "killed") or (is_deleted and is_the_queues):
            context.check_lease()
            with contextlib.suppress(sdk.NotFoundException):
                writes.send(cloud, "image", "DELETE", f"/images/{image['id']}")
        elif is_the_queues:
            change_image(context, image["id"], owner=project_id)


def give_images(context: Context, server_id: str, project_id: str) -> None:
    """Give the project the image of a shelve that the queue's login has just sent.

    An unshelve fails if its caller cannot see the image.
    """
    for image in servers.shelf_images(context.logins.own, server_id, project_id):
        if image["owner"] != project_id:
            change_image(context, image["id"], owner=project_id)


def change_image(context: Context, image_id: str, **fields: object) -> None:
    context.check_lease()
    changes = [{"op": "replace", "path": f"/{name}", "value": new} for name, new in fields.items()]
    writes.send(context.logins.own, "image", "PATCH", f"/images/{image_id}", changes)
