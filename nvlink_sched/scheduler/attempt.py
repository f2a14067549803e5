"""One pass of Nova's scheduler over a request for GPUs."""

from __future__ import annotations

import contextvars
from typing import Iterable, Sequence

from nvlink_sched.model import fit, jobs
from nvlink_sched.nova_common import reads
from nvlink_sched.nova_common.types import (
    AllocationRequest,
    Context,
    HostManager,
    HostState,
    RequestSpec,
    ResourceRequest,
    Selection,
    WeighedHost,
)
from nvlink_sched.scheduler import alternates, retry
from nvlink_sched.scheduler.constraints import moves, server_groups
from nvlink_sched.scheduler.filtering import FilterRunner
from nvlink_sched.scheduler.host_states import HostStateLoader
from nvlink_sched.scheduler.placement import candidates, claim, client
from nvlink_sched.scheduler.placement.candidate_source import CandidateSource, FleetNeeded
from nvlink_sched.scheduler.shortlist import PassedHost, Shortlist, ShortlistRequest

CURRENT: contextvars.ContextVar[SchedulingAttempt | None] = contextvars.ContextVar(
    "attempt", default=None
)
"""How the filter and the weigher find the request that they are called for."""


class SchedulingAttempt:
    def __init__(
        self,
        placement: client.Placement,
        host_manager: HostManager,
        servers: int,
        move: moves.MovingServer | None,
        shortlist: int,
        source: CandidateSource,
        states: HostStateLoader,
        rehearse: bool,
    ) -> None:
        """:param rehearse: count a host's servers by Nova's filters, not only by its resources."""
        self.source = source
        self.cliques: jobs.CliqueRule | None = None
        self._hosts_by_root: dict[str, candidates.HostCandidates] = {}
        self.claims = claim.Claimer(placement, self._hosts_by_root, move)
        self._filters = FilterRunner(placement, host_manager, self._hosts_by_root, move)
        self._placement = placement
        self._host_manager = host_manager
        self._states = states
        self._servers = servers
        self._length = shortlist
        self._rehearse = rehearse
        self._shortlist: Shortlist | None = None
        self._passed: dict[str, PassedHost] = {}
        self._placed: list[PassedHost] = []
        self._barred: list[HostState] = []
        self._weighed: list[HostState] = []
        self._scope: jobs.Scope | None = None

    @property
    def queries(self) -> list[ResourceRequest]:
        return self.source.queries

    @property
    def clique(self) -> str | None:
        """The clique that this attempt keeps its job in."""
        return self._scope.clique if self._scope else None

    def failure(self) -> retry.Outcome:
        """Why Nova found no valid host, which decides whether another attempt follows."""
        # A job is in two cliques only while racing members back off, or after a mistake.
        job_is_split = self.cliques is not None and len(self.cliques.occupied) > 1
        if self.claims.lost and self._shortlist and self._shortlist.has_more:
            return retry.ShortlistFailed()
        if self.claims.lost or job_is_split:
            return retry.LostRace(job_is_split)
        if self.clique:
            return retry.CliqueFailed(self.clique)
        if not self.source.is_fresh:
            return retry.CacheFailed()
        if self.source.saw_claims_given_back:
            return retry.LostRace()
        most = len(self.claims.granted) or None
        if self._scope and not self._scope.hosts:
            most = self._scope.fit
        return retry.NoFit(most, self._filters.causes, self.source.was_overtaken)

    def query(
        self, _context: Context, request: ResourceRequest
    ) -> tuple[list[AllocationRequest], dict[str, object], str | None]:
        """In place of ``get_allocation_candidates``. Nova calls it twice for pinned CPUs."""
        self.source.add(self._placement.shape(request))
        # Nova needs only to hear that there is a host. `filter_hosts` finds the hosts, `expand`
        # writes their candidates, and `Claimer` accepts no others.
        stand_in: list[AllocationRequest] = [
            {"allocations": {h.root: {}}} for h in self.source.estimates()[:1]
        ]
        return stand_in, {}, self._placement.version

    def expand(self, host_states: Iterable[HostState], spec: RequestSpec) -> list[HostState]:
        return self._filters.expand(host_states, spec)

    def filter_hosts(
        self, host_states: Iterable[HostState], spec: RequestSpec, index: int = 0
    ) -> list[HostState]:
        """In place of ``get_filtered_hosts``. Nova calls it for each server, and for alternates."""
        shortlist = self._shortlist = self._shortlist or self._new_shortlist(spec)
        self._placed += (
            self._passed[w.host.root] for w in self.claims.granted[len(self._placed) :]
        )
        shown = list(host_states)
        passed = self._filter(shown, spec, index)
        while more := shortlist.more(passed, self._placed):
            if shown and not passed:
                # A filter that has rejected every host so far may reject the fleet.
                more, barred = self._filters.split_off_barred(more, spec)
                self._barred += barred
                if self.source.is_cached:
                    self._states.put_back(barred)
            self._hosts_by_root.update(self.source.candidates_of(state.uuid for state in more))
            shown += more
            passed += self._filter(more, spec, 0)
        if index == 0 and not passed and self.source.is_fresh:
            self._filters.note_if_barred(shown, self._barred, spec)
        if index == 0 and passed and (self.cliques or self._servers > 1):
            passed = self._within_scope(passed, spec)
            shortlist.settle_on(self.clique)
        if self.source.is_cached and shortlist.lacks_alternates(passed, self._placed):
            # A host that came free unseen may be the only one to take a server whose build fails.
            raise FleetNeeded
        self._passed = {each.state.uuid: each for each in passed}
        states = [each.state for each in passed]
        self.claims.allow(
            [(self._hosts_by_root[s.uuid], self._filters.surviving(s)) for s in states]
        )
        return states

    def _new_shortlist(self, spec: RequestSpec) -> Shortlist:
        estimates, is_fresh = self.source.estimates(), self.source.is_fresh
        length = (
            0 if not self.source.is_cached and len(estimates) <= reads.FEW_HOSTS else self._length
        )
        wanted = ShortlistRequest(spec, self._servers, self.cliques)
        return Shortlist(estimates, length, wanted, self._states, self._host_manager, is_fresh)

    def _filter(self, shown: list[HostState], spec: RequestSpec, index: int) -> list[PassedHost]:
        found = []
        for state in self._filters.filter(shown, spec, index):
            if surviving := self._filters.surviving(state):
                host, choice = self._hosts_by_root[state.uuid], surviving[0].choice
                # A forced host passes whatever the policy says.
                servers = max(1, server_groups.allowed(spec, host.how_many(), state))
                if self._rehearse and not self.claims.granted:
                    servers = self._filters.rehearse(state, spec, servers)
                is_last_resort = bool(state.failed_builds or host.inventory.windows)
                count = jobs.HostCount(host.root, host.clique, servers, is_last_resort)
                found.append(PassedHost(state, count, host.rank(choice), host.place_of(choice)))
        return found

    def _within_scope(self, passed: list[PassedHost], spec: RequestSpec) -> list[PassedHost]:
        """Keep the hosts that let the whole request fit, so that it fails before any claim."""
        counts = [each.room for each in passed]
        scope = jobs.plan(counts, self._servers, self.cliques, server_groups.wants_one_host(spec))
        self._scope = scope
        outside = fit.Obstacle(fit.Cause.SHORT, "is not among hosts that hold the whole request")
        for each in passed:
            if each.state.uuid not in scope.hosts:
                self._placement.log_dropped(each.state.host, outside)
        return [each for each in passed if each.state.uuid in scope.hosts]

    def rank(self, host_state: HostState) -> fit.Rank:
        return self.claims.rank(host_state.uuid)

    def weigh_hosts(self, host_states: Iterable[HostState], spec: RequestSpec) -> list[WeighedHost]:
        """In place of ``get_weighed_hosts``, to know the order before Nova shuffles it."""
        weighed = self._host_manager.get_weighed_hosts(host_states, spec)
        self._weighed = [each.obj for each in weighed]
        return weighed

    def best_first(self, host_states: list[HostState]) -> list[HostState]:
        """Let Nova's random choice among ``host_subset_size`` hosts stand only between equals."""

        def standing(state: HostState) -> tuple[int, fit.Rank]:
            return state.failed_builds, self.rank(state)

        if host_states and standing(host_states[0]) != standing(self._weighed[0]):
            return list(self._weighed)
        return host_states

    def spread_alternates(self, selections: Sequence[list[Selection]], spec: RequestSpec) -> None:
        version, apart = self._placement.version, server_groups.keeps_apart(spec)
        alternates.Alternates(self.claims, self._weighed, version, apart).replace_in(selections)
