"""Plan the moves that empty a host, or some of its GPUs."""

from __future__ import annotations

from typing import Callable, Collection, NamedTuple, Sequence

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import (
    DEFAULT_PERMISSIONS,
    NO_MOVES,
    FleetAfterMoves,
    Move,
    MovePermissions,
    MoveRules,
)
from nvlink_sched.fleet.snapshot import Host, Server, Snapshot
from nvlink_sched.model import fit
from nvlink_sched.model.inventory import Occupant
from nvlink_sched.operations.maintenance import outcomes

MAX_STEPS = 5000
"""Placements tried, to find room for every server, before the best plan so far is taken."""


class Stranded(NamedTuple):
    server: Server
    reason: str


class DrainPlan(NamedTuple):
    moves: tuple[Move, ...]
    staying: tuple[Stranded, ...]


def servers_on(snapshot: Snapshot, host: Host, addresses: Collection[str]) -> list[Server]:
    """The servers on the host's GPUs at these addresses; with no address, all its servers."""
    if not addresses:
        return snapshot.servers_on(host)
    gpus = (gpu for at, gpu in snapshot.gpus.values() if at.id == host.id)
    holders = (snapshot.server_of(gpu.consumer) for gpu in gpus if gpu.address in addresses)
    return list({server.id: server for server in holders if server}.values())


def plan(
    fleet: Fleet,
    host: Host,
    addresses: Collection[str] = (),
    permissions: MovePermissions = DEFAULT_PERMISSIONS,
) -> DrainPlan:
    """:param addresses: empty only these GPUs."""
    leaving = servers_on(fleet.snapshot, host, addresses)
    return plan_by(MoveRules(fleet, permissions=permissions), host, leaving)


def plan_by(rules: MoveRules, host: Host, leaving: Sequence[Server]) -> DrainPlan:
    """The largest servers go first, and the servers of one job go one after another."""

    def order(occupant: Occupant) -> tuple[int, str, str]:
        server = rules.server(occupant)
        first_of_job = min(each.name or each.id for each in fleet.snapshot.job_of(server))
        return -len(occupant.gpus), first_of_job, server.name or server.id

    fleet = rules.fleet
    ids = {server.id for server in leaving}
    occupants = (each for each in fleet.inventories[host.id].occupants if each.id in ids)
    movable = [each for each in occupants if each.gpus and rules.may_leave(each)]
    state = _Packer(rules, host).best(sorted(movable, key=order))

    # Servers without our GPUs go last: Nova might put one where a GPU server needs the room.
    moves, staying = list(state.moves), []
    for server in leaving:
        if server.id in state.whereabouts:
            continue
        reason = rules.immovable(server)
        if reason is None and not (fleet.demand(server).gpus or fleet.snapshot.held(server.id)):
            moves.append(Move(server, host, None))
        else:
            staying.append(Stranded(server, reason or _why_not(rules, state, server, host)))
    return DrainPlan(tuple(moves), tuple(staying))


def report_staying(
    fleet: Fleet, host: Host, planned: DrainPlan, tell: Callable[[str], None]
) -> list[outcomes.MoveRow]:
    """A row and a sentence for each server that the plan leaves on the host."""
    rows = []
    for server, reason in planned.staying:
        rows.append(outcomes.row(fleet, Move(server, host, None), "stays", reason))
        tell(f"{server.name} {reason}.")
    return rows


class _Packer:
    """Places the largest server first on the scheduler's choice; backtracks if one is stranded."""

    def __init__(self, rules: MoveRules, host: Host) -> None:
        self._rules = rules
        self._host = host
        self._steps = 0
        self._best = NO_MOVES

    def best(self, occupants: Sequence[Occupant]) -> FleetAfterMoves:
        self._place(NO_MOVES, occupants)
        return self._best

    def _place(self, state: FleetAfterMoves, waiting: Sequence[Occupant]) -> None:
        def hopeless() -> bool:
            beaten = len(state.moves) + len(waiting) <= len(self._best.moves)
            return beaten or self._steps > MAX_STEPS

        if len(state.moves) > len(self._best.moves):
            self._best = state
        if hopeless():
            return
        first, *rest = waiting
        for inventory in self._rules.destinations(state, self._rules.server(first), self._host):
            self._steps += 1
            self._place(self._rules.after(state, first, self._host, inventory), rest)
            if hopeless():
                return
        self._place(state, rest)


def _why_not(rules: MoveRules, state: FleetAfterMoves, server: Server, host: Host) -> str:
    fleet = rules.fleet
    demand = fleet.demand(server)
    if not demand.gpus:
        return "has a PCI alias of unknown class; name it with --alias"
    if not fleet.snapshot.held(server.id):
        return "has no GPUs allocated in Placement; see `audit`"
    inventories = (rules.inventory(state, rules.host(each)) for each in fleet.open_to(demand))
    others = [each for each in inventories if each.id != host.id]
    fitting = [each for each in others if fit.fits(demand, each.opened_for_move(server.tags))]
    bars = {rules.bar(server, inventory, state) for inventory in fitting}
    if not fitting:
        for inventory in others:
            closed = inventory.closed_units
            if closed and fit.fits(demand, inventory.opened(closed)):
                kinds = sorted({hold.kind.value for hold in inventory.hold_by_key.values()})
                return (
                    f"has nowhere to go: the room on {inventory.name} is held ({', '.join(kinds)})"
                    "; see `hold list`"
                )
        return f"has nowhere to go: no other host has room for {demand.size} GPUs in one group"
    if None in bars:
        return "has nowhere to go: the hosts with room run plain nova-compute, which could split it"
    return f"has nowhere to go: each host with room {' or '.join(sorted(map(str, bars)))}"
