"""`verify` through a real config drive, cloud-init and console. nvidia-smi is a stand-in."""

import dataclasses
import os
import tempfile

from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import options
from nvlink_sched.topology import file as topology_file
from tests import samples, shell
from tests.sandbox import base
from tests.sandbox.real_guests import steps
from tests.unit.topology import output

HOST = "hgx-1"
(RAILS,) = base.topology("hgx-h100-rails").kinds


class VerifyTestCase(steps.RealGuestsTestCase):
    def replay(self, arguments, text):
        recording = self.sandbox.layout.recordings(HOST) / arguments
        recording.parent.mkdir(exist_ok=True)
        recording.write_text(text)
        self.addCleanup(recording.unlink)

    def verify(self, flavor, exits):
        words = ("verify", "--image", "sandbox", "--flavor", flavor, "--timeout", "5m")
        (row,) = self.nvlink_json(*words, exits=exits)
        self.assertEqual([], self.sandbox.guests())
        return row


class TestVerify(VerifyTestCase):
    options = options.Options(
        Topology((dataclasses.replace(RAILS, hosts=(HOST,)),)), real_guests=True
    )

    def test_a_pair_passes_and_fails_without_its_links(self):
        self.nvlink("flavor", "publish", "--rail-nics", "--apply")
        row = self.verify("gpu.h100.x2", exits=0)
        self.assertEqual(["devices", "bars", "driver", "links", "fabric", "nics"], row["passed"])

        self.replay("topo -m", output.Machine(2, ()).topo())
        self.assertEqual(["links"], self.verify("gpu.h100.x2", exits=1)["failed"])

    def test_a_whole_host_passes(self):
        self.nvlink("flavor", "publish", "--rail-nics", "--apply")
        self.assertIn("numa", self.verify("gpu.h100.x8", exits=0)["passed"])


class TestRealOutput(VerifyTestCase):
    """The topology is imported from a real tray's output, which the guest then replays."""

    @classmethod
    def setUpClass(cls):
        cls.outputs = {
            "-q": samples.path("hosts/rubin-tray-615-query.txt"),
            "topo -m": samples.path("hosts/rubin-tray-topo.txt"),
        }
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "topology.yaml")
            flags = ("--host", HOST, "--model", "rubin", "--device-type", "type-PF", "-o", path)
            done = shell.run("topology", "import", *map(str, cls.outputs.values()), *flags)
            assert done.code == 0, done.err
            cls.options = options.Options(topology_file.load(path), real_guests=True)
        super().setUpClass()

    def test_a_tray_passes(self):
        for arguments, path in self.outputs.items():
            self.replay(arguments, path.read_text())
        row = self.verify("gpu.rubin.x4", exits=0)
        self.assertLessEqual({"devices", "driver", "links", "fabric"}, set(row["passed"]))
