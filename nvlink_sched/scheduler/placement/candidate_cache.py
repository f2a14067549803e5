"""A scheduler worker's cache of Placement's answers. It orders hosts, and decides nothing.

Reading a large fleet is most of what a request would cost. So a worker keeps its last answer to
each kind of query, and updates it with what its own requests read and claim. Other workers' claims
and all deletions go unseen until ``[nvlink] memory_seconds`` have passed.

An answer is *fresh* if Placement was asked after the request arrived. A host's candidates are then
copied from it. A cached answer only gives estimates, by which the hosts are ordered. The request's
own query is put to Placement again for each host that is shown to Nova.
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
from typing import AbstractSet, Any, Callable, Hashable, Iterable, Mapping, NamedTuple

import nova.conf
from oslo_log import log as logging

from nvlink_sched.model import fit
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.providers import Provider
from nvlink_sched.nova_common import reads
from nvlink_sched.nova_common.types import HostManager, ResourceRequest
from nvlink_sched.scheduler.demand import of_needs
from nvlink_sched.scheduler.placement import candidates, client, queries

CONF = nova.conf.CONF

_MAX_UPDATES = 4096
"""An answer that misses older updates than these only gives worse estimates."""
_LEAST_READS = 32
"""How many hosts an attempt may always read one by one, before it must read the fleet."""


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
        self.has_sharing_providers = any(host.uses_sharing_provider() for host in hosts.values())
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
            if kind is not None and _may_keep(answer):
                self._kept[kind] = answer
            else:
                self._kept.pop(kind, None)
        return answer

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
    # A query narrowed to one host misses the providers that it shares with others.
    return (
        len(answer.hosts) > reads.FEW_HOSTS
        and not answer.has_sharing_providers
        and time.monotonic() - answer.began < CONF.nvlink.memory_seconds
    )


_by_worker: weakref.WeakKeyDictionary[HostManager, CandidateCache] = weakref.WeakKeyDictionary()


def of_worker(host_manager: HostManager) -> CandidateCache:
    return _by_worker.setdefault(host_manager, CandidateCache())


class FleetNeeded(Exception):
    """The attempt cannot go on from the cache: it has run out of hosts, or has read too many."""


class _Query(NamedTuple):
    shaped: ResourceRequest
    answer: FleetCandidates
    is_fresh: bool


class CandidateSource:
    """Gives one attempt an estimate for every host, and candidates for the hosts it shows."""

    def __init__(
        self,
        placement: client.Placement,
        cache: CandidateCache,
        since: float,
        may_use_cache: bool,
        servers: int,
    ) -> None:
        """:param since: an answer is fresh if it was asked for after this."""
        self._placement = placement
        self._cache = cache
        self._since = max(since, cache.released_at)
        self._may_use_cache = may_use_cache
        self._queries: list[_Query] = []
        self._summaries: dict[str, Any] = {}
        self._reads_left = _LEAST_READS + 2 * servers

    @property
    def queries(self) -> list[ResourceRequest]:
        return [each.shaped for each in self._queries]

    @property
    def demand(self) -> Demand:
        isolate = self._queries[0].shaped.group_policy == "isolate"
        return of_needs(self._placement.needs, isolate)

    @property
    def is_fresh(self) -> bool:
        return all(each.is_fresh for each in self._queries)

    @property
    def saw_claims_given_back(self) -> bool:
        """Whether GPUs that an answer shows as taken may have been held only for a moment."""
        return self._cache.released_at > self._began

    @property
    def was_overtaken(self) -> bool:
        """Whether a host that had the devices free has changed since it was read."""
        before = (host for each in self._queries for host in list(each.answer.changed.values()))
        return any(fit.best(self.demand, host.inventory) for host in before)

    @property
    def _began(self) -> float:
        return min(each.answer.began for each in self._queries)

    def shows_hold(self, key: str) -> bool:
        """Whether some host has free devices that are held under a key."""
        hosts = (host for each in self._queries for host in list(each.answer.hosts.values()))
        return any(key in host.inventory.hold_by_key for host in hosts)

    def _key(self, shaped: ResourceRequest) -> Hashable:
        return shaped.to_querystring(), self._placement.classes, self._placement.access

    def add(self, shaped: ResourceRequest) -> None:
        """Add a query. Where two queries list a host, the first query counts."""

        def ask() -> FleetCandidates:
            began = time.monotonic()
            return FleetCandidates(self._placement.hosts(shaped), self._placement.version, began)

        is_ordinary = self._placement.access.is_ordinary
        kind = (queries.kind_of(shaped), self._placement.classes) if is_ordinary else None
        answer = self._cache.cached(kind) if self._may_use_cache else None
        is_fresh = False
        if answer is None:
            answer = self._cache.read(
                self._key(shaped), kind, ask, self._since, self._may_use_cache
            )
            is_fresh = answer.began >= self._since
        self._queries.append(_Query(shaped, answer, is_fresh))
        self._placement.version = answer.version or self._placement.version
        self._reads_left += len(answer.hosts) // client.HOSTS_PER_READ
        if is_fresh and client.LOG.isEnabledFor(logging.DEBUG):
            self._log_dropped(answer)

    def _log_dropped(self, answer: FleetCandidates) -> None:
        for host in list(answer.hosts.values()):
            if obstacle := fit.device_shortage(self.demand, host.inventory):
                self._placement.log_dropped(host.root, obstacle)

    def estimates(self) -> list[HostEstimate]:
        """Best first."""
        found: list[HostEstimate] = []
        for _, answer, is_fresh in self._queries:
            self._cache.bring_up_to_date(answer)
            left_out = {estimate.root for estimate in found} | (set() if is_fresh else answer.gone)
            estimates = answer.estimates(self.demand)
            if left_out:
                estimates = [estimate for estimate in estimates if estimate.root not in left_out]
            found = sorted(found + estimates) if found else estimates
        return found

    def candidates_of(self, roots: Iterable[str]) -> dict[str, candidates.HostCandidates]:
        """By root provider, for those of some hosts that still have room."""
        roots = list(roots)
        if not self.is_fresh:
            self._reads_left -= len(roots)
            if self._reads_left < 0:
                raise FleetNeeded
        for each in self._queries:
            self._cache.bring_up_to_date(each.answer)
        return {root: host for root in roots if (host := self._candidates_of_host(root))}

    def _candidates_of_host(self, root: str) -> candidates.HostCandidates | None:
        for shaped, answer, is_fresh in self._queries:
            if not is_fresh:
                if host := self._placement.one_host(shaped, root):
                    return host
                answer.gone.add(root)
            elif root in answer.hosts:
                host = answer.hosts[root].copy_for(self._placement.needs, self._summaries)
                return self._placement.read_again(host) if root in answer.changed else host
        return None

    def survey(self) -> list[HostInventory]:
        """One of each kind of host that has a GPU free, from which a refusal is explained."""

        def ask() -> list[HostInventory]:
            hosts = (host for each in self._queries for host in list(each.answer.hosts.values()))
            known = {host.root: host.inventory for host in hosts}
            inventories = self._placement.inventories_in_scope(self._queries[0].shaped, known)
            return list({tuple(each.anonymous.items()): each for each in inventories}.values())

        key = tuple(self._key(each.shaped) for each in self._queries)
        since = max(self._began, self._since, self._cache.claimed_at)
        return self._cache.surveys.get(key, ask, lambda read: read.began >= since).value
