"""Take one job one step through the table of ``queue.lifecycle``."""

from __future__ import annotations

import contextlib
from typing import Any

import msgspec
from openstack import exceptions as sdk

from nvlink_sched.cloud import writes
from nvlink_sched.queue import lifecycle, trusts
from nvlink_sched.queue.engine import cleanup, kept_disks, membership, ranks, running, starting
from nvlink_sched.queue.engine.context import LOG, Context, CycleFacts, surviving
from nvlink_sched.queue.lifecycle import LIFE, Transition
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import JobRecord, Outcome, Phase, Problem, Progress

_NO_SERVERS_LEFT = "Its servers were deleted, or unshelved by their owner."


def step(context: Context, job: JobRecord, facts: CycleFacts, now: float) -> None:
    """Each part runs even if an earlier part failed, so that deadlines hold whatever fails."""
    waits = f"Job {job.id} waits for the next cycle"
    if job.resume_trust_id:
        _resume(context, job, now)
    with surviving(waits):
        _update_servers(context, job, facts, now)

    if job.wants_cancel and (phase := LIFE[job.phase].on_cancel):
        enter(context, job, Transition(phase, lifecycle.CANCELLED), now)
    with surviving(waits):
        if transition := _step_of_its_phase(context, job, facts, now):
            enter(context, job, transition, now)
    deadline = lifecycle.next_deadline(job, context.settings)
    if deadline and deadline.at <= now:
        enter(context, job, deadline.transition, now)

    with surviving(waits):
        if ranks.is_reading_last_output(context, job, facts.snapshot, facts.readings, now):
            return
    if job.wants_deletion and job.phase in (*records.STOPPING, *records.OVER):
        with surviving(waits):
            _begin_deletion(context, job, now)
    with surviving(waits):
        cleanup.step(context, job, now, facts.slow_work_until)
    if (way_out := LIFE[job.phase].way_out) and cleanup.are_all_stopped(job):
        enter(context, job, way_out(job, context.settings), now)
    if job.phase in records.OVER and not job.progress.cleanups:
        if job.progress.is_deleting and job.progress.kept_images:
            kept_disks.delete(context, job)
        _close(context, job)


def only_waits(job: JobRecord, settings: Any, now: float) -> bool:
    """Whether a step would do nothing, as for most jobs of a long queue."""
    progress = job.progress
    has_servers = progress.servers or progress.leftovers or progress.cleanups
    has_request = job.wants_cancel or job.wants_deletion or job.resume_trust_id
    is_watched = progress.watched_until or progress.lost_tags or job.has_lost_its_servers
    if job.phase not in records.IN_LINE or has_servers or has_request or is_watched:
        return False
    deadline = lifecycle.next_deadline(job, settings)
    return deadline is None or now < deadline.at


def _update_servers(context: Context, job: JobRecord, facts: CycleFacts, now: float) -> None:
    if facts.snapshot:
        membership.adopt_latecomers(context, job, facts.snapshot, now)
        membership.adopt_servers_on_its_hold(
            context, job, facts.snapshot, facts.servers_of_jobs, now
        )
        membership.review_shelved(context, job, facts.snapshot, now)


def _step_of_its_phase(
    context: Context, job: JobRecord, facts: CycleFacts, now: float
) -> Transition | None:
    if job.phase in records.IN_LINE and job.has_lost_its_servers:
        return Transition(Phase.ENDED, _NO_SERVERS_LEFT)
    if job.phase is Phase.ASKING:
        return starting.ask(context, job, facts.unheld_hosts, now)
    if job.phase is Phase.BUILDING:
        return starting.watch(context, job, facts.snapshot, now)
    if job.phase is Phase.RUNNING:
        return running.step(context, job, facts, now)
    return None


def enter(context: Context, job: JobRecord, transition: Transition, now: float) -> None:
    """The only place where a job changes its phase, except for a start and a resumption."""
    progress, phase, totals = job.progress, transition.phase, {}
    if phase is Phase.RUNNING:
        if job.started_at is None:
            totals = {"started": 1, "waited_s": now - job.submitted_at}
        starting.note_success(context, job, now)
    elif phase is Phase.UNDOING:
        starting.note_failure(context, job, transition.setback, now)
    elif phase is Phase.STOPPING:
        progress.ran_s += now - progress.running_since
        is_cut_short = progress.preempted_for or progress.outcome is Outcome.INTERRUPTED
        progress.keeps_servers = bool(is_cut_short) and not job.terms.preemptible
    elif job.phase is Phase.STOPPING and phase is Phase.PREEMPTED:
        job.preemptions, totals = job.preemptions + 1, {"preemptions": 1}

    if transition.is_restart:
        _restart(context, job)
    if phase in records.STOPPING:
        progress.stopping_since = now
        cleanup.begin(job, progress.servers, now)
    elif job.phase in records.STOPPING:
        _leave_stopping(job, is_back_in_line=phase in records.IN_LINE)
    if phase in records.OVER:
        progress.ended_at, progress.pause = now, None
        if progress.keeps_servers and job.terms.delete_servers:
            cleanup.begin(job, progress.servers, now)
        progress.keeps_servers = False

    job.phase, progress.message = phase, transition.message
    with context.writing() as database:
        rows.JOBS.save(database, job)
        if totals:
            rows.add_to_totals(database, job, **totals)
    LOG.info("Job %s is %s. %s", job.id, phase.value, transition.message)


