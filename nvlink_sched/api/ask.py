"""What a flavor would ask of Placement, worked out with Nova's own functions."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import nova.conf
from nova import objects
from nova.pci import request as pci_request
from nova.scheduler import request_filter, utils

from nvlink_sched import aliases
from nvlink_sched.model import specs, traits

CONF = nova.conf.CONF

# The request filters that choose aggregates. The others need an image or a network.
_SCOPING = (
    request_filter.require_tenant_aggregate,
    request_filter.map_az_to_placement_aggregate,
    request_filter.isolate_aggregates,
)


class Gpus(NamedTuple):
    """All of a server's GPUs of one resource class."""

    resource_class: str
    alias: str
    amount: int
    wants: frozenset[frozenset[str]]
    """The traits that each of its aliases requires."""


class Ask(NamedTuple):
    gpus: tuple[Gpus, ...]
    other_devices: Mapping[str, int]
    resources: Mapping[str, int]
    """Without pinning, so with every CPU under VCPU unless the flavor names PCPU itself."""
    pinned_resources: Mapping[str, int] | None
    required: frozenset[str]
    forbidden: frozenset[str]
    member_of: tuple[str, ...]
    """The values of Placement's parameter of that name."""
    one_clique: bool


def of(context: Any, flavor: Any, zone: str | None, volume_backed: bool = False) -> Ask | None:
    """None for a flavor without GPUs of ours. Raises what Nova raises for a broken flavor."""
    gpus, other_devices = _devices(flavor)
    if not gpus:
        return None
    spec = objects.RequestSpec(
        flavor=flavor,
        project_id=context.project_id,
        availability_zone=zone or CONF.default_schedule_zone,
        is_bfv=volume_backed,
    )
    plain = utils.ResourceRequest.from_request_spec(spec, enable_pinning_translate=False)
    pinned = utils.ResourceRequest.from_request_spec(spec)
    host = plain.get_request_group(None)
    return Ask(
        gpus=gpus,
        other_devices=other_devices,
        resources=plain.merged_resources(),
        pinned_resources=pinned.merged_resources() if "PCPU" in pinned.merged_resources() else None,
        required=frozenset(host.required_traits) - {traits.INTERLOCK},
        forbidden=frozenset(host.forbidden_traits),
        member_of=_member_of(context, spec),
        one_clique=specs.wants_one_clique(flavor.extra_specs),
    )


def _devices(flavor: Any) -> tuple[tuple[Gpus, ...], dict[str, int]]:
    asked = pci_request.get_pci_requests_from_flavor(flavor).requests
    gpus, others = [], {}
    for name, requests in aliases.by_class(asked).items():
        amount = sum(request.count for request in requests)
        if any(map(aliases.is_ours, requests)):
            wants = frozenset(map(aliases.wants, requests))
            gpus.append(Gpus(name, requests[0].alias_name, amount, wants))
        else:
            others[name] = amount
    return tuple(gpus), others


def _member_of(context: Any, spec: Any) -> tuple[str, ...]:
    for narrow in _SCOPING:
        narrow(context.elevated(), spec)
    destination = spec.requested_destination if "requested_destination" in spec else None
    if destination is None:
        return ()
    found = [f"in:{any_of}" for any_of in destination.aggregates or ()]
    if destination.forbidden_aggregates:
        found.append("!in:" + ",".join(sorted(destination.forbidden_aggregates)))
    return tuple(found)
