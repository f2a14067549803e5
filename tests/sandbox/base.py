"""One running sandbox for all the tests of a class.

class TestStory(base.SandboxTestCase):
    options = Options(base.topology("pcie-bridged"), cpu_hosts=1)

    def test_story(self):
        self.nvlink("flavor", "publish", "--apply")
        server = self.boot("gpu.h100.x2", cloud=base.ALICE)
        self.assertOnOneGroup(server)

Sandbox (nvlink_sched/sandbox/cloud.py) can also stop, reconfigure and restart services.
"""

import importlib.util
import json
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import testtools
from openstack import exceptions as sdk
from testtools import content

from nvlink_sched import exceptions
from nvlink_sched.model import specs
from nvlink_sched.sandbox import backends, layout, options
from nvlink_sched.sandbox.cloud import Sandbox
from nvlink_sched.topology import file as topology_file

ADMIN, ALICE, BOB = "sandbox", "sandbox-alice", "sandbox-bob"
"""Entries of clouds.yaml: the administrator, and members of the projects alpha and beta."""

ROOT = pathlib.Path(__file__).resolve().parents[2]
TIMEOUT_S = 300


def topology(*names):
    """Examples from etc/topologies, as one topology."""
    paths = (ROOT / "etc" / "topologies" / f"{name}.yaml" for name in names)
    return options.with_hosts(topology_file.load(*paths))


def has_neutron():
    return importlib.util.find_spec("neutron") is not None


def heed_ctrl_c():
    """For ``preexec_fn``. A runner in a shell's background ignores SIGINT, and passes that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def program(name):
    return str(pathlib.Path(sys.executable).with_name(name))


def environment(**more):
    """This process's environment, without whatever could point a client at a real cloud."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("OS_") and not name.lower().endswith("_proxy")
    }
    return {**kept, **more}


def wait_for(probe, what, timeout=TIMEOUT_S):
    """Return the first true result of ``probe()``."""
    deadline = time.monotonic() + timeout
    pause = 0.2
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what}.")
        time.sleep(pause)
        pause = min(pause * 1.3, 2)
    return result


