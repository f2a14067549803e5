"""What is left of the quotas of the projects that have jobs in line."""

from __future__ import annotations

from typing import Collection, NamedTuple

from nvlink_sched.cloud import quotas
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.queue import job_needs
from nvlink_sched.queue.engine.context import Context, surviving
from nvlink_sched.queue.store.records import JobRecord


class ProjectQuota(NamedTuple):
    left: dict[str, int]
    counts_shelved: bool = True
    """Whether shelved servers still take their cores and RAM."""


def read(context: Context, fleet: Fleet, jobs: Collection[JobRecord]) -> dict[str, ProjectQuota]:
    """By project id. A project whose quota cannot be read is left out."""
    cloud = context.logins.own
    unshelving = {job.project_id for job in jobs if job.progress.servers}

    def of(project_id: str) -> ProjectQuota | None:
        with surviving(f"The jobs of project {project_id} wait until its quota can be read"):
            quota = job_needs.quota(cloud, fleet, project_id)
            if project_id not in unshelving:
                return ProjectQuota(quota.left)
            return ProjectQuota(quota.left, quotas.counts_shelved_servers(cloud, project_id, quota))
        return None

    projects = sorted({job.project_id for job in jobs})
    return {key: found for key, found in zip(projects, Calls(cloud).each(of, projects)) if found}
