"""The libvirtd of a sandbox's host by itself, without Nova and without a network.

A wrapper takes its made-up PCI devices off QEMU's command line again.
"""

import os
import pathlib
import shutil
import subprocess
import sys
import time

import fixtures

from nvlink_sched.sandbox import devices
from nvlink_sched.sandbox.real import libvirtd

PATH = os.pathsep.join([os.path.dirname(sys.executable), "/usr/sbin", "/usr/bin", "/sbin", "/bin"])
PROGRAMS = ("libvirtd", "virsh", "qemu-system-x86_64", "unshare", "nsenter")
UNSHARE = ("unshare", "--net")

_EMULATOR = """#!/bin/sh
held=
for word; do
    shift
    case $held$word in
        -device) held=-device ;;
        -device*vfio-pci*) held= ;;
        *) set -- "$@" $held "$word"; held= ;;
    esac
done
exec qemu-system-x86_64 "$@"
"""


def obstacle():
    """Why libvirtd cannot run here, if it cannot."""
    for program in PROGRAMS:
        if not shutil.which(program, path=PATH):
            return f"{program} is not installed"
    if os.geteuid() or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        return "needs root, with the right to make namespaces"
    return None


class Libvirtd(fixtures.Fixture):
    def __init__(self, pci_addresses):
        self.pci_addresses = pci_addresses

    def _setUp(self):
        self.home = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.emulator = self.write("emulator", _EMULATOR, 0o755)
        gpus = [
            devices.Function(address, "10de", "2330", 0x030200, group, None)
            for group, address in enumerate(self.pci_addresses)
        ]
        libvirtd.prepare(self.home, "host", gpus)
        with open(self.home / "log", "w") as log:
            self.process = subprocess.Popen(
                [*UNSHARE, *libvirtd.command("host")],
                cwd=self.home,
                env={"PATH": PATH},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.addCleanup(self.process.wait)
        self.addCleanup(self.process.kill)
        self.wait_for((self.home / "run/libvirtd.pid").exists)
        self.wait_for(self._answers)

    def write(self, name, text, mode=0o644):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    def run(self, *command):
        """Run a command on the made-up host."""
        namespaces = f"/proc/{self.process.pid}/ns"
        enter = ["nsenter", f"--mount={namespaces}/mnt", f"--pid={namespaces}/pid_for_children"]
        return subprocess.run(
            [*enter, f"--net={namespaces}/net", *map(str, command)],
            env={"PATH": PATH},
            capture_output=True,
            text=True,
            timeout=300,
        )

    def virsh(self, *words):
        return self.run("virsh", "--connect", "qemu:///system", *words)

    def signal(self, name):
        """HUP reloads the daemon. After KILL, a new one starts."""
        self.run("sh", "-c", f'kill -{name} "$(cat /run/libvirtd.pid)"').check_returncode()
        self.wait_for(self._answers)

    def wait_for(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise AssertionError((self.home / "log").read_text()[-4000:])
            time.sleep(0.2)

    def _answers(self):
        return self.virsh("list").returncode == 0
