"""Read what Nova remembers of servers, the deleted ones too."""

from __future__ import annotations

import dataclasses
import datetime
from typing import Any, Callable, Iterable

from openstack import exceptions as sdk

from nvlink_sched import exceptions
from nvlink_sched.cloud import read_nova
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.server_history import Action, Period, ServerHistory

CELL_DOWN = "A cell of Nova is down, so usage would be too low. Try again."


def read(
    calls: Calls,
    period: Period,
    wanted: Callable[[ServerHistory], bool],
    only_changed: bool = False,
) -> list[ServerHistory]:
    """The wanted servers that existed in the period. Costs two listings and a call per server.

    :param only_changed: leave out the servers that have not changed since the period began.
    """
    # Only a query by time of change includes deleted servers, but it omits unchanged servers.
    changed = {"changes-since": period.start.isoformat()}
    queries = [changed] if only_changed else [{}, changed]
    bodies = {
        body["id"]: body
        for query in queries
        for body in calls.pages("/servers/detail", "servers", all_tenants=1, **query)
    }
    if any("flavor" not in body for body in bodies.values()):
        raise exceptions.Error(CELL_DOWN)
    servers = [
        server
        for server in map(_history, (b for b in bodies.values() if b["OS-SRV-USG:launched_at"]))
        if server.created < period.end and (server.deleted or period.end) > period.start
    ]
    return calls.each(lambda server: _with_actions(calls, server), filter(wanted, servers))


def read_some(calls: Calls, server_ids: Iterable[str]) -> list[ServerHistory]:
    """The history of each of these servers that still exists."""
    bodies = read_nova.server_bodies(calls, server_ids)
    if any("flavor" not in body or body["status"] == "UNKNOWN" for body in bodies):
        raise exceptions.Error(CELL_DOWN)
    return calls.each(lambda server: _with_actions(calls, server), map(_history, bodies))


def time_of(text: str) -> datetime.datetime:
    """Nova's times are UTC, with or without a Z and fractions of a second."""
    return datetime.datetime.fromisoformat(text[:19]).replace(tzinfo=datetime.timezone.utc)


def _history(body: Any) -> ServerHistory:
    ended = body["OS-SRV-USG:terminated_at"]
    if body["status"] == "DELETED":
        ended = ended or body["updated"]
    return ServerHistory(
        id=body["id"],
        project_id=body["tenant_id"],
        flavor=read_nova.flavor_of(body["flavor"]),
        created=time_of(body["created"]),
        last_started=time_of(body["OS-SRV-USG:launched_at"] or body["created"]),
        deleted=time_of(ended) if ended else None,
        name=body["name"],
        user_id=body["user_id"],
        is_on_a_host=bool(body.get("OS-EXT-SRV-ATTR:host"))
        and body["status"] not in ("SHELVED_OFFLOADED", "DELETED"),
    )


def _with_actions(calls: Calls, server: ServerHistory) -> ServerHistory:
    path = f"/servers/{server.id}/os-instance-actions"
    try:
        listed = calls.pages(path, "instanceActions")
    except sdk.NotFoundException:  # Archived since it was listed.
        return server
    actions = [
        Action(time_of(each["start_time"]), each["action"])
        for each in reversed(listed)
        if not each["message"]
    ]
    return dataclasses.replace(server, actions=actions)
