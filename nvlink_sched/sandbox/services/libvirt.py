"""Nova's fake libvirt, given a topology's devices, guests that outlive it, and the qemu hook."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any, Callable, Container

from nova.tests.fixtures import libvirt as fake

from nvlink_sched import exceptions
from nvlink_sched.files import atomic
from nvlink_sched.model.topology import HostKind
from nvlink_sched.sandbox import devices, guests
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import domains

CORES_PER_NUMA_NODE = 16
MEMORY_GIB = 1024
LIBVIRT_VERSION, QEMU_VERSION = 10_000_000, 8_002_002
"""10.0.0 and 8.2.2, as in Ubuntu 24.04. A flavor's address bits need libvirt 8.7."""


class Domain(domains.Domain):
    def createWithFlags(self, flags: int) -> None:
        self._connection.prepare(self)
        super().createWithFlags(flags)

    def devices_changed(self) -> None:
        self._connection.record(self)

    def shutdown(self) -> None:
        # Nova waits for a state that the fake's orderly shutdown never reaches.
        self.destroy()


def plug(pci: Any, mediated: Any, kind: HostKind | None, missing: Container[str] = ()) -> set[str]:
    """Put a host's devices into the fake's two lists, and give their PCI addresses."""
    described = devices.describe(kind, missing)
    for xml in described.values():
        device = fake.NodeDevice(None, xml)
        device.is_capable_of_mdevs, device.mac_address = "mdev_types" in xml, None
        pci.devices[device.name()] = device
    for name, xml in devices.describe_mediated(kind, missing).items():
        mediated.devices[name] = fake.NodeDevice(None, xml)
    return set(described)


class Connection(fake.Connection):
    def __init__(
        self,
        layout: SandboxFiles,
        host: str,
        kind: HostKind | None,
        hook: Callable[[str, str], None],
    ) -> None:
        nodes = devices.numa_nodes(kind)
        cpus = fake.HostInfo(
            cpu_nodes=nodes, cpu_cores=CORES_PER_NUMA_NODE, cpu_threads=2, kB_mem=MEMORY_GIB << 20
        )
        super().__init__(
            "qemu:///system",
            version=LIBVIRT_VERSION,
            hv_version=QEMU_VERSION,
            hostname=host,
            host_info=cpus,
        )
        self._layout = layout
        self._hook = hook
        self._lock = threading.RLock()
        self._devices = plug(self.pci_info, self.mdev_info, kind, layout.missing_gpus(host))
        for running in (True, False):
            guests.folder(layout, host, running).mkdir(exist_ok=True)
        for path in guests.folder(layout, host, running=False).glob("*.xml"):
            domain = self._vms[path.stem] = Domain(self, path.read_text())
            if self._file(domain).exists():
                domain._state = fake.VIR_DOMAIN_RUNNING

    def getInfo(self) -> list[Any]:
        info: list[Any] = super().getInfo()
        info[1] >>= 10  # libvirt gives MiB, and the fake KiB.
        return info

    def lookupByUUIDString(self, uuid: str) -> Any:
        with self._lock:
            return super().lookupByUUIDString(uuid)

    def listAllDomains(self, flags: int) -> Any:
        with self._lock:
            return super().listAllDomains(flags)

    def defineXML(self, xml: str) -> Domain:
        domain = Domain(self, xml)
        with self._lock:
            domain.replaces(self._vms.get(domain.UUIDString()))
            self._vms[domain.UUIDString()] = domain
            atomic.write(self._file(domain, running=False), xml)
        return domain

    def prepare(self, domain: Domain) -> None:
        """Do what libvirt does before QEMU starts: run the hook, and take the devices."""
        try:
            self._hook("prepare", domain.xml)
            self._take_devices(domain)
        except BaseException as error:
            self._hook("release", domain.xml)
            if isinstance(error, exceptions.Error):
                raise domains.error(f"Hook script execution failed: {error}") from error
            raise

    def _take_devices(self, domain: Domain) -> None:
        with self._lock:
            for address in guests.addresses(domain.xml):
                if address not in self._devices:
                    raise domains.error(f"PCI device {address} not found")
                if self._layout.broken_gpu(self.hostname, address).exists():
                    raise domains.error(f"Unknown PCI header type '127' for device '{address}'")
                for guest in guests.running(self._layout, self.hostname):
                    if address in guest.addresses and guest.id != domain.UUIDString():
                        raise domains.error(f"PCI device {address} is in use by domain {guest.id}")
            atomic.write(self._file(domain), domain.xml)

    def record(self, domain: Domain) -> None:
        """Update a running guest's file after a hot-plug."""
        atomic.write(self._file(domain), domain.XMLDesc(0))

    def _mark_running(self, domain: Domain) -> None:
        """The file that ``prepare`` wrote is the mark."""

    def _mark_not_running(self, domain: Domain) -> None:
        if self._file(domain).exists():
            self._hook("release", domain.xml)
            self._file(domain).unlink(missing_ok=True)

    def _undefine(self, domain: Domain) -> None:
        with self._lock:
            self._vms.pop(domain.UUIDString(), None)
            self._file(domain, running=False).unlink(missing_ok=True)

    def _file(self, domain: Domain, running: bool = True) -> Path:
        return guests.folder(self._layout, self.hostname, running) / f"{domain.UUIDString()}.xml"
