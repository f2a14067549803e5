"""What a request asks of a host's PCI devices."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Iterable, NamedTuple, Sequence

from nova import exception, objects
from nova.pci import request as pci_request
from oslo_log import log as logging

from nvlink_sched import aliases
from nvlink_sched.model import flavors, refusals, specs
from nvlink_sched.model.demand import AliasRequest, Demand, DeviceNeed
from nvlink_sched.nova_common.types import (
    Flavor,
    PciRequest,
    PciRequests,
    RequestGroup,
    RequestSpec,
)

LOG = logging.getLogger(__name__)


class PciNeed(NamedTuple):
    """All of a server's devices of one resource class, with Nova's objects for them."""

    resource_class: str
    is_gpu: bool
    alias: str
    groups: tuple[str, ...]
    """Nova's request group for each device."""
    requests: tuple[PciRequest, ...]
    """Nova's PCI requests, one for each mention of an alias, in the order of ``groups``.

    A mediated slice has none."""
    wants: tuple[frozenset[str], ...]
    """The traits that each request requires."""

    @property
    def amount(self) -> int:
        return len(self.groups)

    @property
    def is_mediated(self) -> bool:
        return not self.requests


def of_needs(needs: Sequence[PciNeed], isolate: bool) -> Demand:
    """Only the devices: Placement itself judges the rest of a request."""
    devices = []
    for need in needs:
        counts = [request.count for request in need.requests] or [need.amount]
        requests = map(AliasRequest, counts, need.wants)
        devices.append(DeviceNeed(need.resource_class, need.is_gpu, need.alias, tuple(requests)))
    return _demand(tuple(devices), isolate)


@functools.lru_cache(maxsize=256)
def _demand(devices: tuple[DeviceNeed, ...], isolate: bool) -> Demand:
    return dataclasses.replace(Demand.of(devices), isolate=isolate)


def alias_requests(pci_requests: PciRequests | None) -> list[PciRequest]:
    """The PCI requests that come from a flavor, not from a port."""
    requests = pci_requests.requests if pci_requests else None
    return [request for request in requests or () if request.alias_name]


def _of_spec(spec: RequestSpec) -> list[PciRequest]:
    return alias_requests(spec.pci_requests if "pci_requests" in spec else None)


def _mediated(spec: RequestSpec) -> list[PciNeed]:
    extra_specs = spec.flavor.extra_specs if "extra_specs" in spec.flavor else {}
    return [
        PciNeed(
            resource_class=name,
            is_gpu=True,
            alias=alias,
            groups=(specs.MEDIATED_GROUP,) * request.amount,
            requests=(),
            wants=(request.required,),
        )
        for name, _, alias, (request,) in flavors.mediated_needs(extra_specs)
    ]


def asks_for_gpus(spec: RequestSpec) -> bool:
    by_alias = (request for request in _of_spec(spec) if request.count > 0)
    return any(map(aliases.is_ours, by_alias)) or bool(_mediated(spec))


def needs(spec: RequestSpec) -> list[PciNeed]:
    """One need a resource class, GPUs first."""
    found = _mediated(spec)
    for resource_class, requests in aliases.by_class(_of_spec(spec)).items():
        groups = _groups_of(spec, requests)
        if not resource_class or len(groups) != sum(request.count for request in requests):
            LOG.error(
                "A request for alias %s came without its Placement request groups. Set "
                "[filter_scheduler] pci_in_placement = true for nova-api and nova-conductor.",
                requests[0].alias_name,
            )
            raise exception.NoValidHost(reason=refusals.MISCONFIGURED)
        found.append(
            PciNeed(
                resource_class=resource_class,
                is_gpu=any(map(aliases.is_ours, requests)),
                alias=requests[0].alias_name,
                groups=tuple(group.requester_id for group in groups),
                requests=tuple(requests),
                wants=tuple(map(aliases.wants, requests)),
            )
        )
    return sorted(found, key=lambda need: not need.is_gpu)


def _groups_of(spec: RequestSpec, requests: Iterable[PciRequest]) -> list[RequestGroup]:
    groups = (spec.requested_resources if "requested_resources" in spec else None) or ()
    return [
        group
        for request in requests
        for group in groups
        if (group.requester_id or "").startswith(request.request_id)
    ]


def of_flavor(flavor: Flavor) -> list[PciRequest]:
    """The PCI requests that nova-compute will build for a move."""
    try:
        return list(pci_request.get_pci_requests_from_flavor(flavor).requests)
    except (exception.PciRequestAliasNotDefined, exception.PciInvalidAlias) as error:
        LOG.error("Give nova-scheduler the same [pci] alias lines as nova-api: %s", error)
        raise exception.NoValidHost(reason=refusals.MISCONFIGURED) from None


def follow_flavor(spec: RequestSpec) -> tuple[RequestSpec, list[str]]:
    """The spec with the PCI requests that its flavor really makes, and the groups dropped.

    Reverting a resize restores the request spec's flavor but not its PCI requests. Every later
    move would be allocated the abandoned flavor's GPUs, while nova-compute attaches this one's.
    """
    stale = _of_spec(spec)
    extra_specs = spec.flavor.extra_specs if "extra_specs" in spec.flavor else {}
    held: collections.Counter[str] = collections.Counter()
    for request in stale:
        held[request.alias_name] += request.count
    if held == collections.Counter(specs.alias_counts(extra_specs)):
        return spec, []

    try:
        fresh = of_flavor(spec.flavor)
    except exception.NoValidHost:
        if specs.INTERLOCK in extra_specs or asks_for_gpus(spec):
            raise
        return spec, []
    if not any(map(aliases.is_ours, [*stale, *fresh])):
        return spec, []

    dropped = [group.requester_id for group in _groups_of(spec, stale)]
    mended = spec.obj_clone()
    all_requests = mended.pci_requests.requests if mended.pci_requests else []
    ports = [request for request in all_requests if not request.alias_name]
    mended.pci_requests = objects.InstancePCIRequests(requests=[*fresh, *ports])
    mended.requested_resources = [
        group for group in mended.requested_resources or () if group.requester_id not in dropped
    ]
    mended.generate_request_groups_from_pci_requests()
    return mended, dropped
