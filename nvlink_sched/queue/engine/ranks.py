"""Start a job's command on all its servers, and find out how it ends.

The queue and ``queue.guest.runner`` talk through a server's metadata and its console. What a guest
says can only end its own job, as its owner could with a cancel.
"""

from __future__ import annotations

from typing import Mapping

from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.operations import jobs
from nvlink_sched.queue import console, run_metadata, servers
from nvlink_sched.queue.engine import actions
from nvlink_sched.queue.engine.context import Context, surviving
from nvlink_sched.queue.lifecycle import Transition
from nvlink_sched.queue.store import logs
from nvlink_sched.queue.store.records import JobRecord, Outcome, Phase, Rank, Run
from nvlink_sched.reports import hosts

Readings = Mapping[str, console.Reports]

_LAST_READ_S = 20
_WHY_NOT_RUNNING = {
    "": (
        "Its console shows no sign of the queue's program. The image needs cloud-init, systemd, "
        "Python 3.6 and a serial console, and the job's own user data must end."
    ),
    "unreachable": "It cannot reach the metadata service from its network.",
    "ready": "Its server has no address, or its rank has not arrived in its metadata.",
}
"""By a rank's state, in the order in which a rank passes through them."""
_ENDED = ("exited", "stopped")


def step(
    context: Context, job: JobRecord, snapshot: Snapshot, readings: Readings, now: float
) -> Transition | None:
    """Part of the step of the phase ``running``. The caller saves the job."""
    progress = job.progress
    run = progress.run = progress.run or _new_run(context, job, snapshot)
    if not run.ranks:
        return None  # Its servers have been deleted, which ends it.
    _take_in(context, job, run, readings)
    if not run.told_at and all(rank.state not in ("", "unreachable") for rank in run.ranks):
        _tell_ranks(context, job, run, snapshot)
        run.told_at = now if all(rank.is_told for rank in run.ranks) else 0

    has_notice = progress.notice_for is not None
    off = [r for r in run.ranks if _is_off(snapshot, r.server) and r.state not in _ENDED]
    if success := _note_success(job, run):
        return Transition(Phase.STOPPING, success)
    if has_notice:
        # A rank that loses its peers at the signal fails, which says nothing about the work.
        if all(rank.state in _ENDED or rank in off for rank in run.ranks):
            progress.notice_for = min(now, progress.notice_for or now)
    elif any(rank.state == "stopped" for rank in run.ranks):
        return _stop(
            job, Outcome.INTERRUPTED, "Its command had stopped when its notice was withdrawn."
        )
    elif failure := _note_first_failure(job, run):
        return _stop(job, Outcome.FAILED, failure)
    elif off:
        why = f"The server of rank {run.ranks.index(off[0])} was off before its command had ended."
        return _stop(job, Outcome.FAILED, why)
    elif cause := _why_it_never_started(job, run):
        return _stop(job, Outcome.NEVER_STARTED, cause)
    return None


def is_reading_last_output(
    context: Context, job: JobRecord, snapshot: Snapshot | None, readings: Readings, now: float
) -> bool:
    """Part of the step of the phase ``stopping``: a guest's console goes when the guest stops."""
    progress, run = job.progress, job.progress.run
    if run is None or job.phase is not Phase.STOPPING:
        return False
    _take_in(context, job, run, readings)
    # The first failure that the queue saw may have been caused by one that it had not seen yet.
    if progress.outcome is Outcome.FAILED and (failure := _note_first_failure(job, run)):
        progress.message = failure
    # A command that has just finished must not be run again after a preemption.
    progress.message = _note_success(job, run) or progress.message
    patience_s = _LAST_READ_S + len(run.ranks) / context.settings.console_reads_per_second
    patience_s = min(patience_s, context.settings.stop_seconds / 2)
    # A rank that has been told may have started its command since its console was last read.
    active = (r for r in run.ranks if r.state == "running" or (r.is_told and r.state not in _ENDED))
    is_waiting = now < progress.stopping_since + patience_s and any(
        rank.read_at < progress.stopping_since for rank in active
    )
    if not is_waiting:
        progress.run = None
        # The job's next start avoids these hosts. Only an operator cordons a GPU on a guest's word.
        suspect = (rank.server for rank in run.ranks if rank.has_gpu_errors)
        progress.avoid = sorted(
            {host.id for key in suspect for host, _ in (snapshot.held(key) if snapshot else ())}
        )
    context.save(job)
    return is_waiting


def _stop(job: JobRecord, outcome: Outcome, why: str) -> Transition:
    job.progress.outcome = outcome
    return Transition(Phase.STOPPING, why)


