"""The Fabric Manager hook on a simulated host, with a simulated Fabric Manager behind it."""

from __future__ import annotations

import logging
import os
import pathlib
import sys

from nvlink_sched import exceptions
from nvlink_sched.fabric import guests, script, wiring
from nvlink_sched.fabric.hook import prepare, release, started
from nvlink_sched.fabric.settings import HOOK, Settings
from nvlink_sched.files import atomic
from nvlink_sched.model.topology import HostKind
from nvlink_sched.sandbox import fmpm

LOG = logging.getLogger(__name__)


def folder(sandbox: str | os.PathLike[str], host: str) -> pathlib.Path:
    """Holds a host's ``hook``, for ``fabric status --hook``, and its ``fmpm.json``."""
    return pathlib.Path(sandbox).absolute() / "fabric" / host


def _install(
    home: pathlib.Path, kind: HostKind, run_dir: pathlib.Path, config_dir: pathlib.Path
) -> Settings:
    """Make a host's Fabric Manager and its hook, unless its GPUs need none."""
    simulator = fmpm.Simulator(home / "fmpm.json")
    try:
        modules = wiring.modules(kind)
    except exceptions.Error:
        modules = {}  # Sets without module ids: `fabric install` would put no hook here.
    settings = Settings(
        modules,
        simulator.command,
        state_dir=str(home),
        libvirt_run_dir=str(run_dir),
        libvirt_config_dir=str(config_dir),
    )
    # Guests and their partitions outlive a restart of nova-compute.
    if modules and not (home / "hook").exists():
        home.mkdir(parents=True, exist_ok=True)
        run_dir.mkdir(parents=True, exist_ok=True)
        simulator.create(wiring.groups(kind))
        script.write(str(home / "hook"), settings, sys.executable)
    return settings


def install_in_libvirt(
    home: pathlib.Path, kind: HostKind, run_dir: pathlib.Path, etc: pathlib.Path
) -> None:
    """Let a real libvirtd call the hook. ``etc`` is its /etc/libvirt."""
    settings = _install(home, kind, run_dir, etc / "qemu")
    if settings.modules:
        script.write(str(etc / os.path.relpath(HOOK, "/etc/libvirt")), settings, sys.executable)


class SimulatedHook:
    """Does for a fake libvirt what the real one does around a guest's start and stop."""

    def __init__(self, home: pathlib.Path, kind: HostKind) -> None:
        self.simulator = fmpm.Simulator(home / "fmpm.json")
        self.settings = _install(home, kind, home / "guests", home / "definitions")

    def __call__(self, operation: str, xml: str) -> None:
        """``prepare`` raises ``exceptions.Error`` to stop the start. ``release`` never raises."""
        if not self.settings.modules:
            return
        guest = guests.parse(xml, self.settings)
        status_file = pathlib.Path(self.settings.libvirt_run_dir, f"{guest.uuid}.xml")
        if operation == "prepare":
            prepare(self.settings, guest, self.simulator.run)
            atomic.write(status_file, xml)
            started(self.settings, guest, self.simulator.run)
        else:
            status_file.unlink(missing_ok=True)
            try:
                release(self.settings, guest, self.simulator.run)
            except exceptions.Error as error:
                LOG.warning("nvlink-sched: %s", error)


def hook(sandbox: str | os.PathLike[str], kind: HostKind, host: str) -> SimulatedHook:
    return SimulatedHook(folder(sandbox, host), kind)
