"""The example template, through real Heat."""

import unittest

from nvlink_sched.sandbox import heat
from nvlink_sched.sandbox.options import Options, hgx
from tests.sandbox import base

TEMPLATE = base.ROOT / "etc" / "heat" / "gpu-servers.yaml"


@unittest.skipUnless(heat.installed(), "Heat is not installed: it is in the `heat` extra")
class TestHeat(base.SandboxTestCase):
    options = Options(hgx(hosts=1))

    def create(self, name, **parameters):
        stack = self.heat.create_stack(
            name=name,
            template=TEMPLATE.read_text(),
            parameters={"image": self.image, **parameters},
        )

        def settled():
            now = self.heat.get_stack(stack.id)
            return now.status in ("CREATE_COMPLETE", "CREATE_FAILED") and now

        return base.wait_for(settled, f"stack {name}")

    def test_story(self):
        self.nvlink("flavor", "publish", "--apply")
        heat.start(self.sandbox)
        alice = self.sandbox.connect(base.ALICE)
        self.addCleanup(alice.close)
        self.heat = alice.orchestration

        stack = self.create("train", count=3)
        self.assertEqual("CREATE_COMPLETE", stack.status, stack.status_reason)
        servers = stack.outputs[0]["output_value"]
        self.assertEqual(3, len(servers))
        for server in servers:
            self.assertOnOneGroup(server, count=2)

        refused = self.create("too-big", flavor="gpu.h100.x4")
        self.assertEqual("CREATE_FAILED", refused.status)
        self.assertIn("NVLink", refused.status_reason)

        for each in (stack, refused):
            self.heat.delete_stack(each.id)
        base.wait_for(lambda: not list(self.heat.stacks()), "the stacks to go")
        self.assertEqual([], self.sandbox.guests())
