"""The views and the maintenance commands, judged by what Nova then does."""

import concurrent.futures
import dataclasses
import io
import signal
import subprocess
import threading
import urllib.request
import uuid
from unittest import mock

from openstack import exceptions as sdk

from nvlink_sched.cli import main
from nvlink_sched.cli.common import move_commands
from nvlink_sched.cloud import cordons, read_placement, reader, writes
from nvlink_sched.model import specs
from nvlink_sched.model.topology import Topology
from nvlink_sched.operations.maintenance import mover
from nvlink_sched.reports import audit
from nvlink_sched.sandbox import guests, options
from tests import machines
from tests.sandbox import base
from tests.sandbox.tenants import accounting

GPU_2 = "0000:3a:00.0"


class FleetTestCase(base.SandboxTestCase):
    def setUp(self):
        super().setUp()
        if not list(self.admin.compute.flavors()):
            self.publish()
        self.addCleanup(self.delete)

    def publish(self):
        self.nvlink("flavor", "publish", "--apply")

    def launchable(self, flavor, *words):
        return self.nvlink_json("capacity", "--flavor", flavor, *words)[0]["launchable"]

    def launch_until_refused(self, flavor):
        landed = []
        while (server := self.wait_for_any(self.boot(flavor, status=None))).status == "ACTIVE":
            landed.append(server)
        self.assertIn("No ", server.fault["message"])
        return landed

    def wait_for_any(self, server):
        def settled():
            now = self.admin.compute.get_server(server.id)
            return now.status != "BUILD" and now

        return base.wait_for(settled, "the build to end")

    def placement(self, method, path, body=None):
        return writes.send(self.admin, "placement", method, path, body)

    def spawn(self, *words):
        """A command that runs beside the test."""
        clouds = str(self.sandbox.layout.clouds_yaml)
        env = base.environment(OS_CLIENT_CONFIG_FILE=clouds, OS_CLOUD=base.ADMIN)
        command = [base.program("nvlink-sched"), *words]
        process = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def with_mover(self, carry_out, line, exits):
        """Run a command in this process, with something else happening around each move."""
        out, err = io.StringIO(), io.StringIO()
        connect = mock.patch.object(move_commands.MovingCommand, "connect", return_value=self.admin)
        with connect, mock.patch.object(mover.Mover, "carry_out", carry_out):
            status = main.Shell(stdout=out, stderr=err).run(line.split())
        self.assertEqual(exits, status, err.getvalue())
        return out.getvalue(), err.getvalue()

    def enable(self, host, enabled=True):
        (service,) = self.admin.compute.services(host=host, binary="nova-compute")
        body = {"status": "enabled" if enabled else "disabled"}
        writes.send(self.admin, "compute", "PUT", f"/os-services/{service.id}", body)


