"""A replay's figures, as rows."""

from __future__ import annotations

import statistics
from typing import NamedTuple, Sequence

from nvlink_sched.queue.simulate.replay import Result, Run

_LARGE_GPUS = 16


class PolicyRow(NamedTuple):
    policy: str
    jobs: int
    mean_wait_h: float | None
    mean_wait_h_from_16_gpus: float | None
    longest_wait_h: float
    idle_while_waiting_percent: float


class TeamRow(NamedTuple):
    policy: str
    team: str
    jobs: int
    mean_wait_h: float | None
    gpu_hours: float
    contended_percent: float | None
    """Its part of the GPU time that teams had while they and another team had jobs waiting."""


def _mean_wait_h(runs: Sequence[Run]) -> float | None:
    return round(statistics.fmean(each.wait_h for each in runs), 3) if runs else None


def of(policy: str, result: Result) -> PolicyRow:
    runs = result.runs
    large = [each for each in runs if each.gpus >= _LARGE_GPUS]
    return PolicyRow(
        policy=policy,
        jobs=len(runs),
        mean_wait_h=_mean_wait_h(runs),
        mean_wait_h_from_16_gpus=_mean_wait_h(large),
        longest_wait_h=round(max(each.wait_h for each in runs), 2),
        idle_while_waiting_percent=round(100 * result.idle_share, 1),
    )


def by_team(policy: str, result: Result) -> list[TeamRow]:
    teams: dict[str, list[Run]] = {}
    for run in result.runs:
        teams.setdefault(run.entry.team, []).append(run)
    contended = sum(result.contended_hours.values())
    percents = {
        team: round(100 * result.contended_hours.get(team, 0) / contended, 1) if contended else None
        for team in teams
    }
    return [
        TeamRow(
            policy=policy,
            team=team,
            jobs=len(runs),
            mean_wait_h=_mean_wait_h(runs),
            gpu_hours=round(
                sum(each.gpus * (each.ended - each.started) for each in runs) / 3600, 1
            ),
            contended_percent=percents[team],
        )
        for team, runs in sorted(teams.items())
    ]
