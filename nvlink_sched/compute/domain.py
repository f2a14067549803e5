"""Reads and edits a guest's libvirt XML.

UEFI guests need one precaution. OVMF, as Debian 12 has it, sets 4 KiB of I/O space aside for each
port that can hot-plug, and has room for nine. With more, it gives up on the expander buses, and
none of their devices gets its memory mapped. So in a UEFI guest the spare ports have no I/O space,
which virtio does not need, and the ports of the mirrored layout do not hot-plug.
"""

from __future__ import annotations

import copy
from typing import Iterable, Mapping, NamedTuple

from lxml import etree
from nova.virt import hardware

from nvlink_sched.compute import layout
from nvlink_sched.files import domainxml

SPARE_PORTS = 16
"""A q35 guest needs an empty root port for each hot-plugged port or volume. libvirt leaves one."""

_ALIAS = "ua-nvlink-"
"""Marks the host devices that keep their guest address. libvirt keeps aliases that start `ua-`."""

_PORT_ALIAS = "ua-port-"
_QEMU = "http://libvirt.org/schemas/domain/qemu/1.0"

# The devices that libvirt may put on a root port. Counting too many only leaves spare ports.
_PORT_USERS = (
    "channel | controller[@type != 'pci'] | disk | filesystem | hostdev | interface | memballoon"
    " | rng | sound | video | watchdog"
)


class HostDevice(NamedTuple):
    """A host device of a guest, in the form that Nova attaches and detaches."""

    xml: str
    shares_slot: bool

    def to_xml(self) -> str:
        return self.xml


class Domain:
    def __init__(self, xml: str) -> None:
        parser = etree.XMLParser(remove_blank_text=True, resolve_entities=False)
        self._root = etree.fromstring(xml, parser)
        self._devices = self._root.find("devices")

    def to_xml(self) -> str:
        return str(etree.tostring(self._root, encoding="unicode", pretty_print=True))

    @property
    def machine_type(self) -> str:
        return str(self._root.xpath("string(os/type/@machine)"))

    @property
    def is_uefi(self) -> bool:
        return bool(self._root.xpath("os[@firmware = 'efi' or loader/@type = 'pflash']"))

    @property
    def has_fixed_ports(self) -> bool:
        """Whether some devices cannot be unplugged from the running guest."""
        return self._devices.find("controller/target[@hotplug='off']") is not None

    @property
    def has_iommu(self) -> bool:
        return self._devices.find("iommu") is not None

    @property
    def cells(self) -> dict[int, int]:
        """The guest NUMA node that each host node's memory backs."""
        return {
            host_node: int(memory.get("cellid"))
            for memory in self._root.iterfind("numatune/memnode")
            for host_node in hardware.parse_cpu_spec(memory.get("nodeset"))
        }

    @property
    def addresses(self) -> set[str]:
        """The host addresses of the devices passed through."""
        return set(self._hostdevs())

    @property
    def marked(self) -> dict[str, HostDevice]:
        """The devices that ``mark`` was given, by host address."""
        return {
            address: HostDevice(
                etree.tostring(hostdev, encoding="unicode"),
                hostdev.find("address[@multifunction='on']") is not None,
            )
            for address, hostdev in self._hostdevs().items()
            if hostdev.xpath("starts-with(alias/@name, $prefix)", prefix=_ALIAS)
        }

    def mark(self, addresses: Iterable[str]) -> None:
        """Record in the XML that these devices return to their addresses after a suspend."""
        hostdevs = self._hostdevs()
        for number, address in enumerate(addresses):
            etree.SubElement(hostdevs[address], "alias", name=f"{_ALIAS}{number}")

    def add_companions(self, gpu: str, companions: Iterable[str]) -> None:
        """Add the companions that the guest lacks, with their GPU's ``managed`` setting."""
        hostdevs = self._hostdevs()
        for address in companions:
            if address not in hostdevs:
                hostdev = copy.deepcopy(hostdevs[gpu])
                function = address.rpartition(".")[2]
                hostdev.find("source/address").set("function", f"0x{function}")
                self._devices.append(hostdev)

    def add_root_ports(self, placed_elsewhere: int) -> int:
        """Leave ports for hot-plug, and return how many PCI controllers the guest then has.

        :param placed_elsewhere: how many host devices will not need one of these ports.
        """
        # Nova adds a root and some root ports, without indices, for [libvirt] num_pcie_ports.
        existing = self._devices.findall("controller[@type='pci']")
        used = len(self._devices.xpath(_PORT_USERS)) - placed_elsewhere
        count = max(len(existing), 1 + used + SPARE_PORTS)
        for controller in existing:
            self._devices.remove(controller)
        self._add_controller(layout.Controller(0, "pcie-root"))
        ports = [
            self._add_controller(layout.Controller(number, layout.ROOT_PORT))
            for number in range(1, count)
        ]
        if self.is_uefi:
            self._take_io_space_from(ports)
        return count

    def _take_io_space_from(self, ports: Iterable[etree._Element]) -> None:
        """Give ports no I/O space, through QEMU's property. libvirt has no element for it."""
        override = etree.SubElement(self._root, f"{{{_QEMU}}}override", nsmap={"qemu": _QEMU})
        for port in ports:
            alias = _PORT_ALIAS + port.get("index")
            etree.SubElement(port, "alias", name=alias)
            device = etree.SubElement(override, f"{{{_QEMU}}}device", alias=alias)
            frontend = etree.SubElement(device, f"{{{_QEMU}}}frontend")
            no_io = {"name": "io-reserve", "type": "unsigned", "value": "0"}
            etree.SubElement(frontend, f"{{{_QEMU}}}property", no_io)

    def apply(self, wanted: layout.GuestLayout) -> None:
        for controller in wanted.controllers:
            element = self._add_controller(controller)
            if self.is_uefi and controller.model in (layout.ROOT_PORT, layout.DOWNSTREAM_PORT):
                etree.SubElement(element, "target", hotplug="off")
        hostdevs = self._hostdevs()
        for address, position in wanted.positions.items():
            _add_address(hostdevs[address], position)

    def _add_controller(self, controller: layout.Controller) -> etree._Element:
        attributes = {"type": "pci", "index": str(controller.number), "model": controller.model}
        element = etree.SubElement(self._devices, "controller", attributes)
        if controller.first_bus is not None:
            target = etree.SubElement(element, "target", busNr=str(controller.first_bus))
            if controller.cell is not None:
                etree.SubElement(target, "node").text = str(controller.cell)
        if controller.position:
            _add_address(element, controller.position)
        return element

    def _hostdevs(self) -> Mapping[str, etree._Element]:
        return {
            domainxml.address(hostdev.find("source/address")): hostdev
            for hostdev in self._devices.iterfind("hostdev[@type='pci']")
        }


def _add_address(element: etree._Element, position: layout.Position) -> None:
    address = etree.SubElement(
        element,
        "address",
        type="pci",
        domain="0x0000",
        bus=f"{position.controller:#04x}",
        slot=f"{position.slot:#04x}",
        function=f"{position.function:#x}",
    )
    if position.multifunction:
        address.set("multifunction", "on")
