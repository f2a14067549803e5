"""Where a request for several servers may go, settled before the first one is placed."""

from __future__ import annotations

from typing import AbstractSet, Iterable, NamedTuple


class HostCount(NamedTuple):
    host: str
    clique: str | None
    servers: int
    """How many of the request's servers the host holds."""
    is_last_resort: bool = False
    """The last build on the host failed, or the host has a maintenance window."""


class CliqueRule(NamedTuple):
    """The request must stay in one clique."""

    occupied: AbstractSet[str] = frozenset()
    """The cliques that the job has servers in already."""
    excluded: AbstractSet[str] = frozenset()
    job_size: int = 0
    """How many servers the clique must hold, where more will follow this request."""
    roomiest: bool = False
    """More servers may follow, and nobody has said how many."""
    home: AbstractSet[str] = frozenset()
    """The clique that an evacuated job prefers, and settles for if none holds all of it."""

    def allows(self, clique: str | None) -> bool:
        if clique is None or clique in self.excluded:
            return False
        return not self.occupied or self.occupied == {clique}


class Scope(NamedTuple):
    """The hosts that a request is confined to."""

    hosts: frozenset[str]
    """Empty where the request does not fit."""
    clique: str | None
    fit: int
    """How many servers those hosts hold, or the most that fit anywhere."""
    fit_on_sound_hosts: int = 0


def scopes(
    rooms: Iterable[HostCount], servers: int, rule: CliqueRule | None, one_host: bool
) -> list[Scope]:
    """A scope for each clique that the rule allows, or without a rule one scope of all hosts."""
    whole_job = max(servers, rule.job_size if rule else 0)
    domains: dict[str | None, list[HostCount]] = {}
    for host in rooms:
        if rule is None or rule.allows(host.clique):
            domains.setdefault(host.clique if rule else None, []).append(host)

    def room(hosts: Iterable[HostCount]) -> int:
        counts = [each.servers for each in hosts]
        return max(counts, default=0) if one_host else sum(counts)

    found = []
    for clique, members in domains.items():
        useful = (each.host for each in members if each.servers >= (whole_job if one_host else 1))
        sound = [each for each in members if not each.is_last_resort]
        found.append(Scope(frozenset(useful), clique, room(members), room(sound)))
    return found


def plan(
    rooms: Iterable[HostCount], servers: int, rule: CliqueRule | None, one_host: bool
) -> Scope:
    """The clique that holds the job, by default the tightest. Without a rule, all hosts."""
    wishes = rule or CliqueRule()
    whole_job = max(servers, wishes.job_size)
    every = scopes(rooms, servers, rule, one_host)
    fitting = [each for each in every if each.fit >= whole_job]
    fitting = fitting or [each for each in every if each.clique in wishes.home and each.hosts]

    def preference(scope: Scope) -> tuple[bool, bool, int, str]:
        needs_a_last_resort = scope.fit_on_sound_hosts < whole_job
        size = -scope.fit_on_sound_hosts if wishes.roomiest else scope.fit
        return needs_a_last_resort, scope.clique not in wishes.home, size, scope.clique or ""

    if fitting:
        return min(fitting, key=preference)
    return Scope(frozenset(), None, max((each.fit for each in every), default=0))


def segments(servers: int, size: int | None) -> list[int]:
    """How many servers each part of a job has. The last takes what is left."""
    size = size or servers
    return [min(size, servers - done) for done in range(0, servers, size)]