def _is_off(snapshot: Snapshot, server_id: str) -> bool:
    server = snapshot.server_by_id.get(server_id)
    return bool(server and server.status in ("SHUTOFF", servers.SHELVED) and not server.task_state)


def _note_success(job: JobRecord, run: Run) -> str | None:
    if not (run.ranks and all(rank.state == "exited" and not rank.status for rank in run.ranks)):
        return None
    job.progress.outcome, job.progress.exit_code = Outcome.SUCCEEDED, 0
    return "Its command has exited with 0."


def _note_first_failure(job: JobRecord, run: Run) -> str | None:
    """Give the job the status of the rank that failed first, and return a sentence on it."""
    failed = [rank for rank in run.ranks if rank.state == "exited" and rank.status]
    if not failed:
        return None
    first = min(failed, key=lambda rank: rank.ended_at)
    job.progress.exit_code, job.progress.failed_rank = first.status, run.ranks.index(first)
    return f"Rank {job.progress.failed_rank} has exited with {first.status}."


def _why_it_never_started(job: JobRecord, run: Run) -> str | None:
    """Only a console that was read after the deadline counts, so an outage of Nova fails no job."""
    timeout_s = job.terms.start_timeout_s
    deadline = (run.told_at or job.progress.running_since) + timeout_s
    for state, why in _WHY_NOT_RUNNING.items():
        if behind := [rank for rank in run.ranks if rank.state == state]:
            if behind[0].read_at <= deadline:
                return None
            number = run.ranks.index(behind[0])
            return f"Rank {number} has not started its command within {timeout_s:g} s. {why}"
    return None


def _new_run(context: Context, job: JobRecord, snapshot: Snapshot) -> Run:
    """A server keeps its rank from run to run, since its disk has that rank's checkpoints."""
    progress = job.progress
    if not set(progress.servers) <= set(progress.rank_order):
        found = servers.read(context.logins.own, progress.servers)
        names = {server.host for server in found.values()}
        own = (host for host in snapshot.gpu_hosts if host.name in names)
        cliques = {host.name: hosts.summary(snapshot, host).clique or "" for host in own}

        def place(server: servers.ServerStatus) -> tuple[object, ...]:
            segment = server.metadata.get(jobs.SEGMENT_KEY, "").zfill(8)
            return (
                segment,
                cliques.get(server.host or "", ""),
                server.host or "",
                jobs.numbers_in(server.name),
            )

        progress.rank_order = [server.id for server in sorted(found.values(), key=place)]
    progress.runs += 1
    return Run(
        progress.runs, [Rank(each) for each in progress.rank_order if each in progress.servers]
    )


def _take_in(context: Context, job: JobRecord, run: Run, readings: Readings) -> None:
    for number, rank in enumerate(run.ranks):
        reports = readings.get(rank.server)
        if reports is None or reports.asked_at < job.progress.running_since:
            continue
        if output := [each for each in reports.output if each.run == run.number]:
            pieces = {each.offset: each.data for each in output}
            with context.writing() as database:
                logs.append(database, job.id, number, run.number, pieces)
        rank.read_at, said = reports.asked_at, reports.state
        if reports.activity and any(gpu.errors for gpu in reports.activity.gpus):
            rank.has_gpu_errors = True
        if said is None or rank.state in _ENDED:
            continue
        if said.run == run.number:
            rank.state, rank.status, rank.ended_at = said.state, said.status, said.at
        elif rank.state != "running":
            rank.state = "unreachable" if said.state == "unreachable" else "ready"


def _tell_ranks(context: Context, job: JobRecord, run: Run, snapshot: Snapshot) -> None:
    """Write each rank's metadata. That is the barrier, at which all the guests are waiting."""
    found = servers.read(context.logins.own, [rank.server for rank in run.ranks])
    addresses = [found[rank.server].address if rank.server in found else "" for rank in run.ranks]
    if not all(addresses):
        return
    # A guest may start as soon as its call is sent, so the run is written down first.
    context.save(job)

    def tell(number: int) -> None:
        rank = run.ranks[number]
        values = run_metadata.values(
            job, run.number, number, addresses, len(snapshot.held(rank.server)), context.settings
        )
        with surviving(f"Server {rank.server} does not know its rank yet"):
            actions.set_metadata(context, rank.server, values)
            rank.is_told = True

    untold = [number for number, rank in enumerate(run.ranks) if not rank.is_told]
    Calls(context.logins.own).each(tell, untold)
