"""The maintenance windows of a snapshot, and what they do to its servers."""

from __future__ import annotations

from nvlink_sched.fleet.snapshot import Host, Server, Snapshot
from nvlink_sched.model import holds, windows
from nvlink_sched.model.windows import Member, Window


def member(snapshot: Snapshot, host: Host, window: Window) -> Member:
    bookings = snapshot.queue.bookings_on(host.id) if snapshot.queue else ()
    in_use = len({gpu.address for gpu in host.gpus if gpu.used})
    return Member(host.id, window, in_use, [(each.starts_at, each.ends_at) for each in bookings])


def members_by_window(snapshot: Snapshot) -> dict[str, list[Member]]:
    """By the window's name. A host that has returned is no longer a member."""
    found: dict[str, list[Member]] = {}
    for host in snapshot.hosts:
        for window in windows.of_host(host.traits):
            found.setdefault(window.name, []).append(member(snapshot, host, window))
    return found


def is_booked(snapshot: Snapshot, host: Host) -> bool:
    return bool(snapshot.queue and snapshot.queue.bookings_on(host.id))


def is_stopped_by_the_queue(snapshot: Snapshot, server: Server) -> bool:
    """Whether the queue takes a server off its host for a window. It loses no disk to do so."""
    job = snapshot.queue_job_of(server)
    if job is None or job.problems.get(server.id) == "unshelvable":
        return False
    own = filter(None, map(snapshot.server_by_id.get, job.servers))
    return job.may_lose_ephemeral_disks or not any(each.flavor.ephemeral_gib for each in own)


def due_announcements(snapshot: Snapshot) -> list[tuple[Server, str]]:
    """The servers whose metadata is out of date, each with what it should say of its host."""
    wanted = {
        server.id: own[0].announcement
        for host in snapshot.hosts
        if (own := windows.of_host(host.traits))
        for server in snapshot.servers_on(host)
    }
    return [
        (server, wanted.get(server.id, ""))
        for server in snapshot.servers
        if server.maintenance != wanted.get(server.id, "") and server.takes_metadata
    ]


def needs_attention(snapshot: Snapshot) -> bool:
    """Whether there is a window, or something that a window has left behind."""
    return any(each.maintenance and each.takes_metadata for each in snapshot.servers) or any(
        host.inventory.windows or is_left_closed(host) for host in snapshot.hosts
    )


def is_left_closed(host: Host) -> bool:
    """Whether a window has gone from a host, whose return was then interrupted."""
    is_held = bool(holds.traits_of_kind(host.traits, holds.Kind.MAINTENANCE))
    is_disabled = not host.enabled and host.disabled_reason == windows.DISABLED_REASON
    return (is_held or is_disabled) and not any(each.has_begun for each in host.inventory.windows)
