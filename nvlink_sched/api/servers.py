"""``GET /nvlink/servers/{id}``: a server's GPUs, their links and NICs, and its job's clique."""

from __future__ import annotations

from typing import Any, Iterator

from nova import exception, objects
from nova.compute import api as compute

from nvlink_sched import aliases
from nvlink_sched.api import capacity, policy
from nvlink_sched.conf import policies
from nvlink_sched.model import attached, providers
from nvlink_sched.nova_common import jobs
from nvlink_sched.nova_common.types import Context, Server


def show(reader: capacity.PlacementReader, context: Context, server_id: str) -> dict[str, object]:
    # With the caller's context, Nova does not find another project's server.
    server = compute.API().get(context, server_id)
    policy.allows(context, policies.SERVER, server.project_id)

    def allocations(consumer: str) -> Any:
        return reader.get(f"/allocations/{consumer}")["allocations"]

    devices = list(_devices(reader, server.node, allocations(server.uuid))) if server.node else []
    placed = filter(None, map(allocations, sorted(_job(context, server))))
    cliques = [_clique(reader, each) for each in placed]
    found = attached.describe(devices, cliques, server.host)
    if not policy.allows(context, policies.SERVER_HOST, server.project_id, fatal=False):
        found = attached.for_tenant(found)
    return {"server": attached.as_json(found)}


def _devices(
    reader: capacity.PlacementReader, node: str, held: Any
) -> Iterator[attached.AttachedDevice]:
    """The devices on the server's own host. An evacuated server also holds some on its old one."""
    for root in reader.get("/resource_providers", name=node)["resource_providers"]:
        for provider in reader.tree(root["uuid"]):
            if provider["uuid"] in held and provider["parent_provider_uuid"]:
                own = frozenset(
                    reader.get(f"/resource_providers/{provider['uuid']}/traits")["traits"]
                )
                address = providers.pci_address(provider["name"], own)
                for name, amount in held[provider["uuid"]]["resources"].items():
                    is_gpu = aliases.is_managed([name], own)
                    if ":" in address:  # Otherwise it is no PCI device, but perhaps bandwidth.
                        yield from [attached.AttachedDevice(address, name, own, is_gpu)] * amount


def _clique(reader: capacity.PlacementReader, allocations: Any) -> str | None:
    held = jobs.holdings(allocations, reader.get)
    if len(held) > 1:  # It was evacuated.
        held = [each for each in held if each.host not in reader.down] or held
    return held[0].clique if held else None


def _job(context: Context, server: Server) -> set[str]:
    try:
        return set(
            objects.InstanceGroup.get_by_instance_uuid(context.elevated(), server.uuid).members
        )
    except exception.InstanceGroupNotFound:
        return set(jobs.created_with(context, server).found)
