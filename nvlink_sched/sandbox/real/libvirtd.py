"""A host's own libvirtd, which sees the topology's devices and nothing of this machine's libvirt.

It runs with its guests in namespaces of their own, and the guests end when it does. Its sysfs has
made-up entries for the devices, so libvirt itself accepts them and keeps each to one guest. Its
QEMU is ``emulator.py``.
"""

from __future__ import annotations

import contextlib
import shlex
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Iterable

from nvlink_sched import exceptions
from nvlink_sched.sandbox import devices, fmpm_host, guests
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.real import namespaces
from nvlink_sched.topology import file as topology_file

QEMU = "qemu-system-x86_64"
UNSHARE = ("unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child")
HIDDEN = ("/dev", "/run", "/var/cache", "/var/lib", "/var/log")
"""The folders of this machine that libvirtd and QEMU cannot see."""
SOCKET = "libvirt/run/libvirt/libvirt-sock"
"""Its path in a host's folder."""

_FILES = {
    "etc/libvirt/qemu.conf": """
user = "root"
group = "root"
security_driver = "none"
namespaces = []
cgroup_controllers = []
dynamic_ownership = 0
remember_owner = 0
""",
    # Debian's build looks its default account up even when qemu.conf names another.
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nlibvirt-qemu:x:64055:64055::/:/bin/false\n",
    "etc/group": "root:x:0:\nlibvirt-qemu:x:64055:\n",
    **{f"dev/{name}": "" for name in ("null", "zero", "random", "urandom", "net/tun", "vfio/vfio")},
}
_VOLATILE = ("dev", "run", "sys")
_FOLDERS = ("dev/pts", "dev/shm", "run", "sys/bus", "sys/kernel", "var/cache", "var/lib", "var/log")

_EMULATOR = """#!/bin/sh
case $* in
    *'"driver":"vfio-pci"'*) exec {stand_ins} {qemu} "$@" ;;
esac
exec {qemu} "$@"
"""


def serve(layout: SandboxFiles, host: str) -> None:
    """The service ``hypervisor@HOST``."""
    home, missing = layout.libvirt(host), layout.missing_gpus(host)
    kind = topology_file.load(layout.topology).kind_of(host)
    prepare(home, host, [each for each in devices.functions(kind) if each.address not in missing])
    stand_ins = [sys.executable, "-I", "-m", f"{__package__}.emulator", str(layout.root), host]
    qemu = shlex.quote(str(shutil.which(QEMU)))
    _write(home / "bin" / QEMU, _EMULATOR.format(stand_ins=shlex.join(stand_ins), qemu=qemu))
    (home / "bin" / QEMU).chmod(0o700)
    if kind and layout.load().fabric_hook:
        fmpm_host.install_in_libvirt(
            fmpm_host.folder(layout.root, host),
            kind,
            guests.status_folder(layout, host),
            home / "etc/libvirt",
        )
    namespaces.enter_host(layout, host)
    with namespaces.in_network(layout.guest_network):
        daemon = subprocess.Popen(command(host), cwd=home)
    while daemon.poll() is None and not _listens(layout):
        time.sleep(0.1)
    if daemon.poll() is None:
        layout.ready(f"hypervisor@{host}").touch()
    raise exceptions.Error(f"libvirtd ended with status {daemon.wait()}.")


def command(host: str) -> list[str]:
    """What starts libvirtd, in the folder that ``prepare`` has filled."""
    return [*UNSHARE, "sh", str(Path(__file__).with_name("libvirtd.sh")), host]


def prepare(home: Path, host: str, functions: Iterable[devices.Function]) -> None:
    """Write what the host sees when it boots. The definitions of its guests stay."""
    forget_running_guests(home)
    for name in _FOLDERS:
        (home / name).mkdir(parents=True, exist_ok=True)
    (home / "dev/ptmx").symlink_to("pts/ptmx")
    for name, text in _FILES.items():
        _write(home / name, text)
    _write(
        home / "etc/libvirt/libvirtd.conf",
        'auth_unix_rw = "none"\nauth_unix_ro = "none"\n'
        f'host_uuid = "{uuid.uuid5(uuid.NAMESPACE_DNS, host)}"\n',
    )
    for function in functions:
        _add_to_sysfs(home, function)


def forget_running_guests(home: Path) -> None:
    """Delete what a host loses with its power."""
    for name in _VOLATILE:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(home / name)


def _add_to_sysfs(home: Path, function: devices.Function) -> None:
    """Add a device that is bound to vfio-pci."""
    device = f"sys/bus/pci/devices/{function.address}"
    driver, group = "sys/bus/pci/drivers/vfio-pci", f"sys/kernel/iommu_groups/{function.group}"
    _write(home / device / "vendor", f"0x{function.vendor_id}\n")
    _write(home / device / "device", f"0x{function.product_id}\n")
    _write(home / device / "config", "\0" * 256)
    _write(home / f"dev/vfio/{function.group}", "")
    for folder in (driver, f"{group}/devices"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    (home / device / "driver").symlink_to(f"/{driver}")
    (home / device / "iommu_group").symlink_to(f"/{group}")
    (home / group / "devices" / function.address).symlink_to(f"/{device}")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _listens(layout: SandboxFiles) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return not probe.connect_ex(str(layout.this_host.relative_to(layout.root) / SOCKET))
