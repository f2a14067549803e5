"""A job as its project sees it. Nothing here may name a host or another project."""

from __future__ import annotations

import time
from typing import Any, Literal

from nvlink_sched.model import specs, times
from nvlink_sched.queue import lifecycle, schema
from nvlink_sched.queue.policy.outlook import Reason
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import JobRecord, Phase, Problem

_SENTENCES = {
    Reason.GPUS: "Too few GPUs are free.",
    Reason.FRAGMENTATION: "Enough GPUs are free, but not in the groups that the job needs.",
    Reason.QUOTA: "The project's quota has no room for it.",
    Reason.USER_CAP: "Its user's jobs have as many GPUs as the operator allows that user.",
    Reason.FAIR_SHARE: "Projects that have had less of their share go first.",
    Reason.RESERVATION: "The GPUs are reserved, or guaranteed to another project.",
    Reason.MAINTENANCE: (
        "It needs GPUs that are out of service, or that are due for maintenance before it would "
        "end. A shorter time limit, or --preemptible, lets a job use the latter."
    ),
    Reason.TURN: "The free GPUs are kept for a job that is ahead of it.",
    Reason.PREEMPTING: "Preemptible work is being stopped to make room for it.",
    Reason.RETRY: "It will be tried again.",
    Reason.PAUSED: "It is paused.",
    Reason.HELD: "The operator has put it on hold.",
    Reason.CLEANUP: "It goes on once its servers are shelved.",
    Reason.DEPENDENCY: "It follows a job that has not ended.",
    Reason.ARRAY_LIMIT: "Its sweep has as many jobs under way as it may.",
}
_PROBLEMS = {
    Problem.UNSHELVABLE: (
        "A server cannot be shelved without a loss, so it stays stopped, keeps its GPUs and is "
        "billed. Save its data, and shelve or delete it."
    ),
    Problem.HOST_DOWN: "A server is on a host that is down, and is tidied up when that is back.",
    Problem.STUCK: "A server does not stop, or stays busy. The queue keeps trying.",
    Problem.FAILING: "A server could not be shelved or deleted yet. The queue keeps trying.",
}


def of(job: JobRecord, last_cycle: records.LastCycle, settings: Any) -> schema.Job:
    terms, progress = job.terms, job.progress
    outlook = last_cycle.outlooks.get(job.id) if job.phase in records.IN_LINE else None
    if job.is_held and job.phase in records.IN_LINE:
        outlook = records.StoredOutlook(place=None, reason=Reason.HELD.value, start=None)
    elif outlook and outlook.reason == Reason.HELD.value:
        outlook = None
    if job.wants_cancel and (job.phase in records.IN_LINE or job.resume_trust_id):
        # The job cannot start any more, even if the deciding copy has not seen the cancel yet.
        stage, sentences, outlook = lifecycle.LIFE[Phase.CANCELLED], [lifecycle.CANCELLED], None
    elif job.resume_trust_id:
        stage, sentences = lifecycle.LIFE[Phase.WAITING], []
    else:
        stage, sentences = lifecycle.LIFE[job.phase], [progress.message]
    if outlook:
        sentences.insert(0, _why_it_waits(job, outlook))
    elif job.awaits_its_owners_servers:
        hint = f"--hint {specs.HOLD_HINT}={terms.hint}"
        sentences.append(f"It has its GPUs. Create its servers with {hint}.")
    elif (
        job.phase is Phase.RUNNING and terms.command and not (progress.run and progress.run.told_at)
    ):
        sentences.append("Its servers are booting.")
    else:
        sentences.append(stage.sentence)
    sentences.append(_cleanup_sentence(job))
    stops = _stops_at(job, settings) if job.phase is Phase.RUNNING else None
    maintenance_at = progress.maintenance_at if job.phase is Phase.RUNNING else None
    if maintenance_at is not None and (stops is None or maintenance_at < stops):
        sentences.append(f"Its GPUs are due for maintenance from {times.in_words(maintenance_at)}.")
    if cut_short_at := _cut_short_at(job, settings):
        sentences.append(f"Its reservation lets it run only until {times.in_words(cut_short_at)}.")
    chosen = progress.attempt.flavor_id if progress.attempt else progress.flavor_id
    flavors = [each for each in terms.ask.flavors if chosen in (None, each.id)]
    return schema.Job(
        id=job.id,
        name=job.name,
        project_id=job.project_id,
        user_id=job.user_id,
        state=stage.state,
        flavor=",".join(each.name for each in flavors),
        count=terms.ask.count,
        gpus=job.gpus,
        priority=job.priority,
        preemptible=terms.preemptible,
        delete_servers=terms.delete_servers or job.deletes_servers,
        reservation_id=terms.reservation_id,
        time_limit_s=progress.time_limit_s,
        pending_time_limit_s=None if job.is_over else job.wants_limit_s,
        extension_refused=progress.extension_refused,
        place=outlook.place if outlook else None,
        reason=outlook.reason if outlook else None,
        message=" ".join(filter(None, sentences)),
        estimated_start=schema.optional_time(outlook.start if outlook else None),
        submitted_at=schema.time_of(job.submitted_at),
        started_at=schema.optional_time(job.started_at),
        stops_at=schema.optional_time(stops),
        ended_at=schema.optional_time(progress.ended_at if job.is_over else None),
        servers=progress.servers,
        failed_tries=progress.failed_tries,
        preemptions=job.preemptions,
        cleanup=_cleanup(job),
        kept_servers=progress.leftovers,
        held=job.is_held and not job.is_over,
        ran_s=round(progress.ran_s),
        command=terms.command,
        exit_code=progress.exit_code if job.is_over else None,
        failed_rank=progress.failed_rank if job.is_over else None,
        ranks=[each for each in progress.rank_order if each in progress.servers],
        restarts=progress.restarts,
        max_restarts=terms.max_restarts,
        array_id=job.array_id,
        array_name=job.array_name,
        after=terms.after,
        hold=terms.hint if job.awaits_its_owners_servers else None,
        kept_images=progress.kept_images,
        maintenance_at=schema.optional_time(maintenance_at),
        reservation_stops_at=schema.optional_time(cut_short_at),
        has_slices=any(specs.SLICES in each.extra_specs for each in flavors[:1]),
    )


