"""The parts of `sandbox up --real-guests` that need neither root nor libvirt."""

import json
import os
import pathlib
import shutil
import subprocess
from unittest import mock

import fixtures
import testtools

from nvlink_sched import exceptions
from nvlink_sched.sandbox import layout, options
from nvlink_sched.sandbox.real import emulator, image, requirements
from nvlink_sched.topology import examples
from nvlink_sched.topology import file as topology_file

TOPOLOGIES = pathlib.Path(__file__).resolve().parents[3] / "etc" / "topologies"


class Requirements(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.useFixture(fixtures.MockPatch("platform.machine", return_value="x86_64"))

    def refusal(self, directory="/srv/sandbox"):
        return requirements.obstacle(pathlib.Path(directory))

    def test_without_root(self):
        with mock.patch("os.geteuid", return_value=1000):
            self.assertIn("need root", self.refusal())

    def test_everything_that_is_lacking_is_named_at_once(self):
        self.useFixture(fixtures.MockPatch("os.geteuid", return_value=0))
        self.useFixture(fixtures.MockPatch("importlib.util.find_spec", return_value=None))
        self.useFixture(
            fixtures.MockPatch("shutil.which", lambda name: name not in ("dnsmasq", "qemu-img"))
        )
        said = self.refusal("/var/lib/sandbox")
        self.assertIn("apt-get install --no-install-recommends dnsmasq-base qemu-utils\n", said)
        self.assertIn("pip install '.[sandbox,neutron,real-guests]'", said)
        self.assertIn("Move /var/lib/sandbox out of /var/lib", said)

    def test_slices_are_refused(self):
        sliced = topology_file.load(TOPOLOGIES / "mig.yaml")
        error = self.assertRaises(exceptions.Error, options.Options, sliced, real_guests=True)
        self.assertIn("--real-guests has no slices", str(error))


class Image(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.useFixture(fixtures.EnvironmentVariable("XDG_CACHE_HOME", str(self.folder / "cache")))
        self.recipe = shutil.copytree(image.GUEST, self.folder / "guest")

    def test_a_changed_recipe_is_another_image(self):
        before = image.path_in_cache(self.recipe)
        self.assertEqual(before, image.path_in_cache(image.GUEST))
        (self.recipe / "packages.txt").write_text("cloud-init")
        self.assertNotEqual(before, image.path_in_cache(self.recipe))

    def test_a_failed_build_leaves_only_its_log(self):
        program = self.folder / "mmdebstrap"
        program.write_text("#!/bin/sh\nmkdir root; echo no mirror; exit 1\n")
        program.chmod(0o700)
        self.useFixture(fixtures.EnvironmentVariable("PATH", f"{self.folder}:{os.defpath}"))
        error = self.assertRaises(exceptions.Error, image.cached, self.recipe, lambda _: None)
        (log,) = image.path_in_cache(self.recipe).parent.iterdir()
        self.assertIn(f"See {log}.", str(error))
        self.assertEqual("no mirror\n", log.read_text())

    def test_shellcheck(self):
        if not shutil.which("shellcheck"):
            self.skipTest("shellcheck is not installed")
        done = subprocess.run(
            ["shellcheck", *image.GUEST.parent.rglob("*.sh")], capture_output=True
        )
        self.assertEqual(0, done.returncode, done.stdout)


class StandIns(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.files = layout.SandboxFiles(self.useFixture(fixtures.TempDir()).path)
        self.files.topology.write_text(topology_file.dump(examples.hgx()))
        self.files.host("hgx-1").mkdir(parents=True)
        self.address = examples.hgx().kinds[0].gpus[0].address
        self.place = {"id": "hostdev0", "bus": "pci.23", "addr": "0x0"}

    def arguments(self):
        device = json.dumps(
            {"driver": "vfio-pci", "host": self.address, **self.place}, separators=",:"
        )
        return list(emulator.with_stand_ins(self.files, "hgx-1", ["-m", "512", "-device", device]))

    def test_a_stand_in_takes_the_place_of_its_gpu(self):
        *others, device, _, memory = self.arguments()
        self.assertEqual(["-m", "512", "-device"], others)
        expected = {"driver": "ivshmem-plain", "memdev": "hostdev0-memory", **self.place}
        self.assertEqual(expected, json.loads(device))
        with open(json.loads(memory)["mem-path"], "rb") as stream:
            description = json.loads(stream.readline())
        self.assertEqual(
            ("nvidia", "0x2330"), (description["driver"], description["sysfs"]["device"])
        )

    def test_a_missing_gpu_stops_the_start(self):
        self.files.missing_gpu("hgx-1", self.address).touch()
        self.assertIn(self.address, str(self.assertRaises(SystemExit, self.arguments)))
