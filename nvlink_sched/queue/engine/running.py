"""Watch a running job's servers, and give them notice before the job is stopped."""

from __future__ import annotations

from typing import Any, Mapping

import msgspec

from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.queue import servers
from nvlink_sched.queue.engine import actions, cleanup, ranks
from nvlink_sched.queue.engine.context import Context, CycleFacts, surviving
from nvlink_sched.queue.lifecycle import Transition
from nvlink_sched.queue.policy import maintenance
from nvlink_sched.queue.servers import ServerStatus
from nvlink_sched.queue.store.records import JobRecord, Phase

_AT_REST_AND_OFF = ("SHUTOFF", "SHELVED", servers.SHELVED)


def step(context: Context, job: JobRecord, facts: CycleFacts, now: float) -> Transition | None:
    """The time limit holds even while the fleet or the job's servers cannot be read."""
    progress, snapshot, ending = job.progress, facts.snapshot, None
    before = msgspec.to_builtins(progress)
    if snapshot:
        with surviving(f"The servers of job {job.id} were not looked at"):
            ending = _watch(context, job, snapshot, now)
            if ending is None and job.terms.command is not None:
                ending = ranks.step(context, job, snapshot, facts.readings, now)
    if ending is None:
        _keep_notice(context, job, facts.idle_for, now)
    if msgspec.to_builtins(progress) != before:
        context.save(job)
    return ending


def _watch(context: Context, job: JobRecord, snapshot: Snapshot, now: float) -> Transition | None:
    progress = job.progress
    progress.size = progress.size or len(progress.servers)
    hosts = {host.id: host for each in progress.servers for host, _ in snapshot.held(each)}
    starts = (window.start for host in hosts.values() for window in host.inventory.windows)
    progress.maintenance_at = min(starts, default=None)
    doubted = [each for each in progress.servers if not _is_active(snapshot, each)]
    found = servers.read(context.logins.own, doubted)
    cleanup.forget(job, set(doubted) - set(found))
    has_active = len(found) < len(progress.servers)

    if not has_active and all(s.status == servers.SHELVED and not s.task for s in found.values()):
        progress.broken_since = progress.preempted_for = None
        return Transition(Phase.STOPPING, "Its servers were deleted, or shelved by their owner.")
    is_off = not has_active and all(
        each.status in _AT_REST_AND_OFF and not each.task for each in found.values()
    )
    progress.off_since = (progress.off_since or now) if is_off else None
    trouble = _trouble(job, found, snapshot)
    progress.broken_since = (progress.broken_since or now) if trouble else None
    progress.message = trouble
    return None


def _is_active(snapshot: Snapshot, server_id: str) -> bool:
    server = snapshot.server_by_id.get(server_id)
    return server is not None and server.status == "ACTIVE" and server.host in snapshot.hosts_up


def _trouble(job: JobRecord, found: Mapping[str, ServerStatus], snapshot: Snapshot) -> str:
    """Why the job cannot do its work as it is, for its owner; empty if it can."""
    for server in found.values():
        if server.status == "ERROR":
            return f"Server {server.name} is in ERROR."
        # Where no host is heard from, it is the control plane that has failed and not the guests.
        if server.is_host_down and snapshot.hosts_up:
            return f"The host of server {server.name} is down."
    missing = job.progress.size - len(job.progress.servers)
    return f"Deleted: {missing} of its {job.progress.size} servers." if missing > 0 else ""


def _has_been_idle_too_long(job: JobRecord, idle_for: Mapping[str, float], settings: Any) -> bool:
    """Every server must say so. One that reports nothing is not idle."""
    limit_s = min(filter(None, (job.terms.idle_limit_s, settings.idle_limit_seconds)), default=None)
    idle_s = min((idle_for.get(each, 0) for each in job.progress.servers), default=0)
    return limit_s is not None and idle_s >= limit_s


def _keep_notice(
    context: Context, job: JobRecord, idle_for: Mapping[str, float], now: float
) -> None:
    """Give notice once a stop is near, and withdraw it if the stop is called off."""
    progress, settings = job.progress, context.settings
    stops = {"time-limit": job.deadline(progress.running_since, settings.stop_seconds)}
    if progress.broken_since is not None:
        stops["failed"] = progress.broken_since + settings.failure_grace_seconds
    near = {
        cause: at
        for cause, at in stops.items()
        if at is not None and at - settings.notice_seconds <= now
    }
    if progress.preempted_for and not near:
        near = {"maintenance" if progress.preempted_for == maintenance.OWNER else "preempted": now}
    if not near and _has_been_idle_too_long(job, idle_for, settings):
        near = {"idle": now}

    cause = progress.notice_cause = min(near, key=near.__getitem__, default="")
    if near and progress.notice_for is None:
        # A queue that was down at the time for the notice still gives all of it.
        length = min(settings.notice_seconds, progress.time_limit_s or settings.notice_seconds)
        progress.notice_for = max(now + length, near[cause])
        actions.give_notice(context, progress.servers, actions.notice(cause, progress.notice_for))
    elif not near and progress.notice_for is not None:
        actions.give_notice(context, progress.servers, None)
        progress.notice_for = None
