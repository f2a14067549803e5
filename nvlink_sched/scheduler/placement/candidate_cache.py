"""A scheduler worker's cache of Placement's answers. It orders hosts, and decides nothing.

Reading a large fleet is most of what a request would cost. So a worker keeps its last answer to
each kind of query, and updates it with what its own requests read and claim. Other workers' claims
and all deletions go unseen until ``[nvlink] memory_seconds`` have passed. The next request then
still uses the answer, and has it read anew in the background.
"""

from __future__ import annotations

import bisect
import collections
import copy
import dataclasses
import itertools
import threading
import time
import weakref
from typing import AbstractSet, Callable, Collection, Hashable, Iterable, Mapping, NamedTuple

import nova.conf
from oslo_log import log as logging

from nvlink_sched.model import fit
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.providers import Provider
from nvlink_sched.nova_common import reads
from nvlink_sched.nova_common.types import HostManager
from nvlink_sched.scheduler.placement import candidates, queries

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

RENEWER = "nvlink-renewer"
_MAX_UPDATES = 4096
"""An answer that misses older updates than these only gives worse estimates."""
_MOST_GUESSES = 3
_KEPT_FOR = 5
"""After this many times ``memory_seconds``, an answer is too old even for one more request."""


class HostEstimate(NamedTuple):
    """A host that had a demand's devices free. Estimates sort best first."""

    rank: fit.Rank
    root: str
    servers: int
    """How many such servers it held, before Nova's filters had their say."""
    clique: str | None


class HostUpdate(NamedTuple):
    """What a request of this worker found on one host, or did there."""

    number: int
    at: float
    root: str
    devices: Mapping[str, tuple[Provider, ...]]
    """Those of the classes that were read."""
    claimed: AbstractSet[str]
    """The providers of the GPUs, or of the slice, that were claimed."""

    def applied_to(self, inventory: HostInventory) -> HostInventory:
        devices = {
            name: tuple(
                each._replace(used=each.used + 1)
                if each.id in self.claimed and each.spare
                else each
                for each in self.devices.get(name, members)
            )
            for name, members in inventory.devices.items()
        }
        return (
            inventory
            if devices == inventory.devices
            else dataclasses.replace(inventory, devices=devices)
        )


class FleetCandidates:
    """Placement's answer to one query about the whole fleet."""

    def __init__(
        self, hosts: dict[str, candidates.HostCandidates], version: str | None, began: float
    ) -> None:
        """:param hosts: all that fit the query, whether or not they have its devices free."""
        self.hosts = hosts
        self.version = version
        self.began = began
        self.sharing = {root: host.sharing() for root, host in hosts.items()}
        self.can_read_one_host = all(all(each.values()) for each in self.sharing.values())
        self.is_large = len(hosts) > reads.FEW_HOSTS
        """Or it is one of a request's two answers, which are large together."""
        self.is_being_renewed = False
        self.changed: dict[str, candidates.HostCandidates] = {}
        """The hosts that have been updated, as they were before that."""
        self.gone: set[str] = set()
        """The hosts that a later query found too full, or out of its reach."""
        self._estimates: dict[Hashable, tuple[Demand, list[HostEstimate]]] = {}
        self._last_update = -1
        self._lock = threading.Lock()
        # The summaries of the devices are most of the answer, and the inventories repeat them.
        kept = {
            uuid: {"resources": host.summaries[uuid]["resources"]}
            for host in hosts.values()
            for uuid in host.base_providers
        }
        for host in hosts.values():
            host.summaries = kept

    def estimates(self, demand: Demand) -> list[HostEstimate]:
        """Best first. The list is shared, and never changes."""
        key = (demand.devices, demand.isolate)
        with self._lock:
            if key not in self._estimates:
                found = (_estimate(demand, host) for host in self.hosts.values())
                self._estimates[key] = demand, sorted(filter(None, found))
            return self._estimates[key][1]

    def apply_updates(self, updates: Iterable[HostUpdate]) -> None:
        """:param updates: in the order of their numbers. Each is applied only once."""
        with self._lock:
            touched = set()
            for item in updates:
                if item.number > self._last_update:
                    self._last_update = item.number
                    if item.at >= self.began and item.root in self.hosts and self._apply(item):
                        touched.add(item.root)
            if touched:
                self._renew_estimates(touched)

    def _apply(self, item: HostUpdate) -> bool:
        before = self.hosts[item.root]
        inventory = item.applied_to(before.inventory)
        if inventory is before.inventory:
            return False
        self.changed.setdefault(item.root, before)
        after = self.hosts[item.root] = copy.copy(before)
        after.inventory = inventory
        return True

    def _renew_estimates(self, roots: AbstractSet[str]) -> None:
        for key, (demand, old) in self._estimates.items():
            estimates = [estimate for estimate in old if estimate.root not in roots]
            for estimate in filter(None, (_estimate(demand, self.hosts[root]) for root in roots)):
                bisect.insort(estimates, estimate)
            self._estimates[key] = demand, estimates


