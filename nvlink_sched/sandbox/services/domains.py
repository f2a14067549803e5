"""A simulated libvirt domain that remembers its XML and hot-plugs PCI devices.

Nova's own fake gives back only a summary of the XML that it was given. Nova defines a guest again
from that answer after a rescue or a suspend, so the guest would lose its PCI layout.
"""

from __future__ import annotations

from typing import Any

from lxml import etree
from nova.tests.fixtures import libvirt as fake

from nvlink_sched.sandbox import guests


class Domain(fake.Domain):
    def __init__(self, connection: Any, xml: str) -> None:
        super().__init__(connection, xml)
        self.xml = xml
        """The XML with which the domain was defined."""
        self._live: str | None = None
        """The XML of a running or suspended guest, if hot-plug has changed it."""
        self._has_saved_state = False

    def replaces(self, old: Domain | None) -> None:
        """A suspended guest that is defined again still resumes from what was saved."""
        if old and old._has_saved_state:
            self._live, self._has_saved_state = old._live, True

    def devices_changed(self) -> None:
        """Called after each hot-plug."""

    def createWithFlags(self, flags: int) -> None:
        if not self._has_saved_state:
            self._live = None
        super().createWithFlags(flags)
        if self._live:
            self.devices_changed()

    def managedSave(self, flags: int) -> None:
        if guests.addresses(self.XMLDesc(0)):
            raise error("domain has assigned non-USB host devices")
        super().managedSave(flags)
        self._state = fake.VIR_DOMAIN_SHUTOFF

    def XMLDesc(self, flags: int) -> str:
        is_live = self.isActive() and not flags & fake.VIR_DOMAIN_XML_INACTIVE
        return self._live if is_live and self._live else self.xml

    def attachDeviceFlags(self, xml: str, flags: int) -> None:
        domain, device = etree.fromstring(self.XMLDesc(0)), etree.fromstring(xml)
        if self._find(domain, device) is not None:
            raise error("device is already in the domain configuration")
        domain.find("devices").append(device)
        self._change(domain)

    def detachDeviceFlags(self, xml: str, flags: int) -> None:
        domain = etree.fromstring(self.XMLDesc(0))
        device = self._find(domain, etree.fromstring(xml))
        if device is None:
            raise error("device not found")
        if device.find("address[@multifunction='on']") is not None:
            raise error("cannot hot unplug PCI device with multifunction PCI guest address")
        device.getparent().remove(device)
        self._change(domain)

    def _change(self, domain: etree._Element) -> None:
        self._live = etree.tostring(domain, encoding="unicode")
        self.devices_changed()

    @staticmethod
    def _find(domain: etree._Element, device: etree._Element) -> etree._Element | None:
        """The domain's own element for a host device. Nothing else can be unplugged."""
        if device.tag != "hostdev":
            return None
        source = device.find("source/address").attrib
        hostdevs = domain.iterfind("devices/hostdev")
        return next(
            (each for each in hostdevs if each.find("source/address").attrib == source), None
        )


def error(message: str) -> Exception:
    made: Exception = fake.make_libvirtError(
        fake.libvirtError, message, error_code=fake.VIR_ERR_OPERATION_INVALID
    )
    return made
