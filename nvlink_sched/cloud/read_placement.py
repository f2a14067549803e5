"""Placement's part of a snapshot.

Placement has no call that lists inventories, traits or allocations. But the provider summaries
of an allocation candidate query describe whole trees, so one easy query covers most of a fleet.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import time
from typing import Any, Iterable, Mapping

from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet import snapshot
from nvlink_sched.model import holds, slices

# Nova names a PCI device's provider <node>_0000:18:00.0, and a vGPU parent <node>_pci_0000_18_00_0.
_ADDRESS = re.compile(r"_([0-9a-f]{4,8})[:_]([0-9a-f]{2})[:_]([0-9a-f]{2})[._]([0-7])$", re.I)
_ON_EVERY_DEVICE = "COMPUTE_MANAGED_PCI_DEVICE"
_INVENTORY = ("total", "reserved", "allocation_ratio", "min_unit", "max_unit", "step_size")


def _detail(calls: Calls, provider: str, part: str) -> Any:
    body = calls.find("placement", f"/resource_providers/{provider}/{part}")
    return body[part] if body else {}


def hosts(calls: Calls, earlier: Iterable[snapshot.Host] = ()) -> list[snapshot.Host]:
    """The provider trees that have PCI devices or free vCPUs, without what only Nova knows.

    :param earlier: the hosts of an earlier read, whose inventories are reused where the capacities
        are unchanged.
    """
    providers = calls.get("placement", "/resource_providers")["resource_providers"]
    names = {each["uuid"]: each["name"] for each in providers}
    trees: dict[str, dict[str, str]] = {}
    for each in providers:
        match = _ADDRESS.search(each["name"])
        if match and each["parent_provider_uuid"]:
            address = "{}:{}:{}.{}".format(*match.groups()).lower()
            trees.setdefault(each["root_provider_uuid"], {})[each["uuid"]] = address

    summaries = _summaries(calls, trees)
    known = {host.id: host.inventories for host in earlier if host.devices}

    def known_inventories(root: str) -> Any:
        capacities = {name: r.get("capacity") for name, r in summaries[root]["resources"].items()}
        before = known.get(root, {})
        if before and capacities == {name: each.capacity for name, each in before.items()}:
            return {name: vars(each) for name, each in before.items()}
        return None

    by_root = {root: known_inventories(root) for root in trees}
    unknown = [root for root, found in by_root.items() if found is None]
    by_root.update(zip(unknown, calls.each(lambda r: _detail(calls, r, "inventories"), unknown)))
    now = time.time()
    roots = (each["uuid"] for each in providers if not each["parent_provider_uuid"])
    others = [root for root in roots if root in summaries and root not in trees]
    return [_without_devices(root, names[root], summaries[root]) for root in others] + [
        snapshot.Host(
            id=root,
            name=names[root],
            node=names[root],
            traits=frozenset(t for t in summaries[root]["traits"] if not holds.has_lapsed(t, now)),
            inventories={
                name: snapshot.Inventory(
                    used=summaries[root]["resources"].get(name, {}).get("used", 0),
                    **{field: record[field] for field in _INVENTORY},
                )
                for name, record in inventory.items()
            },
            devices=_devices(trees[root], summaries),
        )
        for root, inventory in by_root.items()
        if inventory
    ]


def _without_devices(root: str, name: str, summary: Any) -> snapshot.Host:
    inventories = {
        resource_class: snapshot.Inventory(each["capacity"], each["used"])
        for resource_class, each in summary["resources"].items()
    }
    traits = frozenset(summary["traits"])
    return snapshot.Host(root, name, name, traits=traits, inventories=inventories)


@functools.lru_cache(maxsize=4096)
def _device_traits_of(*listed: str) -> frozenset[str]:
    return frozenset(listed) - {_ON_EVERY_DEVICE}


def _devices(addresses: Mapping[str, str], summaries: Any) -> tuple[snapshot.Device, ...]:
    found = [
        snapshot.Device(
            id=provider,
            address=slices.gpu_address(_device_traits_of(*summaries[provider]["traits"]))
            or address,
            resource_class=name,
            traits=_device_traits_of(*summaries[provider]["traits"]),
            capacity=resource["capacity"],
            used=resource["used"],
        )
        for provider, address in addresses.items()
        if provider in summaries
        for name, resource in summaries[provider]["resources"].items()
    ]
    return tuple(sorted(found, key=lambda device: (device.address.zfill(16), device.id)))


def _summaries(calls: Calls, trees: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    missed = list(trees)
    # A host is in the answer to a query if it has one unit of that resource left.
    for name in ("VCPU", "MEMORY_MB", "DISK_GB", "PCPU"):
        if missed:
            answer = calls.get("placement", "/allocation_candidates", resources=f"{name}:1")
            found.update(answer["provider_summaries"])
            missed = [root for root in missed if root not in found]
    if missed:
        devices = [device for root in missed for device in trees[root]]
        traits = _device_traits(calls, devices)
        traits.update(zip(missed, calls.each(lambda root: _detail(calls, root, "traits"), missed)))
        usages = calls.each(lambda root: _detail(calls, root, "usages"), missed)
        for root, usage in zip(missed, usages):
            resources = {name: {"used": used} for name, used in usage.items()}
            found[root] = {"traits": traits[root], "resources": resources}
        for device, resources in zip(devices, calls.each(lambda d: _resources(calls, d), devices)):
            found[device] = {"traits": traits[device], "resources": resources}
    return found


def _resources(calls: Calls, device: str) -> dict[str, dict[str, int]]:
    usages = _detail(calls, device, "usages")
    return {
        name: {"capacity": record["total"] - record["reserved"], "used": usages.get(name, 0)}
        for name, record in _detail(calls, device, "inventories").items()
    }


def _device_traits(calls: Calls, devices: list[str]) -> dict[str, list[str]]:
    """Asks by device or by trait, whichever takes fewer calls."""
    names = calls.get("placement", "/traits", associated="true")["traits"]
    if len(devices) <= len(names):
        return dict(zip(devices, calls.each(lambda d: _detail(calls, d, "traits"), devices)))
    found: dict[str, list[str]] = {device: [] for device in devices}
    answers = calls.each(
        lambda name: calls.get("placement", "/resource_providers", required=name), names
    )
    for name, answer in zip(names, answers):
        for provider in answer["resource_providers"]:
            found.get(provider["uuid"], []).append(name)
    return found


def consumers(calls: Calls, ids: Iterable[str]) -> dict[str, snapshot.Consumer]:
    """The consumers among ``ids`` that have any allocation."""
    wanted = sorted(set(ids))
    bodies = calls.each(lambda consumer: calls.get("placement", f"/allocations/{consumer}"), wanted)
    return {
        consumer: snapshot.Consumer(
            consumer,
            body["project_id"],
            {provider: held["resources"] for provider, held in body["allocations"].items()},
        )
        for consumer, body in zip(wanted, bodies)
        if body["allocations"]
    }


def holders(calls: Calls, providers: Iterable[str]) -> set[str]:
    """The consumers of these providers."""
    answers = calls.each(lambda provider: _detail(calls, provider, "allocations"), providers)
    return {consumer for answer in answers for consumer in answer}


def with_holders(host: snapshot.Host, by_provider: Mapping[str, list[str]]) -> snapshot.Host:
    """Fill in each GPU's consumer. The allocations override the usage, which was read earlier."""
    gpus = {}
    for gpu in host.gpus:
        found = by_provider.get(gpu.id, [])
        used, consumer = len(found), min(found, default=None)
        gpus[gpu.id] = snapshot.Device(
            gpu.id, gpu.address, gpu.resource_class, gpu.traits, gpu.capacity, used, consumer
        )
    return dataclasses.replace(host, devices=tuple(gpus.get(d.id, d) for d in host.devices))