def _cut_short_at(job: JobRecord, settings: Any) -> float | None:
    """When the job's reservation stops it, if that is before its time limit would."""
    terms, left_s = job.terms, job.time_left_s
    if terms.not_after is None or left_s is None or job.is_over or job.wants_cancel:
        return None
    is_running = job.phase is Phase.RUNNING
    start = job.progress.running_since if is_running else max(time.time(), terms.not_before)
    deadline = job.deadline(start, settings.stop_seconds)
    return deadline if deadline and deadline < start + left_s else None


def _stops_at(job: JobRecord, settings: Any) -> float | None:
    progress = job.progress
    times = [progress.notice_for or job.deadline(progress.running_since, settings.stop_seconds)]
    if progress.notice_for is None and progress.broken_since is not None:
        times.append(progress.broken_since + settings.failure_grace_seconds)
    deadline = lifecycle.next_deadline(job, settings)
    return min(filter(None, [*times, deadline and deadline.at]), default=None)


def _why_it_waits(job: JobRecord, outlook: records.StoredOutlook) -> str:
    reason, progress = Reason(outlook.reason), job.progress
    sentences = [_SENTENCES[reason]]
    if reason is Reason.RESERVATION and job.terms.reservation_id:
        sentences = ["Its reservation has not begun, or has no room now."]
    if progress.pause:
        sentences.append(progress.pause.message)
    elif outlook.shelved:
        sentences.append(
            f"Shelved servers count in it, and the project has {outlook.shelved}. To delete those "
            "of jobs that are over: job cancel --ended --delete-servers."
        )
    if outlook.start and reason not in (Reason.RETRY, Reason.RESERVATION):
        sentences.append("Its start time is an estimate, and no promise.")
    if progress.failed_attempt and progress.failed_attempt.setback in records.REFUSALS:
        sentences.append("Since Nova refused it, it only takes GPUs that are free.")
    return " ".join(sentences)


def _cleanup(job: JobRecord) -> Literal["pending", "failing"] | None:
    cleanups = job.progress.cleanups.values()
    if any(each.problem for each in cleanups):
        return "failing"
    is_deleting = job.wants_deletion or job.progress.is_deleting
    has_disks_to_delete = (job.wants_deletion and job.all_servers) or (
        is_deleting and job.progress.kept_images
    )
    is_shelved_until_its_end = job.progress.keeps_servers and job.terms.delete_servers
    is_pending = cleanups or has_disks_to_delete or (job.wants_cancel and is_shelved_until_its_end)
    return "pending" if is_pending else None


def _cleanup_sentence(job: JobRecord) -> str:
    problems = {each.problem for each in job.progress.cleanups.values()}
    for problem, sentence in _PROBLEMS.items():
        if problem in problems:
            return sentence
    if job.phase not in (*records.IN_LINE, *records.OVER):
        return ""
    if _cleanup(job):
        return f"Its servers are being {'deleted' if job.deletes_servers else 'shelved'}."
    return job.progress.fate
