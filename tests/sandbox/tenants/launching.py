"""``launch`` and ``flavor find``. Run by test_tenants.py."""

import base64
import os
import pathlib
import signal
from unittest import mock

import fixtures
import tenacity
import yaml

from nvlink_sched.cloud import middleware, writes
from nvlink_sched.operations import launch
from nvlink_sched.sandbox import options
from nvlink_sched.sandbox.cloud import Sandbox
from nvlink_sched.topology import examples
from tests.sandbox import base


class Launching:
    def test_a_job_lands_in_one_clique_or_not_at_all(self):
        refusal = self.launch("--gpus 4 --count 3 --same-clique", exits=1)
        self.assertIn("Only 2 of 3 servers fit", refusal.err)
        job = self.launch("--gpus 2 --count 4 --same-clique")
        self.assertEqual(["tray-1", "tray-1", "tray-2", "tray-2"], self.hosts(job))
        for row in job.rows:
            self.assertOnOneGroup(row["id"], 2)

    def test_a_job_in_segments(self):
        self.assertIn(
            "of a segment", self.launch("--gpus 4 --count 6 --segment-size 3", exits=1).err
        )
        # The first segment starts, the second fits in no one clique, and neither stays.
        self.launch("--gpus 2 --count 6 --segment-size 3", exits=1)
        self.assertEqual([], self.all_servers())
        grouped = self.launch("--gpus 4 --segment-size 1 --server-group g", exits=2)
        self.assertIn("cannot be split", grouped.err)

        rows = self.launch("--gpus 4 --count 3 --segment-size 2").rows
        self.assertEqual(
            [("job-1-1", 1, "big"), ("job-1-2", 1, "big"), ("job-2-1", 2, "small")],
            [(row["name"], row["segment"], self.clique_of(row["id"])) for row in rows],
        )
        self.assertEqual([], self.cli("audit").rows)

    def clique_of(self, server):
        host = self.guest(server).host
        return self.options.topology.kind_of(host).cliques[host]

    def test_the_first_model_that_fits_and_never_fewer_gpus(self):
        need = "--gpus 3 --count 2 --model gb200,h100 --min-gpu-memory 80G"
        first = self.launch(need)
        found = self.cli(f"flavor find {need}", base.ALICE).rows
        expected = [("gpu.h100.x4", 4, True), ("gpu.gb200.x4", 1, False)]
        self.assertEqual(expected, [(f["name"], f["available"], f["fits"]) for f in found])
        # Without the forecast, Nova refuses the first model, and its dead servers are deleted.
        with mock.patch.object(middleware, "availability", return_value=None):
            second = self.launch(need)
        self.assertEqual(["gb200", "h100"], [job.rows[0]["model"] for job in (first, second)])
        self.assertEqual(sorted(r["id"] for r in first.rows + second.rows), self.all_servers())
        self.assertOnOneGroup(second.rows[0]["id"], 4)
        self.assertIn("No flavor", self.launch("--gpus 1 --vendor amd", exits=1).err)

    def test_the_usual_server_options(self):
        compute = self.connections[base.ALICE].compute
        key = "ssh-ed25519 " + base64.b64encode(b"\0\0\0\vssh-ed25519\0\0\0 " + bytes(32)).decode()
        self.addCleanup(compute.delete_keypair, compute.create_keypair(name="me", public_key=key))
        group = compute.create_server_group(name="apart", policy="anti-affinity")
        self.addCleanup(compute.delete_server_group, group)
        script = pathlib.Path(self.useFixture(fixtures.TempDir()).path, "init")
        script.write_bytes(b"\x1f\x8b\xff")

        flags = f"--key-name me --server-group apart --user-data {script} --property run=7"
        job = self.launch(f"--gpus 1 --count 2 --model h100 --availability-zone nova {flags}")
        self.assertEqual(["hgx-1", "hgx-2"], self.hosts(job))
        server = self.admin.compute.get_server(job.rows[0]["id"])
        found = (server.key_name, server.metadata, base64.b64decode(server.user_data))
        self.assertEqual(("me", {"run": "7"}, b"\x1f\x8b\xff"), found)
        self.assertIn("no keypair you", self.launch("--gpus 1 --key-name you", exits=2).err)

    def test_waiting_for_capacity(self):
        blocker = self.boot("gpu.gb200.x4.clique", base.ADMIN, host="tray-1")
        need = "--gpus 4 --count 2 --same-clique --wait-for-capacity"
        pauses = []

        def sleep(seconds):
            pauses.append(seconds)
            if len(pauses) == 3:
                self.delete(blocker)

        # Time passes only in the pauses, so a slow round cannot use up the patience.
        clock = mock.Mock(sleep=sleep, monotonic=lambda: sum(pauses))
        self.useFixture(fixtures.MockPatchObject(tenacity.nap, "time", clock))
        self.useFixture(fixtures.MockPatchObject(launch, "time", clock))

        said = self.launch(f"{need} 2s", exits=1).err
        self.assertIn("Trying again in 2 s; 2 s are left.", said)
        self.assertEqual([2], pauses)

        self.assertEqual(["tray-1", "tray-2"], self.hosts(self.launch(f"{need} 1h")))
        self.assertLess(pauses[1], pauses[2])

    def test_nobody_waits_for_more_than_the_cloud_has(self):
        for need, words in (
            ("--gpus 8 --count 3", "empty cloud would hold only 2 of 3"),
            ("--gpus 4 --count 3 --same-clique", "empty clique would hold only 2 of 3"),
            ("--gpus 1 --model a100", "No GPU model is called a100. The models are: gb200, h100."),
        ):
            self.assertIn(words, self.launch(f"{need} --wait-for-capacity 1h", exits=1).err)

    def test_a_member_has_their_refused_server_explained(self):
        together = self.connections[base.ALICE].compute.create_server_group(
            name="together", policy="affinity"
        )
        self.addCleanup(self.admin.compute.delete_server_group, together)
        hints = {"scheduler_hints": {"group": together.id}}
        self.boot("gpu.h100.x8", base.ALICE, **hints)
        self.boot("gpu.h100.x8", base.ALICE, status="ERROR", name="refused", **hints)
        self.boot("gpu.h100.x1", base.BOB, name="of-bob")

        told = self.cli("explain refused", base.ALICE, exits=1)
        checks = [(row["check"], row["ok"]) for row in told.rows]
        self.assertEqual([("server", False), ("room", False), ("quota", True)], checks)
        self.assertIn("No valid host", told.rows[0]["reason"])
        self.assertNotRegex(told.out + told.err, "hgx-|tray-|of-bob|beta")
        self.assertIn("fit now: 1.", self.cli("explain gpu.h100.x4 -f table", base.ALICE).out)
        self.assertIn("There is no", self.cli("explain of-bob", base.ALICE, exits=2).err)

    def test_sigterm_during_the_create_call_leaves_nothing(self):
        send = writes.send

        def interrupted(cloud, service, method, path, body=None):
            if path == "/servers":
                os.kill(os.getpid(), signal.SIGTERM)
            return send(cloud, service, method, path, body)

        with mock.patch.object(writes, "send", interrupted):
            result = self.launch("--gpus 8 --count 2", exits=130)
        self.assertRegex(result.err, "^Starting 2 x gpu.h100.x8, with the tag nvlink-job-")
        self.assertIn("Deleting the servers of this attempt: 2.", result.err)
        self.assertEqual([], self.all_servers())
        self.assertEqual([], self.sandbox.guests())

    def test_two_clouds(self):
        scratch = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        west = Sandbox(scratch / "west")
        self.addCleanup(west.down)
        west.up(options.Options(examples.hgx(1), middleware=False, fabric_hook=False))
        clouds = yaml.safe_load(self.clouds_yaml.read_text())["clouds"]
        others = yaml.safe_load(west.layout.clouds_yaml.read_text())["clouds"]
        clouds.update(east=clouds[base.ALICE], west=others[base.ALICE])
        clouds["west-admin"] = others[base.ADMIN]
        self.clouds_yaml = scratch / "clouds.yaml"
        self.clouds_yaml.write_text(yaml.safe_dump({"clouds": clouds}))
        self.addCleanup(setattr, self, "clouds_yaml", self.sandbox.layout.clouds_yaml)
        self.cli("flavor publish --gpus 8 --apply", "west-admin")

        rows = self.cli(f"capacity --cloud {base.ADMIN},west-admin").rows
        room = {row["cloud"]: row["launchable"] for row in rows if row["flavor"] == "gpu.h100.x8"}
        self.assertEqual({base.ADMIN: 2, "west-admin": 1}, room)
        rows = self.cli("flavor find --gpus 8 --cloud west,east:RegionOne").rows
        expected = [("west", None), ("east:RegionOne", True)]
        self.assertEqual(expected, [(row["cloud"], row["fits"]) for row in rows])

        # West has room for one of the two, and a job is never spread over clouds.
        job = self.launch("--gpus 8 --count 2 --cloud west,east")
        self.assertEqual(["east", "east"], [row["cloud"] for row in job.rows])
        self.assertEqual([], list(west.connect().compute.servers(all_projects=True)))
        job = self.launch("--gpus 8 --cloud east,west")
        self.assertEqual(
            [(job.rows[0]["id"], 8)], [(g.id, len(g.addresses)) for g in west.guests()]
        )

        west.stop("nova-api")
        job = self.launch("--gpus 1 --cloud west,east")
        self.assertIn("Left out west: Cannot reach", job.err)
        self.assertEqual("gpu.gb200.x1", job.rows[0]["flavor"])
