"""Where a request for several servers may go, settled before the first one is placed."""

from __future__ import annotations

from typing import AbstractSet, Iterable, NamedTuple


class Room(NamedTuple):
    host: str
    clique: str | None
    servers: int
    """How many of the request's servers the host holds."""


class CliqueRule(NamedTuple):
    """The request must stay in one clique."""

    occupied: AbstractSet[str] = frozenset()
    """The cliques that the job has servers in already."""
    excluded: AbstractSet[str] = frozenset()

    def allows(self, clique: str | None) -> bool:
        if clique is None or clique in self.excluded:
            return False
        return not self.occupied or self.occupied == {clique}


class Plan(NamedTuple):
    hosts: frozenset[str]
    """Empty where the request does not fit."""
    clique: str | None
    fit: int
    """How many servers those hosts hold, or the most that fit anywhere."""


def plan(rooms: Iterable[Room], servers: int, rule: CliqueRule | None, one_host: bool) -> Plan:
    """Under a rule, the tightest clique that holds every server; else all useful hosts."""
    domains: dict[str | None, list[Room]] = {}
    for room in rooms:
        if rule is None or rule.allows(room.clique):
            domains.setdefault(room.clique if rule else None, []).append(room)

    plans = []
    for clique, members in domains.items():
        counts = [room.servers for room in members]
        useful = (room.host for room in members if room.servers >= (servers if one_host else 1))
        plans.append(Plan(frozenset(useful), clique, max(counts) if one_host else sum(counts)))
    fitting = [each for each in plans if each.fit >= servers]
    if fitting:
        return min(fitting, key=lambda each: (each.fit, each.clique or ""))
    return Plan(frozenset(), None, max((each.fit for each in plans), default=0))
