"""The runbook's upgrade, from the first release's own code, one service at a time."""

import shutil

from tests import runbook
from tests.production import releases

RELEASE = "fbd0a9e"


class TestUpgrade(runbook.RunbookTestCase):
    @classmethod
    def start_sandbox(cls, wanted):
        sandbox, cls.release = releases.start_sandbox(cls, RELEASE)
        return sandbox

    def upgrade(self, host, rendered):
        for name in self.put_in(host, rendered):
            releases.upgrade(self.sandbox, name)

    def assertLaunches(self, host):
        server = self.boot("gpu.h100.x2", host=host)
        self.assertOnOneGroup(server, 2)
        self.delete(server)

    def test_servers_run_on_and_launches_go_on(self):
        self.assertNotIn("flavor export", self.nvlink("--help", env=self.release).stdout)
        self.nvlink("flavor", "publish", "--apply", env=self.release)
        quad = self.boot("gpu.h100.x4", host="hgx-1")
        single = self.boot("gpu.h100.x1", host="hgx-2")
        self.nvlink("gpu", "cordon", "hgx-2", "0000:db:00.0", "--apply", env=self.release)
        before = self.sandbox.guests()
        shutil.copy(self.sandbox.layout.topology, self.folder / "topology.yaml")

        render, publish = self.entry("Upgrade nvlink-sched")
        render()
        for host in self.options.hosts:
            self.upgrade(host, f"rendered/hosts/{host}/nvlink.conf")
            self.assertLaunches(host)
        self.upgrade(None, "rendered/controller.conf")
        self.assertLaunches("hgx-1")
        publish()

        self.assertEqual(before, self.sandbox.guests())
        self.assertEqual("cordoned", self.nvlink_json("host", "show", "hgx-2")[7]["state"])
        new = self.boot("gpu.h100.x1")
        self.assertIn('<maxphysaddr mode="passthrough"', self.guest(new).xml)
        self.delete(new)
        self.assertOnOneGroup(self.move(single, "gpu.h100.x2"), 2)
        self.delete(single)
        self.type("nvlink-sched gpu uncordon hgx-2 7 --apply")
        self.assertOnOneGroup(self.move(quad), 4)
