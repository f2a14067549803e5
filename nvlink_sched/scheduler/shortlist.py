"""Show Nova only the hosts that waste least, but enough for its weighers to have their say.

Loading and filtering a host is most of what Nova spends on it. So hosts are shown a few at a time,
in the order of their estimates, until those that have passed the filters hold the request and its
alternates. Two of Nova's weighers outrank ours: one shuns hosts with failed builds, and one keeps a
move in its cell. Hosts that they object to do not count.

A loaded host can rank worse than its estimate, so that a withheld host looks better. That host's
estimate may be as wrong, and so may all others. So the search for a *better* host has a fixed
budget, and only the search for *enough* hosts can reach the whole fleet.

A job that has yet to choose its clique is shown whole cliques instead: the one that the
estimates favour, then the next, until the favourite is one that Nova's filters have seen.
"""

from __future__ import annotations

import collections
import itertools
import math
import random
from typing import Collection, NamedTuple, Sequence

import nova.conf

from nvlink_sched.model import fit, jobs
from nvlink_sched.nova_common import reads
from nvlink_sched.nova_common.types import HostManager, HostState, RequestSpec
from nvlink_sched.scheduler import alternates, filtering
from nvlink_sched.scheduler.constraints import moves, server_groups
from nvlink_sched.scheduler.host_states import HostStateLoader
from nvlink_sched.scheduler.placement.candidate_cache import HostEstimate

CONF = nova.conf.CONF

_FIRST_STEP = 2
_MOST_RIVALS = 6
"""How many hosts are shown only because they might be better than one that has passed."""


class PassedHost(NamedTuple):
    """A host that has passed Nova's filters."""

    state: HostState
    room: jobs.HostCount
    rank: fit.Rank
    place: int
    """The position of the host's best choice: see ``alternates``."""


class ShortlistRequest(NamedTuple):
    spec: RequestSpec
    servers: int
    cliques: jobs.CliqueRule | None


