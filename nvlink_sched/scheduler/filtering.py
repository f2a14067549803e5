"""Run Nova's filters over hosts, with a candidate for each kind of free group."""

from __future__ import annotations

from typing import Iterable, MutableMapping, Sequence

from nova.scheduler import filters
from nova.scheduler.filters import numa_topology_filter, pci_passthrough_filter
from oslo_log import log as logging

from nvlink_sched.model import fit
from nvlink_sched.nova_common.types import HostFilter, HostManager, HostState, RequestSpec
from nvlink_sched.scheduler import pci_tracker, seam
from nvlink_sched.scheduler.constraints import moves
from nvlink_sched.scheduler.placement import candidates, claim_lock, client

LOG = logging.getLogger(__name__)

# We know what these look at. Any other filter of candidates may tell any two devices apart.
_NOVAS_CANDIDATE_FILTERS = (
    pci_passthrough_filter.PciPassthroughFilter,
    numa_topology_filter.NUMATopologyFilter,
)
_CAPACITY_FILTERS = {
    "NVLinkFilter",
    "NUMATopologyFilter",
    "PciPassthroughFilter",
    "ServerGroupAffinityFilter",
    "ServerGroupAntiAffinityFilter",
}
"""The ordinary refusal explains these filters. Any other enforces a rule of the operator's."""
_SERVICE_FILTER = "ComputeFilter"
_UNSAFE_MOVE = fit.Obstacle(
    fit.Cause.UNSAFE_MOVE, "runs plain nova-compute, which could take other devices in a move"
)


