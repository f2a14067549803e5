"""What the operator grants projects and users, and does with waiting jobs."""

import tempfile
from xml.etree import ElementTree

from openstack import exceptions as sdk

from nvlink_sched.cloud import holds
from nvlink_sched.model import specs
from nvlink_sched.queue import client
from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.sandbox import base
from tests.sandbox.queueing.keeping import QUEUE_ONLY


class Granting:
    def guarantee(self, project, gpus):
        self.cli(f"share set {project} --guaranteed h100={gpus}")
        self.addCleanup(self.cli, f"share set {project} --guaranteed h100=0")

    def test_guaranteed_gpus_are_lent_and_taken_back(self):
        self.configure("min_run_seconds = 3600")
        self.fill("hgx-1", 4, 2, 1)
        self.guarantee("alpha", 8)
        self.until(lambda: len(self.held("hgx-2")) == 8, "the guarantee's hold")
        self.assertIn("add up to 17", self.cli("share set beta --guaranteed h100=9", exits=1).err)

        error = self.assertRaises(sdk.ConflictException, self.boot, "gpu.h100.x2", base.BOB)
        self.assertIn("reserved", str(error))
        firm = self.submit("firm", "--gpus 2 --time-limit 1m", base.BOB)
        self.job(firm, reason="reservation")
        borrower = self.run_job("borrower", "--gpus 4 --preemptible", base.BOB)
        self.assertEqual("hgx-2", self.guest(borrower.servers[0]).host)

        (server,) = self.run_job("owner", "--gpus 8 --priority low").servers
        self.assertOnOneGroup(server, 8)
        self.job(borrower.id, state="preempted", preemptions=1)
        (row,) = self.cli("share list", base.ALICE).rows
        self.assertEqual((8, 8), (row["guaranteed"], row["in_use"]))

        self.cli("job cancel owner --delete-servers", base.ALICE)
        self.job(borrower.id, state="running")
        self.job(firm, state="waiting")
        self.cli("share set alpha --guaranteed h100=0")
        self.job(firm, state="running")

    def test_only_the_owner_launches_directly_on_guaranteed_gpus(self):
        self.fill("hgx-1", 8)
        self.guarantee("alpha", 8)
        self.until(lambda: len(self.held("hgx-2")) == 8, "the guarantee's hold")
        self.own_flavor("only-jobs", "h100:1", QUEUE_ONLY)
        self.assertRaises(sdk.HttpException, self.boot, "only-jobs", base.ALICE)
        self.boot("only-jobs", base.ALICE, "ERROR", scheduler_hints={specs.HOLD_HINT: "guess"})
        server = self.boot("gpu.h100.x8", base.ALICE)
        self.assertOnOneGroup(server, 8)

        # With the queue down, only the fence keeps the freed GPUs for their owner.
        self.sandbox.stop(sandbox_cloud.QUEUE)
        self.delete(server)
        self.assertRaises(sdk.ConflictException, self.boot, "gpu.h100.x1", base.BOB)
        self.sandbox.restart(sandbox_cloud.QUEUE)

    def test_a_weight_counts_without_a_restart_and_the_option_seeds_it(self):
        alpha, beta = (self.connections[each].current_project_id for each in (base.ALICE, base.BOB))
        self.configure(f"shares = {alpha}:1000")
        self.assertEqual([1000], [row["weight"] for row in self.cli("share list", base.ALICE).rows])
        for cloud in (base.ALICE, base.BOB):
            self.boot("gpu.h100.x8", cloud)
        bobs = self.submit("of-bob", "--gpus 8", base.BOB)
        alices = self.submit("of-alice", "--gpus 8")
        self.job(alices, place=1)
        self.cli("share set alpha --weight 0.001")
        self.addCleanup(self.cli, "share set alpha --weight 1")
        self.job(bobs, place=1)
        self.assertEqual(1, self.queue.status().fair_share[beta])

    def test_an_operator_holds_releases_and_prioritizes_a_job(self):
        servers = [*self.fill("hgx-1", 8), *self.fill("hgx-2", 8)]
        first, second, third = (self.submit(f"nr-{n}", "--gpus 8") for n in (1, 2, 3))
        self.job(third, place=3)
        self.assertIn("job:change", self.cli(f"job release {first}", base.ALICE, exits=2).err)
        self.assertEqual("held", self.cli("job hold nr-1").rows["reason"])
        self.cli("job prioritize nr-3 --priority high")
        self.job(third, place=1, priority="high")
        self.delete(servers[0])
        self.job(third, state="running")
        self.assertIn("Only a job that waits", self.cli("job hold nr-3", exits=1).err)

        self.cli("job cancel nr-2", base.ALICE)
        self.job(second, state="cancelled")
        self.delete(servers[1])
        self.until(lambda: not holds.names(self.admin), "nothing to be held for the held job")
        self.job(first, state="waiting", held=True, place=None)
        self.cli("job release nr-1")
        self.job(first, state="running")

    def test_a_user_is_capped(self):
        self.assertIn("no user", self.cli("share set alpha --user al --cap h100=4", exits=2).err)
        (row,) = self.cli("share set alpha --user alice --cap h100=4").rows
        self.addCleanup(self.cli, "share set alpha --user alice --cap h100=none")
        self.assertEqual(["alice=4"], row["user_caps"])
        self.assertIn("your cap is 4", self.submit("large", "--gpus 8", exits=1))
        first = self.run_job("capped-1", "--gpus 4")
        second = self.submit("capped-2", "--gpus 1")
        self.job(second, reason="user-cap")
        self.run_job("other", "--gpus 8", base.BOB)
        self.queue.cancel(first.id, delete_servers=True)
        self.job(second, state="running")

    def test_preemptible_work_yields_its_quota(self):
        self.set_quota(base.ALICE, instances=1)
        cheap = self.run_job("cheap", "--gpus 1 --preemptible --delete-servers")
        self.run_job("needed", "--gpus 1")
        self.job(cheap.id, state="preempted", reason="quota")

    def test_a_booking_takes_its_gpus_back_from_preemptible_jobs(self):
        self.allow_bookings("alpha")
        lent = self.run_job("lent", "--gpus 8 --count 2 --preemptible", base.BOB)
        booking = client.Client(self.connections[base.ALICE]).reserve(
            self.new_reservation("gpu.h100.x8", 75)
        )
        self.until(lambda: self.queue.reservation(booking.id).state == "booked", "the booking")
        self.job(lent.id, state="running", stops_at=None)
        self.tidied(lent.id, "preempted")
        shown = self.queue.reservation(booking.id)
        self.assertEqual(("booked", ""), (shown.state, shown.message))

    def test_earlier_runs_give_an_estimate_and_a_replay(self):
        earlier = self.run_job("earlier", "--gpus 8 --count 2 --delete-servers", base.BOB)
        self.queue.cancel(earlier.id)
        self.tidied(earlier.id, "cancelled")
        self.sandbox.restart(sandbox_cloud.QUEUE)
        self.run_job("endless", "--gpus 8 --count 2", base.BOB)
        told = self.job(self.submit("next", "--gpus 8"), reason="gpus")
        self.assertIsNotNone(told.estimated_start)
        self.assertIn("is an estimate", told.message)

        with tempfile.NamedTemporaryFile(suffix=".svg") as chart:
            flags = f"--add h100=2 --by project --chart {chart.name}"
            result = self.cli(f"queue simulate --history 1d {flags}")
            self.assertIn("beta", set(ElementTree.parse(chart.name).getroot().itertext()))
        self.assertIn("they have not started", result.err)
        current, planned = (row for row in result.rows if row["team"] == "beta")
        self.assertEqual((2, 4), (current["hosts"], planned["hosts"]))
        self.assertLess(planned["mean_wait_h"], current["mean_wait_h"])
