"""From nvidia-smi's output to a server on a bridged pair, by the commands that a person types."""

import json
import os
import pathlib
import subprocess

import fixtures
import testtools

from nvlink_sched.sandbox.cloud import Sandbox
from tests.sandbox import base
from tests.unit.topology import output

REAL = base.ROOT.parent / "shared" / "samples" / "topo" / "pcie-6gpu-far-bridges.txt"

# The same bridges as the real capture. That has no PCI addresses, so they are made up either way.
HOST = output.Machine(6, ((0, 3), (1, 2), (4, 5)))


class TestImportedTopology(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.sandbox = Sandbox(str(self.folder / "sandbox"))
        self.addCleanup(self.sandbox.down)

    def type(self, line):
        name, *args = line.split()
        done = subprocess.run(
            [base.program(name), *args],
            cwd=self.folder,
            env=base.environment(
                OS_CLIENT_CONFIG_FILE=os.fspath(self.sandbox.layout.clouds_yaml),
                OS_CLOUD=base.ADMIN,
            ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * base.TIMEOUT_S,
        )
        self.assertEqual(0, done.returncode, f"{line}\n{done.stdout}{done.stderr}")
        return done.stdout

    def test_servers_land_on_the_bridged_pairs(self):
        (self.folder / "topo.txt").write_text(REAL.read_text() if REAL.exists() else HOST.topo())
        (self.folder / "gpus.csv").write_text(HOST.csv())
        self.type("nvlink-sched topology import topo.txt gpus.csv --host gpu-01 -o topology.yaml")
        controller = self.type("nvlink-sched config render topology.yaml")
        compute = self.type("nvlink-sched config render topology.yaml --host gpu-01")

        self.type("nvlink-sched sandbox up --dir sandbox --topology topology.yaml")
        for host, rendered in ((None, controller), ("gpu-01", compute)):
            without_header = rendered.partition("\n")[2]
            self.assertIn(without_header, self.sandbox.layout.nova_conf(host).read_text())

        self.type("nvlink-sched flavor publish --apply")
        for number in range(3):
            created = self.type(
                "openstack --os-compute-api-version 2.37 server create --image sandbox --nic none "
                f"--flavor gpu.a100-pcie-80gb.x2 --wait -f json pair-{number}"
            )
            self.assertEqual("ACTIVE", json.loads(created)["status"])
        self.assertEqual(
            [[HOST.address(index) for index in pair] for pair in HOST.links],
            sorted(sorted(guest.addresses) for guest in self.sandbox.guests()),
        )
