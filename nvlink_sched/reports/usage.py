"""The GPUs that projects hold now, and their GPU-hours over a period."""

from __future__ import annotations

import collections
from typing import Iterable

from nvlink_sched.fleet.demand import Demands
from nvlink_sched.fleet.server_history import Period, ServerHistory
from nvlink_sched.fleet.snapshot import Flavor, Snapshot
from nvlink_sched.model import specs


def gpus_of(flavor: Flavor, demands: Demands) -> dict[str, int]:
    """By model."""
    found = {demands.models[name]: count for name, count in demands.of(flavor).gpus.items()}
    model, count = flavor.extra_specs.get(specs.MODEL), flavor.extra_specs.get(specs.GPUS, "")
    # The last host of a model may be gone, and its past is still to be counted.
    if not found and model and count.isdecimal() and flavor.aliases:
        return {model: int(count)}
    return found


def gpus_now(snapshot: Snapshot) -> collections.Counter[tuple[str, str]]:
    """By project id and model, from Placement: what Nova counts against a limit."""
    return collections.Counter(
        (consumer.project_id, gpu.model)
        for consumer in snapshot.consumers
        for _, gpu in snapshot.held(consumer.id)
    )


def gpu_hours(
    lives: Iterable[ServerHistory], demands: Demands, period: Period
) -> dict[tuple[str, str], float]:
    """By project id and model."""
    found: dict[tuple[str, str], float] = collections.defaultdict(float)
    for life in lives:
        hours = life.hours(period)
        for model, count in gpus_of(life.flavor, demands).items() if hours else ():
            found[life.project_id, model] += count * hours
    return dict(found)


def resized(lives: Iterable[ServerHistory], period: Period) -> list[str]:
    """The ids of the servers that may have had another flavor for some of the period."""
    return sorted(
        life.id
        for life in lives
        if life.hours(period)
        and any(action.name == "resize" and action.at > period.start for action in life.actions)
    )