class Shortlist:
    def __init__(
        self,
        estimates: Sequence[HostEstimate],
        length: int,
        wanted: ShortlistRequest,
        states: HostStateLoader,
        host_manager: HostManager,
        is_fresh: bool,
    ) -> None:
        """:param length: how many hosts are shown at first; 0 for all."""
        self._withheld = collections.deque(estimates)
        self._length = length
        self._spec, self._servers, self._cliques = wanted
        self._states = states
        self._in_service = filtering.service_filter(host_manager.enabled_filters)
        self._is_fresh = is_fresh
        self._loaded: dict[str, HostState | None] = {}
        self._shown: set[str] = set()
        self._skipped = 0
        self._last_resorts: list[HostState] = []
        self._in_other_cliques: list[str] = []
        self._step = 0
        self._rivals_left = _MOST_RIVALS
        self._cells_seen_whole: set[str] = set()
        if length:
            self._arrange()

    @property
    def has_more(self) -> bool:
        return bool(self._withheld or self._last_resorts)

    @property
    def _chooses_clique(self) -> bool:
        return self._cliques is not None and not self._cliques.occupied

    def _arrange(self) -> None:
        """Leave out the hosts that cannot serve, and bring forward those that must be seen."""
        estimates = list(self._withheld)
        if self._cliques:
            self._in_other_cliques = [
                h.root for h in estimates if not self._cliques.allows(h.clique)
            ]
            estimates = [
                estimate for estimate in estimates if self._cliques.allows(estimate.clique)
            ]
        one_host = server_groups.wants_one_host(self._spec)
        if one_host:
            estimates.sort(key=lambda estimate: estimate.servers < self._servers)
        far = range(max(self._length, alternates.MIN_HOSTS // 2), alternates.MIN_HOSTS)
        if far and len(estimates) >= far.stop and not self._chooses_clique:
            estimates.insert(self._length, estimates.pop(random.choice(far)))
            self._length += 1
        if names := server_groups.hosts_to_join(self._spec):
            roots = self._states.roots_of(names)
            joined = [estimate for estimate in estimates if estimate.root in roots]
            estimates = joined + [
                estimate for estimate in estimates if not one_host and estimate.root not in roots
            ]
            self._length += len(joined)
        self._withheld = collections.deque(estimates)

    def settle_on(self, clique: str | None) -> None:
        """The first server is about to be placed, in this clique if the request has one."""
        if server_groups.wants_one_host(self._spec) or (clique and self._chooses_clique):
            self._withheld.clear()
            self._last_resorts.clear()

    def more(self, passed: Sequence[PassedHost], placed: Sequence[PassedHost]) -> list[HostState]:
        """The hosts to show next; none if those that have passed will do.

        :param placed: the host of each server that has one already, as it was then.
        """
        found = self._more_that_may_serve(passed, placed)
        self._shown.update(str(state.uuid) for state in found)
        if found or passed or placed or not self._is_fresh:
            return found
        # The refusal blames the clique only if some host outside it would have served.
        while self._in_other_cliques and not found:
            count = self._next_step()
            found = self._states.load(self._in_other_cliques[:count], self._spec)
            del self._in_other_cliques[:count]
        return found

    def _more_that_may_serve(
        self, passed: Sequence[PassedHost], placed: Sequence[PassedHost]
    ) -> list[HostState]:
        if not self._length:
            roots = [estimate.root for estimate in self._withheld]
            self._withheld.clear()
            return self._states.load(roots, self._spec) if roots else []
        if not self.has_more:
            return []
        if self._chooses_clique:
            return self._next_clique(passed)

        sound = [each for each in passed if self._is_sound(each.state)]
        left = self._servers - len(placed)
        if left and (count := self._hosts_lacking(sound, left)):
            found = self._take(count)
            # The cache may have missed a better host than a last resort.
            return found or self._take_last_resorts(bool(sound) or self._is_fresh)
        if left and self._servers == 1:
            placed = [min(sound, key=self._standing)]
        if len(placed) == self._servers and (cells := self._cells_to_search(sound, placed)):
            return self._alternates_in(cells) or self._take_last_resorts(True)
        self._step = min(self._step, 1)
        return []

    def lacks_alternates(self, passed: Sequence[PassedHost], placed: Sequence[PassedHost]) -> bool:
        """Whether every host has been shown, and still some server would be short of alternates."""
        if self.has_more or server_groups.wants_one_host(self._spec):
            return False
        sound = [each for each in passed if self._is_sound(each.state)]
        places = (h for h in sorted(sound, key=self._standing) for _ in range(h.room.servers))
        foreseen = [*placed, *itertools.islice(places, self._servers - len(placed))]
        return len(foreseen) < self._servers or bool(self._cells_to_search(sound, foreseen))

    def _cells_to_search(
        self, sound: Sequence[PassedHost], placed: Sequence[PassedHost]
    ) -> set[str]:
        return _short_of_alternates(sound, placed) - self._cells_seen_whole

    def _is_sound(self, state: HostState) -> bool:
        home = moves.source_cell(self._spec)
        return not _is_failing(state) and (home is None or state.cell_uuid == home.uuid)

    def _standing(self, host: PassedHost) -> tuple[int, fit.Rank]:
        return server_groups.soft_cost(host.state, self._spec), host.rank

    def _next_step(self) -> int:
        """Steps double, so that a filter that rejects most hosts costs few rounds."""
        count = self._step * _FIRST_STEP or self._length
        self._step = self._step * 2 or 1
        return count

    def _hosts_lacking(self, sound: Sequence[PassedHost], servers: int) -> int:
        """How many more hosts to show before the next server is placed."""
        one_host = server_groups.wants_one_host(self._spec)
        if one_host:
            sound = [each for each in sound if each.room.servers >= servers]
        missing = servers - sum(each.room.servers for each in sound)
        if missing <= 0:
            return self._rivals_to_show(*min(map(self._standing, sound)))
        count = 0
        for estimate in self._withheld:
            if missing <= 0 or one_host:
                break
            count += 1
            missing -= server_groups.allowed(self._spec, estimate.servers)
        return max(count, self._next_step())

    def _rivals_to_show(self, soft_cost: int, best: fit.Rank) -> int:
        if not self._withheld:
            return 0
        rival = self._withheld[0].rank
        # Without NUMA traits in Placement, only a loaded host shows how many nodes a group spans.
        best = best._replace(extra_nodes=min(best.extra_nodes, rival.extra_nodes))
        if (soft_cost, best) <= (0, rival):
            return 0
        if soft_cost > 0 or best.maintenance > rival.maintenance:
            return self._next_step()  # Such a host is needed, and is not merely better.
        count = min(self._next_step(), self._rivals_left)
        self._rivals_left -= count
        return count

    def _alternates_in(self, cells: Collection[str]) -> list[HostState]:
        """A small cell's hosts are looked up, where a search among the fleet's would not end."""
        if found := self._take(self._next_step(), cells, most_skipped=reads.FEW_HOSTS):
            return found
        for cell in cells if self._withheld else ():
            if (roots := self._states.roots_of_small_cell(cell)) is not None:
                self._cells_seen_whole.add(cell)
                unseen = [root for root in roots if root not in self._shown]
                self._load(unseen, [cell])
                found += filter(None, map(self._loaded.pop, unseen))
                self._withheld = collections.deque(e for e in self._withheld if e.root not in roots)
        if found or self._cells_seen_whole.issuperset(cells):
            return found
        return self._take(self._next_step(), cells)

    def _take(
        self, count: int, in_cells: Collection[str] | None = None, most_skipped: float = math.inf
    ) -> list[HostState]:
        """The next hosts that are up, and that no weigher or group policy objects to."""
        found: list[HostState] = []
        while self._withheld and len(found) < count and self._skipped <= most_skipped:
            if self._withheld[0].root not in self._loaded:
                batch = min(len(self._withheld), max(count - len(found), self._skipped))
                self._load([self._withheld[at].root for at in range(batch)], in_cells)
            state = self._loaded.pop(self._withheld.popleft().root)
            if state and not self._is_last_resort(state):
                found.append(state)
                continue
            self._skipped += 1
            if state:
                self._last_resorts.append(state)
        return found

    def _load(self, roots: Sequence[str], in_cells: Collection[str] | None = None) -> None:
        states = self._states.load(roots, self._spec, in_cells)
        if self._in_service:
            states = list(self._in_service.filter_all(states, self._spec) or ())
        self._loaded.update(dict.fromkeys(roots), **{str(state.uuid): state for state in states})

    def _is_last_resort(self, state: HostState) -> bool:
        is_crowded = server_groups.soft_cost(state, self._spec) > 0
        return _is_failing(state) or is_crowded or not server_groups.allowed(self._spec, 1, state)

    def _take_last_resorts(self, may: bool) -> list[HostState]:
        found, self._last_resorts = self._last_resorts, []
        return found if may else []

    def _next_clique(self, passed: Sequence[PassedHost]) -> list[HostState]:
        one_host = server_groups.wants_one_host(self._spec)
        while True:
            counts = [each.room for each in passed] + [
                jobs.HostCount(
                    estimate.root,
                    estimate.clique,
                    server_groups.allowed(self._spec, estimate.servers),
                    is_last_resort=bool(estimate.rank.maintenance),
                )
                for estimate in self._withheld
            ]
            clique = jobs.plan(counts, self._servers, self._cliques, one_host).clique
            if clique is None and self._is_fresh:
                # The refusal says how many servers the roomiest clique holds.
                scopes = jobs.scopes(counts, self._servers, self._cliques, one_host)
                clique = max(scopes, key=lambda each: each.fit).clique if scopes else None
            roots = [estimate.root for estimate in self._withheld if estimate.clique == clique]
            if not roots:
                return []
            self._withheld = collections.deque(h for h in self._withheld if h.clique != clique)
            self._load(roots)
            if found := list(filter(None, map(self._loaded.pop, roots))):
                return found


def _is_failing(state: HostState) -> bool:
    """Whether Nova's weigher for failed builds puts a host below all that have none."""
    penalty = CONF.filter_scheduler.build_failure_weight_multiplier
    return bool(state.failed_builds and penalty > CONF.nvlink.weight_multiplier)


def _short_of_alternates(sound: Sequence[PassedHost], placed: Sequence[PassedHost]) -> set[str]:
    """The cells in which some server would lack alternates of its own."""
    wanted = CONF.scheduler.max_attempts - 1
    chosen = {each.state.uuid for each in placed}
    found = set()
    for cell in {each.state.cell_uuid for each in placed}:
        places = [each.place for each in placed if each.state.cell_uuid == cell]
        rooms = [
            each.room.servers
            for each in sound
            if each.state.cell_uuid == cell and each.state.uuid not in chosen
        ]
        slots = max(max(places) + 1, len(places) // alternates.SERVERS_PER_SLOT)
        if wanted and (len(rooms) < wanted or sum(rooms) < slots):
            found.add(cell)
    return found
