"""Which evacuations are allowed, and what they lose."""

from __future__ import annotations

from nvlink_sched.fleet.moves import MOVABLE, NO_MOVES, FleetAfterMoves, MoveRules
from nvlink_sched.fleet.snapshot import Server
from nvlink_sched.model import fit, jobs
from nvlink_sched.model.inventory import HostInventory


def lost_disks(server: Server) -> str | None:
    """The disks that an evacuation makes anew, unless the hosts share their storage."""
    has = {"root": not server.volume_backed, "ephemeral": server.flavor.ephemeral_gib}
    disks = [name for name in has if has[name]]
    return f"{' and '.join(disks)} disk{'s' * (len(disks) > 1)}" if disks else None


class EvacuationRules(MoveRules):
    def _unfit_state(self, server: Server) -> str | None:
        if server.status not in (*MOVABLE, "ERROR") or server.task_state:
            return (
                f"is {server.task_state or server.status}, and Nova evacuates it only after "
                f"'openstack server set --state error {server.id}'"
            )
        return None

    def chooses_clique(self, server: Server, state: FleetAfterMoves = NO_MOVES) -> bool:
        """Whether it would be the first server of its job to run again, and so leads the others."""
        snapshot = self.fleet.snapshot
        hosts = (state.whereabouts.get(each.id, each.host) for each in snapshot.job_of(server))
        return self.fleet.demand(server).one_clique and snapshot.hosts_up.isdisjoint(hosts)

    def cliques(self, server: Server, state: FleetAfterMoves = NO_MOVES) -> set[str]:
        """As the scheduler, except that no clique is chosen that holds only a part of the job."""
        home = super().cliques(server, state)
        if not self.chooses_clique(server, state):
            return home
        demand, source = self.fleet.demand(server), self.source(server)
        size = sum(bool(each.host) for each in self.fleet.snapshot.job_of(server))
        hosts = (state.changed.get(each.id, each) for each in self.fleet.open_to(demand))
        counts = (
            jobs.HostCount(
                each.id, fit.clique(demand, each), fit.count(demand, each), bool(each.windows)
            )
            for each in hosts
            if source is None or each.zone == source.zone
        )
        scope = jobs.plan(counts, 1, jobs.CliqueRule(job_size=size, home=home), one_host=False)
        return {scope.clique} if scope.clique and scope.fit >= size else set()

    def bar(
        self, server: Server, inventory: HostInventory, state: FleetAfterMoves = NO_MOVES
    ) -> str | None:
        if self.chooses_clique(server, state) and not self.cliques(server, state):
            return "is in a clique that cannot hold its whole job"
        return super().bar(server, inventory, state)
