"""The operator's changes to maintenance windows. ``window_runner`` carries the windows out."""

from __future__ import annotations

import re
from typing import Sequence

from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import windows as cloud_windows
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.files.lists import listed
from nvlink_sched.files.text import quote
from nvlink_sched.fleet import fleet, maintenance
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import times, traits, windows
from nvlink_sched.model.windows import Stage, Window
from nvlink_sched.reports import windows as report

_LATE_START_S = 300
_FURTHEST_S = 366 * 86400


def chosen_hosts(snapshot: Snapshot, names: Sequence[str], cliques: Sequence[str]) -> list[Host]:
    found = [fleet.find_host(snapshot, name) for name in names]
    by_clique: dict[str, list[Host]] = {}
    for host in snapshot.gpu_hosts:
        for clique in {each.clique for each in host.inventory.managed_groups.values()}:
            by_clique.setdefault(clique or "", []).append(host)
    for given in cliques:
        (clique,) = traits.facts("", [traits.fact("", given)])
        if clique not in by_clique:
            known = listed(sorted(filter(None, by_clique))) or "none"
            raise exceptions.Error(f"There is no clique {quote(given)}. There are: {known}.")
        found += by_clique[clique]
    return list({host.id: host for host in found}.values())


def check_new(snapshot: Snapshot, hosts: Sequence[Host], window: Window, now: float) -> None:
    if not re.fullmatch(windows.NAME, window.name):
        raise exceptions.Error(
            "A window's name has up to 64 small letters, digits and hyphens, such as firmware-3."
        )
    if window.start < now - _LATE_START_S:
        raise exceptions.Error(f"{times.in_words(max(0, window.start))} is in the past.")
    if not max(now, window.start) < window.end <= now + _FURTHEST_S:
        raise exceptions.Error("A window must end after it starts, and within a year from now.")
    if window.name in maintenance.members_by_window(snapshot):
        raise exceptions.Error(f"There is a window {window.name} already. Choose another name.")
    for host in hosts:
        for other in filter(window.overlaps, host.inventory.windows):
            raise exceptions.DoesNotFit(
                f"{host.name} has the window {other.name}, which could overlap this one. See "
                "'maintenance list'."
            )


def why_not_clear(snapshot: Snapshot, hits: Sequence[report.Hit]) -> str | None:
    """Why a new window cannot be taken to be clear of reservations."""
    if snapshot.queue is None or snapshot.queue.health == "silent":
        return "The queue has not said whether reservations overlap it."
    names = {f"{hit.name} of {hit.project}" for hit in hits if hit.effect == report.OVERLAPS}
    return f"It overlaps the reservation {listed(sorted(names))}." if names else None


def create(cloud: Connection, hosts: Sequence[Host], window: Window) -> None:
    """Give the window to all the hosts, or to none."""
    tried = []
    try:
        for host in hosts:
            tried.append(host)
            cloud_windows.replace(cloud, host, None, window)
    except BaseException:
        for host in tried:
            cloud_windows.replace(cloud, host, window, None)
        raise


def find(snapshot: Snapshot, name: str, host_names: Sequence[str]) -> list[tuple[Host, Window]]:
    """A window's hosts: those named, or else all that have not returned."""
    members = maintenance.members_by_window(snapshot).get(name)
    if not members:
        raise exceptions.Error(f"There is no window {quote(name)}. See 'maintenance list'.")
    by_host = {each.host_id: each.window for each in members}
    named = [fleet.find_host(snapshot, each, snapshot.hosts) for each in host_names]
    for host in (each for each in named if each.id not in by_host):
        raise exceptions.Error(f"{host.name} is not in the window {name}, or has returned.")
    ids = dict.fromkeys(host.id for host in named) or by_host
    # Hosts that wait come first. Otherwise, while a rolling window is called off, it could give the
    # place of a host that has left to a later one.
    in_order = sorted(ids, key=lambda key: by_host[key].has_begun)
    return [(snapshot.host_by_id[key], by_host[key]) for key in in_order]


def why_not_done(host: Host, window: Window) -> str | None:
    """Why ``finish`` may not be called for a host."""
    if host.up and window.stage in (Stage.READY, Stage.FAILED):
        return None
    return f"{host.name} is {window.stage.value if host.up else 'down'}."


def finish(cloud: Connection, host: Host, window: Window) -> bool:
    """The work is over: have the host verified, or return it. False if its window has changed."""
    if not window.image:
        return remove(cloud, host, window)
    return cloud_windows.replace(
        cloud, host, window, window._replace(stage=Stage.VERIFYING, failure="")
    )


def remove(cloud: Connection, host: Host, window: Window) -> bool:
    """Take a host out of a window, and put it back in service. False if its window has changed."""
    is_done = cloud_windows.replace(cloud, host, window, None)
    if is_done and window.has_begun:
        cloud_windows.close_or_open(cloud, host)
    return is_done


def announce(cloud: Connection, snapshot: Snapshot) -> None:
    """Bring the servers' metadata up to date."""
    due = maintenance.due_announcements(snapshot)
    Calls(cloud).each(lambda each: cloud_windows.announce(cloud, each[0].id, each[1]), due)
