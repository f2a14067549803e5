"""Where one attempt learns of hosts: hints for all of them, and offers for those that it shows.

An answer is *fresh* if Placement was asked after the request arrived. Offers are then copied from
it. From a remembered answer only the hints are used, and the request's own query is put to
Placement again for each host that is shown.
"""

from __future__ import annotations

import time
from typing import Any, Hashable, Iterable, NamedTuple

from oslo_log import log as logging

from nvlink_sched.model import fit
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.stock import Stock
from nvlink_sched.nova_common.types import ResourceRequest
from nvlink_sched.scheduler import demand, offer, query, shaping
from nvlink_sched.scheduler.answer import Answer, Hint
from nvlink_sched.scheduler.memory import Memory

_LEAST_READS = 32


class FleetNeeded(Exception):
    """The attempt cannot go on from memory: it has run out of hosts, or has read too many."""


class _Query(NamedTuple):
    shaped: ResourceRequest
    answer: Answer
    is_fresh: bool


class Listing:
    def __init__(
        self,
        placement: query.Placement,
        memory: Memory,
        since: float,
        may_recall: bool,
        servers: int,
    ) -> None:
        """:param since: an answer is fresh if it was asked for after this."""
        self._placement = placement
        self._memory = memory
        self._since = max(since, memory.released_at)
        self._may_recall = may_recall
        self._queries: list[_Query] = []
        self._summaries: dict[str, Any] = {}
        self._reads_left = _LEAST_READS + 2 * servers

    @property
    def queries(self) -> list[ResourceRequest]:
        return [each.shaped for each in self._queries]

    @property
    def demand(self) -> Demand:
        isolate = self._queries[0].shaped.group_policy == "isolate"
        return demand.of_needs(self._placement.needs, isolate)

    @property
    def is_fresh(self) -> bool:
        return all(each.is_fresh for each in self._queries)

    @property
    def saw_claims_given_back(self) -> bool:
        """Whether GPUs that an answer shows as taken may have been held only for a moment."""
        return self._memory.released_at > self._began

    @property
    def was_overtaken(self) -> bool:
        """Whether a host that had the devices free has changed since it was read."""
        before = (host for each in self._queries for host in list(each.answer.changed.values()))
        return any(fit.best(self.demand, host.in_placement) for host in before)

    @property
    def _began(self) -> float:
        return min(each.answer.began for each in self._queries)

    def shows_hold(self, key: str) -> bool:
        """Whether some host has free devices that are held under a key."""
        hosts = (host for each in self._queries for host in list(each.answer.hosts.values()))
        return any(key in host.in_placement.hold_by_key for host in hosts)

    def _key(self, shaped: ResourceRequest) -> Hashable:
        return shaped.to_querystring(), self._placement.classes, self._placement.access

    def add(self, shaped: ResourceRequest) -> None:
        """Where two queries list a host, the first one counts."""

        def ask() -> Answer:
            began = time.monotonic()
            return Answer(self._placement.hosts(shaped), self._placement.version, began)

        is_ordinary = self._placement.access.is_ordinary
        kind = (shaping.kind_of(shaped), self._placement.classes) if is_ordinary else None
        answer = self._memory.recall(kind) if self._may_recall else None
        is_fresh = False
        if answer is None:
            answer = self._memory.read(self._key(shaped), kind, ask, self._since, self._may_recall)
            is_fresh = answer.began >= self._since
        self._queries.append(_Query(shaped, answer, is_fresh))
        self._placement.version = answer.version or self._placement.version
        self._reads_left += len(answer.hosts) // query.HOSTS_PER_READ
        if is_fresh and query.LOG.isEnabledFor(logging.DEBUG):
            self._log_dropped(answer)

    def _log_dropped(self, answer: Answer) -> None:
        for host in list(answer.hosts.values()):
            if obstacle := fit.device_shortage(self.demand, host.in_placement):
                self._placement.log_dropped(host.root, obstacle)

    def hints(self) -> list[Hint]:
        """Best first."""
        found: list[Hint] = []
        for _, answer, is_fresh in self._queries:
            self._memory.amend(answer)
            left_out = {hint.root for hint in found} | (set() if is_fresh else answer.gone)
            hints = answer.hints(self.demand)
            if left_out:
                hints = [hint for hint in hints if hint.root not in left_out]
            found = sorted(found + hints) if found else hints
        return found

    def offers(self, roots: Iterable[str]) -> dict[str, offer.Offer]:
        """Of those hosts that Placement still has room on."""
        roots = list(roots)
        if not self.is_fresh:
            self._reads_left -= len(roots)
            if self._reads_left < 0:
                raise FleetNeeded
        for each in self._queries:
            self._memory.amend(each.answer)
        return {root: host for root in roots if (host := self._offer(root))}

    def _offer(self, root: str) -> offer.Offer | None:
        for shaped, answer, is_fresh in self._queries:
            if not is_fresh:
                if host := self._placement.one_host(shaped, root):
                    return host
                answer.gone.add(root)
            elif root in answer.hosts:
                host = answer.hosts[root].copy_for(self._placement.needs, self._summaries)
                return self._placement.read_again(host) if root in answer.changed else host
        return None

    def survey(self) -> list[Stock]:
        """What explains a refusal: one of each kind of host that has a GPU free."""

        def ask() -> list[Stock]:
            hosts = (host for each in self._queries for host in list(each.answer.hosts.values()))
            known = {host.root: host.in_placement for host in hosts}
            stocks = self._placement.stocks_in_scope(self._queries[0].shaped, known)
            return list({tuple(each.anonymous.items()): each for each in stocks}.values())

        key = tuple(self._key(each.shaped) for each in self._queries)
        since = max(self._began, self._since, self._memory.claimed_at)
        return self._memory.surveys.get(key, ask, lambda read: read.began >= since).value
