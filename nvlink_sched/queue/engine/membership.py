"""Keep a job's list of servers true, whatever its owner creates, deletes or unshelves."""

from __future__ import annotations

from typing import Any, Collection

from nvlink_sched.cloud import history
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.model import specs, versions
from nvlink_sched.operations import jobs
from nvlink_sched.queue import servers
from nvlink_sched.queue.engine import cleanup
from nvlink_sched.queue.engine.context import LOG, Context
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import JobRecord, Phase

_CLOCKS_DIFFER_S = 300


def tagged(context: Context, job: JobRecord, tag: str) -> list[Any]:
    """The job's user's servers with a tag. Anyone can tag their own, so no others count."""
    found = jobs.tagged(context.logins.own, tag, all_tenants=1, project_id=job.project_id)
    return [s for s in found if (s["tenant_id"], s["user_id"]) == (job.project_id, job.user_id)]


def adopt_latecomers(context: Context, job: JobRecord, snapshot: Snapshot, now: float) -> None:
    """Clean up servers that a create has made after its start was given up."""
    progress = job.progress
    for tag in progress.lost_tags:
        known = {*job.all_servers, *progress.released}
        if any(tag in each.tags and each.id not in known for each in snapshot.servers):
            late = [each["id"] for each in tagged(context, job, tag) if each["id"] not in known]
            progress.leftovers += late
            cleanup.begin(job, late, now)
            context.save(job)


def adopt_servers_on_its_hold(
    context: Context, job: JobRecord, snapshot: Snapshot, of_any_job: Collection[str], now: float
) -> None:
    """A server made on a job's hold belongs to that job, whoever sent the create.

    The hold's key is secret until Nova shows the owner a server's scheduler hints. So a Nova that
    is too old to show hints to the queue has no such servers.
    """
    progress = job.progress
    if not progress.watched_until:
        return
    if job.phase in records.STARTING or job.starting_key in snapshot.hold_keys:
        progress.watched_until = now + context.settings.lost_seconds
    elif now > progress.watched_until:
        progress.watched_until = 0

    known = {*job.all_servers, *progress.released}
    own_tag = progress.attempt.tag if progress.attempt else None
    shows_hints = versions.at_least(snapshot.compute_version, servers.HINTS_VERSION)
    adopted = [
        each.id
        for each in snapshot.servers
        if shows_hints
        and each.project_id == job.project_id
        and each.flavor.aliases
        # An owner's create that found no GPUs must not fail the job.
        and (snapshot.held(each.id) or not job.terms.own_servers)
        and not (each.id in known or each.id in of_any_job or own_tag in each.tags)
        and history.time_of(each.created_at).timestamp() > job.submitted_at - _CLOCKS_DIFFER_S
        and job.terms.hint in context.hold_hints(each.id)
    ]
    for server_id in adopted:
        LOG.info("Server %s was made on the hold of job %s, and is now its.", server_id, job.id)
    if job.phase in (Phase.BUILDING, Phase.RUNNING):
        progress.servers += adopted
    else:
        progress.leftovers += adopted
        cleanup.begin(job, adopted, now)
    context.save(job)


def review_shelved(context: Context, job: JobRecord, snapshot: Snapshot | None, now: float) -> None:
    """Let go of the job's shelved servers that their owner has deleted or unshelved.

    :param snapshot: saves reading each server that it shows as shelved.
    """
    progress, listed = job.progress, snapshot.server_by_id if snapshot else {}
    resting = job.all_servers if job.phase in (*records.IN_LINE, *records.OVER) else ()
    doubted = [
        each
        for each in dict.fromkeys([*resting, *progress.leftovers])
        if each not in progress.cleanups
        and (each not in listed or listed[each].status != servers.SHELVED)
    ]
    if not doubted:
        return
    found = servers.read(context.logins.own, doubted)
    cleanup.forget(job, set(doubted) - set(found))
    # An unshelve that has no host yet may still be refused, and the server then stays the job's.
    for server in (each for each in found.values() if each.host and each.status != servers.SHELVED):
        if specs.is_queue_only(server.flavor.extra_specs):
            cleanup.begin(job, [server.id], now)
        else:
            cleanup.forget(job, [server.id])
            progress.released.append(server.id)
    context.save(job)
