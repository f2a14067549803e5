"""The example templates, through real Heat and real Terraform.

For Terraform, NVLINK_TERRAFORM names a folder with bin/terraform and the provider under plugins/,
as conda-forge's `terraform` and `terraform-provider-openstack` make one.
"""

import dataclasses
import json
import os
import pathlib
import shutil
import subprocess
import unittest

import fixtures

from nvlink_sched.model import specs
from nvlink_sched.model.topology import Topology
from nvlink_sched.queue import client
from nvlink_sched.sandbox import heat, layout
from nvlink_sched.sandbox.options import Options
from tests.sandbox import base

TEMPLATE = base.ROOT / "etc" / "heat" / "gpu-servers.yaml"
TERRAFORM = os.environ.get("NVLINK_TERRAFORM")
FLAVOR = "gpu.gb200.x4.clique"
# Without a stated size, the first server would take `large`; as a job of one, `small`.
CLIQUES = {"s1": "small", "f1": "fitting", "f2": "fitting", **dict.fromkeys("abc", "large")}


def racks():
    (tray,) = base.topology("nvl72").kinds
    return Topology((dataclasses.replace(tray, hosts=tuple(CLIQUES), cliques=CLIQUES),))


@unittest.skipUnless(base.has_neutron(), "Neutron is not installed: it is in the `neutron` extra")
class TestExamples(base.SandboxTestCase):
    options = Options(racks(), neutron=True, queue=True)

    def setUp(self):
        super().setUp()
        self.nvlink("flavor", "publish", "--gpus", "4", "--apply")
        self.addCleanup(self.delete)

    def granted(self):
        """A job's hold on two servers' worth of a queue-only flavor, and that flavor."""
        published = self.admin.compute.find_flavor(FLAVOR, get_extra_specs=True)
        flavor = self.create_flavor(
            "queue-only",
            None,
            {**published.extra_specs, specs.QUEUE: "required"},
            vcpus=published.vcpus,
            ram=published.ram,
        )
        self.addCleanup(self.admin.compute.delete_flavor, flavor)
        words = "job submit own --flavor queue-only --count 2 --own-servers --time-limit 1h --wait"
        self.job = self.nvlink_json(*words.split(), cloud=base.ALICE)
        return {"hold": self.job["hold"], "flavor": flavor.name}

    def assertJobIs(self, state, servers=()):
        queue = client.Client(self.admin)
        base.wait_for(lambda: queue.job(self.job["id"]).state == state, f"the job to be {state}")
        self.assertCountEqual(servers, queue.job(self.job["id"]).servers)
        self.assertEqual(bool(servers), len({CLIQUES[self.guest(each).host] for each in servers}))
        for server in servers:
            self.assertOnOneGroup(server, count=4)

    def assertJobOfTwo(self, servers):
        self.assertEqual(["fitting"] * 2, [CLIQUES[self.guest(each).host] for each in servers])
        for server in servers:
            self.assertOnOneGroup(server, count=4)
            self.assertEqual([layout.NETWORK], list(self.wait(server).addresses))

    def create(self, name, **parameters):
        stack = self.heat.create_stack(
            name=name,
            template=TEMPLATE.read_text(),
            parameters={"image": self.image, "flavor": FLAVOR, **parameters},
        )

        def settled():
            now = self.heat.get_stack(stack.id)
            return now.status in ("CREATE_COMPLETE", "CREATE_FAILED") and now

        return base.wait_for(settled, f"stack {name}")

    @unittest.skipUnless(heat.installed(), "Heat is not installed: it is in the `heat` extra")
    def test_heat(self):
        heat.start(self.sandbox)
        alice = self.sandbox.connect(base.ALICE)
        self.addCleanup(alice.close)
        self.heat = alice.orchestration

        stack = self.create("train", count=2, network=layout.NETWORK)
        self.assertEqual("CREATE_COMPLETE", stack.status, stack.status_reason)
        self.assertJobOfTwo(stack.outputs[0]["output_value"])

        refused = self.create("too-big", count=4)
        self.assertEqual("CREATE_FAILED", refused.status)
        self.assertIn("NVLink", refused.status_reason)

        for each in (stack, refused):
            self.heat.delete_stack(each.id)
        base.wait_for(lambda: not list(self.heat.stacks()), "the stacks to go")
        self.assertEqual([], self.sandbox.guests())

        stack = self.create("queued", count=2, **self.granted())
        self.assertEqual("CREATE_COMPLETE", stack.status, stack.status_reason)
        self.assertJobIs("running", stack.outputs[0]["output_value"])
        self.heat.delete_stack(stack.id)
        self.assertJobIs("ended")

    @unittest.skipUnless(TERRAFORM, "NVLINK_TERRAFORM is not set")
    def test_terraform(self):
        folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        shutil.copy(base.ROOT / "etc" / "terraform" / "main.tf", folder)
        # conda-forge files the provider under its former name.
        (provider,) = pathlib.Path(TERRAFORM).glob("plugins/registry.terraform.io/*/openstack")
        mirror = folder / "plugins" / "registry.terraform.io" / "terraform-provider-openstack"
        shutil.copytree(provider, mirror / "openstack")
        environment = base.environment(
            OS_CLIENT_CONFIG_FILE=str(self.sandbox.layout.clouds_yaml),
            OS_CLOUD=base.ALICE,
            CHECKPOINT_DISABLE="1",
        )

        def terraform(*words):
            command = [f"{TERRAFORM}/bin/terraform", *words]
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
            self.assertEqual(0, done.returncode, (done.stdout + done.stderr).decode())
            return done.stdout

        values = {"image": layout.IMAGE, "flavor": FLAVOR, "servers": 2, "network": layout.NETWORK}
        (folder / "terraform.tfvars.json").write_text(json.dumps(values))
        terraform("init", "-plugin-dir=plugins")
        terraform("apply", "-auto-approve")
        self.assertJobOfTwo(json.loads(terraform("output", "-json", "servers")))
        terraform("destroy", "-auto-approve")
        self.assertEqual([], self.sandbox.guests())

        (folder / "terraform.tfvars.json").write_text(json.dumps({**values, **self.granted()}))
        terraform("apply", "-auto-approve")
        self.assertJobIs("running", json.loads(terraform("output", "-json", "servers")))
        terraform("destroy", "-auto-approve")
        self.assertJobIs("ended")
