"""What reaches into nova-compute's resource tracker. It is the same in Nova 29 to 34.

``libvirt_seam`` has what reaches into the libvirt driver, and ``install`` puts both in place.

``ResourceTracker._move_claim`` builds PCI requests that name no providers, so the tracker takes
any free devices. During a claim, the tracker's question "which providers?" is answered from the
allocation instead. That covers NUMA fitting too, and leaves no provider in the server's records
for plain nova-compute to trip over later.
"""

from __future__ import annotations

import contextlib
import contextvars
from typing import Any, Container, Iterable, Mapping

import nova.conf
from nova import exception, utils
from nova.compute import pci_placement_translator as translator
from nova.compute import resource_tracker, vm_states
from nova.objects import instance as instance_object
from nova.pci import devspec, stats
from nova.pci import manager as pci_manager
from nova.pci import request as pci_request
from nova.scheduler.client import report
from nova.virt import hardware
from oslo_log import log as logging

from nvlink_sched import aliases, conf
from nvlink_sched.compute import hooks, libvirt_seam, mediated, pins, protocols
from nvlink_sched.compute.hooks import Call, Hook
from nvlink_sched.model import traits as names
from nvlink_sched.nova_common import checks
from nvlink_sched.nova_common import pools as pci_pools
from nvlink_sched.nova_common.types import Context, Flavor, PciRequest, PciRequests

LOG = logging.getLogger(__name__)

_PINS: contextvars.ContextVar[pins.Pins | None] = contextvars.ContextVar("pins", default=None)
_hosts: Container[str] | None = None


def _is_pinned(host: str) -> bool:
    return _hosts is None or host in _hosts


def _claim(
    call: Call,
    tracker: protocols.ResourceTracker,
    instance: protocols.Instance,
    flavor: Flavor,
    requests: PciRequests | None,
    held: protocols.Allocations | None,
) -> object:
    if not (requests and requests.requests and nova.conf.CONF.pci.report_in_placement):
        return call()
    policy = hardware.get_pci_numa_policy_constraint(flavor, instance.image_meta)
    ways = pins.ways(tracker, requests.requests, held or {}, policy)
    if any(map(aliases.is_ours, requests.requests)):
        # Each way is tried a second time, with the allocation applied before the NUMA nodes.
        for way in pins.ways(tracker, requests.requests, held or {}, policy):
            way.allocation_first = True
            ways.append(way)
    *others, last = ways
    for way in others:
        # A claim that does not fit has changed nothing yet.
        with contextlib.suppress(exception.ComputeResourcesUnavailable):
            return _call_pinned(way, call)
    return _call_pinned(last, call)


def _call_pinned(way: pins.Pins, call: Call) -> object:
    token = _PINS.set(way)
    try:
        return call()
    finally:
        _PINS.reset(token)


def _instance_claim(
    call: Call,
    self: protocols.ResourceTracker,
    instance: protocols.Instance,
    allocations: protocols.Allocations | None,
) -> object:
    if not _is_pinned(self.host):
        return call()
    return _claim(call, self, instance, instance.flavor, instance.pci_requests, allocations)


def _move_claim(
    call: Call,
    self: protocols.ResourceTracker,
    instance: protocols.Instance,
    new_flavor: Flavor,
    allocations: protocols.Allocations | None,
    move_type: str | None,
) -> object:
    if not _is_pinned(self.host) or move_type == "live-migration":
        return call()
    requests = pci_request.get_pci_requests_from_flavor(new_flavor)
    claim = _claim(call, self, instance, new_flavor, requests, allocations)
    if any(map(aliases.is_ours, requests.requests)):
        LOG.info(
            "Pinned this server's move to its allocation: it gets PCI devices %s on %s.",
            ", ".join(pins.addresses(self, allocations or {})),
            self.host,
            instance=instance,
        )
    return claim


def _update_usage(
    call: Call,
    self: protocols.ResourceTracker,
    context: Context,
    instance: protocols.Instance,
    nodename: str,
) -> None:
    """Free the devices of a server that leaves soon after it moved.

    The tracker no longer tracks that server, and would hold its GPUs until the periodic update.
    """
    call()
    gone = instance.vm_state in (vm_states.DELETED, vm_states.SHELVED_OFFLOADED)
    if not (gone and _is_pinned(self.host) and self.pci_tracker):
        return

    def free() -> None:
        if any(device.instance_uuid == instance.uuid for device in self.pci_tracker.pci_devs):
            self.pci_tracker.free_instance(context, instance)
            node = self.compute_nodes[nodename]
            node.pci_device_pools = self.pci_tracker.stats.to_device_pools_obj()
            self._update(context.elevated(), node)

    utils.synchronized(resource_tracker.COMPUTE_RESOURCE_SEMAPHORE, fair=True)(free)()


