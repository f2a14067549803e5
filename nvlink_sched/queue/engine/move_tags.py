"""Tell the scheduler which servers may be moved onto reserved GPUs: see ``holds.keys_for_move``."""

from __future__ import annotations

import contextlib
import math
from typing import Iterable, Sequence
from urllib import parse

from openstack import exceptions as sdk

from nvlink_sched.cloud import writes
from nvlink_sched.model import holds
from nvlink_sched.queue.engine.context import Context, surviving
from nvlink_sched.queue.engine.snapshot import QueueSnapshot
from nvlink_sched.queue.store.records import JobRecord, Phase, ReservationRecord

_TAKES_TAGS = ("ACTIVE", "SHUTOFF", "PAUSED", "SUSPENDED")


def write(
    context: Context,
    queue: QueueSnapshot,
    jobs: Iterable[JobRecord],
    live: Sequence[ReservationRecord],
) -> None:
    """Such a tag is removed from any other server, so a tenant gains nothing by setting one."""
    wanted: dict[str, set[str]] = {}
    for job in jobs if live else ():
        if job.phase is Phase.RUNNING:
            ends = queue.ends(job, job.progress.running_since)
            known = math.ceil(ends) if math.isfinite(ends) else None
            tags = holds.move_tags(known, job.terms.reservation_id)
            wanted.update(dict.fromkeys(job.progress.servers, tags))
        # A server that is evacuated after its job has stopped is shelved where it lands.
        wanted.update(dict.fromkeys(job.progress.cleanups, holds.move_tags(0, None)))

    for server in queue.view.snapshot.servers:
        has, wants = holds.move_tags_among(server.tags), wanted.get(server.id, set())
        if has != wants and server.status in _TAKES_TAGS:
            with surviving(f"The tags of server {server.id} are unchanged"):
                context.check_lease()
                for tag in has - wants:
                    _send(context, "DELETE", server.id, tag)
                for tag in wants - has:
                    _send(context, "PUT", server.id, tag)


def _send(context: Context, method: str, server_id: str, tag: str) -> None:
    path = f"/servers/{server_id}/tags/{parse.quote(tag, safe='')}"
    # The server may have been deleted or shelved since it was read.
    with contextlib.suppress(sdk.NotFoundException, sdk.ConflictException):
        writes.send(context.logins.own, "compute", method, path)
