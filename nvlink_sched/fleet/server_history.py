"""A server's past, and the times in it when it held its GPUs."""

from __future__ import annotations

import dataclasses
import datetime
from typing import Iterator, NamedTuple, Sequence

from nvlink_sched.fleet.snapshot import Flavor

_POSSIBLE_ON_THE_SHELF = (
    *("shelveOffload", "lock", "unlock", "attach_volume", "detach_volume", "extend_volume"),
    *("delete", "restore"),
)


class Period(NamedTuple):
    start: datetime.datetime
    end: datetime.datetime


class Action(NamedTuple):
    """One line of ``openstack server event list`` that Nova did not mark as failed."""

    at: datetime.datetime
    name: str


@dataclasses.dataclass(frozen=True)
class ServerHistory:
    """A server that has run, as far as Nova remembers it."""

    id: str
    project_id: str
    flavor: Flavor
    """The server's last flavor. Nova's API does not tell which it had before a resize."""
    created: datetime.datetime
    last_started: datetime.datetime
    """Nova's ``launched_at``, which each unshelve, resize and rebuild moves on."""
    deleted: datetime.datetime | None = None
    actions: Sequence[Action] = ()
    """Oldest first."""
    name: str = ""
    user_id: str = ""
    is_on_a_host: bool = False
    """If so, a last shelve with no unshelve after it has not taken effect."""

    def held(self, until: datetime.datetime) -> Iterator[Period]:
        """When the server had its GPUs: all of its life, except while it was shelved."""
        since: datetime.datetime | None = self.created
        actions = list(self._shelves_and_unshelves())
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

    def _shelves_and_unshelves(self) -> Iterator[Action]:
        """Nova does not mark a shelve as failed where Glance refused its image."""
        telling = [each for each in self.actions if each.name not in _POSSIBLE_ON_THE_SHELF]
        for action, following in zip(telling, [*telling[1:], None]):
            has_worked = following.name == "unshelve" if following else not self.is_on_a_host
            if action.name == "unshelve" or (action.name == "shelve" and has_worked):
                yield action

    def hours(self, period: Period) -> float:
        overlaps = (
            min(end, period.end) - max(start, period.start) for start, end in self.held(period.end)
        )
        return sum(max(0.0, overlap.total_seconds()) for overlap in overlaps) / 3600
