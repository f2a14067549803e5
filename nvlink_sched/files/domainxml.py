"""A libvirt domain's identity and PCI host devices, from its XML.

The libvirt hook imports this, so it uses the standard library only.
"""

from __future__ import annotations

from typing import NamedTuple
from xml.etree import ElementTree

from nvlink_sched import exceptions


class Domain(NamedTuple):
    uuid: str
    """Lower case. Nova gives a guest its server's id."""
    name: str
    addresses: tuple[str, ...]
    """The host's addresses of its PCI host devices, in the order of the XML."""


class _NoDoctypeBuilder(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        """Entities need a document type, and libvirt writes none."""
        raise ValueError("it declares a document type")


def parse(xml: str | bytes, source: str, remedy: str = "") -> Domain:
    """Read a domain, or the status file that libvirt wraps around a running one."""
    try:
        root = ElementTree.fromstring(xml, ElementTree.XMLParser(target=_NoDoctypeBuilder()))
        domain = root.find("domain") if root.tag == "domstatus" else root
        if domain is None or domain.tag != "domain" or not domain.findtext("uuid", "").strip():
            raise ValueError("it has no domain with a UUID")
        sources = domain.iterfind("devices/hostdev[@type='pci']/source/address")
        addresses = tuple(map(address, sources))
    except (ElementTree.ParseError, ValueError) as error:
        line = error.position[0] if isinstance(error, ElementTree.ParseError) else None
        problem = f"not a libvirt domain ({error}). {remedy}".rstrip()
        raise exceptions.InputError(source, line, problem) from error
    uuid = domain.findtext("uuid", "").strip().lower()
    return Domain(uuid, domain.findtext("name", ""), addresses)


def address(element: ElementTree.Element) -> str:
    """A PCI ``<address>`` element, as ``0000:18:00.0``."""
    parts = (int(element.get(key, "0"), 0) for key in ("domain", "bus", "slot", "function"))
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*parts)