def _estimate(demand: Demand, host: candidates.HostCandidates) -> HostEstimate | None:
    inventory = host.inventory
    best = fit.best(demand, inventory)
    if best is None:
        return None
    servers = min(host.max_servers, fit.count(demand, inventory))
    return HostEstimate(
        fit.rank(demand, inventory, best), host.root, servers, fit.clique(demand, inventory)
    )


class CandidateCache:
    def __init__(self) -> None:
        self.surveys: reads.SharedReads[list[HostInventory]] = reads.SharedReads()
        self.claimed_at = self.released_at = float("-inf")
        """When this worker last kept a claim, and last gave one back."""
        self._reads: reads.SharedReads[FleetCandidates] = reads.SharedReads()
        self._kept: dict[Hashable, FleetCandidates] = {}
        self._updates: collections.deque[HostUpdate] = collections.deque(maxlen=_MAX_UPDATES)
        self._sharing: dict[str, Collection[queries.Shared]] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def cached(self, kind: Hashable) -> FleetCandidates | None:
        with self._lock:
            self._kept = {key: each for key, each in self._kept.items() if _may_keep(each)}
            return self._kept.get(kind)

    def read(
        self,
        query: Hashable,
        kind: Hashable,
        ask: Callable[[], FleetCandidates],
        since: float,
        may_use_cache: bool,
    ) -> FleetCandidates:
        """An answer that was asked for after some moment, perhaps by another request.

        :param kind: the key to cache it under; None for an answer that serves no other request.
        :param may_use_cache: an earlier read that is under way will do too, if it may be cached.
        """

        def will_do(read: reads.Read[FleetCandidates]) -> bool:
            return read.began >= since or (may_use_cache and _may_keep(read.value))

        answer = self._reads.get(query, ask, will_do).value
        with self._lock:
            self._sharing.update(answer.sharing)
            if (old := self._kept.get(kind)) and old.is_being_renewed:
                answer.is_large = answer.is_large or len(old.hosts) <= reads.FEW_HOSTS
            if kind is not None and _may_keep(answer):
                self._kept[kind] = answer
            else:
                self._kept.pop(kind, None)
        return answer

    def keep_together(self, answers: Mapping[Hashable, FleetCandidates]) -> None:
        """Nova asks twice for pinned CPUs, and one answer is mostly small. Keep that one too."""
        if sum(len(each.hosts) for each in answers.values()) > reads.FEW_HOSTS:
            with self._lock:
                for kind, answer in answers.items():
                    if not answer.is_large:
                        answer.is_large, self._kept[kind] = True, answer

    def sharing_of(self, root: str) -> Collection[queries.Shared]:
        """How a host used sharing providers, in the last read of the fleet that had it.

        A host that no read had is taken to be like the others.
        """
        with self._lock:
            if root in self._sharing:
                return self._sharing[root]
            ways = collections.Counter(way for own in self._sharing.values() for way in own)
        return [way for way, _ in ways.most_common(_MOST_GUESSES)]

    def renew_if_old(
        self, answer: FleetCandidates, read: Callable[[], FleetCandidates], demand: Demand
    ) -> None:
        """Have a cached answer replaced, by a thread that no request waits for."""
        with self._lock:
            is_old = time.monotonic() - answer.began >= CONF.nvlink.memory_seconds
            if answer.is_being_renewed or not is_old:
                return
            answer.is_being_renewed = True

        def renew() -> None:
            try:
                read().estimates(demand)
            except Exception as error:
                LOG.warning("The fleet was not read anew, so its old order stands: %s", error)
            answer.is_being_renewed = False

        threading.Thread(target=renew, name=RENEWER, daemon=True).start()

    def bring_up_to_date(self, answer: FleetCandidates) -> None:
        with self._lock:
            updates = list(self._updates)
        answer.apply_updates(updates)

    def note_read(self, began: float, inventory: HostInventory) -> None:
        self._note(began, inventory.id, inventory.devices, frozenset())

    def note_claim(self, root: str, gpus: AbstractSet[str]) -> None:
        self.claimed_at = time.monotonic()
        self._note(self.claimed_at, root, {}, gpus)

    def note_release(self) -> None:
        self.released_at = time.monotonic()

    def _note(
        self,
        at: float,
        root: str,
        devices: Mapping[str, tuple[Provider, ...]],
        claimed: AbstractSet[str],
    ) -> None:
        with self._lock:
            self._updates.append(HostUpdate(next(self._numbers), at, root, devices, claimed))


def _may_keep(answer: FleetCandidates) -> bool:
    return (
        answer.is_large
        and answer.can_read_one_host
        and time.monotonic() - answer.began < _KEPT_FOR * CONF.nvlink.memory_seconds
    )


_by_worker: weakref.WeakKeyDictionary[HostManager, CandidateCache] = weakref.WeakKeyDictionary()


def of_worker(host_manager: HostManager) -> CandidateCache:
    return _by_worker.setdefault(host_manager, CandidateCache())