class FilterRunner:
    def __init__(
        self,
        placement: client.Placement,
        host_manager: HostManager,
        hosts_by_root: MutableMapping[str, candidates.HostCandidates],
        move: moves.MovingServer | None,
    ) -> None:
        self.causes: set[fit.Cause] = set()
        """Why hosts were dropped."""
        self._placement = placement
        self._hosts_by_root = hosts_by_root
        self._move = move
        self._candidates: dict[str, list[candidates.Candidate]] = {}
        self._expanded = False
        self._candidate_filters = [
            each
            for each in host_manager.enabled_filters
            if isinstance(each, filters.CandidateFilterMixin)
        ]
        # Filters of candidates cost the most, so they see only the hosts that the others leave.
        in_order = sorted(host_manager.enabled_filters, key=self._candidate_filters.__contains__)
        self._host_manager = seam.with_filters(host_manager, in_order)
        of_hosts = [each for each in in_order if type(each).__name__ not in _CAPACITY_FILTERS]
        of_hosts = [each for each in of_hosts if each not in self._candidate_filters]
        self._without_devices = seam.with_filters(host_manager, of_hosts)

    def split_off_barred(
        self, hosts: list[HostState], spec: RequestSpec
    ) -> tuple[list[HostState], list[HostState]]:
        """The hosts that pass those filters which need nothing from Placement, and the others."""
        passed = list(self._without_devices.get_filtered_hosts(hosts, spec, 0) or ())
        roots = {state.uuid for state in passed}
        return passed, [state for state in hosts if state.uuid not in roots]

    def filter(self, shown: list[HostState], spec: RequestSpec, index: int) -> list[HostState]:
        """:param index: above 0, Nova skips the filters that it runs once for a whole request."""
        if not shown:
            return []
        self._expanded = False
        passed = list(self._host_manager.get_filtered_hosts(shown, spec, index) or ())
        claim_lock.keep_alive()
        if not self._expanded:
            return self._force(passed, spec)
        if second_try := [state for state in shown if spec.numa_topology and self._may_span(state)]:
            for state in second_try:
                seam.narrow_to_allocation_first(state)
            passed += self._host_manager.get_filtered_hosts(second_try, spec, index) or ()
        return passed

    def expand(self, host_states: Iterable[HostState], spec: RequestSpec) -> list[HostState]:
        """Give each host a candidate for each kind of free group; drop hosts that have none."""
        self._expanded = True
        unique = any(type(each) not in _NOVAS_CANDIDATE_FILTERS for each in self._candidate_filters)
        passed = []
        # One order for equal hosts in every worker: see the tie-break in choice.free_groups.
        for state in sorted(host_states, key=lambda state: str(state.uuid)):
            if host := self._hosts_by_root.get(state.uuid):
                host.tracked = pci_tracker.free_devices(state, bool(spec.numa_topology), unique)
                # Nova's own filters do not look at a candidate's other providers.
                unlike = [[base] for base in host.bases] if unique else [host.bases]
                choices = self._choices(state, host)
                built = list(filter(None, (host.write(p, b) for p in choices for b in unlike)))
                self._candidates[host.root] = built
                state.allocation_candidates = [each.candidate for each in built]
                if built:
                    passed.append(state)
        return passed

    def _choices(self, state: HostState, host: candidates.HostCandidates) -> list[fit.Choice]:
        choices = host.choices()
        if not choices:
            self._drop(state, host.obstacle())
        elif self._move:
            choices = [choice for choice in choices if self._move.is_safe(state, host, choice)]
            if not choices:
                self._drop(state, _UNSAFE_MOVE)
        return choices

    def _drop(self, state: HostState, obstacle: fit.Obstacle) -> None:
        self.causes.add(obstacle.cause)
        self._placement.log_dropped(state.host, obstacle)

    def _may_span(self, state: HostState) -> bool:
        """Whether a host lost all its candidates, and could take one that spans NUMA nodes."""
        if state.allocation_candidates or not self._candidates.get(state.uuid):
            return False
        host = self._hosts_by_root[state.uuid]
        return fit.pins_moves(host.demand, host.inventory)

    def _force(self, host_states: list[HostState], spec: RequestSpec) -> list[HostState]:
        """Nova runs no filter on a forced host. Prefer the groups that nova-compute will accept."""
        passed = self.expand(host_states, spec)
        for state in passed:
            for candidate_filter in self._candidate_filters:
                before = state.allocation_candidates
                if not candidate_filter.host_passes(state, spec):
                    state.allocation_candidates = before
        return passed

    def surviving(self, state: HostState) -> list[candidates.Candidate]:
        """The candidates that the filters left a host, best first."""
        kept = set(map(id, state.allocation_candidates))
        return [each for each in self._candidates[state.uuid] if id(each.candidate) in kept]

    def note_if_barred(
        self, shown: list[HostState], split_off: list[HostState], spec: RequestSpec
    ) -> None:
        """:param split_off: hosts that have a free group, and were barred without a look at it."""
        with_group = [
            state
            for state in shown
            if self._candidates.get(state.uuid, state.uuid in self._hosts_by_root)
        ]
        hosts = [s for s in with_group + split_off if s.host not in (spec.ignore_hosts or ())]
        if name := _rejecting_filter(self._host_manager.enabled_filters, hosts, spec):
            self.causes.add(fit.Cause.BARRED)
            LOG.info("%s keeps the request off the hosts that have its GPUs free.", name)

    def rehearse(self, state: HostState, spec: RequestSpec, most: int) -> int:
        """How many servers the filters let onto a host that has passed them, up to ``most``.

        The servers are placed on copies, and nothing is claimed.
        """
        root, surviving = state.uuid, self.surviving(state)
        if most <= 1 or not surviving:
            return min(most, len(surviving))
        real, built, causes = self._hosts_by_root[root], self._candidates[root], set(self.causes)
        host = self._hosts_by_root[root] = real.scratch_copy()
        state, spec = seam.copy_of(state), spec.obj_clone()
        try:
            for count in range(1, most):
                host.take(surviving[0].choice, surviving[0].bases)
                seam.consume(state, spec, surviving[0].candidate)
                if not (self.filter([state], spec, count) and (surviving := self.surviving(state))):
                    return count
            return most
        finally:
            self._hosts_by_root[root], self._candidates[root], self.causes = real, built, causes


def service_filter(filters: Iterable[HostFilter]) -> HostFilter | None:
    """The filter that rejects hosts that are down, if it is enabled."""
    return next((each for each in filters if type(each).__name__ == _SERVICE_FILTER), None)


def _rejecting_filter(
    filters: Iterable[HostFilter], hosts: Sequence[HostState], spec: RequestSpec
) -> str | None:
    """The name of the filter, such as Blazar's, that rejects the last of the hosts that are up.

    Nova does not say which filter rejected a host, so those filters run again.
    """
    by_name = {type(each).__name__: each for each in filters}
    if in_service := by_name.pop(_SERVICE_FILTER, None):
        hosts = list(in_service.filter_all(hosts, spec) or ())
    for name, each in by_name.items():
        if hosts and name not in _CAPACITY_FILTERS:
            hosts = list(each.filter_all(hosts, spec) or ())
            if not hosts:
                return name
    return None
