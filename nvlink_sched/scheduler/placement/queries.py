"""Reshape Nova's query for allocation candidates. ``seam`` checks the private fields used here."""

from __future__ import annotations

import copy
from typing import AbstractSet, FrozenSet, Hashable, Tuple

from nvlink_sched.model import providers
from nvlink_sched.nova_common.types import AllocationRequest, RequestGroup, ResourceRequest

Shared = FrozenSet[Tuple[str, str]]
"""The sharing providers of one candidate, each with a resource class that it gives."""
_SHARED = "_nvlink_shared"


def without_groups(request: ResourceRequest, suffixes: AbstractSet[str]) -> ResourceRequest:
    """A copy of a query without some request groups, and with no limit."""
    shaped = copy.copy(request)
    shaped._rg_by_id = {
        suffix: group.obj_clone()
        for suffix, group in request._rg_by_id.items()
        if suffix not in suffixes
    }
    shaped._same_subtree = [tied for tied in request._same_subtree if suffixes.isdisjoint(tied)]
    shaped._limit = None
    return shaped


def host_group(request: ResourceRequest) -> RequestGroup:
    """The request group that says which hosts may serve. As a rule, it is the unnumbered one."""
    unnumbered = request._rg_by_id.get(None)
    if unnumbered and unnumbered.resources:
        return unnumbered
    groups = request._rg_by_id.values()
    on_the_root = (g for g in groups if g.resources.keys() & providers.ROOT_CLASSES)
    return next(on_the_root, None) or request.get_request_group(None)


def drop_empty_group(request: ResourceRequest) -> None:
    """Placement rejects an unnumbered group without resources, so its conditions go elsewhere."""
    unnumbered, heir = request.get_request_group(None), host_group(request)
    if heir is not unnumbered:
        request._root_required = request._root_required | unnumbered.required_traits
        request._root_forbidden = request._root_forbidden | unnumbered.forbidden_traits
        heir.aggregates = unnumbered.aggregates
        heir.forbidden_aggregates = unnumbered.forbidden_aggregates
        heir.in_tree = unnumbered.in_tree
        del request._rg_by_id[None]


def numbered_groups(request: ResourceRequest) -> dict[str, RequestGroup]:
    return {suffix: group for suffix, group in request._rg_by_id.items() if suffix}


def tied_groups(request: ResourceRequest) -> list[frozenset[str]]:
    """The suffixes of the numbered groups, those together that ``same_subtree`` connects."""
    found = [frozenset([suffix]) for suffix in numbered_groups(request)]
    for tied in request._same_subtree:
        joined = frozenset(suffix for each in found if each & set(tied) for suffix in each)
        found = [each for each in found if not each & joined] + [joined] * bool(joined)
    return found


def narrowed(
    request: ResourceRequest, root: str, shared: Shared = frozenset()
) -> tuple[ResourceRequest, set[str], set[str]]:
    """The query for one host, and the traits that its root must and must not have.

    Placement would look for those traits on every host, so they are left to the caller.

    :param shared: what comes from sharing providers. A host's tree does not have those, so each
        gets a request group of its own, which ``without_shared_groups`` takes out of the answer.
    """
    one = without_groups(request, set())
    for group in one._rg_by_id.values():
        group.in_tree = root
    for provider, resource_class in shared:
        unnumbered = one._rg_by_id.get(None)
        if not (unnumbered and resource_class in unnumbered.resources):
            continue
        group = unnumbered.obj_clone()
        group.requester_id = f"{_SHARED}{len(one._rg_by_id)}"
        group.use_same_provider, group.in_tree = True, provider
        group.resources = {resource_class: unnumbered.resources.pop(resource_class)}
        group.required_traits, group.aggregates, group.forbidden_aggregates = set(), [], set()
        one._rg_by_id[group.requester_id] = group
        one._group_policy = one._group_policy or "none"
    one._root_required, one._root_forbidden = set(), set()
    return one, request._root_required, request._root_forbidden


def without_shared_groups(base: AllocationRequest) -> AllocationRequest:
    """A candidate of a narrowed query, with the mappings that Nova's own query would have given."""
    mappings: dict[str, list[str]] = {}
    for suffix, uuids in base["mappings"].items():
        own = mappings.setdefault("" if suffix.startswith(_SHARED) else suffix, [])
        own += (each for each in uuids if each not in own)
    return {**base, "mappings": mappings}


def kind_of(request: ResourceRequest) -> Hashable:
    """Equal for queries that differ only in the names of their groups, as those of ports do."""
    groups = sorted(
        (
            sorted(group.resources.items()),
            sorted(group.required_traits),
            sorted(group.forbidden_traits),
            sorted(map(sorted, group.aggregates)),
            sorted(group.forbidden_aggregates),
            group.in_tree or "",
        )
        for group in request._rg_by_id.values()
    )
    of_root = sorted(request._root_required), sorted(request._root_forbidden)
    return repr((groups, of_root, request.group_policy == "isolate"))
