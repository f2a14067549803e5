"""Put Nova's libvirt driver on a host's real libvirtd.

The driver is Nova's own, on real disks. It is told of the topology's PCI devices, and of CPUs and
memory to match, since flavors are shares of a host. The rest joins it to the sandbox's network, and
copies disks between hosts without SSH.
"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import os_vif
from lxml import etree
from nova import exception
from nova.pci import utils as pci_utils
from nova.tests.fixtures import libvirt as fake
from nova.virt.libvirt import driver, host, vif
from nova.virt.libvirt.volume import remotefs
from oslo_concurrency import processutils

from nvlink_sched.model.topology import HostKind
from nvlink_sched.sandbox import devices
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.real import namespaces, network
from nvlink_sched.sandbox.services.hypervisor import replace
from nvlink_sched.topology import file as topology_file

# A host has one vCPU and this much for each GPU, and so has a published flavor.
_MEMORY_MIB, _DISK_GIB = 512, 4
_HOSTS_OWN_MEMORY_MIB = 1024
_SIZE_WITHOUT_GPUS = 8


def connect(layout: SandboxFiles, name: str) -> None:
    kind = topology_file.load(layout.topology).kind_of(name)
    (layout.host(name) / "instances").mkdir(exist_ok=True)
    namespaces.enter_host(layout, name)
    _report_devices(layout, name, kind)
    _report_size(kind)
    _plug_ports_into_the_bridge()
    remotefs.SshDriver = lambda: _OtherHosts(layout)

    define = host.Host.write_instance_config
    host.Host.write_instance_config = lambda self, xml: define(self, _for_this_machine(xml))
    driver.LibvirtDriver.suspend = _refuse_to_suspend


class _NodeDevice(NamedTuple):
    xml: str

    def name(self) -> str:
        return str(etree.fromstring(self.xml).findtext("name"))

    def listCaps(self) -> list[str]:
        return ["pci"]

    def XMLDesc(self, flags: int) -> str:
        return self.xml


def _report_devices(layout: SandboxFiles, name: str, kind: HostKind | None) -> None:
    described = devices.describe(kind, layout.missing_gpus(name))
    by_name = {device.name(): device for device in map(_NodeDevice, described.values())}
    pci = fake.VIR_CONNECT_LIST_NODE_DEVICES_CAP_PCI_DEV
    host.Host.list_all_devices = lambda self, flags=pci: [*by_name.values()] if flags & pci else []
    host.Host.list_pci_devices = lambda self, flags=0: list(by_name)
    host.Host.device_lookup_by_name = lambda self, name: by_name[name]
    replace(pci_utils, is_physical_function=False)


def _report_size(kind: HostKind | None) -> None:
    nodes = devices.numa_nodes(kind)
    cpus_per_node = -(-(len(kind.gpus) if kind else _SIZE_WITHOUT_GPUS) // nodes)
    cpus = nodes * cpus_per_node
    memory_mib = cpus * _MEMORY_MIB + _HOSTS_OWN_MEMORY_MIB
    replace(
        host.Host,
        get_online_cpus=set(range(cpus)),
        get_available_cpus=set(range(cpus)),
        get_memory_mb_total=memory_mib,
        get_memory_mb_used=0,
    )
    space = {"total": cpus * _DISK_GIB, "free": cpus * _DISK_GIB, "used": 0}
    replace(driver.LibvirtDriver, _get_local_gb_info=space)

    topology = fake.NUMATopology(nodes, 1, cpus_per_node, 1, memory_mib << 10)
    get_capabilities = host.Host.get_capabilities

    def with_the_nodes(self: Any) -> Any:
        capabilities = get_capabilities(self)
        capabilities.host.topology = topology
        return capabilities

    host.Host.get_capabilities = with_the_nodes


def _for_this_machine(xml: str) -> str:
    """Unpin a guest from CPUs and NUMA nodes that only the simulated host has."""
    domain = etree.fromstring(xml)
    etree.strip_elements(domain, "cputune", "numatune", "memtune")
    domain.find("vcpu").attrib.pop("cpuset", None)
    # libvirt would raise the limit on locked memory for VFIO, which not every root may do.
    domain.append(etree.fromstring("<memtune><hard_limit unit='KiB'>64</hard_limit></memtune>"))
    return str(etree.tostring(domain, encoding="unicode"))


def _refuse_to_suspend(self: Any, context: Any, instance: Any) -> None:
    """A resume would hot-plug real VFIO devices, and only QEMU's start gets stand-ins."""
    reason = exception.Invalid("The sandbox cannot suspend a real guest. Stop it instead.")
    raise exception.InstanceFaultRollback(reason)


def _plug_ports_into_the_bridge() -> None:
    """Neutron binds ports to Open vSwitch, since Nova has dropped its support for Linux bridges."""

    def configure(self: Any, instance: Any, port: Any, interface: Any) -> None:
        interface.net_type, interface.source_dev = "bridge", network.BRIDGE

    vif.LibvirtGenericVIFDriver._set_config_VIFOpenVSwitch = configure
    replace(os_vif, plug=None, unplug=None)


class _OtherHosts:
    """Does in the other hosts' folders what Nova does through SSH."""

    def __init__(self, layout: SandboxFiles) -> None:
        self._layout = layout

    def _path(self, address: str, path: str) -> Path:
        state = self._layout.load()
        (name,) = (each for each in state.hosts if state.address_of(each) == address)
        return self._layout.host(name) / Path(path).relative_to(self._layout.this_host)

    def create_file(self, address: str, path: str, **_: object) -> None:
        self._path(address, path).touch()

    def remove_file(self, address: str, path: str, **_: object) -> None:
        self._path(address, path).unlink()

    def create_dir(self, address: str, path: str, **_: object) -> None:
        self._path(address, path).mkdir(parents=True, exist_ok=True)

    def remove_dir(self, address: str, path: str, **_: object) -> None:
        shutil.rmtree(self._path(address, path), ignore_errors=True)

    def copy_file(self, source: str, destination: str, **_: object) -> None:
        """One of the two is ``ADDRESS:PATH``."""
        paths = (
            each if each.startswith("/") else self._path(*each.split(":", 1))
            for each in (source, destination)
        )
        processutils.execute("cp", "--recursive", *map(str, paths))
