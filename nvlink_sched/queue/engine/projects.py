"""Each project's quota, usage and grants, in the policy's terms."""

from __future__ import annotations

from typing import Collection, Hashable, Mapping, NamedTuple

from nvlink_sched.cloud import quotas
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.model import holds
from nvlink_sched.queue import job_needs
from nvlink_sched.queue.engine.context import Context, surviving
from nvlink_sched.queue.engine.snapshot import QueueSnapshot
from nvlink_sched.queue.policy.quota import UserCap
from nvlink_sched.queue.policy.settings import Project
from nvlink_sched.queue.store import ledger, rows
from nvlink_sched.queue.store.records import Grants, JobRecord


class ProjectQuota(NamedTuple):
    left: dict[str, int]
    counts_shelved: bool = True
    """Whether shelved servers still take their cores and RAM."""


def read_quotas(
    context: Context, fleet: Fleet, jobs: Collection[JobRecord]
) -> dict[str, ProjectQuota]:
    """What is left of the jobs' projects' quotas. A quota that cannot be read is left out."""
    cloud = context.logins.own
    unshelving = {job.project_id for job in jobs if job.progress.servers}

    def of(project_id: str) -> ProjectQuota | None:
        with surviving(f"The jobs of project {project_id} wait until its quota can be read"):
            quota = job_needs.quota(cloud, fleet, project_id)
            if project_id not in unshelving:
                # Only unified limits limit GPUs, and they count what Placement has.
                return ProjectQuota(quota.left, counts_shelved=not fleet.gpu_limits(project_id))
            return ProjectQuota(quota.left, quotas.counts_shelved_servers(cloud, project_id, quota))
        return None

    projects = sorted({job.project_id for job in jobs})
    found = zip(projects, Calls(cloud).each(of, projects))
    return {project_id: quota for project_id, quota in found if quota is not None}


def read(
    context: Context, snapshot: QueueSnapshot, left: Mapping[str, ProjectQuota]
) -> dict[str, Project]:
    """By id, each project that has waiting jobs, usage or a guarantee."""
    with context.database.reading() as database:
        usage, grants = ledger.decayed_usage(database), rows.grants(database)
    classes = {model: name for name, model in snapshot.view.fleet.demands.models.items()}
    known = snapshot.view.snapshot.projects

    def of(project_id: str) -> Project:
        own = grants.get(project_id, Grants())
        quota: dict[Hashable, int] = {
            UserCap(user, classes[model]): gpus - snapshot.gpus_of_users[project_id, user, model]
            for user, caps in own.user_caps.items()
            for model, gpus in caps.items()
            if model in classes
        }
        quota.update(left[project_id].left.items() if project_id in left else ())
        is_deleted = bool(known) and project_id not in known
        guaranteed = {} if is_deleted else own.guaranteed
        return Project(
            weight=own.weight or context.settings.shares.get(project_id, 1),
            usage=usage.get(project_id, 0),
            quota=quota,
            guaranteed={classes[model]: n for model, n in guaranteed.items() if model in classes},
            kept=snapshot.held_for(holds.key_for_project(project_id)),
        )

    return {project_id: of(project_id) for project_id in {*usage, *grants, *left}}
