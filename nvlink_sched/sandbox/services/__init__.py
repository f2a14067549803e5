"""What runs inside a sandbox's processes. The working directory is the sandbox's."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from typing import Callable

from nvlink_sched.sandbox import backends
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.real import libvirtd, network

_ENTRY_POINTS = {
    "keystone": "keystone:serve",
    "glance": "glance:serve",
    "placement": "placement:serve",
    "neutron": "neutron:serve",
    "horizon": "horizon:serve",
    "nova-setup": "nova:set_up",
    "nova-api": "nova:api",
    "nova-metadata": "nova:metadata",
    "nova-conductor": "nova:conductor",
    "nova-scheduler": "nova:scheduler",
    "nova-compute": "nova:compute",
    "nvlink-queue": "queue:serve",
    "finish": "nova:finish",
}


# These only run other programs, so they need none of OpenStack's libraries.
_PROGRAMS: dict[str, Callable[..., None]] = {
    "mariadb": backends.mariadb,
    "rabbitmq": backends.rabbitmq,
    "guest-network": network.serve,
    "hypervisor": libvirtd.serve,
}


def preload(name: str) -> bool:
    """Import what a service shares with others. False if it cannot be forked from here."""
    if name.partition("@")[0] in _PROGRAMS:
        return True
    if name in ("neutron", "horizon"):
        return False  # They import eventlet, which Nova forbids in its processes.
    is_nova = _ENTRY_POINTS[name.partition("@")[0]].startswith("nova:")
    if not is_nova and f"{__name__}.nova" in sys.modules:
        # Nova has registered its options globally, and they clash with the other services'.
        return False
    # Importing makes no garbage, and frozen objects stay shared between the forks.
    gc.disable()
    # Nova runs on threads, and refuses to start once a library has imported eventlet.
    os.environ["OS_NOVA_DISABLE_EVENTLET_PATCHING"] = "true"
    if "nova.monkey_patch" not in sys.modules:
        importlib.import_module("nova.monkey_patch").patch("threading")
    importlib.import_module(f"{__name__}.common")
    if is_nova:
        importlib.import_module(f"{__name__}.nova")
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    return True


def run(name: str) -> None:
    """Run a service, which creates its ready file once it serves."""
    kind, _, host = name.partition("@")
    arguments = [host] if host else []
    if kind in _PROGRAMS:
        _PROGRAMS[kind](SandboxFiles(), *arguments)
        return
    module, _, function = _ENTRY_POINTS[kind].partition(":")
    sys.argv = [kind]
    entry_point = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    entry_point(SandboxFiles(), *arguments)
