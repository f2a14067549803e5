"""What the checks are given, and what they give back."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import AbstractSet, Mapping, NamedTuple

from nvlink_sched import exceptions
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import traits
from nvlink_sched.model.topology import GpuSpec, HostKind, Topology
from nvlink_sched.novaconf import parsing, pci_entries

CONTROLLERS = ("api", "conductor", "scheduler")


class Finding(NamedTuple):
    check: str
    where: str
    """A file and line, a host or a flavor."""
    problem: str
    remedy: str


@dataclasses.dataclass(frozen=True, eq=False)
class Service:
    role: str
    """One of ``CONTROLLERS``, or ``compute``."""
    paths: tuple[str, ...]
    conf: parsing.NovaConf
    host: str = ""

    @property
    def source(self) -> str:
        """The file to which a missing option should be added."""
        return self.paths[-1]

    @property
    def label(self) -> str:
        return f"nova-compute on {self.host}" if self.host else f"nova-{self.role}"

    @cached_property
    def aliases(self) -> list[pci_entries.Entry]:
        return [entry for setting in self.conf.aliases() for entry in pci_entries.alias(setting)]

    @cached_property
    def device_specs(self) -> list[pci_entries.Entry]:
        return [
            entry for each in self.conf.device_specs() for entry in pci_entries.device_spec(each)
        ]

    @cached_property
    def alias_by_name(self) -> Mapping[str, pci_entries.Entry]:
        """The first alias of each name, among the aliases that Nova can read."""
        return {entry.name: entry for entry in reversed(self.aliases) if not entry.fault}

    def spec_for(self, gpu: GpuSpec) -> pci_entries.Entry | None:
        return next((entry for entry in self.device_specs if entry.matches(gpu)), None)

    def where(self, section: str, key: str) -> str:
        setting = self.conf.last(section, key)
        return setting.where if setting else self.source

    def is_on(self, section: str, key: str) -> bool:
        setting = self.conf.last(section, key)
        try:
            return setting is not None and setting.as_bool()
        except exceptions.InputError:
            return False

    def items(self, section: str, key: str) -> list[str] | None:
        """A list option; None where it is not set."""
        setting = self.conf.last(section, key)
        return setting.as_list() if setting else None

    @property
    def adopted_classes(self) -> frozenset[str]:
        return frozenset(name.upper() for name in self.items("nvlink", "resource_classes") or ())


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    """A check skips what it has no evidence for."""

    topology: Topology | None = None
    services: tuple[Service, ...] = ()
    snapshot: Snapshot | None = None

    def running(self, *roles: str) -> list[Service]:
        return [service for service in self.services if service.role in roles]

    @cached_property
    def gpu_classes(self) -> frozenset[str]:
        """The resource classes that are ours, by any of the evidence."""
        found = {gpu.placement_class for gpu in self.gpu_specs}
        if self.snapshot:
            found.update(
                name for host in self.snapshot.gpu_hosts for name in host.inventory.managed_groups
            )
        for service in self.services:
            ours = (a for a in service.alias_by_name.values() if traits.MANAGED in a.traits)
            found.update(alias.alias_class for alias in ours)
        return frozenset(found - {""})

    @cached_property
    def gpu_specs(self) -> list[GpuSpec]:
        """One GPU of each product in the topology."""
        gpus = (gpu for kind in self.kinds for gpu in kind.gpus)
        return list({(gpu.model, gpu.product_id): gpu for gpu in gpus}.values())

    @cached_property
    def offered(self) -> Mapping[str, AbstractSet[str]]:
        """By resource class, every trait that some GPU of the cloud has."""
        found: dict[str, set[str]] = {}
        for _, gpu in self.snapshot.gpus.values() if self.snapshot else ():
            found.setdefault(gpu.resource_class, set()).update(gpu.traits)
        return found

    @cached_property
    def kinds(self) -> tuple[HostKind, ...]:
        """The kinds without their sliced GPUs, which ``doctor.slices`` checks."""
        return tuple(kind.unsliced for kind in self.topology.kinds) if self.topology else ()

    @cached_property
    def _hosts(self) -> Mapping[str, Host]:
        hosts = self.snapshot.hosts if self.snapshot else ()
        return {**{host.node: host for host in hosts}, **{host.name: host for host in hosts}}

    @cached_property
    def _kinds(self) -> Mapping[str, HostKind]:
        return {name: kind for kind in self.kinds for name in kind.hosts}

    @cached_property
    def compute_of(self) -> Mapping[str, Service]:
        """The compute service of each host whose nova.conf was given, by the host's id."""
        hosts = ((self.host(service.host), service) for service in self.running("compute"))
        return {host.id: service for host, service in hosts if host}

    def host(self, name: str) -> Host | None:
        """Find a host by the name of its service or of its hypervisor."""
        return self._hosts.get(name)

    def kind(self, name: str) -> tuple[HostKind, str] | None:
        """A host's kind, and the name that the topology knows the host by."""
        host = self.host(name)
        for each in (name, *((host.name, host.node) if host else ())):
            if each in self._kinds:
                return self._kinds[each], each
        if len(self.kinds) == 1 and not self.kinds[0].hosts:
            return self.kinds[0], name
        return None