def _restart(context: Context, job: JobRecord) -> None:
    """A command that fails at once waits longer each time. One that has run for long does not."""
    progress = job.progress
    progress.restarts += 1
    pause_s = lifecycle.retry_pause_s(progress.restarts, context.settings)
    progress.paused_until = progress.running_since + pause_s
    # A resumed job can make no servers: its user data was deleted when it ended.
    progress.needs_new_servers = progress.queued_at is None and any(
        progress.cleanups[key].problem is Problem.HOST_DOWN
        for key in progress.cleanups.keys() & progress.servers
    )


def _leave_stopping(job: JobRecord, is_back_in_line: bool) -> None:
    progress = job.progress
    was_created = progress.attempt is not None and progress.attempt.tag is not None
    if is_back_in_line and (was_created or job.deletes_when_stopped or progress.needs_new_servers):
        # Servers from two creates would not be sure to share a clique, so the job gets a new set.
        progress.leftovers += progress.servers
        progress.servers = []
    progress.attempt = progress.notice_for = progress.preempted_for = None
    progress.off_since = progress.broken_since = progress.run = progress.outcome = None
    if is_back_in_line:
        progress.exit_code = progress.failed_rank = None


def _begin_deletion(context: Context, job: JobRecord, now: float) -> None:
    """Servers that their owner has taken back into use are no longer the job's to delete."""
    membership.review_shelved(context, job, None, now)
    cleanup.begin(job, job.all_servers, now)
    for record in job.progress.cleanups.values():
        record.next_try = 0
    job.progress.is_deleting, job.wants_deletion = True, False
    with context.writing() as database:
        rows.JOBS.save(database, job)
        rows.JOBS.change(database, job.id, wants_deletion=False)


def _resume(context: Context, job: JobRecord, now: float) -> None:
    """Put a job that is over in line again, as a new job that has these servers."""
    old, old_trust = job.progress, job.trust_id
    job.progress = Progress(
        time_limit_s=job.wants_limit_s or old.time_limit_s,
        queued_at=now,
        servers=old.servers,
        flavor_id=old.flavor_id,
        leftovers=old.leftovers,
        released=old.released,
        lost_tags=old.lost_tags,
        watched_until=old.watched_until,
        cleanups=old.cleanups,
        kept_images=old.kept_images,
        runs=old.runs,
        rank_order=old.rank_order,
    )
    if job.terms.reservation_id and not _has_time_in_its_reservation(context, job, now):
        job.terms = msgspec.structs.replace(
            job.terms, reservation_id=None, not_before=0, not_after=None
        )
    job.phase, job.trust_id = Phase.WAITING, job.resume_trust_id
    job.resume_trust_id = job.wants_limit_s = None
    with context.writing() as database:
        rows.JOBS.save(database, job)
        rows.JOBS.change(database, job.id, resume_trust_id=None, wants_limit_s=None)
    LOG.info("Job %s is resumed.", job.id)
    with context.database.reading() as database:
        is_unused = old_trust and not rows.JOBS.count(database, rows.uses_trust(old_trust))
    if old_trust and is_unused:
        with surviving("An old trust is left to the sweep"):
            delete_trust(context, old_trust)


def _has_time_in_its_reservation(context: Context, job: JobRecord, now: float) -> bool:
    own = rows.RESERVATIONS.c.id == job.terms.reservation_id
    with context.database.reading() as database:
        is_live = rows.RESERVATIONS.count(database, own, rows.RESERVATION_IS_WANTED)
    return bool(is_live) and now < lifecycle.last_start(job, context.settings)


def _close(context: Context, job: JobRecord) -> None:
    """Delete the job's trust and its user data. Later cycles do not read a closed job."""
    if job.trust_id:
        with context.writing() as database:
            # The last job of a sweep deletes the trust.
            others = rows.JOBS.count(
                database, rows.uses_trust(job.trust_id), rows.JOBS.c.id != job.id
            )
            if others:
                rows.JOBS.change(database, job.id, trust_id=None, create_body=None)
        if not others:
            delete_trust(context, job.trust_id)
            with context.writing() as database:
                rows.JOBS.change(database, job.id, trust_id=None, create_body=None)
        job.trust_id = None
    if not job.progress.watched_until:
        row = rows.JOBS.c
        has_no_request = (row.resume_trust_id.is_(None), row.wants_deletion.is_(False))
        with context.writing() as database:
            rows.JOBS.change(database, job.id, *has_no_request, is_open=False)


def delete_trust(context: Context, trust_id: str) -> None:
    if trusts.is_standing(context.logins.own, trust_id):
        return
    context.check_lease()
    with contextlib.suppress(sdk.NotFoundException):
        writes.send(context.logins.own, "identity", "DELETE", f"/OS-TRUST/trusts/{trust_id}")
