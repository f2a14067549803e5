"""Cold-migrate one server at a time, and check each result before confirming it."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import read_nova, read_placement, writes
from nvlink_sched.cloud.calls import Calls, listed
from nvlink_sched.fleet import moves
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import Move
from nvlink_sched.fleet.snapshot import Server
from nvlink_sched.operations import polling
from nvlink_sched.operations.maintenance import outcomes

DISABLED_REASON = "Drained by nvlink-sched"


class MoveFailed(exceptions.DoesNotFit):
    """A move did not go as planned, so no further move may start."""


def carry_out(
    connection: Connection,
    fleet: Fleet,
    planned: Sequence[Move],
    timeout_s: float,
    tell: Callable[[str], None],
) -> list[outcomes.MoveRow]:
    """Make the moves in order. An unexpected result fails its move, and leaves the rest planned."""
    rows = outcomes.planned(fleet, planned)
    if planned:
        tell(outcomes.REBOOTS)
    mover = Mover(connection, fleet, timeout_s, lambda step: tell(f"  {step}"))
    for number, move in enumerate(planned):
        where = move.destination.name if move.destination else "a host that Nova chooses"
        tell(f"[{number + 1}/{len(planned)}] {move.server.name}: {move.source.name} to {where}")
        try:
            rows[number] = outcomes.row(fleet, mover.carry_out(move), "moved")
        except MoveFailed as error:
            rows[number] = outcomes.row(fleet, move, "failed", str(error))
            tell(f"Stopped. {error} Run this again to plan from here.")
            break
    return rows


class Mover:
    def __init__(
        self, connection: Connection, fleet: Fleet, timeout_s: float, say: Callable[[str], None]
    ) -> None:
        self._calls = Calls(connection)
        self._fleet = fleet
        self._timeout_s = timeout_s
        self._say = say

    def carry_out(self, move: Move) -> Move:
        """Make one move, and return it with its real destination and GPUs.

        :raises MoveFailed: an unconfirmed move is then left as it is, for a person to judge.
        """
        server = move.server
        if not move.begun:
            self._begin(move)
        now = self._wait(server, "move")
        if now.status != "VERIFY_RESIZE" and now.host == move.source.name:
            raise MoveFailed(
                f"{server.name} did not move, and is {now.status} on {now.host}. "
                f"'openstack server event list {server.id}' says why."
            )
        done = self._check(move, now)
        migration = self._last_migration(server)
        if migration.migration_type != "migration":
            raise MoveFailed(f"{server.name} has had a {migration.migration_type} meanwhile.")
        self._say("checked; confirming")
        # Otherwise an interrupted run, Nova or the tenant has confirmed it.
        if migration.status == "finished":
            self._act(server, {"confirmResize": None})
        now = self._wait(server, "be confirmed", ("VERIFY_RESIZE",))
        if now.status not in moves.MOVABLE:
            raise MoveFailed(f"{server.name} is {now.status} on {now.host} after its move.")
        # Nova may release the source after it calls the server active again.
        self._until(
            lambda: not read_placement.consumers(self._calls, [migration.uuid]),
            f"{server.name} to free its old GPUs",
        )
        return done

    def _last_migration(self, server: Server) -> Any:
        history = listed(self._calls.connection.compute.migrations, server_id=server.id)
        return max(history, key=lambda each: int(each.id))

    def _begin(self, move: Move) -> None:
        server, now = move.server, self._server(move.server)
        locked_since = now.locked and not server.locked
        if (now.host, now.flavor) != (move.source.name, server.flavor) or (
            locked_since or now.task_state or now.status not in moves.MOVABLE
        ):
            state = "locked" if locked_since else now.task_state or now.status
            raise MoveFailed(f"{server.name} changed since the plan: it is {state} on {now.host}.")
        self._act(server, {"migrate": move.destination and {"host": move.destination.name}})
        self._say("moving")

    def _check(self, move: Move, now: Server) -> Move:
        consumer = read_placement.consumers(self._calls, [now.id]).get(now.id)
        snapshot = self._fleet.snapshot
        providers = consumer.allocations if consumer else {}
        held = [snapshot.gpus[each] for each in providers if each in snapshot.gpus]
        problem = moves.fault(self._fleet, move, now.host, held)
        if problem:
            advice = ""
            if now.status == "VERIFY_RESIZE":
                advice = f" It is not confirmed: 'openstack server migration revert {now.id}'."
            raise MoveFailed(f"{now.name} {problem}.{advice}")
        host = next((host for host in snapshot.hosts if host.name == now.host), None)
        return move._replace(
            destination=host, gpus=tuple(sorted(gpu.address for at, gpu in held if at is host))
        )

    def _act(self, server: Server, body: dict[str, Any]) -> None:
        path = f"/servers/{server.id}/action"
        try:
            writes.send(self._calls.connection, "compute", "POST", path, body)
        except (sdk.BadRequestException, sdk.ConflictException, sdk.NotFoundException) as error:
            raise MoveFailed(f"Nova refused to move {server.name}: {error.details}") from error

    def _server(self, server: Server) -> Server:
        now = read_nova.server(self._calls, server.id)
        if now is None:
            raise MoveFailed(f"{server.name} has been deleted.")
        return now

    def _wait(self, server: Server, what: str, transient: tuple[str, ...] = ()) -> Server:
        def is_idle() -> bool:
            nonlocal server
            server = self._server(server)
            return not server.task_state and server.status not in transient

        self._until(is_idle, f"{server.name} to {what}")
        return server

    def _until(self, reached: Callable[[], bool], what: str) -> None:
        if not polling.until(reached, self._timeout_s):
            raise MoveFailed(f"Waited {self._timeout_s:g} s for {what}. Nova may yet finish.")
