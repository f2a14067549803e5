"""A replay's figures, as rows. Times are in hours."""

from __future__ import annotations

import statistics
from typing import Callable, Hashable, NamedTuple, Sequence, TypeVar

from nvlink_sched.queue.policy.needs import size_class
from nvlink_sched.queue.simulate.replay import Result, Run

_LARGE_GPUS = 16

Key = TypeVar("Key", bound=Hashable)


class PolicyRow(NamedTuple):
    policy: str
    jobs: int
    mean_wait_h: float | None
    mean_wait_h_from_16_gpus: float | None
    longest_wait_h: float
    idle_while_waiting_percent: float
    preemptions: int
    median_estimate_error_h: float | None
    """Of the starts that were estimated when a job arrived and had to wait."""


class TeamRow(NamedTuple):
    policy: str
    team: str
    jobs: int
    mean_wait_h: float | None
    gpu_hours: float
    contended_percent: float | None
    """Its part of the GPU time that teams had while they and another team had jobs waiting."""


class SizeRow(NamedTuple):
    policy: str
    gpus: int
    """Rounded up to a power of two."""
    jobs: int
    mean_wait_h: float | None
    longest_wait_h: float


def _mean_wait_h(runs: Sequence[Run]) -> float | None:
    return round(statistics.fmean(each.wait_s for each in runs) / 3600, 3) if runs else None


def _longest_wait_h(runs: Sequence[Run]) -> float:
    return round(max((each.wait_s for each in runs), default=0) / 3600, 2)


def _grouped(result: Result, key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    found: dict[Key, list[Run]] = {}
    for run in result.runs:
        found.setdefault(key(run), []).append(run)
    return found


def by_policy(policy: str, result: Result) -> list[PolicyRow]:
    runs = result.runs
    errors = [abs(r.estimated_start - r.started) for r in runs if r.estimated_start and r.started]
    row = PolicyRow(
        policy=policy,
        jobs=len(runs),
        mean_wait_h=_mean_wait_h(runs),
        mean_wait_h_from_16_gpus=_mean_wait_h([each for each in runs if each.gpus >= _LARGE_GPUS]),
        longest_wait_h=_longest_wait_h(runs),
        idle_while_waiting_percent=round(100 * result.idle_share, 1),
        preemptions=sum(each.preemptions for each in runs),
        median_estimate_error_h=round(statistics.median(errors) / 3600, 3) if errors else None,
    )
    return [row]


def by_team(policy: str, result: Result) -> list[TeamRow]:
    hours = result.contended_hours
    contended = sum(hours.values())
    return [
        TeamRow(
            policy=policy,
            team=team,
            jobs=len(runs),
            mean_wait_h=_mean_wait_h(runs),
            gpu_hours=round(sum(each.gpus * each.ran_s for each in runs) / 3600, 1),
            contended_percent=round(100 * hours.get(team, 0) / contended, 1) if contended else None,
        )
        for team, runs in sorted(_grouped(result, lambda run: run.entry.team).items())
    ]


def by_size(policy: str, result: Result) -> list[SizeRow]:
    sizes = _grouped(result, lambda run: size_class(run.entry.gpus))
    return [
        SizeRow(policy, size, len(runs), _mean_wait_h(runs), _longest_wait_h(runs))
        for size, runs in sorted(sizes.items())
    ]
