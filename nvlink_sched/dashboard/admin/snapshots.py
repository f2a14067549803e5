"""The fleet as one login last read it, so that paging does not read a large cloud again."""

from __future__ import annotations

import threading
import time
from typing import Any, NamedTuple

import cachetools

from nvlink_sched.cloud import reader
from nvlink_sched.dashboard import session
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.queue import client

FRESH_S = 30
"""A snapshot is shown for this long. After that, it still saves calls in the next read."""


class _Kept(NamedTuple):
    snapshot: Snapshot
    fresh_until: float


# By token, so that nobody sees what another user's credentials have read.
_KEPT: cachetools.TTLCache[tuple[str, str], _Kept] = cachetools.TTLCache(maxsize=4, ttl=3600)
_LOCK = threading.Lock()


def recent(request: Any) -> Snapshot:
    """``?fresh=1`` in the address reads everything anew."""
    if "fresh" in request.GET:
        return _read(request, None)
    kept = _kept(request)
    return kept.snapshot if kept and time.monotonic() < kept.fresh_until else current(request)


def current(request: Any) -> Snapshot:
    kept = _kept(request)
    return _read(request, kept.snapshot if kept else None)


def _key(request: Any) -> tuple[str, str]:
    return request.user.token.id, request.user.services_region


def _kept(request: Any) -> _Kept | None:
    with _LOCK:
        return _KEPT.get(_key(request))


def _read(request: Any, earlier: Snapshot | None) -> Snapshot:
    cloud = session.cloud(request)
    snapshot = client.with_queue_state(cloud, reader.read(cloud, earlier=earlier))
    with _LOCK:
        _KEPT[_key(request)] = _Kept(snapshot, time.monotonic() + FRESH_S)
    return snapshot
