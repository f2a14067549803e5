"""Find the fewest cold migrations after which a flavor fits.

A move takes one server off one host, so a host that needs n servers gone needs n moves at least.
The search first tries to move just those n servers, and then asks ``defrag_chains`` for a plan that
also moves other servers to make room for them. Last it looks, with iterative deepening, for any
shorter plan. On a small fleet that last pass ends, which proves the plan to be the shortest.
"""

from __future__ import annotations

import time
from typing import Hashable, Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched import exceptions
from nvlink_sched.fleet import freeing
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import (
    DEFAULT_PERMISSIONS,
    NO_MOVES,
    FleetAfterMoves,
    Move,
    MovePermissions,
    MoveRules,
)
from nvlink_sched.fleet.snapshot import Flavor, Host, Snapshot
from nvlink_sched.model import fit, holds
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory, Occupant
from nvlink_sched.operations.maintenance import defrag_chains

MAX_MOVES = 8
MAX_STEPS = 10000
"""Moves tried in each of the two passes. Small fleets are searched in full within this limit."""


LONGEST_HOLD_S = 7 * 86400


class DefragPlan(NamedTuple):
    moves: tuple[Move, ...] | None
    """None where no plan was found."""
    hosts: tuple[str, ...]
    """The hosts on which the flavor fits after the moves."""
    proven: bool
    """Whether it is certain that no plan is shorter, or that none is within the limit on moves."""
    devices: Mapping[str, frozenset[str]] = {}
    """What the new servers would get: provider UUIDs, by host id."""
    only_stopped: bool = False
    """The plan moves no running server, and so was preferred even to a shorter plan."""


class _OutOfSteps(Exception):
    pass


def plan(
    fleet: Fleet,
    demand: Demand,
    count: int = 1,
    zone: str | None = None,
    max_moves: int = MAX_MOVES,
    permissions: MovePermissions = DEFAULT_PERMISSIONS,
) -> DefragPlan:
    """A plan that moves only stopped servers, or else the plan with the fewest moves.

    Room for several servers is made one server at a time, which may not take the fewest moves.

    Devices that the queue holds for its first job count as usable, since the room may be meant for
    that job. No server is moved to a host with such a hold.
    """
    if kept := kept_for_a_job(fleet):
        fleet = Fleet(fleet.snapshot.without_holds(lambda hold: hold.kind is holds.Kind.WAITING))
    for name, each in demand.gpus.items():
        free = (host.groups(name).among(host.free_gpu_ids) for host in fleet.inventories.values())
        if sum(map(len, free)) < count * each:
            return DefragPlan(None, (), proven=True)  # Moves only gather free GPUs.
    if any(server.status == "SHUTOFF" for server in fleet.snapshot.servers):
        rules = MoveRules(fleet, kept, permissions._replace(running=False))
        stopped_only = _plan_in_any_scope(rules, demand, count, zone, max_moves)
        if stopped_only.moves:
            return stopped_only._replace(proven=False, only_stopped=True)
    best = _plan_in_any_scope(MoveRules(fleet, kept, permissions), demand, count, zone, max_moves)
    return best._replace(proven=False) if kept and best.moves != () else best


def _plan_in_any_scope(
    rules: MoveRules, demand: Demand, count: int, zone: str | None, max_moves: int
) -> DefragPlan:
    """Plan for each clique if the job must share one, and otherwise once for the whole fleet."""
    scopes: dict[str | None, list[Host]] = {}
    for inventory in rules.fleet.open_to(demand):
        if zone in (None, inventory.zone):
            clique = fit.clique(demand, inventory) if demand.one_clique and count > 1 else None
            scopes.setdefault(clique, []).append(rules.host(inventory))
    best = DefragPlan(None, (), count == 1)
    for hosts in scopes.values():
        limit = max_moves if best.moves is None else len(best.moves) - 1
        if limit < 0:
            break
        found = _plan_within(rules, demand, hosts, count, limit)
        if found.moves is not None or count == 1:
            best = found
    return best


def kept_for_a_job(fleet: Fleet) -> set[str]:
    """The ids of the hosts on which the queue keeps devices for a waiting job."""
    waiting = holds.Kind.WAITING
    return {
        h.id for h in fleet.hosts if any(each.kind is waiting for each in h.inventory.all_holds)
    }


def _plan_within(
    rules: MoveRules, demand: Demand, hosts: Sequence[Host], count: int, max_moves: int
) -> DefragPlan:
    state, proven = NO_MOVES, True
    chosen: list[str] = []
    devices: dict[str, frozenset[str]] = {}

    def hold(host: Host) -> FleetAfterMoves:
        """Keep a host's room for the new servers, so that no later move takes it."""
        inventory = rules.inventory(state, host)
        for _ in range(min(fit.count(demand, inventory), count - len(chosen))):
            inventory = fit.place(demand, inventory, f"wanted-{len(chosen)}")
            chosen.append(host.name)
            new = inventory.occupants[-1]
            devices[host.id] = new.gpus.union(new.other_devices, devices.get(host.id, ()))
        return state._replace(changed={**state.changed, host.id: inventory})

    for host in hosts:
        if len(chosen) < count and fit.fits(demand, rules.inventory(state, host)):
            state = hold(host)
    while len(chosen) < count:
        search = _Search(rules, demand, hosts)
        found = search.shortest(state, max_moves - len(state.moves))
        proven = search.complete and count == 1
        if found is None:
            return DefragPlan(None, (), proven)
        state, host = found
        state = hold(host)
    names = tuple(dict.fromkeys(chosen))
    return DefragPlan(state.moves, names, proven or not state.moves, devices)


