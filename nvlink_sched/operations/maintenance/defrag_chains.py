"""Find a plan of moves quickly, on a fleet of any size. The plan need not be the shortest.

To clear a host, each server in the way goes to a host that has room for it. Where none has, room
is made for it in the same way, by moving smaller servers. That is an *ejection chain*: a server
of four GPUs ejects two of one GPU. Sizes fall along a chain, so every chain ends.

Each host's chain is first priced on the fleet as it is, and only the cheapest few are followed.
"""

from __future__ import annotations

import math
from typing import Callable, Container, Hashable, Iterable, NamedTuple

from nvlink_sched.fleet import freeing
from nvlink_sched.fleet.moves import FleetAfterMoves, MoveRules
from nvlink_sched.fleet.snapshot import Host
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import Occupant

MAX_CLEARINGS = 200
"""Tries at clearing a host, in all chains together."""
_TRIED_AFTER_A_SUCCESS = 2


class _Clearing(NamedTuple):
    """One way to make room on one host."""

    moves: float
    """The estimated number of moves."""
    host: Host
    leaving: tuple[Occupant, ...]


def _among(ids: Container[str]) -> Callable[[Occupant], bool]:
    return lambda occupant: occupant.id in ids


class Chains:
    def __init__(self, rules: MoveRules, start: FleetAfterMoves) -> None:
        self._rules = rules
        self._start = start
        self._clearings = 0
        self._options: dict[Hashable, list[_Clearing]] = {}

    def best(self, demand: Demand, hosts: Iterable[Host]) -> tuple[FleetAfterMoves, Host] | None:
        """The fleet after the moves, and the host on which the demand then fits."""
        found: list[tuple[FleetAfterMoves, Host]] = []
        for option in self._priced(demand, hosts):
            if after := self._clear(self._start, option, demand, frozenset()):
                found.append((after, option.host))
            if len(found) > _TRIED_AFTER_A_SUCCESS or self._clearings > MAX_CLEARINGS:
                break
        return min(found, key=lambda each: len(each[0].moves), default=None)

    def _priced(self, demand: Demand, hosts: Iterable[Host]) -> list[_Clearing]:
        """The ways to make room for the demand on these hosts, cheapest first."""
        options = (each for host in hosts for each in self._options_on(host, demand))
        return sorted(options, key=lambda each: (each.moves, freeing.cost(each.leaving)))

    def _options_on(self, host: Host, demand: Demand) -> Iterable[_Clearing]:
        """First move only servers that can leave at once, then allow those that cost more moves."""
        inventory = self._rules.inventory(self._start, host)
        prices = {
            each.id: self._price(each, host, demand)
            for each in inventory.occupants
            if self._rules.may_leave(each)
        }
        for max_price in sorted(set(prices.values()) - {math.inf}) or [0]:
            able = {key for key, price in prices.items() if price <= max_price}
            leaving = freeing.least(inventory, demand, _among(able))
            if leaving is not None:
                yield _Clearing(sum(prices[each.id] for each in leaving), host, leaving)

    def _price(self, occupant: Occupant, source: Host, wanted: Demand) -> float:
        """The moves that it takes to get a server off its host."""
        if self._rules.has_way_out(self._start, occupant, source):
            return 1
        if not 0 < len(occupant.gpus) < wanted.size:
            return math.inf
        return 1 + next(
            (each.moves for each in self._options_elsewhere(occupant, source)), math.inf
        )

    def _options_elsewhere(self, occupant: Occupant, source: Host) -> Iterable[_Clearing]:
        """The ways to make room for a server elsewhere, cheapest first."""
        rules, server = self._rules, self._rules.server(occupant)
        demand = rules.fleet.demand(server)
        key = (demand, source.zone)
        if key not in self._options:
            hosts = map(rules.host, rules.fleet.open_to(demand))
            self._options[key] = self._priced(demand, (h for h in hosts if h.zone == source.zone))
        for option in self._options[key]:
            inventory = rules.inventory(self._start, option.host)
            if option.host is not source and rules.bar(server, inventory, self._start) is None:
                yield option

    def _clear(
        self, state: FleetAfterMoves, option: _Clearing, demand: Demand, kept: frozenset[str]
    ) -> FleetAfterMoves | None:
        """:param kept: the ids of the hosts that are being cleared further up the chain."""
        self._clearings += 1
        host = option.host
        meant = {each.id for each in option.leaving}
        # Earlier moves of this chain may have changed the host.
        leaving = freeing.least(self._rules.inventory(state, host), demand, _among(meant))
        if leaving is None:
            return None
        for occupant in sorted(leaving, key=lambda each: -len(each.gpus)):
            after = self._send_away(state, occupant, host, kept | {host.id}, demand)
            if after is None:
                return None
            state = after
        return state

    def _send_away(
        self,
        state: FleetAfterMoves,
        occupant: Occupant,
        source: Host,
        kept: frozenset[str],
        wanted: Demand,
    ) -> FleetAfterMoves | None:
        if moved := self._move(state, occupant, source, kept):
            return moved
        if not 0 < len(occupant.gpus) < wanted.size:
            return None
        demand = self._rules.fleet.demand(self._rules.server(occupant))
        for option in self._options_elsewhere(occupant, source):
            if self._clearings > MAX_CLEARINGS:
                break
            # Any other host with room would have served already.
            if option.leaving and option.host.id not in kept:
                cleared = self._clear(state, option, demand, kept)
                if cleared and (moved := self._move(cleared, occupant, source, kept)):
                    return moved
        return None

    def _move(
        self, state: FleetAfterMoves, occupant: Occupant, source: Host, kept: frozenset[str]
    ) -> FleetAfterMoves | None:
        inventories = self._rules.destinations(state, self._rules.server(occupant), source)
        inventory = next((each for each in inventories if each.id not in kept), None)
        return self._rules.after(state, occupant, source, inventory) if inventory else None