class TestFleet(FleetTestCase):
    # Without the middleware, so that a refusal is the scheduler's own. Pages of two.
    options = options.Options(
        middleware=False,
        fabric_hook=False,
        cpu_hosts=1,
        controller_conf="[api]\nmax_limit = 2",
        compute_conf="[DEFAULT]\ncpu_allocation_ratio = 1.0",
    )

    def test_capacity_is_what_launches(self):
        self.create_flavor("fat-pair", "h100:2", vcpus=24)
        self.boot("gpu.h100.x1", host="hgx-1")
        self.boot("gpu.h100.x4", host="hgx-2")
        for flavor, expected in (("gpu.h100.x2", 5), ("fat-pair", 3)):
            self.assertEqual(expected, self.launchable(flavor))
            chosen = self.nvlink_json("explain", flavor)[0]
            landed = self.launch_until_refused(flavor)
            self.assertEqual(expected, len(landed))
            first = self.guest(landed[0])
            self.assertEqual((chosen["host"], chosen["gpus"]), (first.host, list(first.addresses)))
            self.delete(*landed)

    def take_what_is_spare(self, host):
        """The RAM and the disk that published flavors leave."""
        spare = {name: each.free for name, each in host.inventories.items() if each.free}
        body = {"allocations": {host.id: {"resources": spare}}, "project_id": "p", "user_id": "u"}
        self.admin.placement.put(
            f"/allocations/{host.id}", json=body, microversion="1.12", raise_exc=True
        )
        self.addCleanup(self.admin.placement.delete, f"/allocations/{host.id}")

    def test_a_host_with_nothing_left_is_read_whole(self):
        empty = reader.read(self.admin).gpu_hosts
        servers = [self.boot("gpu.h100.x8") for _ in range(2)]
        for server in servers:
            self.assertOnOneGroup(server, 8)
        for host in reader.read(self.admin).gpu_hosts:
            self.take_what_is_spare(host)
        for before, after in zip(empty, reader.read(self.admin).gpu_hosts):
            self.assertEqual([0, 0, 0], [each.free for each in after.inventories.values()])
            self.assertEqual(before.traits, after.traits)
            self.assertEqual([g.traits for g in before.gpus], [g.traits for g in after.gpus])
            self.assertEqual(1, len({gpu.consumer for gpu in after.gpus} & {s.id for s in servers}))
        self.assertEqual(
            servers[0].name, self.nvlink_json("explain", "gpu.h100.x1", exits=1)[0]["to_free"][0]
        )

    def test_audit(self):
        server = self.boot("gpu.h100.x2", host="hgx-1")
        domains = (
            "--host",
            "hgx-1",
            "--domains",
            guests.folder(self.sandbox.layout, "hgx-1", False),
        )
        self.assertIn("Compared 1 guests", self.nvlink("audit", *domains).stderr)

        # Placement's record now differs from the guest, and names GPUs of two pairs.
        host = reader.read(self.admin).gpu_hosts[0]
        held = [gpu for gpu in host.gpus if gpu.consumer]
        free = [gpu for gpu in host.gpus if not gpu.consumer]
        body = self.placement("GET", f"/allocations/{server.id}")
        body["allocations"][free[0].id] = body["allocations"].pop(held[1].id)
        self.placement("PUT", f"/allocations/{server.id}", body)
        leak = str(uuid.uuid4())
        allocations = {free[-1].id: {"resources": {"CUSTOM_GPU_H100": 1}}}
        body.update(allocations=allocations, consumer_generation=None)
        self.placement("PUT", f"/allocations/{leak}", body)
        self.addCleanup(self.placement, "DELETE", f"/allocations/{leak}")

        file = self.sandbox.layout.root.parent / "fleet.json"
        self.nvlink("snapshot", "save", file)
        self.assertEqual(0o600, file.stat().st_mode & 0o777)
        rows = self.nvlink_json("audit", "--snapshot", file, *domains, exits=1)
        self.assertEqual(
            [("split", server.id), ("leak", leak), ("astray", server.id)],
            [(row["kind"], row["consumer"]) for row in rows],
        )

    def test_reads_during_moves_raise_no_alarm(self):
        over = threading.Event()

        def watch():
            cloud, found = self.sandbox.connect(), []
            while not over.wait(0.3):
                found.append(audit.findings(reader.read(cloud)))
            return found

        with concurrent.futures.ThreadPoolExecutor() as pool:
            watching = pool.submit(watch)
            try:
                server = self.boot("gpu.h100.x2")
                for end in (
                    self.admin.compute.revert_server_resize,
                    self.admin.compute.confirm_server_resize,
                ):
                    self.admin.compute.migrate_server(server)
                    self.wait(server, "VERIFY_RESIZE")
                    end(server)
                    self.wait(server)
                self.delete(server)
            finally:
                over.set()
        self.assertEqual({0}, set(map(len, watching.result())), watching.result())

    def test_a_whole_move_between_two_calls_raises_no_alarm(self):
        server = self.boot("gpu.h100.x2")
        real, pending = read_placement.consumers, [server]

        def late(*args):
            while pending:
                self.admin.compute.migrate_server(pending.pop())
                self.admin.compute.confirm_server_resize(self.wait(server, "VERIFY_RESIZE"))
                self.wait(server)
            return real(*args)

        with mock.patch.object(read_placement, "consumers", late):
            snapshot = reader.read(self.admin)
        self.assertIn(server.id, snapshot.changing)
        self.assertEqual([], audit.findings(snapshot))

    def test_cordon_lasts(self):
        self.enable("hgx-2", False)
        self.addCleanup(self.enable, "hgx-2")
        self.nvlink("gpu", "cordon", "hgx-1", GPU_2)
        self.assertEqual(4, self.launchable("gpu.h100.x2"))
        self.nvlink("gpu", "cordon", "hgx-1", GPU_2, "--apply")
        self.sandbox.set_gpu_present("hgx-1", GPU_2, False)
        said = self.nvlink("host", "show", "hgx-1").stderr
        self.assertIn(f"GPU 2 at {GPU_2} (h100) has vanished", said)
        self.sandbox.set_gpu_present("hgx-1", GPU_2, True)

        self.assertEqual(3, self.launchable("gpu.h100.x2"))
        pairs = self.launch_until_refused("gpu.h100.x2")
        self.assertEqual([[1, 3], [4, 6], [5, 7]], sorted(map(self.gpus, pairs)))
        self.nvlink("gpu", "uncordon", "hgx-1", 2, "--apply")
        self.assertEqual([0, 2], self.gpus(self.boot("gpu.h100.x2")))
        # Its cached traits still have the cordon, and a later test disables it.
        self.sandbox.restart("nova-compute@hgx-1")

    def test_drain_goes_on_after_an_interruption(self):
        self.addCleanup(self.enable, "hgx-1")
        self.create_flavor("small")
        quad, pair, locked, web = (
            self.boot(flavor, host="hgx-1", name=flavor)
            for flavor in ("gpu.h100.x4", "gpu.h100.x2", "gpu.h100.x1", "small")
        )
        self.admin.compute.lock_server(locked)
        drain = self.spawn("host", "drain", "hgx-1", "--apply")
        self.assertIn("  moving\n", drain.stderr)
        drain.send_signal(signal.SIGKILL)
        self.wait(quad, "VERIFY_RESIZE")

        plan = self.nvlink_json("host", "drain", "hgx-1", exits=1)
        self.assertEqual(["begun", "planned", "planned", "stays"], [row["status"] for row in plan])
        rows = self.nvlink_json("host", "drain", "hgx-1", "--apply", exits=1)
        self.assertEqual(["moved", "moved", "moved", "stays"], [row["status"] for row in rows])
        for server, row in zip((quad, pair), rows):
            self.assertOnOneGroup(self.wait(server))
            self.assertEqual(("hgx-2", tuple(row["gpus"])), self.guest(server)[1:3])
        self.assertNotEqual("hgx-1", self.guest(web).host)

        self.admin.compute.unlock_server(locked)
        host, real = reader.read(self.admin).gpu_hosts[0], mover.Mover.carry_out
        self.addCleanup(cordons.write, self.admin, host.id, [GPU_2], False)

        def with_a_cordon(worker, move):
            cordons.write(self.admin, host.id, [GPU_2], True)
            return real(worker, move)

        _, said = self.with_mover(with_a_cordon, "host drain hgx-1 --apply", exits=0)
        self.assertIn("hgx-1 is empty", said)
        self.assertIn(f"{GPU_2} is now cordoned", said)

    def test_defrag(self):
        for flavor, host in (("x2", "hgx-1"), ("x1", "hgx-1"), ("x4", "hgx-2")):
            last = self.boot(f"gpu.h100.{flavor}", host=host, name=flavor)
        self.boot("gpu.h100.x8", status="ERROR")
        (row,) = self.nvlink_json("defrag", "--for", "gpu.h100.x8", "--apply")
        self.assertEqual(("x4", "moved"), (row["server"], row["status"]))
        self.assertOnOneGroup(last, 4)
        self.assertEqual("hgx-2", self.guest(self.boot("gpu.h100.x8")).host)

    def test_defrag_moves_a_server_without_gpus_and_a_stopped_one(self):
        self.boot("gpu.h100.x1", host="hgx-1", name="runs")
        stopped = self.boot("gpu.h100.x2", host="hgx-2")
        web = self.boot(self.create_flavor("web"), host="hgx-2")
        for server in (stopped, web):
            self.admin.compute.stop_server(server)
            self.wait(server, "SHUTOFF")
        rows = self.nvlink_json("defrag", "--for", "gpu.h100.x8", "--apply")
        moved = {(row["server_id"], row["destination"], row["state"]) for row in rows}
        self.assertEqual({(stopped.id, "hgx-1", "SHUTOFF"), (web.id, "cpu-1", "SHUTOFF")}, moved)
        self.assertEqual("hgx-2", self.guest(self.boot("gpu.h100.x8")).host)

    def test_defrag_stops_at_a_surprise(self):
        for host in ("hgx-1", "hgx-1", "hgx-2", "hgx-2"):
            self.boot("gpu.h100.x1", host=host)
        # Nova's scheduler refuses what the plan, read a moment before, had room for.
        real = mover.Mover.carry_out

        def too_late(worker, move):
            self.enable(move.destination.name, False)
            self.addCleanup(self.enable, move.destination.name)
            return real(worker, move)

        line = "defrag --for gpu.h100.x8 --apply -f value -c status"
        out, said = self.with_mover(too_late, line, exits=1)
        self.assertEqual(["failed", "planned"], out.split())
        self.assertIn("did not move", said)

    def test_served_metrics_outlast_placement(self):
        exporter = self.spawn("metrics", "--serve", "0", "--interval", "1")
        address, _, port = exporter.stderr.readline().rstrip(".\n").split()[-3:]
        self.assertEqual("127.0.0.1", address)
        self.sandbox.stop("placement")
        self.addCleanup(self.sandbox.start, "placement")
        self.assertIn("Kept the last good read", exporter.stderr.readline())
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}:{port}/metrics") as response:
            text = response.read().decode()
        self.assertIn('nvlink_sched_gpus{model="h100",state="free",zone="nova"} 16.0', text)
        self.assertNotIn("read_failures_total 0", text)

    def test_a_member_gets_one_line(self):
        done = self.openstack("nvlink", "capacity", cloud=base.ALICE, exits=2)
        self.assertIn("administrator", done.stderr.splitlines()[-1])
        self.assertEqual("", done.stdout)


