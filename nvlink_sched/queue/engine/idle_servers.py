"""Shelve servers without a job whose GPUs stay idle, where the operator has asked for that."""

from __future__ import annotations

from typing import Mapping, Sequence

from nvlink_sched.queue import servers
from nvlink_sched.queue.engine import actions, periodic
from nvlink_sched.queue.engine.context import Context, surviving
from nvlink_sched.queue.store.records import JobRecord


class IdleServers:
    """A copy that takes over gives its own notice, so a server never gets less than the whole."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._stops_at: dict[str, float] = {}

    def step(self, idle_for: Mapping[str, float], jobs: Sequence[JobRecord], now: float) -> None:
        context, limit_s = self._context, self._context.settings.idle_limit_seconds
        idle = {key for key, seconds in idle_for.items() if limit_s and seconds >= limit_s}
        idle -= {server for job in jobs for server in job.all_servers}
        actions.give_notice(context, self._stops_at.keys() - idle, None)
        self._stops_at = {key: at for key, at in self._stops_at.items() if key in idle}

        due = [key for key in idle if self._stops_at.get(key, 0) <= now]
        for server in servers.read(context.logins.own, due).values():
            had_notice = actions.NOTICE_KEY in server.metadata and server.id in self._stops_at
            self._stops_at[server.id] = now + context.settings.notice_seconds
            if server.status != "ACTIVE" or not periodic.may_shelve(server):
                continue
            with surviving(f"The idle server {server.id} stays on its host"):
                if had_notice:
                    actions.set_notice(context, server.id, None)
                    periodic.shelve(context, server)
                else:
                    actions.set_notice(
                        context, server.id, actions.notice("idle", self._stops_at[server.id])
                    )
