"""One pass of Nova's scheduler over a request for GPUs."""

from __future__ import annotations

import contextvars
from typing import Any, Iterable

from nova.scheduler import filters
from nova.scheduler.filters import numa_topology_filter, pci_passthrough_filter

from nvlink_sched.model import choice, jobs
from nvlink_sched.scheduler import claim, moves, offer, query, tracker

CURRENT: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("attempt", default=None)
"""How the filter and the weigher find the request that they are called for."""

_KNOWN_JUDGES = (
    pci_passthrough_filter.PciPassthroughFilter,
    numa_topology_filter.NUMATopologyFilter,
)


class Attempt:
    def __init__(
        self,
        placement: query.Placement,
        host_manager: Any,
        servers: int,
        move: moves.Move | None,
        cliques: jobs.CliqueRule | None,
        shortlist: int,
    ) -> None:
        self.queries: list[Any] = []
        self._offers: dict[str, offer.Offer] = {}
        self.claims = claim.Claims(placement, self.queries, self._offers, move)
        self.clique: str | None = None
        self.unsafe_moves = False
        self.lagging = False
        """Whether a host's PCI tracker still held a group that Placement had free."""
        self.shortened = False
        """Whether Nova saw only the best hosts."""
        self.fit: int | None = None
        """How many of the servers fit, where that is too few."""
        self._placement = placement
        self._host_manager = host_manager
        self._servers = servers
        self._move = move
        self._cliques = cliques
        self._shortlist = shortlist
        self._picks: dict[str, list[tuple[offer.Candidate, offer.Pick]]] = {}
        self._expanded = False
        self._judges = [
            each
            for each in host_manager.enabled_filters
            if isinstance(each, filters.CandidateFilterMixin)
        ]

    def query(self, _context: Any, request: Any) -> tuple[list[Any], dict[str, Any], str | None]:
        """In place of ``get_allocation_candidates``. A pinned request asks twice."""
        shaped = self._placement.shape(request)
        self.queries.append(shaped)
        found = self._placement.offers(shaped)
        new = {root: host for root, host in found.items() if root not in self._offers}
        self._offers.update(new)
        roots = list(new)
        if 0 < self._shortlist < len(roots):
            self.shortened = True
            roots = sorted(roots, key=lambda root: (new[root].promise(), root))[: self._shortlist]
        # Nova copies these deeply and reads only the summaries' keys. The real candidates are
        # written by `expand`, and `Claims` accepts no others.
        stubs: list[offer.Candidate] = [{"allocations": {root: {}}} for root in roots]
        return stubs, {root: {} for root in roots}, self._placement.version

    def expand(self, host_states: Iterable[Any], spec: Any) -> list[Any]:
        """Give each host a candidate for each kind of free group; drop hosts that have none."""
        self._expanded = True
        unique = any(type(judge) not in _KNOWN_JUDGES for judge in self._judges)
        passed = []
        # One order for equal hosts in every worker: see the tie-break in choice.options.
        for state in sorted(host_states, key=lambda state: str(state.uuid)):
            host = self._offers.get(state.uuid)
            if host is None:
                continue
            host.colours = tracker.colours(state, bool(spec.numa_topology), unique)
            picks = host.picks()
            self.lagging |= not picks and any(
                uuid not in host.colours for gpus in host.gpus.values() for uuid in gpus.free_ids
            )
            if self._move and picks:
                picks = [pick for pick in picks if self._move.is_safe(state, host, pick)]
                self.unsafe_moves |= not picks
            written = [(host.candidate(base, pick), pick) for pick in picks for base in host.bases]
            self._picks[host.root] = written
            state.allocation_candidates = [candidate for candidate, _ in written]
            if written:
                passed.append(state)
        return passed

    def filter_hosts(self, host_states: Iterable[Any], spec: Any, index: int = 0) -> list[Any]:
        """In place of ``get_filtered_hosts``: what can only be settled after every filter."""
        self._expanded = False
        passed = list(self._host_manager.get_filtered_hosts(host_states, spec, index) or ())
        if not self._expanded:
            passed = self._force(passed, spec)
        if index == 0 and passed and (self._cliques or self._servers > 1):
            passed = self._with_room_for_all(passed, spec)
        self.claims.allow(
            [(self._offers[state.uuid], self._surviving(state)) for state in passed],
        )
        return passed

    def _force(self, host_states: list[Any], spec: Any) -> list[Any]:
        """Nova runs no filter on a forced host. Prefer the groups that nova-compute will accept."""
        passed = self.expand(host_states, spec)
        for state in passed:
            for judge in self._judges:
                before = state.allocation_candidates
                if not judge.host_passes(state, spec):
                    state.allocation_candidates = before
        return passed

    def _surviving(self, state: Any) -> list[tuple[offer.Candidate, offer.Pick]]:
        picks = {id(candidate): pick for candidate, pick in self._picks[state.uuid]}
        return [
            (each, picks[id(each)]) for each in state.allocation_candidates if id(each) in picks
        ]

    def _with_room_for_all(self, host_states: list[Any], spec: Any) -> list[Any]:
        """Refuse before the first claim where the whole request cannot fit."""
        group = spec.instance_group
        policy = group.policy if group else None
        rooms = []
        for state in host_states:
            host = self._offers[state.uuid]
            room = host.how_many()
            if policy == "anti-affinity":
                most = int((group.rules or {}).get("max_server_per_host", 1))
                there = set(state.instances) & set(group.members) - {spec.instance_uuid}
                room = min(room, max(1, most - len(there)))
            rooms.append(jobs.Room(host.root, host.clique, room))

        plan = jobs.plan(rooms, self._servers, self._cliques, one_host=policy == "affinity")
        self.clique = plan.clique
        if not plan.hosts:
            self.fit = plan.fit
        return [state for state in host_states if state.uuid in plan.hosts]

    def rank(self, host_state: Any) -> tuple[choice.Damage, int]:
        return self.claims.rank(host_state.uuid)