class TestCliquesAndLimits(FleetTestCase):
    options = options.Options(
        Topology(
            (
                dataclasses.replace(
                    machines.TRAY,
                    hosts=("a1", "a2", "b1", "alone"),
                    cliques={"a1": "a", "a2": "a", "b1": "b"},
                ),
            )
        ),
        middleware=False,
        plain_hosts=("a2",),
        controller_conf=accounting.UNIFIED_LIMITS,
    )

    def publish(self):
        self.create_flavor("tray", "gb200:4", {specs.CLIQUE: "same"})
        self.create_flavor("pair", "gb200:2", {specs.CLIQUE: "same"})

    def test_cliques_as_the_scheduler_chooses_them(self):
        (row,) = self.nvlink_json("capacity", "--flavor", "tray")
        self.assertEqual((3, 2), (row["launchable"], row["in_one_clique"]))
        chosen = self.nvlink_json("explain", "tray")[0]["host"]
        landed = self.launch_until_refused("tray")
        self.assertEqual(("b1", "b1", 3), (chosen, self.guest(landed[0]).host, len(landed)))

    def test_a_move_stays_in_its_clique_and_leaves_plain_nova_no_choice(self):
        self.addCleanup(self.enable, "a1")
        server = self.boot("pair", host="a1")
        (row,) = self.nvlink_json("host", "drain", "a1", exits=1)
        self.assertIn("plain nova-compute", row["note"])
        other = self.boot("pair", host="a2")
        (row,) = self.nvlink_json("host", "drain", "a1", "--apply")
        self.assertEqual(("a2", tuple(row["gpus"])), self.guest(server)[1:3])
        self.assertEqual([0, 1, 2, 3], sorted(self.gpus(server) + self.gpus(other)))
        # Plain nova-compute would hold the moved server's GPUs until its next periodic update.
        self.delete()
        self.sandbox.restart("nova-compute@a2")

    def test_project_limit(self):
        self.nvlink("quota", "set", "--project", "alpha", "gb200=5", "--apply")
        self.boot("pair", base.ALICE)
        self.assertEqual(1, self.launchable("pair", "--project", "alpha"))
        self.boot("pair", base.ALICE)
        self.assertIn(
            "GPU limit", self.nvlink("explain", "pair", "--project", "alpha", exits=1).stderr
        )
        self.assertRaises(sdk.ForbiddenException, self.boot, "pair", base.ALICE)
        self.assertEqual(4, self.launchable("pair", "--project", "beta"))
