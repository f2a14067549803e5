"""Where the plugin replaces parts of nova-scheduler, and the check that Nova is as expected.

A filter sees only what Placement answered, and has no say in the claim or the fault. So
``SchedulerManager.select_destinations`` is wrapped, and a request for GPUs runs Nova's own code on
a stand-in manager whose Placement client and host manager are ours for that one request. Nothing
is shared between requests, and nothing here needs Placement to be up at start.
"""

from __future__ import annotations

import copy
import functools
import uuid
from typing import Any, Callable, Iterable, Mapping, cast

import oslo_messaging as messaging
from nova import exception
from nova.pci import stats
from nova.scheduler import manager, utils
from nova.scheduler.client import report

from nvlink_sched import aliases
from nvlink_sched.nova_common import checks, jobs, pools
from nvlink_sched.nova_common.types import (
    AllocationRequest,
    Cell,
    Context,
    HostFilter,
    HostManager,
    HostState,
    RequestSpec,
    Scheduler,
)

Select = Callable[..., Any]

_CALLS = {
    "nova.scheduler.manager:SchedulerManager.select_destinations": (
        "self context request_spec filter_properties spec_obj instance_uuids return_objects "
        "return_alternates"
    ),
    "nova.scheduler.host_manager:HostManager.get_filtered_hosts": "self hosts spec_obj index",
    "nova.scheduler.host_manager:HostManager.get_weighed_hosts": "self hosts spec_obj",
    "nova.scheduler.host_manager:HostManager.get_host_states_by_uuids": (
        "self context compute_uuids spec_obj"
    ),
    "nova.scheduler.host_manager:HostManager._get_computes_for_cells": (
        "self context cells compute_uuids"
    ),
    "nova.scheduler.manager:SchedulerManager._consume_selected_host": (
        "selected_host spec_obj instance_uuid"
    ),
    "nova.objects.selection:Selection.from_host_state": (
        "cls host_state allocation_request allocation_request_version"
    ),
    "nova.objects.compute_node:ComputeNodeList.get_by_pagination": "cls context limit",
    "nova.scheduler.utils:claim_resources": (
        "ctx client spec_obj instance_uuid alloc_req allocation_request_version"
    ),
    "nova.pci.utils:pci_device_prop_match": "pci_dev specs",
    "nova.virt.hardware:get_pci_numa_policy_constraint": "flavor image_meta",
    **aliases.CALLS,
    **jobs.CALLS,
    **pools.CALLS,
}
_USES = {
    "select_destinations": {"placement_client", "get_allocation_candidates"},
    "_schedule": {
        "placement_client",
        "claim_resources",
        "allocation_candidates",
        "_get_sorted_hosts",
    },
    "_get_all_host_states": {"host_manager", "get_host_states_by_uuids"},
    "_get_sorted_hosts": {"host_manager", "get_filtered_hosts", "get_weighed_hosts"},
}
_REQUEST_FIELDS = (
    *("_rg_by_id", "_limit", "_group_policy"),
    *("_root_required", "_root_forbidden", "_same_subtree"),
)
_CLIENT_METHODS = (
    "get_allocation_candidates",
    "claim_resources",
    "remove_provider_tree_from_instance_allocation",
)


def differences() -> list[str]:
    """Where this Nova is not as this module expects."""
    found = list(checks.call_differences(_CALLS))
    for name, uses in _USES.items():
        method = getattr(manager.SchedulerManager, name, None)
        if not method or not uses <= set(checks.undecorated(method).__code__.co_names):
            found.append(f"SchedulerManager.{name} does not use {', '.join(sorted(uses))}")
    if not isinstance(getattr(manager.SchedulerManager, "placement_client", None), property):
        found.append("SchedulerManager.placement_client is not a property")
    for name in _CLIENT_METHODS:
        if not hasattr(report.SchedulerReportClient, name):
            found.append(f"SchedulerReportClient has no {name}")
    request = utils.ResourceRequest()
    for name in _REQUEST_FIELDS:
        if not hasattr(request, name):
            found.append(f"ResourceRequest has no {name}")
    return found


