"""Guests and their GPUs, read from libvirt's XML.

Nothing here calls libvirt. libvirt holds a guest's lock while the hook runs, so a call from the
hook, or from anything that holds the hook's lock, can deadlock.
"""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from nvlink_sched import exceptions
from nvlink_sched.fabric.settings import Settings
from nvlink_sched.files import domainxml


class Guest(NamedTuple):
    uuid: str
    """Nova gives a guest its server's id."""
    name: str
    modules: frozenset[int]
    """The module ids of the guest's GPUs that are behind the switch."""


def parse(xml: str | bytes, settings: Settings, source: str = "the guest's XML") -> Guest:
    """Read a domain, or the status file that libvirt wraps around a running one."""
    domain = domainxml.parse(xml, source)
    # The service VM may hold GPUs while it trains their links, and it runs Fabric Manager.
    addresses = () if domain.name == settings.service_vm else domain.addresses
    modules = (module for address, module in settings.modules.items() if address in addresses)
    return Guest(domain.uuid, domain.name, frozenset(modules))


def running(settings: Settings) -> list[Guest]:
    """The guests that libvirt has started and not yet stopped, even while its daemon is down."""
    folder = settings.libvirt_run_dir
    found = []
    try:
        for name in sorted(os.listdir(folder)):
            path = os.path.join(folder, name)
            if name.endswith(".xml"):
                # The file is gone if its guest has just stopped.
                with contextlib.suppress(FileNotFoundError), open(path, "rb") as stream:
                    found.append(parse(stream.read(), settings, path))
    except OSError as error:
        raise exceptions.Error(
            f"{error.filename}: cannot tell which guests run: {error.strerror}. Start libvirt, "
            "work as root, or install the hook with the right --libvirt-run-dir."
        ) from error
    return found
