"""Rebuild a dead host's servers on other hosts."""

from __future__ import annotations

from typing import Callable, Collection, NamedTuple

from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import compute_services
from nvlink_sched.fleet import evacuation, owners
from nvlink_sched.fleet.evacuation import EvacuationRules
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import Move, MovePermissions
from nvlink_sched.fleet.snapshot import Host, Server, Snapshot
from nvlink_sched.operations.maintenance import drain_plan, mover, outcomes
from nvlink_sched.operations.maintenance.outcomes import MoveRow

_OVER = ("done", "completed", "error", "failed")
"""The last states of an evacuation's record."""


class Evacuation(NamedTuple):
    host: Host
    permissions: MovePermissions
    includes_jobs: bool = False
    """Evacuate the servers of the queue's jobs too."""

    def plan(self, snapshot: Snapshot, tell: Callable[[str], None]) -> list[MoveRow]:
        """A row for each server. It tells who would lose a disk, and which servers stay."""
        self._check(snapshot)
        fleet = Fleet(snapshot)
        planned = self._plan(EvacuationRules(fleet, permissions=self.permissions))
        for server in (move.server for move in planned.moves):
            if disks := evacuation.lost_disks(server):
                tell(f"{server.name} ({owners.of_server(snapshot, server)}) loses its {disks}.")
        if any(evacuation.lost_disks(move.server) for move in planned.moves):
            tell(
                "Unless the hosts share their storage, those disks start again from the image, and "
                f"{self.host.name} deletes its copies when it returns. Volumes are kept."
            )
        rows = [_row(fleet, move, "planned") for move in planned.moves]
        return rows + self._others(fleet, planned, tell)

    def run(
        self,
        cloud: Connection,
        snapshot: Snapshot,
        read: Callable[[], Snapshot],
        timeout_s: float,
        tell: Callable[[str], None],
    ) -> list[MoveRow]:
        """Plan anew for each server, since a busy cloud does not keep the room that a plan found.

        Only the servers whose losses were told are evacuated. One that fails holds up no other.
        """
        self._check(snapshot)
        self._check_fenced(cloud)
        told = {row.server_id for row in self.plan(snapshot, tell) if row.status == "planned"}
        rows: list[MoveRow] = []
        while True:
            fleet = Fleet(snapshot)
            rules = EvacuationRules(fleet, permissions=self.permissions)
            tried = {row.server_id for row in rows}
            planned = self._plan(rules, leave_out=tried)
            move = next((each for each in planned.moves if each.server.id in told), None)
            if move is None:
                late = "found room only during this run; run it again"
                rows += (_row(fleet, each, "stays", late) for each in planned.moves)
                return rows + self._others(fleet, planned, lambda _: None)
            # Told of one host, the scheduler could not see that a clique holds the whole job.
            if rules.chooses_clique(move.server):
                move = move._replace(destination=None)
            rows.append(_carry_out(cloud, fleet, move, timeout_s, tell))
            snapshot = read()

    def _check(self, snapshot: Snapshot) -> None:
        name = self.host.name
        if name in snapshot.hosts_up:
            raise exceptions.Error(f"{name} is not down. To empty it, use 'host drain {name}'.")
        if snapshot.unseen:
            raise exceptions.Error(
                f"While a cell does not answer, {name} is not known to be down. Mend the cell."
            )
        is_unknown = snapshot.queue is None or snapshot.queue.health == "silent"
        if is_unknown and not self.includes_jobs:
            raise exceptions.Error(
                "The queue has not said which servers belong to its jobs. Mend it, or add "
                "--include-jobs to evacuate those servers too."
            )

    def _check_fenced(self, cloud: Connection) -> None:
        name = self.host.name
        if not any(each["forced_down"] for each in compute_services.read(cloud, name)):
            raise exceptions.Error(
                f"{name} is not known to be down: its nova-compute is silent, but its guests may "
                "still run and write to their disks. Power it off, and say so with 'openstack "
                f"compute service set --down {name} nova-compute'."
            )

    def _is_left_to_the_queue(self, snapshot: Snapshot, server: Server) -> bool:
        return not self.includes_jobs and snapshot.queue_job_of(server) is not None

    def _plan(
        self, rules: EvacuationRules, leave_out: Collection[str] = ()
    ) -> drain_plan.DrainPlan:
        snapshot = rules.fleet.snapshot
        leaving = [
            each
            for each in snapshot.servers_on(self.host)
            if not (each.id in leave_out or self._is_left_to_the_queue(snapshot, each))
        ]
        return drain_plan.plan_by(rules, snapshot.host_by_id[self.host.id], leaving)

    def _others(
        self, fleet: Fleet, planned: drain_plan.DrainPlan, tell: Callable[[str], None]
    ) -> list[MoveRow]:
        rows = drain_plan.report_staying(fleet, self.host, planned, tell)
        for server in fleet.snapshot.servers_on(self.host):
            job = fleet.snapshot.queue_job_of(server)
            if job and not self.includes_jobs:
                note = f"is left to job {job.name}, with {job.restarts_left} restarts to go"
                rows.append(outcomes.row(fleet, Move(server, self.host, None), "left", note))
                tell(f"{server.name} {note}.")
        return rows


def _row(fleet: Fleet, move: Move, status: str, note: str = "") -> MoveRow:
    disks = evacuation.lost_disks(move.server)
    return outcomes.row(fleet, move, status, note or (f"loses its {disks}" if disks else ""))


def _carry_out(
    cloud: Connection, fleet: Fleet, move: Move, timeout_s: float, tell: Callable[[str], None]
) -> MoveRow:
    where = move.destination.name if move.destination else "a host that Nova chooses"
    tell(f"{move.server.name}: {move.source.name} to {where}")
    try:
        return _row(fleet, _Evacuator(cloud, fleet, timeout_s, tell).carry_out(move), "moved")
    except mover.MoveFailed as error:
        tell(str(error))
        return _row(fleet, move, "failed", str(error))


class _Evacuator(mover.Mover):
    def carry_out(self, move: Move) -> Move:
        server = move.server
        self._act(server, {"evacuate": {"host": move.destination.name} if move.destination else {}})
        # Nova ends the server's task before it records the new host, and its migration after.
        self._until(
            lambda: self._last_migration(server).status in _OVER, f"{server.name} to be evacuated"
        )
        now = self._wait(server, "come to rest")
        if now.host == move.source.name or now.status == "ERROR":
            raise mover.MoveFailed(
                f"{server.name} was not evacuated, and is {now.status} on {now.host}. "
                f"'openstack server event list {server.id}' says why."
            )
        return self._check(move, now)
