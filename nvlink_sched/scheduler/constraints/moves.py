"""Admit a move only where the server is sure to get the GPUs that it is allocated.

On cold migrate, resize and evacuate, and on unshelving a server that has moved, plain
nova-compute takes any free GPUs. With our compute part it does not, and says so with a trait.
"""

from __future__ import annotations

from typing import Any

from nova import context as nova_context
from nova import exception, objects
from nova.compute import vm_states
from nova.virt import hardware

from nvlink_sched.model import fit, refusals
from nvlink_sched.nova_common.types import Cell, Context, HostState, PciRequest, RequestSpec
from nvlink_sched.scheduler import demand, pci_tracker
from nvlink_sched.scheduler.placement import candidates


def source_cell(spec: RequestSpec) -> Cell | None:
    """The cell of a server that exists already. ``--host`` sets a destination, but no cell."""
    destination = spec.requested_destination if "requested_destination" in spec else None
    return destination.cell if destination and "cell" in destination else None


def _server(context: Context, spec: RequestSpec, *with_fields: str) -> Any:
    with nova_context.target_cell(context.elevated(), source_cell(spec)) as in_cell:
        return objects.Instance.get_by_uuid(
            in_cell, spec.instance_uuid, expected_attrs=["flavor", *with_fields]
        )


def keeps_flavor(context: Context, spec: RequestSpec) -> bool:
    """Whether the request is a move, and no resize."""
    if not source_cell(spec):
        return False
    return bool(_server(context, spec).flavor.flavorid == spec.flavor.flavorid)


class MovingServer:
    def __init__(self, context: Context, spec: RequestSpec) -> None:
        self.server = _server(
            context, spec, "pci_devices", "pci_requests", "system_metadata", "tags"
        )
        self._loose = True
        self._stuck: set[str] = set()
        self._numa = spec.numa_topology
        self._numa_requests: list[PciRequest] = []
        policy = hardware.get_pci_numa_policy_constraint(spec.flavor, self.server.image_meta)
        if policy and self._numa:
            # A resize drops the flavor's PCI NUMA policy in the API, and any move does in plain
            # nova-compute. Our compute part keeps it.
            self._numa_requests = demand.of_flavor(spec.flavor)
            for request in demand.alias_requests(spec.pci_requests):
                request.numa_policy = policy
        self.is_unshelve = self.server.vm_state == vm_states.SHELVED_OFFLOADED
        if self.is_unshelve:
            self._require_released()
            # An unshelve ties the server's PCI requests to the allocation by request id. A move
            # renews those ids; a reverted one also leaves the requests tied to their old GPUs.
            own = demand.alias_requests(self.server.pci_requests)
            asked = demand.alias_requests(spec.pci_requests)
            self._loose = {r.request_id for r in own} != {r.request_id for r in asked}
            tied = (request.spec[0].get("rp_uuids", "") for request in own)
            self._stuck = {uuid for listed in tied for uuid in listed.split(",") if uuid}

    def _require_released(self) -> None:
        """An unshelved guest gets every device on record for it, those of its old host too."""
        requests = self.server.pci_requests.requests if self.server.pci_requests else ()
        ports = {request.request_id for request in requests if not request.alias_name}
        if any(device.request_id not in ports for device in self.server.pci_devices or ()):
            raise exception.NoValidHost(reason=refusals.STILL_HELD)

    def is_sure(self, host: candidates.HostCandidates) -> bool:
        """Whether nova-compute there takes what is allocated, whatever that is."""
        return not self._loose or fit.pins_moves(host.demand, host.inventory)

    def is_safe(
        self, host_state: HostState, host: candidates.HostCandidates, choice: fit.Choice
    ) -> bool:
        if self.is_sure(host):
            return True
        if self._numa_requests and not self._fits_without_policy(host_state):
            return False
        if self._stuck:
            return self._stuck == set(choice.units)
        inventory = host.inventory
        our_gpus = {gpu.id for name in host.demand.gpus for gpu in inventory.devices[name]}
        for need, asked, ids in zip(host.needs, host.demand.devices, choice.providers):
            tied = fit.is_tied(asked, inventory)
            for request in need.requests:
                open_to = pci_tracker.open_to(host_state, request)
                strays = open_to - set(ids) if tied else open_to & our_gpus
                if strays:
                    return False
        return True

    def _fits_without_policy(self, host_state: HostState) -> bool:
        return bool(
            hardware.numa_fit_instance_to_host(
                host_state.numa_topology,
                self._numa and self._numa.obj_clone(),
                pci_requests=self._numa_requests,
                pci_stats=host_state.pci_stats,
                provider_mapping=None,
            )
        )
