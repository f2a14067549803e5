"""From `sandbox up` to a server on an NVLink group, with the real programs."""

import json
import re

from nvlink_sched.sandbox import layout
from tests.sandbox import base


class TestFirstServer(base.SandboxTestCase):
    def test_nova_runs_on_exactly_the_rendered_text(self):
        paths = self.sandbox.layout
        for host in (None, "hgx-1", "hgx-2"):
            role = ("--host", host) if host else ()
            rendered = self.nvlink("config", "render", paths.topology, *role).stdout
            rendered = re.sub("(?m)^#.*\n", "", rendered)
            plumbing, found, rest = paths.nova_conf(host).read_text().partition(rendered)
            self.assertTrue(found and "alias" in rendered, rendered)
            self.assertEqual("", rest.strip())
            for section in ("[pci]", "[filter_scheduler]", "[nvlink]"):
                self.assertNotIn(section, plumbing)

    def test_openstack_server_create_lands_on_a_group(self):
        self.addCleanup(self.delete)
        self.nvlink("flavor", "publish", "--apply")
        for count in (2, 4):
            created = self.openstack(
                *("server", "create", "--flavor", f"gpu.h100.x{count}", "--image", layout.IMAGE),
                *("-f", "json", f"x{count}"),
                cloud=base.ALICE,
            )
            self.assertOnOneGroup(self.wait(json.loads(created.stdout)["id"]), count)
        listed = self.openstack("server", "list", "-f", "value", "-c", "Name", cloud=base.ALICE)
        self.assertEqual(["x2", "x4"], sorted(listed.stdout.split()))
