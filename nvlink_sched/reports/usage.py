"""The GPUs that projects hold now, and their GPU-hours over a period."""

from __future__ import annotations

import collections
import dataclasses
import datetime
from typing import Iterable, Iterator, NamedTuple, Sequence

from nvlink_sched.model import specs
from nvlink_sched.reports.demand import Demands
from nvlink_sched.reports.snapshot import Flavor, Snapshot


class Period(NamedTuple):
    start: datetime.datetime
    end: datetime.datetime


class Action(NamedTuple):
    """One line of ``openstack server event list`` that Nova did not mark as failed."""

    at: datetime.datetime
    name: str


@dataclasses.dataclass(frozen=True)
class Life:
    """A server that has run, as far as Nova remembers it."""

    id: str
    project_id: str
    flavor: Flavor
    """Its last one. Nova's API does not tell which it had before a resize."""
    created: datetime.datetime
    last_started: datetime.datetime
    """Nova's ``launched_at``, which each unshelve, resize and rebuild moves on."""
    deleted: datetime.datetime | None = None
    actions: Sequence[Action] = ()
    """Oldest first."""

    def held(self, until: datetime.datetime) -> Iterator[Period]:
        """When it had its GPUs: all its life, but for the time on the shelf."""
        since: datetime.datetime | None = self.created
        actions = [each for each in self.actions if each.name in ("shelve", "unshelve")]
        for action, following in zip(actions, [*actions[1:], None]):
            if action.name == "shelve" and since is not None:
                yield Period(since, action.at)
                since = None
            # An unshelve that finds no host is not marked as failed. It shows by being tried
            # again, or by the server not having started since.
            elif action.name == "unshelve" and since is None:
                retried = following is not None and following.name == "unshelve"
                if not retried and self.last_started >= action.at:
                    since = action.at
        if since is not None:
            yield Period(since, self.deleted or until)

    def hours(self, period: Period) -> float:
        overlaps = (
            min(end, period.end) - max(start, period.start) for start, end in self.held(period.end)
        )
        return sum(max(0.0, overlap.total_seconds()) for overlap in overlaps) / 3600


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
    lives: Iterable[Life], demands: Demands, period: Period
) -> dict[tuple[str, str], float]:
    """By project id and model."""
    found: dict[tuple[str, str], float] = collections.defaultdict(float)
    for life in lives:
        hours = life.hours(period)
        for model, count in gpus_of(life.flavor, demands).items() if hours else ():
            found[life.project_id, model] += count * hours
    return dict(found)


def resized(lives: Iterable[Life], period: Period) -> list[str]:
    """The ids of the servers that may have had another flavor for some of the period."""
    return sorted(
        life.id
        for life in lives
        if life.hours(period)
        and any(action.name == "resize" and action.at > period.start for action in life.actions)
    )
