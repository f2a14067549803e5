"""The guests that run on the simulated hosts, read from their domain XML."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple

from nvlink_sched.files import domainxml
from nvlink_sched.sandbox.layout import SandboxFiles


class Guest(NamedTuple):
    id: str
    """The server's UUID."""
    host: str
    addresses: tuple[str, ...]
    """The sorted host addresses of the PCI devices passed through."""
    xml: str


def folder(layout: SandboxFiles, host: str, running: bool = True) -> Path:
    """Holds ``<uuid>.xml`` for each guest that is running, or for each that is defined."""
    return layout.host(host) / ("running" if running else "defined")


def status_folder(layout: SandboxFiles, host: str) -> Path:
    """Where a real libvirtd keeps the XML of each guest that is running."""
    return layout.libvirt(host) / "run/libvirt/qemu"


def addresses(xml: str) -> tuple[str, ...]:
    return tuple(sorted(domainxml.parse(xml, "a simulated guest").addresses))


def running(layout: SandboxFiles, host: str) -> list[Guest]:
    found = []
    is_real = layout.libvirt(host).exists()
    for path in sorted((status_folder if is_real else folder)(layout, host).glob("*.xml")):
        with contextlib.suppress(FileNotFoundError):
            xml = path.read_text()
            found.append(Guest(domainxml.parse(xml, str(path)).uuid, host, addresses(xml), xml))
    return found
