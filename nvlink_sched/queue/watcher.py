"""The fleet as one copy of the queue last read it."""

from __future__ import annotations

import dataclasses
import threading
import time
from functools import cached_property
from typing import Collection

from openstack.connection import Connection

from nvlink_sched.cloud import reader
from nvlink_sched.fleet.demand import Demands
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Snapshot

_READ_ANEW_S = 900
"""A read builds on the last read, so it can miss a change. A full read is made this often."""
_AGE_PER_READ = 10
_MANY_SERVERS = 500
_LIST_ANEW_S = 300
"""With many servers, all are listed only this often, and otherwise just those that have changed."""
_LEASED_BY_BLAZAR = "blazar:owner"


class View:
    def __init__(self, snapshot: Snapshot, skip_aggregates: Collection[str], began: float) -> None:
        self.snapshot = snapshot
        self.skip_aggregates = skip_aggregates
        self.began = began
        """When the read began, by the monotonic clock."""
        skipped = {
            host
            for each in snapshot.aggregates
            if each.name in skip_aggregates or _LEASED_BY_BLAZAR in each.metadata
            for host in each.hosts
        }
        bare = snapshot.without_holds(lambda _: True)
        hosts = tuple(host for host in bare.hosts if host.name not in skipped)
        self.fleet = Fleet(dataclasses.replace(bare, hosts=hosts))
        """The hosts that the queue may use, without any holds."""

    @cached_property
    def demands(self) -> Demands:
        """The demands on the whole cloud, including the hosts that the queue leaves alone."""
        is_whole = len(self.fleet.snapshot.hosts) == len(self.snapshot.hosts)
        return self.fleet.demands if is_whole else Demands(self.snapshot)


class Watcher:
    def __init__(self, cloud: Connection, skip_aggregates: Collection[str]) -> None:
        self._cloud = cloud
        self._skip_aggregates = skip_aggregates
        self._last: View | None = None
        self._read_anew_at = self._list_anew_at = self._read_s = 0.0
        self._lock = threading.Lock()

    def view(self, max_age_s: float = 0) -> View:
        """A view whose read began at most so long ago. Concurrent callers share one read."""
        oldest = time.monotonic() - max_age_s
        if self._last and self._last.began >= oldest:
            return self._last
        with self._lock:
            if not (self._last and self._last.began >= oldest):
                self._last = self._read()
            return self._last

    def recent(self, max_age_s: float) -> View:
        """As ``view``, but a fleet that is slow to read may be older, so that few callers wait."""
        return self.view(max(max_age_s, _AGE_PER_READ * self._read_s))

    def _read(self) -> View:
        began = time.monotonic()
        earlier = self._last.snapshot if self._last and began < self._read_anew_at else None
        has_many = earlier is not None and len(earlier.servers) > _MANY_SERVERS
        only_changes = has_many and began < self._list_anew_at
        snapshot = reader.refresh(self._cloud, earlier or Snapshot(), only_changes)
        self._read_s = time.monotonic() - began
        if not only_changes:
            self._list_anew_at = time.monotonic() + _LIST_ANEW_S
        if earlier is None:
            self._read_anew_at = time.monotonic() + _READ_ANEW_S
        return View(snapshot, self._skip_aggregates, began)
