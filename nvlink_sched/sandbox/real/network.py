"""The guests' network: one bridge with a DHCP server, in a namespace that has no route out."""

from __future__ import annotations

import ipaddress
import subprocess
import time

from nvlink_sched import exceptions
from nvlink_sched.sandbox.layout import SUBNET, SandboxFiles
from nvlink_sched.sandbox.real import namespaces

BRIDGE = "guests"
METADATA = ("169.254.169.254", 80)
"""Where guests look for the metadata service. In their namespace, the bridge has this address."""

_SUBNET = ipaddress.ip_network(SUBNET)
GATEWAY = str(_SUBNET[1])


def serve(layout: SandboxFiles) -> None:
    layout.dhcp_hosts.mkdir(exist_ok=True)
    with namespaces.in_network(layout.guest_network):
        _make_bridge()
        while True:
            _serve_dhcp_until_ports_change(layout)


def _make_bridge() -> None:
    # After a restart of this service, the bridge is there and guests use it.
    if subprocess.run(["ip", "link", "show", BRIDGE], capture_output=True).returncode:
        commands = (
            # Without an address of its own, a bridge takes that of a port, which may leave.
            f"link add {BRIDGE} address 02:00:00:00:00:01 up type bridge\n"
            f"address add {GATEWAY}/{_SUBNET.prefixlen} dev {BRIDGE}\n"
            f"address add {METADATA[0]}/32 dev {BRIDGE}\n"
            "link set lo up\n"
        )
        subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)


def _serve_dhcp_until_ports_change(layout: SandboxFiles) -> None:
    """A new dnsmasq has no leases, so it can give a deleted port's address to the next port."""
    changed_at = layout.dhcp_hosts.stat().st_mtime_ns
    with subprocess.Popen(
        [
            "dnsmasq",
            "--no-daemon",
            "--conf-file=/dev/null",
            "--port=0",
            "--leasefile-ro",
            "--dhcp-authoritative",
            f"--interface={BRIDGE}",
            f"--dhcp-range={_SUBNET.network_address},static,{_SUBNET.netmask},infinite",
            f"--dhcp-hostsfile={layout.dhcp_hosts.relative_to(layout.root)}",
        ]
    ) as server:
        layout.ready("guest-network").touch()
        while layout.dhcp_hosts.stat().st_mtime_ns == changed_at:
            if server.poll() is not None:
                raise exceptions.Error(f"dnsmasq ended with status {server.returncode}.")
            time.sleep(0.5)
        server.terminate()
