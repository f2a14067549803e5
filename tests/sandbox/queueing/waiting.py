"""Who starts when, and what a waiting job is told."""

import json
from unittest import mock

import jsonschema
from openstack import exceptions as sdk

from nvlink_sched import exceptions
from nvlink_sched.cloud import reader
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.model import specs
from nvlink_sched.queue import client, schema
from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.sandbox import base
from tests.sandbox.queueing.steps import SHELVED


class Waiting:
    def test_a_submit_and_freed_gpus_do_not_wait_for_the_interval(self):
        """With an hour between cycles, only a wake-up can make this job a server."""
        self.configure("interval_seconds = 3600")
        (last,) = self.fill("hgx-1", 8)
        self.fill("hgx-2", 8)
        key = self.submit("train", "--gpus 8 --model h100")
        self.job(key, reason="gpus")
        self.delete(last)
        self.until(lambda: self.queue.job(key).servers, "the job's server")

    def test_a_read_of_only_the_changes_gives_the_same_fleet(self):
        stopped, deleted, _ = self.fill("hgx-1", 1, 1, 2)
        earlier = reader.refresh(self.admin, Snapshot())
        self.admin.compute.stop_server(stopped)
        self.admin.compute.wait_for_server(stopped, "SHUTOFF", interval=0.2)
        self.delete(deleted)
        self.fill("hgx-2", 4)
        whole = reader.refresh(self.admin, Snapshot())
        with mock.patch.object(reader, "CLOCKS_DIFFER_S", 0):
            quick = reader.refresh(self.admin, earlier, only_changes=True)
        self.assertEqual((3, whole.server_by_id), (len(quick.servers), quick.server_by_id))
        self.assertEqual(whole.hosts, quick.hosts)

    def test_a_freed_host_goes_to_the_job_that_waited_for_it(self):
        (last,) = self.fill("hgx-1", 1)
        others = self.fill("hgx-2", 4, 2, 1, 1)
        key = self.submit("train", "--gpus 8 --model h100")
        job = self.job(key, reason="gpus")
        self.assertEqual((1, None), (job.place, job.estimated_start))
        self.assertEqual(
            [("held", "waiting")] * 7 + [("used", "waiting")], sorted(self.held("hgx-1"))
        )
        self.assertEqual([], self.held("hgx-2"))
        (shown,) = self.cli("queue show").rows
        self.assertEqual(("alpha", ["hgx-1"]), (shown["project"], shown["kept_hosts"]))
        (hold,) = self.cli("hold list").rows
        self.assertEqual(
            ("hgx-1", 1, "the waiting job train of alpha"),
            (hold["host"], hold["in_use"], hold["reason"]),
        )
        metrics = self.nvlink("metrics").stdout
        self.assertIn('held_gpus{kind="waiting",model="h100",state="idle"} 7.0', metrics)
        self.assertRegex(metrics, r'waiting_jobs\{project="alpha",.*size="8"\} 1.0')

        # With the queue down, only the fence stands between the freed GPU and a launch.
        self.sandbox.stop(sandbox_cloud.QUEUE)
        self.delete(last)
        self.assertRaises(sdk.ConflictException, self.boot, "gpu.h100.x1", base.BOB)
        self.boot("gpu.h100.x1", base.BOB, "ERROR", scheduler_hints={specs.HOLD_HINT: key})
        self.sandbox.restart(sandbox_cloud.QUEUE)

        (server,) = map(self.server, self.job(key, state="running").servers)
        alice = self.connections[base.ALICE]
        self.assertEqual(
            ("train", alice.current_project_id, alice.current_user_id),
            (server.name, server.project_id, server.user_id),
        )
        self.assertOnOneGroup(server, 8)
        self.assertEqual([["create"]] * 4, list(map(self.actions, others)))

    def test_the_hold_moves_to_the_host_that_empties_first(self):
        self.fill("hgx-1", 1)
        unlikely = self.fill("hgx-2", 1, 1)
        key = self.submit("train", "--gpus 8 --model h100")
        self.job(key, reason="fragmentation")
        self.assertEqual(8, len(self.held("hgx-1")))
        self.delete(*unlikely)
        (server,) = self.job(key, state="running").servers
        self.assertEqual("hgx-2", self.guest(server).host)
        self.assertEqual("hgx-1", self.guest(self.boot("gpu.h100.x4", base.BOB)).host)

    def test_only_a_job_that_ends_in_time_backfills(self):
        self.fill("hgx-2", 8)
        running = self.run_job("running", "--gpus 4 --model h100 --time-limit 1h")
        first = self.submit("first", "--gpus 8 --model h100")
        estimate = self.job(first, reason="gpus").estimated_start
        # The user's earlier jobs can make the estimate sooner than the limit, but never later.
        self.assertLess((estimate - running.stops_at).total_seconds(), 17)

        long = self.submit("long", "--gpus 2 --model h100 --time-limit 2h", base.BOB)
        short = self.run_job("short", "--gpus 2 --model h100 --time-limit 10m", base.BOB)
        self.assertOnOneGroup(short.servers[0], 2)
        self.assertEqual(2, self.job(long, reason="turn").place)

        self.assertEqual(900, self.cli("job extend short --by 5m", base.BOB).rows["time_limit_s"])
        self.assertIn("promised", self.cli("job extend short --by 1h", base.BOB, exits=1).err)

    def test_a_job_starts_whole_and_in_one_clique(self):
        flavor = "--gpus 4 --same-clique"
        in_the_way = self.boot("gpu.gb200.x1", host="tray-1")
        key = self.submit("pair", f"{flavor} --count 2")
        self.assertEqual([], self.job(key, reason="fragmentation").servers)
        self.assertEqual([in_the_way.id], self.all_servers())
        self.delete(in_the_way)
        servers = self.job(key, state="running").servers
        self.assertEqual(["tray-1", "tray-2"], sorted(self.guest(s).host for s in servers))
        self.cli("job cancel pair --delete-servers --wait", base.ALICE)

        self.assertIn("3 servers in one clique", self.submit("big", f"{flavor} --count 3", exits=1))
        servers = self.run_job("parts", f"{flavor} --count 3 --segment-size 2").servers
        self.assertEqual(
            {("1", "tray-1"), ("1", "tray-2"), ("2", "tray-3")},
            {(self.server(s).metadata["nvlink_segment"], self.guest(s).host) for s in servers},
        )

    def test_a_bad_request_leaves_no_job(self):
        for flags, words in (
            ("--image nope --no-network", "There is no image nope."),
            ("--image sandbox --network nope", "the cloud has no such service"),
            ("--image sandbox --no-network --count 513", "at most 512 servers"),
        ):
            self.assertIn(words, self.cli(f"job submit j --gpus 1 {flags}", base.ALICE, 2).err)
        self.assertEqual(([], []), (self.cli("job list", base.ALICE).rows, self.trusts()))

    def test_the_openapi_document_describes_the_answers(self):
        job = self.cli("job submit j --gpus 1 --image sandbox --no-network --wait", base.ALICE).rows
        self.assertEqual("running", job["state"])
        url = f"{self.sandbox.state.url(sandbox_cloud.QUEUE)}/v1"
        document = self.admin.session.get(f"{url}/openapi.json", authenticated=False).json()
        for path in ("/jobs", "/jobs/{id}", "/reservations", "/shares", "/status", "/info"):
            described = document["paths"][f"/v1{path}"]["get"]["responses"]["200"]["content"]
            shape = {
                **described["application/json"]["schema"],
                "components": document["components"],
            }
            jsonschema.validate(self.admin.session.get(url + path.format(**job)).json(), shape)
        refused = self.admin.session.get(f"{url}/jobs", authenticated=False, raise_exc=False)
        self.assertEqual(401, refused.status_code)

    def test_quota(self):
        self.set_quota(base.BOB, instances=1)
        said = self.submit("two", "--gpus 1 --model h100 --count 2", base.BOB, exits=1)
        self.assertIn("It takes 2 instances, and your project's quota is 1.", said)

        direct = self.boot("gpu.h100.x1", base.BOB)
        key = self.submit("one", "--gpus 8 --model h100", base.BOB)
        self.job(key, reason="quota")
        self.run_job("behind", "--gpus 8 --model h100")
        self.delete(direct)
        self.job(key, state="running")

    def test_maintenance(self):
        self.fill("hgx-1", 1)
        self.cli("gpu cordon hgx-2 0000:18:00.0 --apply")
        key = self.submit("all", "--gpus 8 --model h100 --count 2")
        self.job(key, reason="maintenance")
        self.assertEqual([], self.held("hgx-1"))
        said = self.submit("brief", "--gpus 8 --model h100 --wait-for-capacity 1s --wait", exits=1)
        self.assertIn("It did not start within 1 s.", said)
        self.cli("gpu uncordon hgx-2 0000:18:00.0 --apply")
        self.job(key, reason="gpus")

    def test_a_project_that_has_had_more_waits_longer(self):
        heavy = [*self.fill("hgx-1", 8), self.boot("gpu.h100.x8", base.ALICE)]
        alpha, beta = (self.connections[c].current_project_id for c in (base.ALICE, base.BOB))
        self.configure(f"shares = {alpha}:1,{beta}:1000")
        earlier = self.submit("earlier", "--gpus 8 --model h100")
        later = self.submit("later", "--gpus 8 --model h100", base.BOB)
        self.assertEqual(2, self.job(earlier, reason="fair-share").place)
        self.delete(heavy[0])
        self.job(later, state="running")
        self.job(earlier, place=1)

    def test_a_job_that_cannot_be_built_stops_and_blocks_nobody(self):
        self.fill("hgx-1", 4, 4)
        self.fill("hgx-2", 1)
        alice = self.connections[base.ALICE].compute
        group = alice.create_server_group(name="gone", policy="soft-affinity")
        key = self.submit("doomed", "--gpus 8 --model h100 --server-group gone")
        behind = self.submit("behind", "--gpus 4 --model h100 --priority low", base.BOB)
        self.job(behind, reason="turn")
        alice.delete_server_group(group)
        self.assertEqual(
            "Its server group has been deleted.", self.job(key, state="failed").message
        )
        self.job(behind, state="running")

    def test_a_job_whose_flavor_is_retired_while_it_waits_fails(self):
        flavor = self.create_flavor("old", "h100:8")
        self.fill("hgx-1", 8)
        (last,) = self.fill("hgx-2", 1)
        key = self.submit("late", "--flavor old")
        self.job(key, reason="gpus")
        self.admin.compute.delete_flavor(flavor)
        self.delete(last)
        self.assertIn("has been retired", self.job(key, state="failed").message)
        self.until(lambda: not self.held("hgx-2"), "its hold to go")
        self.assertOnOneGroup(self.boot("gpu.h100.x8", base.BOB), 8)

    def test_a_start_that_half_fails_keeps_only_the_server_that_ran(self):
        broken = self.sandbox.layout.broken_gpu("tray-2", self.first_gpu("tray-2"))
        broken.touch()
        self.addCleanup(self.cli, f"gpu uncordon tray-2 {self.first_gpu('tray-2')} --apply")
        self.addCleanup(broken.unlink)
        key = self.submit("pair", "--gpus 4 --same-clique --count 2")
        job = self.job(key, reason="maintenance", cleanup=None)
        self.assertEqual((1, [], []), (job.failed_tries, job.servers, self.sandbox.guests()))
        self.assertEqual(job.kept_servers, self.all_servers())
        self.assertEqual([SHELVED], self.statuses(job.kept_servers))

    def first_gpu(self, host):
        return self.options.topology.kind_of(host).gpus[0].address

    def test_a_tenant_sees_and_changes_nothing_of_another_project(self):
        self.fill("hgx-1", 1)
        key = self.submit("secret", "--gpus 8 --model h100 --count 2")
        self.job(key, place=1)
        self.assertEqual([], self.cli("job list", base.BOB).rows)
        for line in (f"job show {key}", f"job cancel {key}", f"job extend {key} --by 1h"):
            self.assertIn("There is no job", self.cli(line, base.BOB, exits=2).err)
        for line in ("job list --all-projects", "queue show", "reservation list --all-projects"):
            self.assertIn("Policy doesn't allow", self.cli(line, base.BOB, exits=2).err)
        said = self.submit("vip", "--gpus 1 --priority high", base.BOB, exits=2)
        self.assertIn("job:priority:high", said)

        (trust,) = self.trusts()
        borrowed = schema.NewJob("mine", trust.id, ["gpu.h100.x1"], "sandbox", networks=None)
        bob = client.Client(self.connections[base.BOB])
        error = self.assertRaises(exceptions.Error, bob.call, "POST", "/jobs", schema.Job, borrowed)
        self.assertIn("trust_id must name a trust from you", str(error))
        self.assertNotIn("hgx", json.dumps(self.cli("job show secret", base.ALICE).rows))

    def test_a_queue_only_flavor(self):
        spec = {specs.QUEUE: "required", specs.INTERLOCK: "required"}
        flavor = self.create_flavor("batch", "h100:2", spec)
        self.addCleanup(self.admin.compute.delete_flavor, flavor)
        error = self.assertRaises(sdk.ConflictException, self.boot, flavor, base.ALICE)
        self.assertIn("only through the queue", str(error))
        guess = self.boot(flavor, base.ALICE, "ERROR", scheduler_hints={specs.HOLD_HINT: "x"})
        self.assertIn("only through the queue", self.wait(guess, "ERROR").fault["message"])
        self.assertOnOneGroup(self.run_job("batch", "--flavor batch").servers[0], 2)

    def test_defrag_makes_room_for_the_waiting_job(self):
        self.fill("hgx-1", 1)
        self.fill("hgx-2", 2, 1)
        key = self.submit("train", "--gpus 8 --model h100")
        self.job(key, reason="fragmentation")
        (move,) = self.cli("defrag --for gpu.h100.x8 --apply").rows
        self.assertEqual("hgx-2", move["destination"])
        self.assertEqual("hgx-1", self.guest(self.job(key, state="running").servers[0]).host)

    def test_defrag_holds_its_room_for_a_project(self):
        self.fill("hgx-1", 1)
        self.fill("hgx-2", 4, 2, 1)
        self.cli("defrag --for gpu.h100.x8 --hold-for alpha --apply")
        self.addCleanup(self.cli, "queue release --defrag --apply")
        self.assertEqual([("held", "defrag")] * 8, self.held("hgx-1"))
        self.assertRaises(sdk.ConflictException, self.boot, "gpu.h100.x8", base.BOB)
        self.assertRaises(sdk.ConflictException, self.boot, "gpu.h100.x1", base.ALICE)
        self.job(self.submit("other", "--gpus 1 --model h100", base.BOB), reason="reservation")
        self.assertOnOneGroup(self.boot("gpu.h100.x8", base.ALICE), 8)

    def test_one_command_releases_what_a_dead_queue_holds(self):
        self.fill("hgx-1", 1)
        self.job(self.submit("all", "--gpus 8 --model h100 --count 2"), reason="gpus")
        self.sandbox.stop(sandbox_cloud.QUEUE)
        self.addCleanup(self.sandbox.restart, sandbox_cloud.QUEUE)
        self.assertIn("does not answer", self.cli("job list", base.ALICE, exits=2).err)
        self.boot("gpu.gb200.x4", base.BOB)
        findings = self.cli("audit", exits=1).rows
        self.assertEqual(["abandoned-hold"] * 2, [each["kind"] for each in findings])

        self.assertEqual(["hgx-1", "hgx-2"], [r["host"] for r in self.cli("queue release").rows])
        self.assertRaises(sdk.ConflictException, self.boot, "gpu.h100.x8", base.BOB)
        self.cli("queue release --apply")
        self.assertOnOneGroup(self.boot("gpu.h100.x8", base.BOB), 8)
        self.cli("audit")
