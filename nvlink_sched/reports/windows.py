"""Maintenance windows as rows: whom a new window would hit, and how far each host has come."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from nvlink_sched.fleet import maintenance, owners
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import MovePermissions, MoveRules
from nvlink_sched.fleet.snapshot import Host, Server, Snapshot
from nvlink_sched.model import times, windows
from nvlink_sched.model.windows import Window

OVERLAPS = "overlaps"
ENDS_IN_TIME = "ends in time"


class Hit(NamedTuple):
    host: str
    kind: str
    """``server`` or ``reservation``."""
    name: str
    project: str
    user: str
    job: str
    effect: str


class Progress(NamedTuple):
    name: str
    host: str
    stage: str
    start: str | None
    end: str | None
    """Both are estimates for a host that waits for its turn, and unknown after a failure."""
    servers: Sequence[str]
    """Those on the host now."""
    failure: str


def hits(snapshot: Snapshot, hosts: Sequence[Host], window: Window) -> Iterator[Hit]:
    rules = MoveRules(Fleet(snapshot), permissions=MovePermissions(locked=True))

    def effect_on(server: Server) -> str:
        job = snapshot.queue_job_of(server)
        if job and job.ends_at is not None and job.ends_at <= window.start:
            return ENDS_IN_TIME
        if maintenance.is_stopped_by_the_queue(snapshot, server):
            return "gets notice, and resumes later or elsewhere"
        if not window.moves_servers:
            return "stays on the host"
        why = rules.immovable(server)
        return f"would fail the window: it {why}" if why else "is moved, which reboots it"

    for host in hosts:
        for server in snapshot.servers_on(host):
            owner = owners.of_server(snapshot, server)
            yield Hit(host.name, "server", server.name, *owner, effect_on(server))
        for each in snapshot.queue.bookings_on(host.id) if snapshot.queue else ():
            if window.start < each.ends_at and (window.at_a_time or each.starts_at < window.end):
                effect = "the host's turn avoids it" if window.at_a_time else OVERLAPS
                project = owners.project(snapshot, each.project_id)
                yield Hit(host.name, "reservation", each.name, project, "", "", effect)


def progress(snapshot: Snapshot) -> Iterator[Progress]:
    for name, members in sorted(maintenance.members_by_window(snapshot).items()):
        turns = windows.turns(members, snapshot.time or 0)
        for host_id, window, *_ in members:
            host = snapshot.host_by_id[host_id]
            start = window.start if window.has_begun else turns.get(host_id)
            yield Progress(
                name=name,
                host=host.name,
                stage=window.stage.value,
                start=None if start is None else times.iso(start),
                end=None if start is None else times.iso(start + window.length_s),
                servers=[
                    f"{each.name} ({owners.of_server(snapshot, each)})"
                    for each in snapshot.servers_on(host)
                ],
                failure=window.failure,
            )
