"""What a simulated host offers to Nova and to other tests."""

import dataclasses
import json

from nvlink_sched.model.topology import Companion, NicSpec, Topology
from nvlink_sched.sandbox import options
from nvlink_sched.topology import examples
from tests.sandbox import base

NIC = NicSpec("0000:19:00.0", "cx7", "15b3", "1021", rail=0, numa_node=0)
AUDIO = Companion("0000:18:00.1", "10de", "22ba")


def _options():
    (kind,) = examples.hgx(1).kinds
    gpus = (dataclasses.replace(kind.gpus[0], companions=(AUDIO,), rail=0), *kind.gpus[1:])
    lines = ["[pci]"]
    for name, device in (("nic", NIC), ("audio", AUDIO)):
        ids = {"vendor_id": device.vendor_id, "product_id": device.product_id}
        lines += [f"alias = {json.dumps({'name': name, **ids})}"]
        lines += [f"device_spec = {json.dumps(ids)}"]
    text = "\n".join(lines)
    topology = Topology((dataclasses.replace(kind, gpus=gpus, nics=(NIC,)),))
    return options.Options(topology, stock=True, controller_conf=text, compute_conf=text)


class TestSimulatedHost(base.SandboxTestCase):
    options = _options()

    def test_devices_and_address_bits(self):
        wanted = {"hw:maxphysaddr_mode": "passthrough"}
        guest = self.guest(self.boot(self.create_flavor("devices", "nic:1,audio:1", wanted)))
        self.assertEqual((AUDIO.address, NIC.address), guest.addresses)
        self.assertIn('<maxphysaddr mode="passthrough"', guest.xml)

    def test_console(self):
        flavor = self.create_flavor("plain")
        servers = [self.boot(flavor) for _ in range(2)]

        def logs():
            return [self.admin.compute.get_server_console_output(s)["output"] for s in servers]

        self.assertEqual(["", ""], logs())
        self.sandbox.set_console("hgx-1", "host\n")
        self.sandbox.set_console("hgx-1", "server\n", servers[1].id)
        self.assertEqual(["host\n", "server\n"], logs())
