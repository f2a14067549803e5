"""Whose a server or a hold is, by name."""

from __future__ import annotations

from typing import NamedTuple

from nvlink_sched.fleet.snapshot import Server, Snapshot
from nvlink_sched.model import holds
from nvlink_sched.model.holds import Hold, Kind

_UNNAMED = {
    Kind.WAITING: "a waiting job",
    Kind.STARTING: "a starting job",
    Kind.RESERVATION: "a reservation or a guarantee",
    Kind.DEFRAG: "a project, by defrag",
    Kind.MAINTENANCE: "the verification after maintenance",
}


class Owner(NamedTuple):
    """Each is a name, or an id where the name is unknown, or empty."""

    project: str = ""
    user: str = ""
    job: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.project, self.user, self.job and f"job {self.job}")))


def project(snapshot: Snapshot, project_id: str) -> str:
    return snapshot.projects.get(project_id, project_id)


def of_server(snapshot: Snapshot, server: Server) -> Owner:
    job = snapshot.queue_job_of(server)
    user = snapshot.users.get(server.user_id, server.user_id)
    return Owner(project(snapshot, server.project_id), user, job.name if job else "")


def of_consumer(snapshot: Snapshot, consumer_id: str | None) -> Owner:
    if server := snapshot.server_of(consumer_id):
        return of_server(snapshot, server)
    consumer = snapshot.consumer_by_id.get(consumer_id or "")
    return Owner(project(snapshot, consumer.project_id)) if consumer else Owner()


def of_hold(snapshot: Snapshot, hold: Hold) -> str:
    """Whom a hold is for, as words that follow "held for". A key is a hash, so each is tried."""
    queue = snapshot.queue
    if queue and (job := queue.job_by_hold_key.get(hold.key)):
        return f"the {hold.kind.value} job {job.name} of {project(snapshot, job.project_id)}"
    if hold.kind is Kind.RESERVATION:
        for each in queue.bookings if queue else ():
            if holds.closed_key(each.id) == hold.key:
                return f"the reservation {each.name} of {project(snapshot, each.project_id)}"
        for project_id, name in snapshot.projects.items():
            if holds.key_for_project(project_id) == hold.key:
                return f"the guarantee of {name}"
    if hold.kind is Kind.DEFRAG:
        for flavor in (each for each in snapshot.flavors if each.aliases):
            for project_id, name in snapshot.projects.items():
                if holds.key_for_flavor(project_id, flavor.id) == hold.key:
                    return f"{flavor.name} of {name}, by defrag"
    return _UNNAMED[hold.kind]
