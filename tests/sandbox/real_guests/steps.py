"""A sandbox whose guests run, with a shell in each guest."""

import socket

from nvlink_sched.sandbox import layout
from nvlink_sched.sandbox.real import namespaces
from tests.sandbox import base, real_guests

SHELL_PORT = 2323
USER_DATA = f"""#cloud-config
write_files:
  - path: /etc/systemd/system/shell.socket
    content: |
      [Socket]
      ListenStream={SHELL_PORT}
      Accept=yes
      [Install]
      WantedBy=sockets.target
  - path: /etc/systemd/system/shell@.service
    content: |
      [Unit]
      After=cloud-final.service
      [Service]
      ExecStart=/bin/sh
      StandardInput=socket
runcmd:
  - systemctl enable --now shell.socket
"""
"""Gives a guest a shell, which answers once cloud-init has ended."""


class RealGuestsTestCase(base.SandboxTestCase):
    @classmethod
    def setUpClass(cls):
        if reason := real_guests.obstacle():
            raise cls.skipException(reason)
        super().setUpClass()
        cls.user_data = cls.sandbox.layout.root / "user-data"
        cls.user_data.write_text(USER_DATA)

    def setUp(self):
        super().setUp()
        self.addCleanup(self.delete)
        self.nvlink("flavor", "publish", "--apply")

    def create(self, flavor, *flags):
        words = ("--flavor", flavor, "--image", layout.IMAGE, "--network", layout.NETWORK, *flags)
        more = ("--user-data", self.user_data, "-f", "value", "-c", "id", "guest")
        done = self.openstack("server", "create", *words, *more, cloud=base.ALICE)
        return self.wait(done.stdout.strip())

    def address(self, server):
        (port,) = self.admin.network.ports(device_id=getattr(server, "id", server))
        return port.fixed_ips[0]["ip_address"]

    def shell(self, server, commands):
        """What the commands print in the guest, as root. It waits for the guest to boot."""
        address = (self.address(server), SHELL_PORT)

        def connect():
            with namespaces.in_network(self.sandbox.layout.guest_network):
                try:
                    return socket.create_connection(address, timeout=2)
                except OSError:
                    return None

        with base.wait_for(connect, "the guest's shell") as peer, peer.makefile() as stream:
            peer.settimeout(base.TIMEOUT_S)
            peer.sendall(f"{commands}\nexit\n".encode())
            return stream.read().strip()

    def console(self, server):
        return self.admin.compute.get_server_console_output(server)["output"]