class SandboxTestCase(testtools.TestCase):
    options = options.Options()
    """Two HGX H100 hosts, hgx-1 and hgx-2. No flavor exists until a test makes one."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.sandbox = cls.start_sandbox(cls.options)
        cls.connections = {name: cls.sandbox.connect(name) for name in layout.CLOUDS}
        cls.admin = cls.connections[ADMIN]
        cls.image = cls.admin.image.find_image(layout.IMAGE, ignore_missing=False).id

    @classmethod
    def start_sandbox(cls, wanted):
        """A sandbox that ends with the class, or with this process."""
        if wanted.production:
            try:
                backends.check_installed()
            except exceptions.Error as error:
                raise cls.skipException(str(error)) from error
        scratch = tempfile.mkdtemp(prefix="nvlink-test-")
        cls.addClassCleanup(shutil.rmtree, scratch)
        sandbox = Sandbox(os.path.join(scratch, "sandbox"))
        cls.addClassCleanup(sandbox.down)
        sandbox.up(wanted)
        return sandbox

    def setUp(self):
        super().setUp()
        self.addOnException(self._attach_logs)

    def _attach_logs(self, _):
        for log in self.sandbox.layout.logs.iterdir():
            lines = log.read_text().splitlines()
            errors = [
                line[:400] for line in lines if re.search(r" ERROR (?!stevedore)\S+ \S", line)
            ]
            if errors:
                self.addDetail(log.name, content.text_content("\n".join(errors[-12:])))

    def run_program(self, name, *args, cloud=ADMIN, exits=0, env=None, cwd=None):
        """Run an installed program against the sandbox. ``exits=None`` accepts any status."""
        settings = {
            "OS_CLIENT_CONFIG_FILE": str(self.sandbox.layout.clouds_yaml),
            "OS_CLOUD": cloud,
        }
        done = subprocess.run(
            [program(name), *map(str, args)],
            env=environment(**{**settings, **(env or {})}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT_S,
        )
        if exits is not None:
            self.assertEqual(exits, done.returncode, f"{name} {args}\n{done.stdout}{done.stderr}")
        return done

    def nvlink(self, *args, **how):
        return self.run_program("nvlink-sched", *args, **how)

    def nvlink_json(self, *args, **how):
        return json.loads(self.nvlink(*args, "-f", "json", **how).stdout)

    def openstack(self, *args, **how):
        return self.run_program("openstack", *args, **how)

    def create_flavor(self, name, alias=None, extra_specs=None, vcpus=1, ram=512, disk=1, **more):
        """An operator's own flavor, such as ``create_flavor("pair", "h100:2")``."""
        flavor = self.admin.compute.create_flavor(
            name=name, vcpus=vcpus, ram=ram, disk=disk, **more
        )
        wanted = {**({specs.ALIAS: alias} if alias else {}), **(extra_specs or {})}
        if wanted:
            self.admin.compute.create_flavor_extra_specs(flavor, wanted)
        return flavor

    def boot(self, flavor, cloud=ADMIN, status="ACTIVE", name="server", **fields):
        """Create a server through the SDK and wait for ``status``; None does not wait.

        ``fields`` are the SDK's: ``host=``, ``availability_zone=``, ``scheduler_hints=``.
        With the middleware on, a request that cannot fit raises ConflictException.
        """
        compute = self.connections[cloud].compute
        if isinstance(flavor, str):
            flavor = compute.find_flavor(flavor, ignore_missing=False)
        server = compute.create_server(
            name=name, flavor_id=flavor.id, image_id=self.image, networks="none", **fields
        )
        return self.wait(server, status) if status else server

    def wait(self, server, status="ACTIVE"):
        """The server as the administrator sees it, once it rests in ``status``."""

        def arrived():
            now = self.admin.compute.get_server(_id(server))
            if now.status == "ERROR" != status:
                self.fail(f"{now.name} is in ERROR, not {status}: {now.fault}")
            return now.status == status and not now.task_state and now

        return wait_for(arrived, f"server {_id(server)} to be {status}")

    def delete(self, *servers):
        """Delete servers and wait until they are gone; without arguments, all there are."""
        servers = servers or list(self.admin.compute.servers(details=False, all_projects=True))
        for server in servers:
            self.admin.compute.delete_server(_id(server))
        for server in servers:
            wait_for(lambda server=server: self._is_gone(server), f"{_id(server)} to go")

    def _is_gone(self, server):
        try:
            self.admin.compute.get_server(_id(server))
        except sdk.NotFoundException:
            # A server leaves the API a moment before Placement frees its GPUs.
            return not self.admin.placement.get(f"/allocations/{_id(server)}").json()["allocations"]
        return False

    def guest(self, server):
        """The running guest: its ``host``, PCI ``addresses`` and ``xml``."""
        found = [guest for guest in self.sandbox.guests() if guest.id == _id(server)]
        if len(found) > 1:  # An evacuated guest runs on until its old host comes back.
            host = self.admin.compute.get_server(_id(server)).compute_host
            found = [guest for guest in found if guest.host == host]
        self.assertEqual(1, len(found), f"server {_id(server)} has no running guest")
        return found[0]

    def gpus(self, server):
        """The topology's indices of the GPUs in the guest's XML."""
        guest = self.guest(server)
        kind = self.options.topology.kind_of(guest.host)
        index = {gpu.address: gpu.index for gpu in kind.gpus} if kind else {}
        return sorted(index[address] for address in guest.addresses if address in index)

    def assertOnOneGroup(self, server, count=None):
        kind = self.options.topology.kind_of(self.guest(server).host)
        gpus = set(self.gpus(server))
        self.assertEqual(count or max(len(gpus), 1), len(gpus))
        self.assertTrue(
            len(gpus) == 1
            or any(gpus == set(members) for members in kind.sets)
            or any(gpus <= set(members) for members in kind.meshes),
            f"GPUs {sorted(gpus)} are not one group",
        )


def _id(server):
    return server if isinstance(server, str) else server.id
