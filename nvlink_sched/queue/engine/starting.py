"""Start all of a job's servers together.

Each step is written down before it is taken, and each can be taken again by a copy that knows only
what is written. The one call that must not be repeated is a create. Its servers carry a tag that
is new for each attempt, so a copy that does not know how the call went looks for them.
"""

from __future__ import annotations

import contextlib
from typing import Collection, Iterator

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.model import refusals, specs
from nvlink_sched.operations import jobs
from nvlink_sched.queue import lifecycle, servers
from nvlink_sched.queue.engine import actions, cleanup, membership
from nvlink_sched.queue.engine.context import LOG, Context
from nvlink_sched.queue.lifecycle import Transition
from nvlink_sched.queue.logins import BadTrust
from nvlink_sched.queue.servers import ServerStatus
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import JobRecord, Phase, Setback, StartAttempt


class _StartFailed(Exception):
    def __init__(self, setback: Setback, message: str) -> None:
        self.transition = Transition(Phase.UNDOING, message, setback)


def begin(context: Context, job: JobRecord, attempt: StartAttempt) -> None:
    """Give a job its attempt, unless it has been cancelled or held since it was read."""
    progress, before = job.progress, job.phase
    attempt.tag = None if progress.servers else jobs.new_tag()
    attempt.has_preempted, progress.has_preempted = progress.has_preempted, False
    progress.attempt, job.phase = attempt, Phase.ASKING
    progress.message = progress.fate = ""
    progress.ranked_limit_s = progress.time_limit_s
    progress.watched_until = attempt.began + context.settings.lost_seconds
    if context.save(job, rows.JOBS.c.wants_cancel.is_(False), rows.JOBS.c.is_held.is_(False)):
        LOG.info("Job %s starts on %s.", job.id, ", ".join(attempt.devices))
    else:
        job.phase, progress.attempt = before, None


def ask(
    context: Context, job: JobRecord, unheld_hosts: Collection[str] | None, now: float
) -> Transition | None:
    """The step of the phase ``asking``.

    :param unheld_hosts: the ids of the hosts whose holds could not be written; None if the cycle
        wrote no holds.
    """
    progress, attempt = job.progress, job.progress.attempt
    assert attempt is not None
    unheld = set(attempt.devices).intersection(unheld_hosts or ())
    if not attempt.sent and (unheld or unheld_hosts is None):
        progress.avoid = sorted(unheld.union(progress.avoid))
        return None
    try:
        if attempt.tag is None:
            _unshelve(context, job, attempt, now)
        elif job.terms.own_servers:
            pass  # Its owner creates them, and ``membership`` finds them.
        elif not _create(context, job, attempt, now):
            return None
    except _StartFailed as failure:
        return failure.transition
    progress.size = len(progress.servers)
    return Transition(Phase.BUILDING)


@contextlib.contextmanager
def _as_tenant(context: Context, job: JobRecord) -> Iterator[Connection]:
    """Connect as the job's owner, and turn a definite refusal into ``_StartFailed``.

    Any other error leaves it unknown whether Nova did as asked.
    """
    assert job.trust_id is not None
    try:
        # A sweep's jobs share a trust, which the decision to start them has just tried.
        with context.logins.as_tenant(job.trust_id, may_reuse=bool(job.array_id)) as cloud:
            yield cloud
    except BadTrust:
        raise _StartFailed(Setback.LOGIN, "The queue could not act for its owner.") from None
    except jobs.OverQuota as error:
        raise _StartFailed(Setback.QUOTA, str(error)) from None
    except sdk.HttpException as error:
        status = connection.status(error) or 503
        if status in (401, 408, 429) or status > 500:
            raise
        # A conflict is about a server that its owner has changed since it was read.
        setback = {500: Setback.CLOUD, 409: Setback.BUILD}.get(status, Setback.INVALID)
        raise _StartFailed(setback, f"Nova refused: {connection.detail(error)}") from None


