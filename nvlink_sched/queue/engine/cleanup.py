"""Take a job's servers off their GPUs: stop each, and then shelve or delete it.

With ``kept_disks``, this is the only code that stops or deletes a job's server. Each step goes by
what Nova shows now, so it copes with whatever the owner, a host or Glance has done meanwhile.

A server is deleted only if it has never run, or if its job said so. Nothing else here destroys a
disk: a server that cannot be shelved without a loss stays stopped on its host.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Iterable

import msgspec
from openstack import exceptions as sdk

from nvlink_sched.model import specs
from nvlink_sched.operations import jobs
from nvlink_sched.queue import lifecycle, run_metadata, servers
from nvlink_sched.queue.engine import actions, kept_disks
from nvlink_sched.queue.engine.context import LOG, Context, report, surviving
from nvlink_sched.queue.servers import LockHolder, ServerStatus
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import Cleanup, JobRecord, Problem

_LOCK_REASON = "The queue is taking back the GPUs of this server's job."

_TOWARDS_OFF = {
    "ACTIVE": "os-stop",
    "ERROR": "os-stop",
    "PAUSED": "unpause",
    "RESCUE": "unrescue",
    "VERIFY_RESIZE": "confirmResize",
}
"""The next action, by status. A rescue is undone first, or shelving would save the rescue disk."""

_UPLOADS = ("shelving_image_pending_upload", "shelving_image_uploading")
_OWN_TASKS = ("powering-off", "shelving", *_UPLOADS, "shelving_offloading", "deleting")
_RESETTABLE_TASKS = (
    *("image_snapshot", "image_snapshot_pending", "image_pending_upload", "image_uploading"),
    *("image_backup", "powering-off", "powering-on", "pausing", "unpausing", "suspending"),
    *("resuming", "updating_password", "rebooting", "reboot_pending", "reboot_started"),
    *("rebooting_hard", "reboot_pending_hard", "reboot_started_hard", "shelving", *_UPLOADS),
)
"""The tasks that leave the disk in place. Resetting a move or an offload could lose the disk."""
_RESETTABLE_STATES = ("active", "stopped", "paused", "suspended", "error")


def begin(job: JobRecord, server_ids: Iterable[str], now: float) -> None:
    """Add a cleanup for each of these servers that has none. The caller saves the job."""
    for server_id in server_ids:
        cleanup = Cleanup(since=now, preempted_for=job.progress.preempted_for)
        job.progress.cleanups.setdefault(server_id, cleanup)


def are_all_stopped(job: JobRecord) -> bool:
    """Whether each guest is off, or out of reach on a dead host."""
    cleanups = job.progress.cleanups.values()
    return all(each.is_off or each.problem is Problem.HOST_DOWN for each in cleanups)


def step(context: Context, job: JobRecord, now: float, slow_work_until: float) -> None:
    """One step for each server. A failure with one of them does not hold up the others.

    :param slow_work_until: after this time, servers are only stopped.
    """
    progress = job.progress
    if not progress.cleanups:
        return
    before = msgspec.to_builtins(progress)
    found = servers.read(context.logins.own, progress.cleanups)
    for server_id, record in list(progress.cleanups.items()):
        may_retry = now >= record.next_try and time.time() < slow_work_until
        cleanup = _ServerCleanup(context, job, server_id, record, now=now, may_retry=may_retry)
        try:
            is_done = cleanup.step(found.get(server_id))
        except Exception as error:
            report(f"The cleanup of server {server_id} will be tried again", error)
            cleanup.note_error(error)
            continue
        if is_done:
            del progress.cleanups[server_id]
            if server_id not in found:
                forget(job, [server_id])
    if not progress.cleanups:
        progress.fate = _fate(job)
    if msgspec.to_builtins(progress) != before:
        context.save(job)


def forget(job: JobRecord, server_ids: Iterable[str]) -> None:
    """Remove these servers from the job. The caller saves the job."""
    progress, gone = job.progress, set(server_ids)
    progress.servers = [each for each in progress.servers if each not in gone]
    progress.leftovers = [each for each in progress.leftovers if each not in gone]


def _fate(job: JobRecord) -> str:
    if job.progress.kept_images and not job.all_servers:
        return "Its disks are kept as images, and its servers are deleted."
    if not job.all_servers:
        return "" if job.progress.released or not job.started_at else "Its servers are deleted."
    if job.deletes_servers:
        return "Its servers that are locked are shelved, and not deleted."
    return "Its servers are shelved." if job.started_at else "Its servers that ran are shelved."


class _ServerCleanup:
    def __init__(
        self,
        context: Context,
        job: JobRecord,
        server_id: str,
        record: Cleanup,
        now: float,
        may_retry: bool,
    ) -> None:
        self._context, self._job, self._id = context, job, server_id
        self._record, self._now, self._settings = record, now, context.settings
        self._may_retry = may_retry
        """Only shelving and deleting back off. A guest that runs is stopped at once."""

    @property
    def _is_overdue(self) -> bool:
        return bool(self._now > self._record.since + self._settings.stop_seconds)

    def note_error(self, error: Exception) -> None:
        # A conflict means that somebody else changed the server since it was read.
        is_race = isinstance(error, sdk.ConflictException) and not self._record.is_shelving
        if is_race and self._is_overdue:
            self._record.problem = self._record.problem or Problem.STUCK
        elif not is_race and self._may_retry:
            self._note_failure(Problem.FAILING)

    def _note_failure(self, problem: Problem) -> None:
        record = self._record
        record.failures, self._may_retry = record.failures + 1, False
        record.problem, record.is_shelving = problem, False
        record.next_try = self._now + lifecycle.retry_pause_s(record.failures, self._settings)

    def step(self, server: ServerStatus | None) -> bool:
        """Take the next step, and return whether the cleanup is over."""
        record = self._record
        record.is_off = server is None or server.is_off
        if server is None:
            if record.kept_image:
                kept_disks.finish(self._context, self._job, record.kept_image)
            return not record.asked_at or self._tidy_images(is_deleted=True)
        if not server.is_reachable:
            record.problem = Problem.HOST_DOWN
            if server.status != "UNKNOWN" and self._is_to_be_deleted(server):
                self._delete(server)
            return False
        if record.problem is Problem.HOST_DOWN:
            record.problem, record.since = None, self._now

        if server.is_off_its_host and not self._is_to_be_deleted(server):
            return self._finish(server)
        if self._was_unshelved_since(server) and not self._job.deletes_servers:
            self._unlock(server)
            return True
        if self._is_taken_back_by_its_owner(server):
            self._unlock(server)
            forget(self._job, [server.id])
            self._job.progress.released.append(server.id)
            return True
        self._lock_if_in_use(server)
        is_late = self._now > max(record.since, record.next_try) + 3 * self._settings.stop_seconds
        if is_late and self._is_to_be_deleted(server):
            self._delete(server)  # A clean shutdown has had its time.
        elif idle := self._when_idle(server):
            self._advance(idle)
        if is_late and not record.is_shelving:
            record.problem = record.problem or Problem.STUCK
        return False

    def _finish(self, server: ServerStatus) -> bool:
        """Give the owner the image before unlocking: an unshelve without it ruins the server."""
        if not (server.is_volume_backed or self._tidy_images(is_deleted=False)):
            return False
        self._unlock(server)
        return not kept_disks.replace_server(self._context, self._job, server.id, self._record)

    def _was_unshelved_since(self, server: ServerStatus) -> bool:
        """Whether the server was shelved and unshelved between two reads.

        ``membership`` judges such a server from here on.
        """
        is_back = server.task in ("unshelving", "spawning")
        is_back = is_back or server.launched_at != self._record.launched_at
        return self._record.is_shelving and is_back and self._job.phase not in records.STOPPING

    def _is_taken_back_by_its_owner(self, server: ServerStatus) -> bool:
        """Starting a server that could not be shelved is the only way to reach its data."""
        return (
            self._record.problem is Problem.UNSHELVABLE
            and self._job.phase in records.OVER
            and not (server.is_off or self._job.deletes_servers)
            and not specs.is_queue_only(server.flavor.extra_specs)
        )

    def _when_idle(self, server: ServerStatus) -> ServerStatus | None:
        """The server, if Nova will take an action on it now. A server that stays busy is reset."""
        record, settings = self._record, self._settings
        if server.status == "BUILD" or (server.status == "ERROR" and not server.launched_at):
            return self._when_unlaunched(server)
        if not server.task or server.is_off_its_host:
            return server
        patience_s = settings.upload_seconds if server.task in _UPLOADS else settings.stop_seconds
        if self._now <= max(record.since, record.asked_at) + patience_s:
            return None
        if server.task not in _RESETTABLE_TASKS or server.vm_state not in _RESETTABLE_STATES:
            record.problem = Problem.STUCK
            return None
        # No lock keeps an owner from taking snapshots. The status ERROR does, and allows a stop.
        # A shelve needs another status, and so has to follow the reset at once.
        status = "ACTIVE" if server.is_off else "ERROR"
        actions.ask(self._context, server.id, "os-resetState", {"state": status.lower()})
        return dataclasses.replace(server, status=status, task=None)

    def _when_unlaunched(self, server: ServerStatus) -> ServerStatus | None:
        """Nova neither stops nor shelves a server that has not been active yet."""
        may_become_active = server.status == "BUILD" and not self._is_overdue
        if self._is_to_be_deleted(server) and (self._job.deletes_servers or not may_become_active):
            self._delete(server)
        elif self._is_overdue:
            self._record.problem = Problem.STUCK
        return None

    def _advance(self, server: ServerStatus) -> None:
        if self._record.is_shelving and server.status not in ("SHELVED", servers.SHELVED):
            LOG.warning("Server %s is not shelved, though Nova was asked to.", server.id)
            self._note_failure(Problem.FAILING)
            with surviving(f"The empty image of server {server.id} stays until the next try"):
                actions.tidy_images(self._context, server.id, server.project_id, is_deleted=False)

        is_to_be_deleted = self._is_to_be_deleted(server)
        was_reset = server.status == "ACTIVE" and server.is_off
        may_shelve = self._may_retry and not self._would_lose_a_disk(server)
        if is_to_be_deleted and (server.is_off or server.status not in ("ACTIVE", "ERROR")):
            self._delete(server)
        elif server.status in _TOWARDS_OFF and not (was_reset and may_shelve):
            self._ask(server, _TOWARDS_OFF[server.status])
        elif self._would_lose_a_disk(server):
            self._record.problem = Problem.UNSHELVABLE
            self._unlock(server)
            self._withdraw_metadata(server)
        elif server.status == "SHELVED":
            self._offload(server)
        elif self._may_retry:
            self._shelve(server)
        elif not self._record.was_kept_in_use:
            self._unlock(server)

    def _would_lose_a_disk(self, server: ServerStatus) -> bool:
        """Shelving saves only the root disk."""
        terms = self._job.terms
        return bool(server.flavor.ephemeral_gib) and not terms.discard_ephemeral

    def _shelve(self, server: ServerStatus) -> None:
        # A shelved server's metadata cannot be changed, and its guest would read these again.
        self._withdraw_metadata(server)
        if not server.is_volume_backed:
            actions.tidy_images(self._context, server.id, server.project_id, is_deleted=False)
        record = self._record
        # The owner may have caused the last failure: by their roles or image quota, or by deleting
        # the image. So on a retry the queue makes the image, and owns it until it is complete.
        is_retry = record.failures > 0
        if is_retry:
            self._lock(server)
        record.is_shelving, record.asked_at, asked_before = True, self._now, record.asked_at
        record.launched_at = server.launched_at
        self._context.save(self._job)
        try:
            with self._context.as_owner(self._job) as owner:
                is_locked = server.locked or record.has_queue_lock
                cloud = self._context.logins.own if is_locked else owner
                actions.ask(self._context, server.id, "shelve", cloud=cloud)
        except (sdk.BadRequestException, sdk.ForbiddenException, sdk.ConflictException) as error:
            report(f"Nova did not shelve server {server.id}", error)
            after = servers.read(self._context.logins.own, [server.id]).get(server.id)
            # The owner was quicker with another action, or Nova does not shelve such a server, or
            # Glance refused the image. In the last case Nova leaves the task "shelving".
            if after is None or not after.is_off or after.task not in (None, "shelving"):
                record.is_shelving, record.asked_at = False, asked_before
            elif after.task is None and record.failures:
                self._note_failure(Problem.UNSHELVABLE)
            else:
                self._note_failure(Problem.FAILING)
            return
        if cloud is self._context.logins.own and not (is_retry or server.is_volume_backed):
            with surviving(f"The image of server {server.id} is not yet its project's"):
                actions.give_images(self._context, server.id, server.project_id)

    def _offload(self, server: ServerStatus) -> None:
        """Where ``shelved_offload_time`` is not 0, a shelved server keeps its GPUs and its disk."""
        if not self._may_retry:
            return
        if servers.has_saved_disk(self._context.logins.own, server):
            self._ask(server, "shelveOffload")
        else:
            self._note_failure(Problem.UNSHELVABLE)

    def _is_to_be_deleted(self, server: ServerStatus) -> bool:
        if not (self._job.deletes_servers or server.has_never_run):
            return False
        holder = servers.lock_holder(self._context.logins.own, server)
        if holder is LockHolder.QUEUE:
            holder = LockHolder.OWNER if self._record.had_owner_lock else None
        # An owner's lock saves a server from deletion, unless that would let it keep its GPUs.
        cannot_be_shelved = (
            self._would_lose_a_disk(server) or self._record.problem is Problem.UNSHELVABLE
        )
        is_in_the_way = cannot_be_shelved and not server.is_off_its_host
        return holder is None or (holder is LockHolder.OWNER and is_in_the_way)

    def _delete(self, server: ServerStatus) -> None:
        if not self._may_retry or server.task == "deleting":
            return
        # Much may have happened while the job's other servers were handled.
        fresh = servers.read(self._context.logins.own, [server.id]).get(server.id)
        if fresh is None or not self._is_to_be_deleted(fresh):
            return
        if fresh.locked:
            self._ask(fresh, "unlock")
        self._context.check_lease()
        with self._context.as_owner(self._job) as cloud, contextlib.suppress(sdk.NotFoundException):
            jobs.delete(cloud, server.id)
        LOG.info("Deleted server %s.", server.id)

    def _lock_if_in_use(self, server: ServerStatus) -> None:
        """An owner could start, rescue or resize a server each time that it comes to rest."""
        is_in_use = not server.is_off or server.task or server.status == "VERIFY_RESIZE"
        if self._is_overdue and is_in_use and server.host and server.task not in _OWN_TASKS:
            self._record.was_kept_in_use = True
            self._lock(server)

    def _lock(self, server: ServerStatus) -> None:
        holder = servers.lock_holder(self._context.logins.own, server)
        if holder in (None, LockHolder.OWNER):
            self._record.has_queue_lock = True
            self._record.had_owner_lock = holder is LockHolder.OWNER
            self._context.save(self._job)
            actions.ask(self._context, server.id, "lock", {"locked_reason": _LOCK_REASON})

    def _unlock(self, server: ServerStatus) -> None:
        """Undo ``_lock``."""
        record = self._record
        if not record.has_queue_lock:
            return
        if servers.lock_holder(self._context.logins.own, server) is LockHolder.QUEUE:
            actions.ask(self._context, server.id, "unlock")
        if record.had_owner_lock:
            with self._context.as_owner(self._job) as cloud:
                actions.ask(self._context, server.id, "lock", cloud=cloud)
        record.has_queue_lock = False

    def _withdraw_metadata(self, server: ServerStatus) -> None:
        for key in {actions.NOTICE_KEY, run_metadata.RUN_KEY}.intersection(server.metadata):
            actions.delete_metadata(self._context, server.id, key)

    def _tidy_images(self, is_deleted: bool) -> bool:
        """Tidy the server's images unless the cleanup is backing off. Returns whether it did."""
        if self._may_retry:
            actions.tidy_images(self._context, self._id, self._job.project_id, is_deleted)
        return self._may_retry

    def _ask(self, server: ServerStatus, action: str) -> None:
        actions.ask(self._context, server.id, action)
        self._record.asked_at = self._now
