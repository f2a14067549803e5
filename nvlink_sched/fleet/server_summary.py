"""Whose a server is, whether it runs, and how old it is: what matters before it is moved."""

from __future__ import annotations

import datetime
from typing import NamedTuple

from nvlink_sched.fleet import owners
from nvlink_sched.fleet.snapshot import Server, Snapshot


class ServerSummary(NamedTuple):
    project: str
    state: str
    age: str | None
    """When the snapshot was taken, such as ``3d``, ``5h`` or ``12m``."""

    def __str__(self) -> str:
        return " ".join(filter(None, self))


def of(snapshot: Snapshot, server: Server) -> ServerSummary:
    project = owners.project(snapshot, server.project_id)
    return ServerSummary(project, server.status, _age(server.created_at, snapshot.taken_at))


def _age(created_at: str, now: str) -> str | None:
    try:
        start, end = (
            datetime.datetime.fromisoformat(each.replace("Z", "+00:00"))
            for each in (created_at, now)
        )
        minutes = max(0, int((end - start).total_seconds()) // 60)
    except (ValueError, TypeError):  # A snapshot file need not have these times.
        return None
    if minutes >= 24 * 60:
        return f"{minutes // (24 * 60)}d"
    return f"{minutes // 60}h" if minutes >= 60 else f"{minutes}m"
