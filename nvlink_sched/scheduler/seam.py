"""Everything that reaches past Nova's plugin interface. It is the same in Nova 29 to 34.

A filter sees only what Placement answered, and has no say in the claim or the fault. So
``SchedulerManager.select_destinations`` is wrapped, and a request for GPUs runs Nova's own code on
a stand-in manager whose Placement client and host manager are ours for that one request. Nothing
is shared between requests, and nothing here needs Placement to be up at start.
"""

from __future__ import annotations

import copy
import functools
import inspect
from typing import AbstractSet, Any, Callable, Mapping

import oslo_messaging as messaging
from nova import exception, objects
from nova.scheduler import host_manager, manager, utils
from nova.scheduler.client import report

Select = Callable[..., Any]

_PARAMETERS = {
    (manager, "SchedulerManager.select_destinations"): (
        "self context request_spec filter_properties spec_obj instance_uuids return_objects "
        "return_alternates"
    ),
    (host_manager, "HostManager.get_filtered_hosts"): "self hosts spec_obj index",
    (utils, "claim_resources"): (
        "ctx client spec_obj instance_uuid alloc_req allocation_request_version"
    ),
}
_USES = {
    "select_destinations": {"placement_client", "get_allocation_candidates"},
    "_schedule": {"placement_client", "claim_resources", "allocation_candidates"},
    "_get_sorted_hosts": {"host_manager", "get_filtered_hosts"},
}
_CLIENT_METHODS = (
    "get_allocation_candidates",
    "claim_resources",
    "remove_provider_tree_from_instance_allocation",
)


def differences() -> list[str]:
    """Where this Nova is not as this module expects."""
    found = []
    for (module, path), expected in _PARAMETERS.items():
        function: Any = module
        for name in path.split("."):
            function = getattr(function, name, None)
        if not function or list(inspect.signature(_bare(function)).parameters) != expected.split():
            found.append(f"{path} does not take ({expected.replace(' ', ', ')})")
    for name, uses in _USES.items():
        method = getattr(manager.SchedulerManager, name, None)
        if not method or not uses <= set(_bare(method).__code__.co_names):
            found.append(f"SchedulerManager.{name} does not use {', '.join(sorted(uses))}")
    if not isinstance(getattr(manager.SchedulerManager, "placement_client", None), property):
        found.append("SchedulerManager.placement_client is not a property")
    for name in _CLIENT_METHODS:
        if not hasattr(report.SchedulerReportClient, name):
            found.append(f"SchedulerReportClient has no {name}")
    request = utils.ResourceRequest()
    for name in ("_rg_by_id", "_limit", "_same_subtree"):
        if not hasattr(request, name):
            found.append(f"ResourceRequest has no {name}")
    return found


def _bare(function: Any) -> Any:
    """A function without its decorators. oslo.messaging's holds it only in a closure."""
    function = inspect.unwrap(function)
    inner = inspect.getclosurevars(function).nonlocals.get("func")
    return _bare(inner) if inner else function


def install(schedule: Select, applies: Callable[[Any], bool]) -> None:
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


def stand_in(scheduler: Any, query: Select, claim: Select, filter_hosts: Select) -> Any:
    double: Any = object.__new__(_stand_in_class(scheduler.__class__))
    vars(double).update(vars(scheduler))
    double.placement_client = _Overlay(
        scheduler.placement_client, {"get_allocation_candidates": query, "claim_resources": claim}
    )
    double.host_manager = _Overlay(scheduler.host_manager, {"get_filtered_hosts": filter_hosts})
    return double


def without_groups(request: Any, suffixes: AbstractSet[str]) -> Any:
    """A copy of a ResourceRequest without some request groups, and with no limit."""
    shaped = copy.copy(request)
    shaped._rg_by_id = {
        suffix: group.obj_clone()
        for suffix, group in request._rg_by_id.items()
        if suffix not in suffixes
    }
    shaped._limit = None
    return shaped


def only_resources(request: Any, resources: Mapping[str, int]) -> Any:
    """A ResourceRequest for other resources, on the hosts that this one may go to."""
    scope = request.get_request_group(None)
    probe = copy.copy(request)
    probe._same_subtree = []
    probe.group_policy = None
    probe._rg_by_id = {
        None: objects.RequestGroup(
            use_same_provider=False,
            resources=dict(resources),
            aggregates=scope.aggregates,
            forbidden_aggregates=scope.forbidden_aggregates,
            in_tree=scope.in_tree,
        )
    }
    return probe
