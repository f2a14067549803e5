"""The fleet as one login last read it, so that no page waits for a large cloud twice.

A read is kept in Horizon's cache, which all its workers share. Its key comes from the login's
token, so that nobody sees what another user's credentials have read.
"""

from __future__ import annotations

import dataclasses
import hashlib
import threading
import time
import uuid
import zlib
from typing import Any, NamedTuple

import cachetools
import msgspec
from django.core.cache import cache
from horizon.utils import http

from nvlink_sched.cloud import host_traits, reader
from nvlink_sched.dashboard import session
from nvlink_sched.fleet import fleet
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import holds
from nvlink_sched.queue import client

FRESH_S = 30
"""A snapshot is shown for this long. After that, it still saves calls in the next read."""
_SLOW_READ_S = 2
"""After a slower read, a page shows the old snapshot at once, and ``live.js`` brings a new one."""
_KEPT_S = 3600
_LONGEST_READ_S = 300
_PART_BYTES = 900_000
"""memcached takes at most 1 MiB under one key."""


class _Entry(NamedTuple):
    """What the cache says of a snapshot, whose parts have keys of their own."""

    version: str
    parts: int
    fresh_until: float
    is_slow: bool


# By version. Decoding a large fleet takes about as long as drawing it.
_DECODED: cachetools.TTLCache[str, Snapshot] = cachetools.TTLCache(maxsize=4, ttl=_KEPT_S)
_LOCK = threading.Lock()


def recent(request: Any) -> Snapshot:
    """``?fresh=1`` in a page's address reads everything anew."""
    is_poll = http.is_ajax(request)
    if "fresh" in request.GET and not is_poll:
        return _read(request, None)
    entry, kept = _kept(request)
    if entry is None or kept is None:
        return _read(request, None)
    if time.time() < entry.fresh_until or (entry.is_slow and not is_poll):
        return kept
    # Each page that a user opens polls. Their reads at once would occupy all of Horizon's workers.
    if not cache.add(_key(request, "reading"), True, _LONGEST_READ_S):
        return kept
    try:
        return _read(request, kept)
    finally:
        cache.delete(_key(request, "reading"))


def current(request: Any) -> Snapshot:
    return _read(request, _kept(request)[1])


def with_host(request: Any, key: str) -> tuple[Snapshot, Host]:
    """A snapshot of any age, with one host's cordons, holds and windows as they are now."""
    entry, snapshot = _kept(request)
    if entry is None or snapshot is None:
        snapshot = _read(request, None)
        return snapshot, fleet.find_host(snapshot, key, snapshot.hosts)
    old, now = fleet.find_host(snapshot, key, snapshot.hosts), time.time()
    listed = host_traits.read(session.cloud(request), old.id)
    traits = frozenset(each for each in listed if not holds.has_lapsed(each, now))
    if traits == old.traits:
        return snapshot, old
    new = dataclasses.replace(old, traits=traits)
    hosts = tuple(new if each is old else each for each in snapshot.hosts)
    snapshot = dataclasses.replace(snapshot, hosts=hosts)
    _keep(request, snapshot, entry.fresh_until, entry.is_slow)
    return snapshot, new


def _read(request: Any, earlier: Snapshot | None) -> Snapshot:
    cloud, began = session.cloud(request), time.time()
    snapshot = client.with_queue_state(cloud, reader.read(cloud, earlier=earlier))
    _keep(request, snapshot, time.time() + FRESH_S, time.time() - began > _SLOW_READ_S)
    return snapshot


def _key(request: Any, part: object = "") -> str:
    login = f"{request.user.token.id} {request.user.services_region}"
    return f"nvlink-fleet-{hashlib.sha256(login.encode()).hexdigest()}-{part}"


def _keep(request: Any, snapshot: Snapshot, fresh_until: float, is_slow: bool) -> None:
    packed = zlib.compress(msgspec.json.encode(snapshot), level=1)
    parts = [packed[at : at + _PART_BYTES] for at in range(0, len(packed), _PART_BYTES)]
    entry = _Entry(uuid.uuid4().hex, len(parts), fresh_until, is_slow)
    with _LOCK:
        _DECODED[entry.version] = snapshot
    cache.set_many({_key(request, n): (entry.version, p) for n, p in enumerate(parts)}, _KEPT_S)
    cache.set(_key(request), entry, _KEPT_S)


def _kept(request: Any) -> tuple[_Entry | None, Snapshot | None]:
    entry: _Entry | None = cache.get(_key(request))
    if entry is None:
        return None, None
    with _LOCK:
        snapshot = _DECODED.get(entry.version)
    if snapshot is None:
        parts = [cache.get(_key(request, number), ("", b"")) for number in range(entry.parts)]
        # A part may have been evicted, or replaced by another worker just now.
        if any(version != entry.version for version, _ in parts):
            return None, None
        text = zlib.decompress(b"".join(packed for _, packed in parts))
        snapshot = msgspec.json.decode(text, type=Snapshot)
        with _LOCK:
            _DECODED[entry.version] = snapshot
    return entry, snapshot
