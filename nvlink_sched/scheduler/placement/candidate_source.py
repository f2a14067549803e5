"""Where one attempt's hosts come from: the worker's cache, its own holds, or a read of the fleet.

An answer is *fresh* if Placement was asked after the request arrived. A host's candidates are then
copied from it. A cached answer only gives estimates, by which the hosts are ordered. The request's
own query is put to Placement again for each host that is shown to Nova.
"""

from __future__ import annotations

import time
from typing import Any, Hashable, Iterable, NamedTuple

from oslo_log import log as logging

from nvlink_sched.model import fit
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.nova_common.types import ResourceRequest
from nvlink_sched.scheduler.demand import of_needs
from nvlink_sched.scheduler.placement import candidates, client, queries
from nvlink_sched.scheduler.placement.candidate_cache import (
    CandidateCache,
    FleetCandidates,
    HostEstimate,
)

_LEAST_READS = 32
"""How many hosts an attempt may always read one by one, before it must read the fleet."""


class FleetNeeded(Exception):
    """The attempt cannot go on from the cache: it has run out of hosts, or has read too many."""


class _Query(NamedTuple):
    shaped: ResourceRequest
    answer: FleetCandidates
    is_fresh: bool
    is_of_held_hosts: bool = False
    """The answer is the request's own, but leaves out the rest of the fleet."""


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
        self._by_kind: dict[Hashable, FleetCandidates] = {}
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
    def is_cached(self) -> bool:
        """Whether some hosts are known only from the worker's cache."""
        return not all(each.is_fresh or each.is_of_held_hosts for each in self._queries)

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
        placement, cache = self._placement, self._cache
        is_ordinary = placement.access.is_ordinary
        kind = (queries.kind_of(shaped), placement.classes) if is_ordinary else None

        def read(by: client.Placement, since: float, may_use_cache: bool) -> FleetCandidates:
            def ask() -> FleetCandidates:
                began = time.monotonic()
                return FleetCandidates(by.hosts(shaped), by.version, began)

            return cache.read(key, kind, ask, since, may_use_cache)

        key = self._key(shaped)
        answer = held = self._of_held_hosts(shaped) if self._may_use_cache else None
        if answer is None and self._may_use_cache and is_ordinary:
            answer = cache.cached(kind)
        is_fresh = False
        if answer is None:
            answer = read(placement, self._since, self._may_use_cache and is_ordinary)
            is_fresh = answer.began >= self._since
        self._queries.append(_Query(shaped, answer, is_fresh, held is not None))
        if is_ordinary:
            self._by_kind[kind] = answer
            cache.keep_together(self._by_kind)
        if is_ordinary and not is_fresh:
            apart = client.Placement(placement.client, placement.context, placement.needs)
            cache.renew_if_old(answer, lambda: read(apart, time.monotonic(), False), self.demand)
        placement.version = answer.version or placement.version
        self._reads_left += len(answer.hosts) // client.HOSTS_PER_READ
        if is_fresh and client.LOG.isEnabledFor(logging.DEBUG):
            self._log_dropped(answer)

    def _of_held_hosts(self, shaped: ResourceRequest) -> FleetCandidates | None:
        """For a request that may take only its own holds, the few hosts that have those.

        If it does not land on them, it is attempted again on a read of the fleet.
        """
        placement, began = self._placement, time.monotonic()
        roots = placement.access.only_held and placement.roots_with_its_holds(self._reads_left)
        if not roots or queries.host_group(shaped).in_tree:
            return None
        hosts = (placement.one_host(shaped, r, self._cache.sharing_of(r)) for r in sorted(roots))
        return FleetCandidates(
            {host.root: host for host in hosts if host}, placement.version, began
        )

    def _log_dropped(self, answer: FleetCandidates) -> None:
        for host in list(answer.hosts.values()):
            if obstacle := fit.device_shortage(self.demand, host.inventory):
                self._placement.log_dropped(host.root, obstacle)

    def estimates(self) -> list[HostEstimate]:
        """Best first."""
        found: list[HostEstimate] = []
        for _, answer, is_fresh, _ in self._queries:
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
        if self.is_cached:
            self._reads_left -= len(roots)
            if self._reads_left < 0:
                raise FleetNeeded
        for each in self._queries:
            self._cache.bring_up_to_date(each.answer)
        return {root: host for root in roots if (host := self._candidates_of_host(root))}

    def _candidates_of_host(self, root: str) -> candidates.HostCandidates | None:
        for shaped, answer, is_fresh, is_of_held_hosts in self._queries:
            if not (is_fresh or is_of_held_hosts):
                if host := self._placement.one_host(shaped, root, self._cache.sharing_of(root)):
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
