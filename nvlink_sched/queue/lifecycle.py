"""A job's phases as one table, which the engine and the API follow, and docs/tenants.md shows.

The rule is to stop first and tidy later. A job leaves ``stopping`` once its guests are off or their
host is dead. Shelving or deleting its servers is a cleanup with its own retries, which goes on in
whatever phase the job is in by then.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, NamedTuple

from nvlink_sched.queue import schema
from nvlink_sched.queue.policy import maintenance
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import JobRecord, Outcome, Phase, Setback

CANCELLED = "Cancelled."
TIME_IS_UP = "Its time is up."
RESERVATION_IS_OVER = "Its reservation was over before it could start."
MOST_SETBACKS = 24
"""Failed starts in a row that end a job even if it caused none of them. They take about a day."""


class Transition(NamedTuple):
    phase: Phase
    message: str = ""
    setback: Setback | None = None
    """Why a start failed, for the phase ``undoing``."""
    is_restart: bool = False


class Deadline(NamedTuple):
    at: float
    transition: Transition


class Stage(NamedTuple):
    state: schema.JobState
    """The API's name for the phase."""
    sentence: str
    """What the tenant reads, after the job's own message on how it got here."""
    deadlines: Callable[[JobRecord, Any], list[Deadline]]
    """Takes the job, and the options of ``[queue]``."""
    way_out: Callable[[JobRecord, Any], Transition] | None = None
    """For a phase that stops servers: the transition once they are off."""
    on_cancel: Phase | None = None
    """None where a cancel changes only where the way out leads, or the job is over."""


def _in_line(job: JobRecord, settings: Any) -> list[Deadline]:
    terms, progress, found = job.terms, job.progress, []

    def fails_at(at: float, why: str) -> None:
        found.append(Deadline(at, Transition(Phase.FAILED, why)))

    if terms.max_wait_s and not job.started_at:
        why = f"It did not start within {terms.max_wait_s:g} s."
        fails_at(job.waiting_since + terms.max_wait_s, why)
    if terms.not_after:
        fails_at(last_start(job, settings), RESERVATION_IS_OVER)
    if progress.pause and not progress.pause.is_for_quota:
        why = f"It was paused for too long. {progress.pause.message}"
        fails_at(progress.pause.since + settings.max_pause_seconds, why)
    refused = progress.failed_attempt
    if refused and refused.setback in records.REFUSALS:
        why = f"The cause of its last failed start has not changed. {progress.message}"
        fails_at(refused.began + settings.max_pause_seconds, why)
    return found


def _asking(job: JobRecord, settings: Any) -> list[Deadline]:
    attempt = job.progress.attempt
    assert attempt is not None
    # A create that has been sent may still make its servers.
    last_call = attempt.sent_at + settings.lost_seconds if attempt.sent else 0
    at = max(attempt.began + settings.start_seconds, last_call)
    why = "The cloud did not take the request for its servers."
    return [Deadline(at, Transition(Phase.UNDOING, why, Setback.CLOUD))]


def claim_ends(job: JobRecord, settings: Any) -> float:
    """Until when the owner of a job with ``own_servers`` may create them."""
    assert job.progress.attempt is not None
    return float(
        job.progress.attempt.began + min(settings.claim_seconds, job.time_left_s or math.inf)
    )


def _building(job: JobRecord, settings: Any) -> list[Deadline]:
    attempt, timeout = job.progress.attempt, job.terms.start_timeout_s
    assert attempt is not None
    if job.awaits_its_owners_servers and not job.progress.servers:
        why = "No server was created on its GPUs in time."
        return [Deadline(claim_ends(job, settings), Transition(Phase.UNDOING, why, Setback.BUILD))]
    why = f"Its servers were not active after {timeout:g} s."
    at = max(attempt.began, attempt.sent_at) + timeout
    return [Deadline(at, Transition(Phase.UNDOING, why, Setback.BUILD))]


def _running(job: JobRecord, settings: Any) -> list[Deadline]:
    """The time limit, a preemption and a broken server all stop the job when its notice ends."""
    progress, found = job.progress, []
    if progress.notice_for is not None:
        limit = job.deadline(progress.running_since, settings.stop_seconds)
        if progress.broken_since is not None:
            why = progress.message
        elif progress.notice_cause == "idle":
            why = "Its GPUs were idle for too long."
        elif progress.notice_cause == "time-limit":
            why = TIME_IS_UP
        elif progress.preempted_for and (limit is None or progress.notice_for < limit):
            why = _why_preempted(job)
        else:
            why = TIME_IS_UP
        found.append(Deadline(progress.notice_for, Transition(Phase.STOPPING, why)))
    if progress.off_since is not None:
        at = progress.off_since + settings.power_off_grace_seconds
        why = _why_preempted(job) if progress.preempted_for else "All its servers have powered off."
        why = why if progress.broken_since is None else progress.message
        found.append(Deadline(at, Transition(Phase.STOPPING, why)))
    return found