class _Search:
    def __init__(self, rules: MoveRules, demand: Demand, hosts: Sequence[Host]) -> None:
        self.complete = True
        self._rules = rules
        self._demand = demand
        self._hosts = hosts
        self._steps = 0
        self._failed: dict[Hashable, int] = {}

    def shortest(
        self, start: FleetAfterMoves, max_moves: int
    ) -> tuple[FleetAfterMoves, Host] | None:
        for host in self._hosts:
            if fit.fits(self._demand, self._rules.inventory(start, host)):
                return start, host
        needs = ((self._need(self._rules.inventory(start, host)), host) for host in self._hosts)
        targets = sorted(
            ((freeing.cost(need), host) for need, host in needs if need is not None),
            key=lambda target: target[0],
        )
        direct = [(need, host) for (need, *_), host in targets if need <= max_moves]
        found = self._first(start, direct)
        longest = len(found[0].moves) - len(start.moves) - 1 if found else max_moves
        if direct and longest > direct[0][0]:
            chained = defrag_chains.Chains(self._rules, start).best(self._demand, self._hosts)
            if chained and (length := len(chained[0].moves) - len(start.moves)) <= longest:
                found, longest = chained, length - 1
        indirect = [
            (moves, host) for moves in range(longest + 1) for need, host in direct if need < moves
        ]
        found = self._first(start, indirect) or found
        if found and len(found[0].moves) - len(start.moves) == direct[0][0]:
            self.complete = True
        return found

    def _first(
        self, start: FleetAfterMoves, tries: list[tuple[int, Host]]
    ) -> tuple[FleetAfterMoves, Host] | None:
        self._steps = 0
        try:
            for moves, host in tries:
                if (state := self._clear(start, host, moves)) is not None:
                    return state, host
        except _OutOfSteps:
            self.complete = False
        return None

    def _need(self, inventory: HostInventory) -> tuple[Occupant, ...] | None:
        return freeing.least(inventory, self._demand, self._rules.may_leave)

    def _clear(self, state: FleetAfterMoves, target: Host, left: int) -> FleetAfterMoves | None:
        """The state in which the flavor fits on ``target`` after at most ``left`` more moves."""
        need = self._need(self._rules.inventory(state, target))
        if need is None or len(need) > left:
            return None
        if not need:
            return state
        key = (target.id, frozenset(_placements(state)))
        if self._failed.get(key, 0) >= left:
            return None
        for source, occupant in self._movers(state, target, left, spare=left > len(need)):
            self._step(state)
            for inventory in self._rules.destinations(state, self._rules.server(occupant), source):
                self._step(state)
                after = self._rules.after(state, occupant, source, inventory)
                if (done := self._clear(after, target, left - 1)) is not None:
                    return done
        self._failed[key] = left
        return None

    def _movers(
        self, state: FleetAfterMoves, target: Host, left: int, spare: bool
    ) -> Iterator[tuple[Host, Occupant]]:
        inventory = self._rules.inventory(state, target)
        in_order = sorted(inventory.occupants, key=lambda each: (each.is_running, -len(each.gpus)))
        for occupant in in_order:
            self._step(state)
            if self._rules.may_leave(occupant) and self._rules.has_way_out(state, occupant, target):
                need = self._need(inventory.without(occupant))
                if need is not None and len(need) < left:
                    yield target, occupant
        if not spare:
            return
        for other in self._rules.fleet.hosts:
            if other is not target and other.zone == target.zone:
                occupants = self._rules.inventory(state, other).occupants
                yield from ((other, each) for each in occupants if self._rules.may_leave(each))

    def _step(self, state: FleetAfterMoves) -> None:
        # A step looks at every host that has changed, which for a large job is many.
        self._steps += 1 + len(state.changed) // 16
        if self._steps > MAX_STEPS:
            raise _OutOfSteps


def _placements(state: FleetAfterMoves) -> Iterator[tuple[str, str, frozenset[str]]]:
    for host_id, inventory in state.changed.items():
        moved = (each for each in inventory.occupants if each.id in state.whereabouts)
        yield from ((each.id, host_id, each.gpus) for each in moved)


def new_hold(project_id: str, flavor: Flavor, seconds: float) -> holds.Hold:
    """The hold that keeps the room which a defrag makes for one project's use of a flavor."""
    if not 0 < seconds <= LONGEST_HOLD_S:
        raise exceptions.Error("A hold lasts from 1s to 7d. For longer, make a reservation.")
    key = holds.key_for_flavor(project_id, flavor.id)
    return holds.Hold(holds.Kind.DEFRAG, key, round(time.time() + seconds))


def without_earlier_hold(snapshot: Snapshot, hold: holds.Hold) -> Snapshot:
    """The snapshot without the devices that an earlier run held for this project and flavor."""
    return snapshot.without_holds(lambda each: each.key == hold.key)
