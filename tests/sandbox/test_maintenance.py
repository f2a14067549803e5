import dataclasses
import subprocess

from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import options
from tests import runbook
from tests.sandbox import base, test_verify
from tests.sandbox.maintaining import dead_hosts, neighbours, steps, windows
from tests.sandbox.tenants import steps as tenants


class TestWindows(windows.Windows, steps.Steps, runbook.RunbookTestCase):
    pass


class TestDeadHosts(
    dead_hosts.DeadHosts, neighbours.Neighbours, steps.Steps, runbook.RunbookTestCase
):
    pass


class TestDeadRack(tenants.Steps, base.SandboxTestCase):
    (TRAY,) = base.topology("nvl72").kinds
    CLIQUES = (("a1", "a"), ("a2", "a"), ("b1", "b"), ("c1", "c"), ("c2", "c"))
    options = options.Options(
        Topology((dataclasses.replace(TRAY, hosts=tuple(dict(CLIQUES)), cliques=dict(CLIQUES)),)),
        fabric_hook=False,
    )

    def test_a_job_leaves_its_dead_rack_whole(self):
        job = self.launch("--flavor gpu.gb200.x4.clique --count 2")
        dead = self.hosts(job)
        for host in dead:
            self.sandbox.stop(f"nova-compute@{host}")
            (service,) = self.admin.compute.services(host=host, binary="nova-compute")
            self.admin.compute.update_service_forced_down(service, forced=True)
        for host in dead:
            self.assertEqual("moved", self.cli(f"host evacuate {host} --apply").rows[0]["status"])
        self.assertEqual(sorted({"a1", "a2", "c1", "c2"} - set(dead)), self.hosts(job))
        for row in job.rows:
            self.assertOnOneGroup(row["id"], 4)


class TestWithoutAQueue(
    steps.WindowSteps, test_verify.ReplayedGuests, tenants.Steps, base.SandboxTestCase
):
    options = options.Options(Topology((test_verify.BOARD,)))

    def test_a_host_returns_only_once_it_has_passed(self):
        said = self.window("bios --host board-1 --for 1h --verify-image sandbox").err
        self.assertIn("maintenance run", said)
        env = base.environment(OS_CLIENT_CONFIG_FILE=str(self.clouds_yaml), OS_CLOUD=base.ADMIN)
        command = [base.program("nvlink-sched"), "maintenance", "run", "--interval", "1"]
        runner = subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL)
        self.addCleanup(runner.wait)
        self.addCleanup(runner.kill)
        self.reach(board_1="ready")

        stop = self.play_guests(unlinked=2)
        self.cli("maintenance done bios --apply")
        base.wait_for(self.sandbox.guests, "a server of verify")
        self.launch("--gpus 1", exits=1)
        self.reach(board_1="failed")
        self.assertIn(
            "did not pass with gpu.a100.x2", self.cli("maintenance list").rows[0]["failure"]
        )
        base.wait_for(
            lambda: self.states() == {"board-1": "maintenance"}, "the host to be disabled"
        )

        stop()
        self.play_guests()
        self.cli("maintenance done bios --host board-1 --apply")
        self.assertEqual(0, runner.wait(base.TIMEOUT_S))
        self.assertEqual(([], []), (self.all_servers(), self.cli("hold list").rows))
        self.assertOnOneGroup(self.boot("gpu.a100.x2", base.ALICE), 2)
