"""Which cold migrations are allowed, and what a fleet looks like after some."""

from __future__ import annotations

import collections
import heapq
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Device, Host, Server, ServerGroup
from nvlink_sched.model import fit, holds
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory, Occupant

MOVABLE = ("ACTIVE", "SHUTOFF")


class Move(NamedTuple):
    server: Server
    source: Host
    destination: Host | None
    """None leaves the choice to Nova, for a server without our GPUs."""
    gpus: tuple[str, ...] = ()
    """The PCI addresses that the server is expected to get."""
    begun: bool = False
    """An earlier run started this move, so it is only checked and confirmed."""


class FleetAfterMoves(NamedTuple):
    """A fleet after some moves."""

    moves: tuple[Move, ...] = ()
    changed: Mapping[str, HostInventory] = {}
    """By host id."""
    whereabouts: Mapping[str, str] = {}
    """The new host's name, by server id."""


NO_MOVES = FleetAfterMoves()


class MovePermissions(NamedTuple):
    """Which servers the operator lets a plan move."""

    spared_projects: frozenset[str] = frozenset()
    """By id."""
    locked: bool = False
    running: bool = True
    spared_servers: frozenset[str] = frozenset()
    """By id."""


DEFAULT_PERMISSIONS = MovePermissions()


class MoveRules:
    """The rules of cold migrations. ``evacuation`` adapts them to a host that is down."""

    def __init__(
        self,
        fleet: Fleet,
        closed: Collection[str] = (),
        permissions: MovePermissions = DEFAULT_PERMISSIONS,
    ) -> None:
        """:param closed: the ids of hosts to which nothing may move."""
        self.fleet = fleet
        self._permissions = permissions
        self._closed = closed
        self._by_name = {inventory.name: inventory for inventory in fleet.inventories.values()}
        self._groups = {m: group for group in fleet.snapshot.groups for m in group.members}
        self._takers: dict[tuple[Demand, str, frozenset[str]], list[HostInventory]] = {}

    def inventory(self, state: FleetAfterMoves, host: Host) -> HostInventory:
        return state.changed.get(host.id) or self.fleet.inventories[host.id]

    def host(self, inventory: HostInventory) -> Host:
        return self.fleet.snapshot.host_by_id[inventory.id]

    def server(self, occupant: Occupant) -> Server:
        """The server that an occupant is, if ``may_leave`` accepts that occupant."""
        return self.fleet.snapshot.server_by_id[occupant.id]

    def source(self, server: Server) -> HostInventory | None:
        return self._by_name.get(server.host or "")

    def immovable(self, server: Server) -> str | None:
        """Why a server must stay where it is."""
        group = self._groups.get(server.id)
        if server.project_id in self._permissions.spared_projects:
            return "belongs to a project that is left alone"
        if server.id in self._permissions.spared_servers:
            return "is left alone"
        if server.locked and not self._permissions.locked:
            return "is locked"
        if server.status == "ACTIVE" and not self._permissions.running:
            return "is running"
        if why := self._unfit_state(server):
            return why
        if group and group.policy == "affinity":
            # Nova counts the server's own host as the group's, even for its only member.
            return f"is held on its host by the affinity group {group.name}"
        return None

    def _unfit_state(self, server: Server) -> str | None:
        source = self.source(server)
        if server.status not in MOVABLE:
            return f"is {server.status}, not ACTIVE or SHUTOFF"
        if not self.fleet.snapshot.at_rest(server):
            return f"is busy ({server.task_state or 'being moved'})"
        if source and source.state == "down":
            return "is on a host that is down, and can only be evacuated"
        return None

    def may_leave(self, occupant: Occupant) -> bool:
        """No plan can foresee the room for a server that has only devices other than our GPUs."""
        server = self.fleet.snapshot.server_by_id.get(occupant.id)
        return (
            server is not None
            and bool(self.fleet.demand(server).gpus if occupant.gpus else not server.flavor.aliases)
            and self.immovable(server) is None
        )

    def bar(
        self, server: Server, inventory: HostInventory, state: FleetAfterMoves = NO_MOVES
    ) -> str | None:
        """Why a server's zone, cell, clique or server group keeps it off a host."""
        demand, source = self.fleet.demand(server), self.source(server)
        zone = source.zone if source else server.zone
        if zone and inventory.zone != zone:
            return f"is not in zone {zone}"
        cell = self.host(source).cell if source else ""
        if cell and self.host(inventory).cell not in ("", cell):
            return "is in another cell"
        group = self._groups.get(server.id)
        peers = self._peers(server, group, state) if group else {}
        cliques = self.cliques(server, state) if demand.one_clique else set()
        if len(cliques) > 1:
            return "cannot be chosen while the job's other servers are in several cliques"
        if cliques and fit.clique(demand, inventory) not in cliques:
            return "is in another clique"
        here = peers.get(inventory.name, 0)
        if group and group.policy == "anti-affinity" and here >= group.max_per_host:
            return f"has a member of the anti-affinity group {group.name}"
        if group and group.policy == "affinity" and (source or peers) and not here:
            return f"is not the host of the affinity group {group.name}"
        return None

    def cliques(self, server: Server, state: FleetAfterMoves = NO_MOVES) -> set[str]:
        """The cliques of the job's other servers, or else the server's own. Live hosts go first."""
        demand = self.fleet.demand(server)
        of_others: dict[bool, set[str]] = {True: set(), False: set()}
        own: dict[bool, set[str]] = {True: set(), False: set()}
        for member in self.fleet.snapshot.job_of(server):
            inventory = self._by_name.get(state.whereabouts.get(member.id, member.host or ""))
            if inventory and (clique := fit.clique(demand, inventory)):
                (own if member.id == server.id else of_others)[inventory.state != "down"].add(
                    clique
                )
        return of_others[True] or own[True] or of_others[False] or own[False]

    def _peers(
        self, server: Server, group: ServerGroup, state: FleetAfterMoves
    ) -> Mapping[str, int]:
        """How many of a group's other members each host has."""
        known = self.fleet.snapshot.server_by_id
        others = (known[each] for each in group.members if each != server.id and each in known)
        hosts = (state.whereabouts.get(peer.id, peer.host) for peer in others)
        return collections.Counter(host for host in hosts if host)

    def takers(self, server: Server, source: Host) -> list[HostInventory]:
        """The hosts of a server's zone that had room for it before any move, best first."""
        demand = self.fleet.demand(server)
        key = (demand, source.zone, holds.move_tags_among(server.tags))
        if key not in self._takers:
            inventories = (
                inventory
                for inventory in self.fleet.open_to(demand)
                if inventory.zone == source.zone
            )
            fitting = (
                inventory
                for inventory in inventories
                if fit.admits_move(demand, inventory.opened_for_move(server.tags))
            )
            self._takers[key] = sorted(
                fitting, key=lambda inventory: _rank(demand, inventory, server)
            )
        return self._takers[key]

    def destinations(
        self, state: FleetAfterMoves, server: Server, source: Host
    ) -> Iterator[HostInventory]:
        """Where a server may go next, in the scheduler's order of preference."""
        demand = self.fleet.demand(server)
        changed = [
            inventory
            for inventory in state.changed.values()
            if fit.barrier(demand, inventory) is None
            and fit.admits_move(demand, inventory.opened_for_move(server.tags))
        ]
        same = (
            inventory
            for inventory in self.takers(server, source)
            if inventory.id not in state.changed
        )

        def rank(inventory: HostInventory) -> fit.Rank:
            return _rank(demand, inventory, server)

        for inventory in heapq.merge(sorted(changed, key=rank), same, key=rank):
            is_open = inventory.id != source.id and inventory.id not in self._closed
            if is_open and self.bar(server, inventory, state) is None:
                yield inventory

    def has_way_out(self, state: FleetAfterMoves, occupant: Occupant, source: Host) -> bool:
        return any(self.destinations(state, self.server(occupant), source))

    def after(
        self, state: FleetAfterMoves, occupant: Occupant, source: Host, destination: HostInventory
    ) -> FleetAfterMoves:
        server = self.server(occupant)
        demand = self.fleet.demand(server)
        landed = fit.place(demand, destination, server.id, server.tags, server.is_running)
        gpus = tuple(landed.addresses_of(landed.occupants[-1].gpus))
        left = self.inventory(state, source).without(occupant)
        return FleetAfterMoves(
            (*state.moves, Move(server, source, self.host(landed), gpus)),
            {**state.changed, source.id: left, landed.id: landed},
            {**state.whereabouts, server.id: landed.name},
        )


def _rank(demand: Demand, inventory: HostInventory, server: Server) -> fit.Rank:
    """A server without GPUs goes where it keeps the fewest GPUs from their CPUs and RAM."""
    if demand.gpus:
        return fit.best_rank(demand, inventory.opened_for_move(server.tags))
    models = inventory.managed_groups.values()
    return fit.Rank(free_gpus=sum(1 + len(each.among(inventory.free_gpu_ids)) for each in models))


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
        if not own[0][0].inventory.groups(name).is_group(gpu.id for _, gpu in own):
            listed = ", ".join(sorted(gpu.address for _, gpu in own))
            return f"got {listed} on {host}, which are not one NVLink group"
    return None
