"""Findings on hosts, GPUs, maintenance windows and the queue. ``audit`` has those on servers."""

from __future__ import annotations

import shlex
from typing import Iterator

from nvlink_sched.files.lists import listed
from nvlink_sched.fleet import maintenance, owners, slots
from nvlink_sched.fleet.findings import Finding, addresses_of
from nvlink_sched.fleet.snapshot import Host, Server, Snapshot
from nvlink_sched.model import cordons, times, traits
from nvlink_sched.model.windows import Stage

LOOK_ON_THE_HOST = (
    "On the host, run `nvlink-sched topology check TOPOLOGY`, and read its device_spec."
)
_LATE_S = 600
_WHY_UNATTENDED = {
    "absent": "is not in the catalog",
    "silent": "does not answer",
    "stalled": "has not decided for a long time",
}


def of_cloud(snapshot: Snapshot) -> Iterator[Finding]:
    for sentence in snapshot.unseen:
        yield Finding("unseen", problem=sentence, remedy="Mend the cell.")
    for host in snapshot.hosts:
        yield from _down(snapshot, host)
        yield from _devices(host)
        yield from _abandoned_holds(snapshot, host)
    yield from _windows(snapshot)
    yield from _of_the_queue(snapshot)


def _command(*words: str) -> str:
    return shlex.join(["nvlink-sched", *words])


def servers_on_dead_host(snapshot: Snapshot, host: Host) -> list[Server]:
    """None for a host that is up, has no GPUs, or is being worked on in a maintenance window."""
    is_expected = any(each.stage is Stage.READY for each in host.inventory.windows)
    return [] if host.up or is_expected or not host.gpus else snapshot.servers_on(host)


def _down(snapshot: Snapshot, host: Host) -> Iterator[Finding]:
    if servers := servers_on_dead_host(snapshot, host):
        whose = (owners.of_server(snapshot, each) for each in servers)
        projects, users, jobs = (sorted(set(filter(None, names))) for names in zip(*whose))
        held = (gpu for each in servers for at, gpu in snapshot.held(each.id) if at is host)
        of_jobs = f", and the jobs {listed(jobs)}" if jobs else ""
        yield Finding(
            "host-down",
            host=host.name,
            gpus=tuple(sorted(set(addresses_of(held)))),
            problem=f"The host is down, with {listed(sorted(each.name for each in servers))}. "
            f"That hits the projects {listed(projects)}{of_jobs}.",
            remedy=f"Bring it back, or see `{_command('host', 'evacuate', host.name)}`.",
            project=", ".join(projects),
            user=", ".join(users),
            job=", ".join(jobs),
        )


def _devices(host: Host) -> Iterator[Finding]:
    lost = slots.incomplete(host)
    for slot in lost:
        left = slot.slices_left(host)
        what = f"has only {left} of its {slot.cut_into} slices" if left else "has vanished"
        effect = "" if slot.cut_into else ", and the sets that have it are out of service"
        yield Finding(
            "gpu-vanished",
            host=host.name,
            gpus=(slot.address,) if slot.address else (),
            problem=f"{slot.name[0].upper()}{slot.name[1:]} ({slot.model}) {what}{effect}.",
            remedy=LOOK_ON_THE_HOST,
        )
    short_classes = {slot.resource_class for slot in lost}
    for name, groups in host.inventory.managed_groups.items():
        for problem in groups.problems:
            # A set that is short of a vanished GPU is no finding of its own.
            if not (name in short_classes and problem.startswith(traits.SET)):
                text = f"Out of service: {problem}."
                yield Finding("group-broken", host=host.name, problem=text, remedy=LOOK_ON_THE_HOST)
    for note in host.failures:
        yield _failure(host, note)


def _failure(host: Host, note: cordons.Note) -> Finding:
    command = _command("gpu", "uncordon", host.name, note.address, "--apply")
    return Finding(
        "gpu-failed",
        host=host.name,
        gpus=(note.address,),
        problem=f"{note.address} failed a guest's start at {note.since}, and is cordoned: "
        f"{note.reason}.",
        remedy=f"Read its nova-compute's log, and mend the device. Then: {command}",
    )


def _abandoned_holds(snapshot: Snapshot, host: Host) -> Iterator[Finding]:
    why = _WHY_UNATTENDED.get(snapshot.queue.health) if snapshot.queue else None
    kept = {key for key, (hold, *_) in host.inventory.holds.items() if hold.kind.is_the_queues}
    if why and (gpus := addresses_of(gpu for gpu in host.gpus if gpu.id in kept)):
        yield Finding(
            "abandoned-hold",
            host=host.name,
            gpus=gpus,
            problem=f"The queue holds these GPUs, and {why}.",
            remedy="Start nvlink-queue and see its log, or run 'nvlink-sched queue release "
            "--apply'.",
        )


def _windows(snapshot: Snapshot) -> Iterator[Finding]:
    overdue = (snapshot.time or 0) - _LATE_S
    for name, members in maintenance.members_by_window(snapshot).items():
        has_begun = any(each.window.has_begun for each in members)
        late = []
        for host_id, window, *_ in members:
            host = snapshot.host_by_id[host_id]
            if window.stage is Stage.FAILED:
                stopped = " No other host begins meanwhile." if window.at_a_time else ""
                command = _command("maintenance", "done", name, "--host", host.name, "--apply")
                yield Finding(
                    "window-failed",
                    host=host.name,
                    problem=f"Its window {name} has failed. {window.failure}{stopped}",
                    remedy=f"Mend the cause and do the work. Then: {command}",
                )
            elif window.stage is Stage.READY and window.end < overdue:
                late.append(host.name)
            elif window.stage is Stage.PLANNED and window.start < overdue:
                waits = window.at_a_time and (has_begun or maintenance.is_booked(snapshot, host))
                late += [] if waits else [host.name]
        if late:
            yield Finding(
                "window-late",
                problem=f"The window {name} is late in taking or returning {listed(late)}.",
                remedy="See the queue's log. Without a queue, run `nvlink-sched maintenance run`.",
            )


def _of_the_queue(snapshot: Snapshot) -> Iterator[Finding]:
    queue = snapshot.queue
    for booking in (each for each in (queue.bookings if queue else ()) if each.is_at_risk):
        project = owners.project(snapshot, booking.project_id)
        yield Finding(
            "booking-at-risk",
            problem=f"The reservation {booking.name} of {project}, from "
            f"{times.in_words(booking.starts_at)}, has GPUs that are out of service, in a "
            "maintenance window or late. No others are sure to be free.",
            remedy="See `nvlink-sched hold list`. Make room for it, or tell its project.",
            project=project,
        )
    for job in queue.jobs if queue else ():
        for server_id, problem in job.problems.items():
            server = snapshot.server_by_id.get(server_id)
            # The finding on a dead host covers its servers.
            if server and problem != "host-down":
                yield Finding(
                    "cleanup-failing",
                    consumer=server.id,
                    server=server.name,
                    host=server.host or "",
                    gpus=addresses_of(gpu for _, gpu in snapshot.held(server.id)),
                    problem=f"Its job has stopped, and it still has its GPUs ({problem}).",
                    remedy="See the queue's log.",
                )
