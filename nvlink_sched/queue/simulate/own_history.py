"""The queue's own jobs, as a trace."""

from __future__ import annotations

import collections
import math
from typing import Iterable, Mapping

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.queue import schema
from nvlink_sched.queue.policy.quota import UserCap
from nvlink_sched.queue.policy.settings import Project
from nvlink_sched.queue.simulate.entries import Entry
from nvlink_sched.queue.simulate.trace import Trace


def team_names(projects: Mapping[str, str]) -> dict[str, str]:
    """By project id, its name. Where several domains have that name, the id is added."""
    uses = collections.Counter(projects.values())
    return {key: name if uses[name] == 1 else f"{name} {key}" for key, name in projects.items()}


def trace_of(jobs: Iterable[schema.Job], fleet: Fleet, since: float, now: float) -> Trace:
    """The jobs that were submitted since some time. A job that runs counts as far as it has got."""
    teams = team_names(fleet.snapshot.projects)
    models = {each.name: fleet.model(fleet.demands.of(each)) for each in fleet.flavors}
    entries = []
    skipped: dict[str, int] = collections.Counter()
    for job in jobs:
        if job.submitted_at.timestamp() < since:
            continue
        own = tuple(dict.fromkeys(filter(None, map(models.get, job.flavor.split(",")))))
        if job.started_at is None:
            skipped["they have not started"] += 1
        elif not own:
            skipped["their flavors are retired"] += 1
        else:
            is_first_run = job.state == "running" and not job.ran_s
            duration = now - job.started_at.timestamp() if is_first_run else job.ran_s
            entry = Entry(
                arrival=job.submitted_at.timestamp(),
                duration=max(0, duration),
                gpus=job.gpus,
                team=teams.get(job.project_id, job.project_id),
                limit=job.time_limit_s or math.inf,
                user=job.user_id,
                priority=job.priority,
                preemptible=job.preemptible,
                models=own,
                servers=job.count,
            )
            entries.append(entry)
    notes = [f"Skipped, as {cause}: {count:,} jobs." for cause, count in skipped.items()]
    return Trace(sorted(entries, key=lambda each: each.arrival), notes)


def teams_of(shares: Iterable[schema.Share], fleet: Fleet) -> dict[str, Project]:
    """Today's weights, guarantees and caps, by team."""
    teams = team_names(fleet.snapshot.projects)
    return {
        teams.get(share.project_id, share.project_id): Project(
            weight=share.weight,
            guaranteed=share.guaranteed,
            quota={
                UserCap(user, model): gpus
                for user, caps in share.user_caps.items()
                for model, gpus in caps.items()
            },
        )
        for share in shares
    }
