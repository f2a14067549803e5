"""doctor on real services."""

from nvlink_sched import exceptions
from nvlink_sched.sandbox import cloud, options
from nvlink_sched.topology import examples
from tests.sandbox import base


class TestDoctor(base.SandboxTestCase):
    options = options.Options(examples.hgx(hosts=1), cpu_hosts=1)

    def doctor(self, exits):
        files = self.sandbox.layout
        confs = ("--controller", files.nova_conf(), "--computes", files.root / "hosts")
        done = self.nvlink("doctor", files.topology, *confs, exits=exits)
        for password in self.sandbox.state.passwords.values():
            self.assertNotIn(password, done.stdout + done.stderr)
        self.assertNotIn("Not checked", done.stderr)
        return done.stdout

    def test_healthy_then_broken(self):
        self.nvlink("flavor", "publish", "--apply")
        server = self.boot("gpu.h100.x1")
        self.assertEqual("", self.doctor(exits=0))
        self.assertEqual(1, self.nvlink("doctor", cloud=base.ALICE, exits=2).stderr.count("\n"))

        gpu = self.options.topology.kinds[0].gpus[(self.gpus(server)[0] + 4) % 8]
        self.sandbox.set_gpu_present("hgx-1", gpu.address, False)
        conf = self.sandbox.layout.nova_conf("hgx-1")
        held = f'"{self.guest(server).addresses[0]}", "resource_class": "CUSTOM_'
        conf.write_text(conf.read_text().replace(held, f"{held}NEW_"))
        found = self.doctor(exits=1)
        self.assertIn(f"GPU {gpu.index} at {gpu.address} (h100) has vanished", found)
        self.assertIn("[class-in-use]", found)
        # It said that nova-compute would not start.
        self.assertRaises(exceptions.Error, self.sandbox.restart, cloud.compute("hgx-1"))