def _create(context: Context, job: JobRecord, attempt: StartAttempt, now: float) -> bool:
    """Send the job's create calls, and return whether each has made its servers."""
    assert attempt.tag is not None
    with context.database.reading() as database:
        body = dict(rows.create_body(database, job.id))
    hints = {**body.get("os:scheduler_hints", {}), specs.HOLD_HINT: job.terms.hint}
    body["os:scheduler_hints"] = hints
    calls = jobs.creates(body, attempt.flavor_id, [attempt.tag], job.terms.ask.segment_size)

    while attempt.answered < len(calls):
        made = None
        if attempt.sent == attempt.answered:
            with _as_tenant(context, job) as cloud:
                attempt.sent, attempt.sent_at = attempt.sent + 1, now
                context.save(job)
                made = jobs.send(cloud, "/servers", calls[attempt.answered])
        if made and job.terms.ask.count == 1:
            job.progress.servers = sorted({*job.progress.servers, made["server"]["id"]})
        else:
            # Nova's answer names only one of a create's servers.
            _adopt_tagged(context, job, attempt.tag)
        wanted = sum(each["server"]["max_count"] for each in calls[: attempt.sent])
        if not made and len(job.progress.servers) < wanted:
            return False
        attempt.answered = attempt.sent
    return True


def _adopt_tagged(context: Context, job: JobRecord, tag: str) -> None:
    found = (each["id"] for each in membership.tagged(context, job, tag))
    job.progress.servers = sorted({*job.progress.servers, *found})


def _unshelve(context: Context, job: JobRecord, attempt: StartAttempt, now: float) -> None:
    """Unshelve the job's servers. Unlike a create, this is safe to repeat."""
    left = job.progress.servers[attempt.sent :]
    found = servers.read(context.logins.own, left)
    with _as_tenant(context, job) as cloud:
        for server in map(found.get, left):
            if server and server.status == servers.SHELVED and not server.task:
                context.check_lease()
                # The queue shelved the server in spite of its lock, and so unshelves it too.
                login = context.logins.own if server.locked else cloud
                jobs.send(login, f"/servers/{server.id}/action", {"unshelve": None})
            attempt.sent, attempt.sent_at = attempt.sent + 1, now
            context.save(job)


def watch(
    context: Context, job: JobRecord, snapshot: Snapshot | None, now: float
) -> Transition | None:
    """The step of the phase ``building``.

    What the owner does to a server that has come up is no failure of the start. The job runs, and
    is then judged as any running job is.
    """
    progress, attempt = job.progress, job.progress.attempt
    assert attempt is not None
    if snapshot and _are_all_building(snapshot, progress.servers):
        return None
    found = servers.read(context.logins.own, progress.servers)
    try:
        for server in found.values():
            _check(server, job, attempt, snapshot)
    except _StartFailed as failure:
        return failure.transition
    if any(map(_is_coming, found.values())):
        return None
    if job.awaits_its_owners_servers:
        cleanup.forget(job, set(progress.servers) - set(found))
        is_late = now >= lifecycle.claim_ends(job, context.settings)
        if len(found) < (1 if is_late else job.terms.ask.count):
            return None
    noticed = (each.id for each in found.values() if actions.NOTICE_KEY in each.metadata)
    actions.give_notice(context, noticed, None)
    cleanup.forget(job, set(progress.servers) - set(found))
    return Transition(Phase.RUNNING)


def _are_all_building(snapshot: Snapshot, server_ids: Collection[str]) -> bool:
    """If so, reading each server would tell nothing new."""

    def is_building(server_id: str) -> bool:
        server = snapshot.server_by_id.get(server_id)
        if server is None or server.status != "BUILD":
            return False
        return not server.host or server.host in snapshot.hosts_up

    return bool(server_ids) and all(map(is_building, server_ids))


