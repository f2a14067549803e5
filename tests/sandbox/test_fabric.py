"""Servers of real Nova activate and free their partitions."""

from nvlink_sched.sandbox import cloud, fmpm, fmpm_host
from nvlink_sched.sandbox.options import Options
from nvlink_sched.topology.examples import hgx
from tests.sandbox import base

HOST = "hgx-1"


class TestFabric(base.SandboxTestCase):
    options = Options(hgx(hosts=1), middleware=False)

    def setUp(self):
        super().setUp()
        self.home = fmpm_host.folder(self.sandbox.layout.root, HOST)
        self.fm = fmpm.Simulator(self.home / "fmpm.json")
        self.addCleanup(self.delete)
        self.addCleanup(self.set_fm, mode="up", faults={})

    def set_fm(self, **fields):
        with self.fm.edit() as state:
            vars(state).update(fields)

    def assertActiveFor(self, *servers):
        """Exactly the partitions are active whose GPUs are in these guests' XML."""
        module = {gpu.address: gpu.module_id for gpu in self.options.topology.kinds[0].gpus}
        wanted = [sorted(map(module.get, self.guest(server).addresses)) for server in servers]
        state = self.fm.read()
        self.assertEqual(sorted(wanted), sorted(state.partitions[n] for n in state.active))

    def test_partitions_follow_their_servers(self):
        compute = self.admin.compute
        one, two, four = (self.boot(self.create_flavor(f"x{n}", f"h100:{n}")) for n in (1, 2, 4))
        self.assertActiveFor(one, two, four)

        self.sandbox.restart(cloud.compute(HOST))
        compute.reboot_server(two, "HARD")
        self.wait(two)
        rows = self.nvlink_json("fabric", "status", "--hook", self.home / "hook")
        found = {row["Server"]: row["Status"] for row in rows}
        self.assertEqual({one.id: "ok", two.id: "ok", four.id: "ok"}, found)

        compute.stop_server(four)
        self.wait(four, "SHUTOFF")
        self.assertActiveFor(one, two)
        self.set_fm(mode="restarted", active=[])
        compute.start_server(four)
        self.wait(four)
        self.assertActiveFor(one, two, four)

        self.delete(two)
        self.assertActiveFor(one, four)
        self.delete(one, four)
        self.assertActiveFor()

    def test_failed_activation_stops_the_server_and_is_logged(self):
        self.set_fm(faults={"-a": "error-after"})
        server = self.boot(self.create_flavor("all", "h100:8"), status="ERROR")
        self.assertEqual([], self.sandbox.guests())
        self.assertActiveFor()
        log = self.sandbox.layout.log(cloud.compute(HOST)).read_text()
        reason = "Fabric Manager did not activate partition 0: an NVLink failed"
        self.assertTrue(any(server.id in line and reason in line for line in log.splitlines()), log)
