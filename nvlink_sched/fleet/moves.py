"""Which cold migrations are allowed, and what a fleet looks like after some."""

from __future__ import annotations

import collections
import heapq
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.room import HostRoom, Occupant, stock_of
from nvlink_sched.fleet.snapshot import Device, Host, Server, ServerGroup
from nvlink_sched.model import fit, holds
from nvlink_sched.model.demand import Demand

MOVABLE = ("ACTIVE", "SHUTOFF")


class Move(NamedTuple):
    server: Server
    source: Host
    destination: Host | None
    """None leaves the choice to Nova, for a server without our GPUs."""
    gpus: tuple[str, ...] = ()
    """The addresses that it is expected to get."""
    begun: bool = False
    """An earlier run started it, so it is only checked and confirmed."""


class State(NamedTuple):
    """A fleet after some moves."""

    moves: tuple[Move, ...] = ()
    changed: Mapping[str, HostRoom] = {}
    """By host id."""
    whereabouts: Mapping[str, str] = {}
    """The new host's name, by server id."""


START = State()


class Leeway(NamedTuple):
    """Which servers the operator lets a plan move."""

    spared_projects: frozenset[str] = frozenset()
    """By id."""
    locked: bool = False
    running: bool = True


USUAL = Leeway()


class Rules:
    def __init__(self, fleet: Fleet, closed: Collection[str] = (), leeway: Leeway = USUAL) -> None:
        """:param closed: the ids of hosts to which nothing may move."""
        self.fleet = fleet
        self._leeway = leeway
        self._closed = closed
        self._by_name = {room.host.name: room for room in fleet.rooms.values()}
        self._groups = {m: group for group in fleet.snapshot.groups for m in group.members}
        self._takers: dict[tuple[Demand, str, frozenset[str]], list[HostRoom]] = {}

    def room(self, state: State, host: Host) -> HostRoom:
        return state.changed.get(host.id) or self.fleet.rooms[host.id]

    def source(self, server: Server) -> HostRoom | None:
        return self._by_name.get(server.host or "")

    def immovable(self, server: Server) -> str | None:
        """Why a server must stay where it is."""
        group, source = self._groups.get(server.id), self.source(server)
        if server.project_id in self._leeway.spared_projects:
            return "belongs to a project that is left alone"
        if server.locked and not self._leeway.locked:
            return "is locked"
        if server.status == "ACTIVE" and not self._leeway.running:
            return "is running"
        if server.status not in MOVABLE:
            return f"is {server.status}, not ACTIVE or SHUTOFF"
        if not self.fleet.snapshot.at_rest(server):
            return f"is busy ({server.task_state or 'being moved'})"
        if source and not source.host.up:
            return "is on a host that is down, and can only be evacuated"
        if group and group.policy == "affinity":
            # Nova counts the server's own host as the group's, even for its only member.
            return f"is held on its host by the affinity group {group.name}"
        return None

    def may_leave(self, occupant: Occupant) -> bool:
        """No plan can foresee the room for a server that has only devices other than our GPUs."""
        server = occupant.server
        return (
            server is not None
            and server.id == occupant.id
            and bool(self.fleet.demand(server).gpus if occupant.gpus else not server.flavor.aliases)
            and self.immovable(server) is None
        )

    def bar(self, server: Server, room: HostRoom, state: State = START) -> str | None:
        """Why a server's zone, cell, clique or server group keeps it off a host."""
        demand, source = self.fleet.demand(server), self.source(server)
        zone = source.host.zone if source else server.zone
        if zone and room.host.zone != zone:
            return f"is not in zone {zone}"
        if source and source.host.cell and room.host.cell not in ("", source.host.cell):
            return "is in another cell"
        group = self._groups.get(server.id)
        peers = self._peers(server, group, state) if group else {}
        cliques = self.cliques(server, state) if demand.one_clique else set()
        if len(cliques) > 1:
            return "cannot be chosen while the job's other servers are in several cliques"
        if cliques and fit.clique(demand, room.stock) not in cliques:
            return "is in another clique"
        here = peers.get(room.host.name, 0)
        if group and group.policy == "anti-affinity" and here >= group.max_per_host:
            return f"has a member of the anti-affinity group {group.name}"
        if group and group.policy == "affinity" and (source or peers) and not here:
            return f"is not the host of the affinity group {group.name}"
        return None

    def cliques(self, server: Server, state: State = START) -> set[str]:
        """Those of its job's other servers, or else its own. Hosts that are up count first."""
        demand = self.fleet.demand(server)
        of_others: dict[bool, set[str]] = {True: set(), False: set()}
        own: dict[bool, set[str]] = {True: set(), False: set()}
        for member in self.fleet.snapshot.job_of(server):
            room = self._by_name.get(state.whereabouts.get(member.id, member.host or ""))
            if room and (clique := fit.clique(demand, room.stock)):
                (own if member.id == server.id else of_others)[room.host.up].add(clique)
        return of_others[True] or own[True] or of_others[False] or own[False]

    def _peers(self, server: Server, group: ServerGroup, state: State) -> Mapping[str, int]:
        """How many of a group's other members each host has."""
        known = self.fleet.snapshot.server_by_id
        others = (known[each] for each in group.members if each != server.id and each in known)
        hosts = (state.whereabouts.get(peer.id, peer.host) for peer in others)
        return collections.Counter(host for host in hosts if host)

    def takers(self, server: Server, source: Host) -> list[HostRoom]:
        """The hosts of its zone that had room for a server before any move, best first."""
        demand = self.fleet.demand(server)
        key = (demand, source.zone, holds.move_tags_among(server.tags))
        if key not in self._takers:
            rooms = (room for room in self.fleet.open_to(demand) if room.host.zone == source.zone)
            fitting = (room for room in rooms if fit.admits_move(demand, room.stock_for(server)))
            self._takers[key] = sorted(fitting, key=lambda room: _rank(demand, room, server))
        return self._takers[key]

    def destinations(self, state: State, server: Server, source: Host) -> Iterator[HostRoom]:
        """Where a server may go next, in the scheduler's order of preference."""
        demand = self.fleet.demand(server)
        changed = [
            room
            for room in state.changed.values()
            if fit.barrier(demand, room.stock) is None
            and fit.admits_move(demand, room.stock_for(server))
        ]
        same = (room for room in self.takers(server, source) if room.host.id not in state.changed)

        def rank(room: HostRoom) -> fit.Rank:
            return _rank(demand, room, server)

        for room in heapq.merge(sorted(changed, key=rank), same, key=rank):
            is_open = room.host.id != source.id and room.host.id not in self._closed
            if is_open and self.bar(server, room, state) is None:
                yield room

    def has_way_out(self, state: State, occupant: Occupant, source: Host) -> bool:
        assert occupant.server is not None
        return any(self.destinations(state, occupant.server, source))

    def after(self, state: State, occupant: Occupant, source: Host, destination: HostRoom) -> State:
        server = occupant.server
        assert server is not None
        landed = destination.place(self.fleet.demand(server), server.id, server)
        gpus = tuple(landed.addresses(landed.occupants[-1].gpus))
        left = self.room(state, source).without(occupant)
        return State(
            (*state.moves, Move(server, source, landed.host, gpus)),
            {**state.changed, source.id: left, landed.host.id: landed},
            {**state.whereabouts, server.id: landed.host.name},
        )


def _rank(demand: Demand, room: HostRoom, server: Server) -> fit.Rank:
    """A server without GPUs goes where it keeps the fewest GPUs from their CPUs and RAM."""
    if demand.gpus:
        return fit.best_rank(demand, room.stock_for(server))
    return fit.Rank(free_gpus=sum(1 + len(pool.free_ids) for pool in room.pools.values()))


def fault(
    fleet: Fleet, move: Move, host: str | None, held: Sequence[tuple[Host, Device]]
) -> str | None:
    """What is wrong with where a move put its server. Any valid group will do."""
    if move.destination and host != move.destination.name:
        return f"landed on {host}, not on {move.destination.name}"
    for name, count in fleet.demand(move.server).gpus.items():
        own = [(at, gpu) for at, gpu in held if gpu.resource_class == name and at.name == host]
        if len(own) != count:
            return f"holds {len(own)} GPUs on {host}, not {count}"
        if not stock_of(own[0][0], ()).pool(name).is_group(gpu.id for _, gpu in own):
            listed = ", ".join(sorted(gpu.address for _, gpu in own))
            return f"got {listed} on {host}, which are not one NVLink group"
    return None