def _why_preempted(job: JobRecord) -> str:
    is_for_maintenance = job.progress.preempted_for == maintenance.OWNER
    return "Stopped for the maintenance of its GPUs." if is_for_maintenance else "Preempted."


def _stopping(job: JobRecord, settings: Any) -> list[Deadline]:
    """A guest that will not stop is left to the cleanup, which has locked it by then."""
    way_out = LIFE[job.phase].way_out
    assert way_out is not None
    at = job.progress.stopping_since + 3 * settings.stop_seconds
    return [Deadline(at, way_out(job, settings))]


def _over(_job: JobRecord, _settings: Any) -> list[Deadline]:
    return []


def _after_a_failed_start(job: JobRecord, settings: Any) -> Transition:
    progress = job.progress
    if job.wants_cancel:
        return Transition(Phase.CANCELLED, CANCELLED)
    if (
        job.terms.own_servers
        and progress.attempt
        and progress.attempt.tag
        and progress.attempt.setback is Setback.BUILD
    ):
        return Transition(Phase.FAILED, progress.message)  # Nobody would create them again.
    if progress.failed_tries >= settings.max_tries or progress.setbacks >= MOST_SETBACKS:
        count = max(progress.failed_tries, progress.setbacks)
        return Transition(Phase.FAILED, f"{count} starts failed. The last: {progress.message}")
    was_preempted = job.preemptions and not progress.queued_at
    return Transition(Phase.PREEMPTED if was_preempted else Phase.WAITING, progress.message)


def _after_a_run(job: JobRecord, settings: Any) -> Transition:
    progress = job.progress
    if job.wants_cancel:
        return Transition(Phase.CANCELLED, CANCELLED)
    if progress.outcome is Outcome.SUCCEEDED:
        return Transition(Phase.ENDED, progress.message)
    if progress.outcome is Outcome.INTERRUPTED:
        return Transition(Phase.WAITING, progress.message)
    if progress.outcome is Outcome.NEVER_STARTED:
        return Transition(Phase.FAILED, progress.message)
    if progress.outcome is Outcome.FAILED or progress.broken_since is not None:
        if not _may_restart(job, settings):
            return Transition(Phase.FAILED, progress.message)
        count = f"Restart {progress.restarts + 1} of {job.terms.max_restarts}."
        return Transition(Phase.WAITING, f"{progress.message} {count}", is_restart=True)
    if progress.preempted_for and progress.message != TIME_IS_UP:
        return Transition(Phase.PREEMPTED, progress.message)
    return Transition(Phase.ENDED, progress.message)


def _may_restart(job: JobRecord, settings: Any) -> bool:
    """An owner who deletes a server wants no restart."""
    progress, left_s = job.progress, job.time_left_s
    has_time = left_s is None or left_s > settings.notice_seconds
    is_whole = len(progress.servers) >= progress.size
    return progress.restarts < job.terms.max_restarts and has_time and is_whole


LIFE: Mapping[Phase, Stage] = {
    Phase.WAITING: Stage(
        state="waiting",
        sentence="It waits for its turn.",
        deadlines=_in_line,
        on_cancel=Phase.CANCELLED,
    ),
    Phase.PREEMPTED: Stage(
        state="preempted",
        sentence="It was preempted, and waits for its turn.",
        deadlines=_in_line,
        on_cancel=Phase.CANCELLED,
    ),
    Phase.ASKING: Stage(
        state="starting",
        sentence="Nova is being asked for its servers.",
        deadlines=_asking,
        on_cancel=Phase.UNDOING,
    ),
    Phase.BUILDING: Stage(
        state="starting",
        sentence="Its servers are starting.",
        deadlines=_building,
        on_cancel=Phase.UNDOING,
    ),
    Phase.UNDOING: Stage(
        state="starting",
        sentence="The servers of this start are being stopped.",
        deadlines=_stopping,
        way_out=_after_a_failed_start,
    ),
    Phase.RUNNING: Stage("running", sentence="", deadlines=_running, on_cancel=Phase.STOPPING),
    Phase.STOPPING: Stage(
        state="running",
        sentence="Its servers are being stopped.",
        deadlines=_stopping,
        way_out=_after_a_run,
    ),
    Phase.ENDED: Stage("ended", sentence="", deadlines=_over),
    Phase.FAILED: Stage("failed", sentence="", deadlines=_over),
    Phase.CANCELLED: Stage("cancelled", sentence="", deadlines=_over),
}


def next_deadline(job: JobRecord, settings: Any) -> Deadline | None:
    return min(LIFE[job.phase].deadlines(job, settings), key=lambda each: each.at, default=None)


def last_start(job: JobRecord, settings: Any) -> float:
    """The time after which a job could not start and stop within its reservation."""
    return float((job.terms.not_after or 0) - settings.start_seconds - settings.stop_seconds)


def retry_pause_s(failures: int, settings: Any) -> float:
    """How long to back off after so many failures in a row, of a start or of a cleanup."""
    return float(min(settings.retry_seconds * 2 ** min(failures - 1, 20), 3600))
