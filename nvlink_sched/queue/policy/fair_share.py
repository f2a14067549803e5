"""Each project's past GPU time, and how that compares with its share."""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple

from nvlink_sched.queue.policy.settings import Project

HALF_LIFE_S = 2 * 86400

_MILD, _STRONG = 0.5, 20
"""The most that each of the two comparisons in ``standings`` halves a job's urgency."""
_BACKLOG = 0.5
"""A project contends for the cloud in full once its waiting jobs ask for this part of the GPUs."""


class Standing(NamedTuple):
    factor: float = 1.0
    """Multiplies the urgency of the project's jobs."""
    penalty: float = 1.0
    """1 while the project is within its share of the whole cloud, and soon far more beyond it."""


def advanced(
    usage: Mapping[str, float], used: Mapping[str, float], seconds: float, half_life_s: float
) -> dict[str, float]:
    """The usage after some seconds in which projects have used some more GPU-seconds."""
    kept = 0.5 ** (seconds / half_life_s)
    return {each: usage.get(each, 0) * kept + used.get(each, 0) for each in {*usage, *used}}


def standings(
    projects: Mapping[str, Project], wanted: Mapping[str, float], sharpness: float
) -> dict[str, Standing]:
    """The standing of each project that has waiting jobs.

    A strong pull towards equal usage would starve large jobs, whose owners are always the heavy
    users. So having had more than the other waiting projects costs a little. It costs a lot to have
    had more than a share of the whole cloud, which is divided among the projects with a backlog.

    :param wanted: by project, the part of the cloud's GPUs that its waiting jobs ask for.
    """
    waiting = {key: projects[key] for key in wanted}
    contending = {
        key: each.weight * min(1, wanted[key] / _BACKLOG) for key, each in waiting.items()
    }
    all_weights, all_contending = sum(p.weight for p in waiting.values()), sum(contending.values())
    used_by_waiting = sum(each.usage for each in waiting.values())
    used_by_all = sum(each.usage for each in projects.values())

    def standing(key: str, project: Project) -> Standing:
        if not (project.usage and sharpness):
            return Standing()
        rivals = all_contending - contending[key]
        overuse = max(1, project.usage / used_by_all * (1 + rivals / project.weight))
        lead = max(1, project.usage / used_by_waiting * all_weights / project.weight)
        mild = min(_MILD, sharpness * math.log2(lead))
        strong = min(_STRONG, sharpness * math.log2(overuse))
        return Standing(factor=0.5 ** (mild + strong), penalty=2**strong)

    return {key: standing(key, project) for key, project in waiting.items()}