def _clean_usage(call: Call, migrations: Iterable[protocols.Migration]) -> object:
    """Free the GPUs of a server that has left, although the scheduler once refused to move it.

    That migration stays in error for good, and the tracker would keep the GPUs for the migration.
    The GPUs' stale records also stop an evacuated server from starting.
    """
    return call(
        migrations=[
            each
            for each in migrations
            if each.status != "error" or each.dest_compute or not _is_pinned(each.source_compute)
        ]
    )


def _pci_devices(call: Call, self: protocols.Instance, source: int | None) -> object:
    """Leave out the devices on the host that a server was evacuated from.

    Those devices stay on record until that host returns, for requests that the server no longer
    has. Nova fails on such records, so the server could not start until then.
    """
    if source is None or not _is_pinned(self.host):
        return call()
    requests = self.pci_requests.requests if self.pci_requests else ()
    wanted = {request.request_id for request in requests if request.source == source}
    return [device for device in call(source=None) if device.request_id in wanted]


def _providers(call: Call, request: PciRequest) -> object:
    current = _PINS.get()
    return (current and current.tie(request)) or call()


def _filter_pools(call: Call, pools: pci_pools.Pools, rp_uuids: list[str]) -> object:
    current = _PINS.get()
    if current and current.allocation_first:
        return call(pools=pci_pools.allocated(pools, rp_uuids))
    return call()


def _spec_matches(call: Call, self: protocols.DeviceSpec, dev_dict: Mapping[str, Any]) -> object:
    """Keep the line of a whole GPU from taking its virtual functions too.

    Nova does that for any line with a physical function's address, and then does not start, since
    it cannot report both. A GPU has such functions just before and after it is sliced.
    """
    if not call():
        return False
    is_ours = names.MANAGED in translator.get_traits(self.get_tags().get("traits", ""))
    # A line with a product id may be meant for the functions.
    if not (is_ours and self.product_id == devspec.ANY and dev_dict.get("parent_addr")):
        return True
    return call(dev_dict={**dev_dict, "parent_addr": None})


def _report(
    call: Call, provider_tree: protocols.ProviderTree, nodename: str, allocations: dict[str, Any]
) -> object:
    """Add PINNED_MOVES. Nova rewrites a provider's traits, so plain nova-compute drops it.

    Also forget an allocation that was deleted while Nova read the host's. Nova would try to restore
    it, and Placement's refusal would fail whichever build or shelve had caused the read.
    """
    if _is_pinned(nodename):
        for consumer in [key for key, each in allocations.items() if not each["allocations"]]:
            del allocations[consumer]
    result = call()
    if _is_pinned(nodename):
        mediated.mark(provider_tree, nodename, allocations)
        for uuid in provider_tree.get_provider_uuids(nodename):
            provider = provider_tree.data(uuid)
            if provider.parent_uuid and aliases.is_managed(provider.inventory, provider.traits):
                provider_tree.add_traits(uuid, names.PINNED_MOVES)
    return result


def _set_traits(
    call: Call,
    self: protocols.ReportClient,
    rp_uuid: str,
    traits: Iterable[str] | None,
    generation: int | None,
) -> object:
    """Keep the cordons of the provider generation that is being written.

    The periodic update writes an older copy of a host's traits under the newest generation, if the
    service was disabled or enabled meanwhile.
    """
    if generation is not None or not self._provider_tree.exists(rp_uuid):
        return call()
    known = self._provider_tree.data(rp_uuid).traits
    cordons = {trait for trait in known if trait.startswith(names.CORDON)}
    return call(traits=cordons.union(t for t in traits or () if not t.startswith(names.CORDON)))


_HOOKS = [
    Hook(resource_tracker.ResourceTracker, "instance_claim", _instance_claim),
    Hook(resource_tracker.ResourceTracker, "_move_claim", _move_claim),
    Hook(resource_tracker.ResourceTracker, "update_usage", _update_usage),
    Hook(instance_object.Instance, "get_pci_devices", _pci_devices),
    Hook(pci_manager.PciDevTracker, "clean_usage", _clean_usage),
    Hook(stats.PciDeviceStats, "_get_rp_uuids_for_request", _providers),
    Hook(stats.PciDeviceStats, "_filter_pools", _filter_pools),
    Hook(report.SchedulerReportClient, "set_traits_for_provider", _set_traits),
    Hook(devspec.PciDeviceSpec, "match", _spec_matches),
    Hook(translator, "update_provider_tree_for_pci", _report),
    *libvirt_seam.hooks(_is_pinned),
]


def install(hosts: Container[str] | None) -> None:
    global _hosts
    calls = {**aliases.CALLS, **libvirt_seam.CALLS}
    checks.require(
        [*hooks.differences(_HOOKS), *checks.call_differences(calls)],
        "run nova-compute with [nvlink] compute_plugin = false",
    )
    conf.register_opts(nova.conf.CONF)
    _hosts = hosts
    hooks.install(_HOOKS)