def install(schedule: Select, applies: Callable[[Scheduler], bool]) -> None:
    """Send the requests of each manager that ``applies`` to through ``schedule``."""
    original = manager.SchedulerManager.select_destinations
    if getattr(original, "nvlink_sched", False):
        return

    routed = messaging.expected_exceptions(exception.NoValidHost)(schedule)

    @functools.wraps(original)
    def select_destinations(
        self: Any,
        context: Any,
        request_spec: Any = None,
        filter_properties: Any = None,
        spec_obj: Any = manager.SchedulerManager._sentinel,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if spec_obj is self._sentinel or not applies(self):
            return original(
                self, context, request_spec, filter_properties, spec_obj, *args, **kwargs
            )

        def nova_selects(scheduler: Any, spec: Any) -> Any:
            try:
                return original(scheduler, context, None, None, spec, *args, **kwargs)
            except messaging.ExpectedException as wrapped:
                raise wrapped.exc_info[1] from None

        servers = args[0] if args else kwargs.get("instance_uuids")
        return routed(self, context, spec_obj, servers, nova_selects)

    select_destinations.nvlink_sched = True  # type: ignore[attr-defined]
    manager.SchedulerManager.select_destinations = select_destinations


class _Overlay:
    """An object with some of its methods replaced."""

    def __init__(self, target: Any, methods: Mapping[str, Any]) -> None:
        self._target = target
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


@functools.lru_cache(maxsize=None)
def _stand_in_class(base: type) -> type:
    # A plain attribute in place of the property, so that an instance can have its own client.
    return type(base.__name__, (base,), {"placement_client": None})


def stand_in(scheduler: Scheduler, query: Select, claim: Select, filter_hosts: Select) -> Scheduler:
    """A copy of the manager that asks, claims and filters through these three functions."""
    copied: Any = object.__new__(_stand_in_class(scheduler.__class__))
    vars(copied).update(vars(scheduler))
    copied.placement_client = _Overlay(
        scheduler.placement_client, {"get_allocation_candidates": query, "claim_resources": claim}
    )
    copied.host_manager = _Overlay(scheduler.host_manager, {"get_filtered_hosts": filter_hosts})
    return cast(Scheduler, copied)


def steer(stand_in: Any, begin: Callable[[], None], weigh_hosts: Select, reorder: Select) -> None:
    """Have a stand-in call ``begin`` where it would load hosts, and order hosts through us."""

    def no_hosts(*_args: object) -> list[HostState]:
        begin()
        return []

    sort = stand_in._get_sorted_hosts
    stand_in.host_manager.get_host_states_by_uuids = no_hosts
    stand_in.host_manager.get_weighed_hosts = weigh_hosts
    stand_in._get_sorted_hosts = lambda *args, **kwargs: reorder(sort(*args, **kwargs))


def host_states(
    host_manager: HostManager,
    context: Context,
    spec: RequestSpec,
    records: Callable[[Iterable[Cell]], object],
) -> list[HostState]:
    """:param records: gives the nodes in some cells, by cell, and their services, by host."""
    copied: Any = copy.copy(host_manager)
    copied._get_computes_for_cells = lambda _context, cells, compute_uuids: records(cells)
    return list(copied.get_host_states_by_uuids(context, [], spec))


def with_filters(host_manager: HostManager, filters: Iterable[HostFilter]) -> HostManager:
    copied: Any = copy.copy(host_manager)
    copied.enabled_filters = list(filters)
    return cast(HostManager, copied)


def copy_of(state: HostState) -> HostState:
    """A copy of a host's state that ``consume`` can change."""
    copied = copy.copy(state)
    for name in ("pci_stats", "numa_topology", "limits"):
        setattr(copied, name, copy.deepcopy(getattr(state, name)))
    copied.instances = dict(state.instances)
    return copied


def consume(state: HostState, spec: RequestSpec, candidate: AllocationRequest) -> None:
    """Note a made-up server on a host and in its request, as Nova does after a claim."""
    for group in spec.requested_resources or ():
        group.provider_uuids = candidate["mappings"][group.requester_id]
    server = str(uuid.uuid4())
    if spec.instance_group:
        spec.instance_group.members = [*spec.instance_group.members, server]
    manager.SchedulerManager._consume_selected_host(state, spec, server)


class _AllocationFirst(stats.PciDeviceStats):
    def _filter_pools(self, free: pools.Pools, request: Any, numa_cells: Any, rp_uuids: Any) -> Any:
        return super()._filter_pools(pools.allocated(free, rp_uuids), request, numa_cells, rp_uuids)


def narrow_to_allocation_first(host_state: HostState) -> None:
    """See ``nova_common.pools``. Nova makes a host's state anew for each request."""
    host_state.pci_stats.__class__ = _AllocationFirst
