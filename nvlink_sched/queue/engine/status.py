"""Store the outcome of the last decision, for the API to show."""

from __future__ import annotations

import collections
import time
from typing import Iterable, Mapping, Sequence

from nvlink_sched.queue import schema, servers
from nvlink_sched.queue.engine.context import Context
from nvlink_sched.queue.engine.hold_writer import Holds
from nvlink_sched.queue.policy.decision import Decision
from nvlink_sched.queue.policy.needs import size_class
from nvlink_sched.queue.policy.outlook import Outlook, Reason
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import JobRecord, Setback
from nvlink_sched.queue.watcher import View


def post(
    context: Context,
    view: View,
    jobs: Sequence[JobRecord],
    decision: Decision,
    outlooks: Mapping[str, Outlook],
    holds: Holds,
) -> None:
    waiting = [job for job in jobs if job.phase in records.IN_LINE and not job.wants_cancel]
    names = {host.id: host.name for host in view.snapshot.hosts}
    now = time.time()
    with context.database.reading() as connection:
        starts = rows.job_totals(connection)
    status = schema.Status(
        decider=context.copy,
        decided_at=schema.time_of(now),
        waits=_waits(waiting, starts, now),
        held=_held(view, holds),
        idle_while_waiting=_idle(view, decision),
        kept_hosts={
            k.job.id: sorted(map(names.__getitem__, k.plan.masks)) for k in decision.planned_starts
        },
        fair_share={key: each.factor for key, each in decision.standings.items()},
        failing_cleanups=[
            schema.FailingCleanup(job.id, server, each.problem.value, schema.time_of(each.since))
            for job in jobs
            for server, each in job.progress.cleanups.items()
            if each.problem
        ],
    )
    shelved = collections.Counter(
        each.project_id for each in view.snapshot.servers if each.status == servers.SHELVED
    )
    last_cycle = records.LastCycle(
        status=status,
        outlooks={
            job.id: _outlook(job, outlooks.get(job.id), shelved[job.project_id]) for job in waiting
        },
        oldest_since=dict(decision.memory.oldest_since),
        idle=decision.memory.idle,
        first=list(decision.memory.first),
    )
    with context.writing() as connection:
        rows.save_last_cycle(connection, last_cycle)


def _outlook(job: JobRecord, found: Outlook | None, shelved: int) -> records.StoredOutlook:
    """:param shelved: how many shelved servers its project has."""
    progress, place = job.progress, found.place if found else None
    if job.is_held:
        reason = Reason.HELD
    elif job.awaits_cleanup:
        reason = Reason.CLEANUP
    elif progress.pause:
        reason = Reason.QUOTA if progress.pause.is_for_quota else Reason.PAUSED
    elif found is None:
        reason = Reason.RETRY  # Its project's quota could not be read, or it could not be checked.
    elif found.reason is Reason.RETRY and progress.last_setback is Setback.QUOTA:
        reason = Reason.QUOTA
    elif found.reason is not Reason.QUOTA:
        return records.StoredOutlook(place, found.reason.value, found.start)
    else:
        reason = Reason.QUOTA
    others_shelved = max(0, shelved - len(progress.servers)) if reason is Reason.QUOTA else 0
    return records.StoredOutlook(place, reason.value, None, others_shelved)


def _waits(
    waiting: Iterable[JobRecord], starts: Iterable[tuple[str, int, int, float, int]], now: float
) -> list[schema.Waits]:
    found: dict[tuple[str, int], schema.Waits] = {}

    def row(project_id: str, gpus: int) -> schema.Waits:
        key = (project_id, size_class(gpus))
        return found.setdefault(key, schema.Waits(*key))

    for job in waiting:
        own = row(job.project_id, job.gpus)
        own.waiting += 1
        own.waiting_gpus += job.gpus
        own.longest_wait_s = max(own.longest_wait_s, round(now - job.waiting_since))
    for project_id, gpus, started, waited_s, preemptions in starts:
        own = row(project_id, gpus)
        own.started += started
        own.waited_s += waited_s
        own.preemptions += preemptions
    return [found[key] for key in sorted(found)]


def _held(view: View, holds: Holds) -> list[schema.Held]:
    found: dict[tuple[str, str], list[int]] = {}
    for by_provider in holds.by_host.values():
        for provider, hold in by_provider.items():
            if provider in view.snapshot.gpus:
                _, gpu = view.snapshot.gpus[provider]
                found.setdefault((gpu.model, hold.kind.value), [0, 0])[bool(gpu.used)] += 1
    return [schema.Held(*key, *counts) for key, counts in sorted(found.items())]


def _idle(view: View, decision: Decision) -> dict[str, int]:
    """By model: the GPUs in service that nothing uses, if a job waits for that model."""
    wanted = {name for job in decision.waiting for need in job.needs for name in need.demand.gpus}
    idle = collections.Counter(dict.fromkeys(view.fleet.demands.models.values(), 0))
    for host, gpu in view.fleet.gpus.values():
        if gpu.resource_class in wanted and host.inventory.device_state(gpu.id) == "free":
            idle[view.fleet.demands.models[gpu.resource_class]] += 1
    return dict(idle)
