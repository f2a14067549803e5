"""The jobs of a trace, and the habits that a replay can give their users."""

from __future__ import annotations

import random
from typing import Iterable, NamedTuple, Sequence

_ROUND_LIMITS_H = (1, 4, 12, 24, 72, 168, 720, 2400)


class Entry(NamedTuple):
    arrival: float
    duration: float
    gpus: int
    team: str = ""
    limit: float | None = None
    """None where the trace does not say, and infinite where it says that there is no limit."""
    user: str = ""
    priority: str = "normal"
    preemptible: bool = False
    models: tuple[str, ...] = ()
    """The GPU models that will do, best first. Without any, all will."""
    servers: int = 0
    """How many servers the GPUs are in, if the trace says."""


def with_random_limits(
    entries: Iterable[Entry], factors: tuple[float, float], seed: int
) -> list[Entry]:
    """Give each job without a time limit one that is a random multiple of its true length."""
    rng = random.Random(seed)
    return [
        each._replace(limit=each.duration * rng.uniform(*factors)) if each.limit is None else each
        for each in entries
    ]


def with_round_limits(entries: Sequence[Entry]) -> list[Entry]:
    """Give each job without a time limit the round limit that covers its team's longest job."""
    longest: dict[str, float] = {}
    for each in entries:
        longest[each.team] = max(each.duration, longest.get(each.team, 0))
    limits = {
        team: next((3600 * hours for hours in _ROUND_LIMITS_H if 3600 * hours >= seconds), seconds)
        for team, seconds in longest.items()
    }
    return [
        each._replace(limit=limits[each.team]) if each.limit is None else each for each in entries
    ]


def with_preemptible(entries: Iterable[Entry], share: float, seed: int) -> list[Entry]:
    """Make each job preemptible with some probability."""
    rng = random.Random(f"preemptible {seed}")
    return [each._replace(preemptible=rng.random() < share) for each in entries]
