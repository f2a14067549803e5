"""The options with which a sandbox starts."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import Collection

from nvlink_sched import exceptions
from nvlink_sched.model.topology import GpuSpec, Topology
from nvlink_sched.novaconf import render
from nvlink_sched.topology.examples import hgx

MAX_HOSTS = 32
"""Each host is a process."""


def with_hosts(topology: Topology) -> Topology:
    """Give each kind without hosts one host, named after the kind."""
    return Topology(
        tuple(
            dataclasses.replace(kind, hosts=kind.hosts or (kind.name,)) for kind in topology.kinds
        )
    )


@dataclasses.dataclass(frozen=True)
class Options:
    topology: Topology = dataclasses.field(default_factory=hgx)
    stock: bool = False
    """Nova without this project: plain aliases, no plugin, no middleware, plain computes."""
    middleware: bool = True
    fabric_hook: bool = True
    """NVSwitch hosts run the Fabric Manager hook. Never in a sandbox that started stock."""
    plain_hosts: Collection[str] = ()
    """Hosts whose nova-compute runs without our compute part."""
    cpu_hosts: int = 0
    """Hosts without GPUs, named cpu-1, cpu-2 and so on."""
    controller_conf: str = ""
    """More text for the controllers' nova.conf."""
    compute_conf: str = ""
    """More text for every compute's nova.conf."""
    production: bool = False
    """MariaDB, RabbitMQ and two scheduler workers."""
    neutron: bool = False
    second_cell: Collection[str] = ()
    """Hosts to put in a cell of their own."""
    queue: bool = False
    queue_conf: str = ""
    """More text for nvlink-queue.conf."""
    horizon: bool = False
    """Horizon also starts Neutron, without which its pages fail."""
    real_guests: bool = False
    """Real libvirt and QEMU, with Neutron and Nova's metadata service."""

    def __post_init__(self) -> None:
        gpu_hosts = sum(len(kind.hosts) for kind in self.topology.kinds)
        if not 0 < gpu_hosts + self.cpu_hosts <= MAX_HOSTS or self.cpu_hosts < 0:
            raise exceptions.Error(
                f"A sandbox runs 1 to {MAX_HOSTS} hosts, not {gpu_hosts} with GPUs and "
                f"{self.cpu_hosts} without. Change `hosts` in the topology, or --cpu-hosts."
            )
        if self.stock and self.topology.slice_models:
            raise exceptions.Error("--stock has no slices. Give it a topology without them.")
        if self.real_guests and self.topology.slice_models:
            raise exceptions.Error("--real-guests has no slices. Give it a topology without them.")
        if self.production and self.second_cell:
            raise exceptions.Error("--production has one cell. Leave --second-cell out.")
        hosts = self.hosts
        for host in hosts:
            # The name goes into paths and nova.conf.
            if not re.fullmatch(r"\w[\w.-]{0,199}", host, re.ASCII):
                raise exceptions.Error(
                    f"The sandbox cannot simulate a host named {host!r}. "
                    "Give `hosts` plain names in the topology."
                )
            if self.real_guests and len(host) > 64:
                raise exceptions.Error(
                    f"Linux cannot name a host {host}. Give it at most 64 characters in the "
                    "topology."
                )
            if hosts.count(host) > 1:
                raise exceptions.Error(f"Two hosts are named {host}. Rename it in the topology.")
        for host in (*self.plain_hosts, *self.second_cell):
            if host not in hosts:
                raise exceptions.Error(f"No host is named {host}. There are {', '.join(hosts)}.")

    @property
    def has_neutron(self) -> bool:
        return self.neutron or self.horizon or self.real_guests

    @property
    def hosts(self) -> list[str]:
        named = [host for kind in self.topology.kinds for host in kind.hosts]
        return named + [f"cpu-{number + 1}" for number in range(self.cpu_hosts)]

    def nova_text(self, host: str | None = None) -> str:
        """What an operator would add to a compute's nova.conf, or to the controllers'."""
        if host is None:
            text = _stock(self.topology) if self.stock else render.controller(self.topology)
            return f"{text}\n{self.controller_conf}"
        if self.topology.kind_of(host) is None:
            return self.compute_conf
        text = _stock(self.topology, host) if self.stock else render.compute(self.topology, host)
        if host in self.plain_hosts:
            text = text.replace("compute_plugin = true", "compute_plugin = false")
        return f"{text}\n{self.compute_conf}"


def _stock(topology: Topology, host: str | None = None) -> str:
    """GPU passthrough by vendor and product id, with PCI in Placement, as Nova's guide has it."""

    def ids(gpu: GpuSpec) -> dict[str, str]:
        return {"vendor_id": gpu.vendor_id, "product_id": gpu.product_id}

    lines = ["[pci]"] + [
        "alias = " + json.dumps({"name": model, **ids(gpu), "device_type": gpu.device_type})
        for model, gpu in topology.models.items()
    ]
    kind = topology.kind_of(host) if host else None
    if kind:
        specs = (f"device_spec = {json.dumps(ids(gpu))}" for gpu in kind.gpus)
        lines += ["report_in_placement = true", *dict.fromkeys(specs)]
    else:
        filters = ",".join([*render.NOVA_FILTERS, "PciPassthroughFilter", "NUMATopologyFilter"])
        lines += ["\n[filter_scheduler]", "pci_in_placement = true", f"enabled_filters = {filters}"]
    return "\n".join(lines) + "\n"
