"""End the pause between two cycles early, when a tenant has asked for something or GPUs are free.

Requests reach any copy of the queue, so they are seen in the database. Placement is asked only
while jobs wait, and only for a list of free devices, which costs a small part of a cycle's reads.
"""

from __future__ import annotations

import threading
import time
from typing import Collection, Mapping

from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.model import slices
from nvlink_sched.queue.engine.context import Context, surviving
from nvlink_sched.queue.store import rows

_DATABASE_S = 0.25
_PLACEMENT_S = 2.0


class Wakeups:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._requests: tuple[float, ...] = ()
        self._full: Mapping[str, set[str]] = {}
        """By each resource class that jobs wait for, the providers that had nothing free."""
        self._is_behind = False

    def begin_cycle(self) -> None:
        """Call this before the jobs are read, so that no request is missed."""
        self._full, self._is_behind = {}, False
        self._requests = self._read_requests()

    def note_decision(self, snapshot: Snapshot, awaited: Collection[str], is_behind: bool) -> None:
        """:param is_behind: the decision has left jobs that could start."""
        self._is_behind = is_behind
        gpus = [gpu for _, gpu in snapshot.gpus.values() if gpu.resource_class in awaited]
        with_room = {slices.provider_of(gpu.id) for gpu in gpus if not gpu.used}
        full: dict[str, set[str]] = {}
        for gpu in gpus:
            if (provider := slices.provider_of(gpu.id)) not in with_room:
                full.setdefault(gpu.resource_class, set()).add(provider)
        self._full = full

    def pause(self, stop: threading.Event, cycle_s: float) -> None:
        """Rest as long as the cycle took, so that no stream of requests keeps the cloud busy."""
        if self._is_behind:
            return
        began = time.monotonic()
        ends, next_look = began + self._context.settings.interval_seconds, began + _PLACEMENT_S
        stop.wait(min(cycle_s, ends - began))
        with surviving("Nothing ends this pause early"):
            while not stop.is_set() and (now := time.monotonic()) < ends:
                if any(new > old for new, old in zip(self._read_requests(), self._requests)):
                    return
                if now >= next_look:
                    if self._have_gpus_come_free():
                        return
                    next_look = time.monotonic() + _PLACEMENT_S
                stop.wait(min(_DATABASE_S, ends - now))
        stop.wait(max(0, ends - time.monotonic()))

    def _read_requests(self) -> tuple[float, ...]:
        with self._context.database.reading() as connection:
            return rows.requests_so_far(connection)

    def _have_gpus_come_free(self) -> bool:
        calls = Calls(self._context.logins.own)
        return any(
            each["uuid"] in full
            for name, full in self._full.items()
            for each in calls.get("placement", "/resource_providers", resources=f"{name}:1")[
                "resource_providers"
            ]
        )
