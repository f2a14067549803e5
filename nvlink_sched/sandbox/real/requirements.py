"""Whether real guests can run here, and what to install if they cannot."""

from __future__ import annotations

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from nvlink_sched.sandbox.real import libvirtd

_PACKAGES = {
    "dnsmasq": "dnsmasq-base",
    "genisoimage": "genisoimage",
    "hostname": "hostname",
    "ip": "iproute2",
    "libvirtd": "libvirt-daemon libvirt-daemon-driver-qemu",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap debian-archive-keyring",
    "mount": "mount",
    "qemu-img": "qemu-utils",
    libvirtd.QEMU: "qemu-system-x86",
    "sfdisk": "fdisk",
    "unshare": "util-linux",
}
"""The Debian packages that give each program."""


def obstacle(sandbox: Path) -> str | None:
    """Everything that is lacking for real guests in that directory, if anything is."""
    if platform.machine() != "x86_64":
        return f"Real guests need an x86-64 machine, not {platform.machine()}."
    if os.geteuid():
        return "Real guests need root, for libvirt and for their network."
    problems = []
    if missing := [packages for name, packages in _PACKAGES.items() if not shutil.which(name)]:
        problems.append(f"Run: apt-get install --no-install-recommends {' '.join(missing)}")
    elif subprocess.run([*libvirtd.UNSHARE, "--net", "true"], capture_output=True).returncode:
        problems.append("Root must have the right to make namespaces, which containers withhold.")
    if not all(map(importlib.util.find_spec, ("libvirt", "neutron"))):
        problems.append(
            "Run: apt-get install --no-install-recommends gcc libvirt-dev pkg-config python3-dev "
            "&& pip install '.[sandbox,neutron,real-guests]'"
        )
    if not os.path.exists("/dev/net/tun"):
        problems.append("/dev/net/tun is missing. Run: modprobe tun")
    for path in (sandbox, Path(sys.prefix).resolve(), Path(__file__).resolve().parent):
        for hidden in libvirtd.HIDDEN:
            if Path(hidden) in path.parents:
                problems.append(f"Move {path} out of {hidden}, which the hosts cannot see.")
    return "\n".join(["Real guests cannot run here yet.", *problems]) if problems else None