def _is_coming(server: ServerStatus) -> bool:
    # The fault comes a moment after the status. If it never comes, the start times out.
    is_failing = server.status == "ERROR" and not (server.launched_at and server.host)
    is_unshelving = server.status == servers.SHELVED and bool(server.task)
    return server.status in ("BUILD", "UNKNOWN") or is_unshelving or is_failing


def _check(
    server: ServerStatus, job: JobRecord, attempt: StartAttempt, snapshot: Snapshot | None
) -> None:
    """Raise ``_StartFailed`` if the server will not come up."""
    if not _is_coming(server):
        if attempt.tag is None and server.status == servers.SHELVED:
            # Nova leaves no fault on a server whose unshelve found no host.
            why = f"Nova found no host on which to unshelve {server.name}."
            raise _StartFailed(_why_refused(job, attempt, snapshot), why)
    elif server.is_host_down:
        raise _StartFailed(Setback.RACE, f"The host of {server.name} went down.")
    elif server.status == "ERROR" and server.fault:
        error = jobs.fault({"name": server.name, "fault": server.fault})
        if not isinstance(error, exceptions.DoesNotFit):
            raise _StartFailed(Setback.BUILD, str(error))
        if refusals.is_passing(str(error)):
            raise _StartFailed(Setback.CLOUD, str(error))
        raise _StartFailed(_why_refused(job, attempt, snapshot), str(error))


def _why_refused(job: JobRecord, attempt: StartAttempt, snapshot: Snapshot | None) -> Setback:
    """Tell a refusal from a race: a launch that began before the holds may have taken the GPUs."""
    if snapshot is None:
        return Setback.CLOUD
    planned = {each for ids in attempt.devices.values() for each in ids}
    hosts = [host for host in snapshot.hosts if host.id in attempt.devices]
    were_free = len(hosts) == len(attempt.devices) and all(
        host.inventory.device_state(gpu.id) in ("free", "held")
        or (host.state == "up" and gpu.consumer in job.all_servers)
        for host in hosts
        for gpu in host.gpus
        if gpu.id in planned
    )
    return Setback.REFUSED if were_free else Setback.RACE


def note_success(context: Context, job: JobRecord, now: float) -> None:
    """On entering the phase ``running``."""
    progress = job.progress
    assert progress.attempt is not None
    progress.flavor_id, progress.running_since = progress.attempt.flavor_id, now
    if job.awaits_its_owners_servers:
        # An owner who is slow to create them must not push the job past its promised end.
        progress.running_since = min(now, progress.attempt.began + context.settings.start_seconds)
    progress.needs_new_servers = False
    progress.attempt = progress.failed_attempt = progress.last_setback = None
    progress.setbacks, progress.avoid = 0, []
    job.started_at = job.started_at or now


def note_failure(context: Context, job: JobRecord, setback: Setback | None, now: float) -> None:
    """On entering the phase ``undoing``. A cancellation is no setback."""
    progress, attempt = job.progress, job.progress.attempt
    assert attempt is not None
    attempt.setback = progress.last_setback = setback
    if attempt.tag:
        progress.flavor_id = attempt.flavor_id
        if attempt.sent > attempt.answered:
            progress.lost_tags.append(attempt.tag)
    if setback is None:
        return

    if setback in (*records.REFUSALS, Setback.BUILD, Setback.QUOTA):
        progress.failed_attempt = attempt
        # A refusal for quota that has cost nobody anything is only a longer wait.
        has_started_some = bool(progress.servers) if attempt.tag else bool(attempt.sent)
        if setback is not Setback.QUOTA or attempt.has_preempted or has_started_some:
            progress.failed_tries += 1
    if setback is Setback.REFUSED:
        progress.avoid = sorted({*progress.avoid, *attempt.devices})
    progress.setbacks += 1
    if setback is not Setback.RACE:
        progress.paused_until = now + lifecycle.retry_pause_s(progress.setbacks, context.settings)
