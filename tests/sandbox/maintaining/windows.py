"""Maintenance windows that the queue carries out."""

import csv
import io

from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.sandbox import base
from tests.sandbox.maintaining.steps import from_now


class Windows:
    def test_the_runbooks_window(self):
        direct = self.boot("gpu.h100.x4", host="gpu-01", name="notebook")
        self.admin.compute.lock_server(direct)
        blockers = self.fill("gpu-02", 8) + self.fill("gpu-03", 8)
        job = self.run_job("train", "--gpus 4 --delete-servers")
        (rank,) = job.servers
        self.delete(*blockers)

        start = from_now(25)
        self.addCleanup(self.end_window, "firmware")
        create, look, finish = self.entry("Plan a maintenance window", {"2027-03-01T08:00": start})
        plan, _ = create()
        self.assertRegex(plan.stdout, r"notebook .* is moved")
        self.assertRegex(plan.stdout, r"alpha +\| alice +\| train +\| gets notice")
        self.assertEqual({start}, {self.announced(each).split()[0] for each in (direct, rank)})
        told = self.until(lambda: self.queue.job(job.id).maintenance_at, "the job to be told")
        self.assertEqual(start, f"{told:%Y-%m-%dT%H:%M:%SZ}")
        shown = self.cli(f"server show {rank}", base.ALICE)
        self.assertIn(start, shown.rows["maintenance"])
        self.assertNotIn("gpu-01", shown.out)

        self.reach(gpu_01="ready")
        self.assertIn("ready", look()[0].stdout)
        self.assertEqual("maintenance", self.states()["gpu-01"])
        self.assertEqual([rank], self.job(job.id, state="running", preemptions=1).servers)
        self.assertEqual(["shelve", "unshelve"], [a for a in self.actions(rank) if "shelve" in a])
        for server in (direct, rank):
            self.assertOnOneGroup(server, 4)
            self.until(lambda server=server: not self.announced(server), "the time to be withdrawn")
        self.assertNotIn("gpu-01", [guest.host for guest in self.sandbox.guests()])

        finish()
        self.until(lambda: self.states()["gpu-01"] == "up", "the host to return")
        self.assertOnOneGroup(self.boot("gpu.h100.x8", host="gpu-01"), 8)
        self.queue.cancel(job.id)
        self.assertEqual([], self.tidied(job.id, "cancelled").servers)

    def test_only_what_ends_in_time_gets_the_host(self):
        self.fill("gpu-03", 8)
        self.window(f"bios --host gpu-01 --start {from_now(7200)} --for 1h")
        direct = self.boot("gpu.h100.x8", base.BOB)
        self.assertEqual("gpu-02", self.guest(direct).host)
        endless = self.job(self.submit("endless", "--gpus 1"), reason="maintenance")
        self.assertNotIn("gpu-01", endless.message)
        short = self.run_job("short", "--gpus 2 --time-limit 1h")
        self.assertEqual("gpu-01", self.guest(short.servers[0]).host)
        refusal = self.cli(f"job extend {short.id} --by 1h", base.ALICE, exits=1).err
        self.assertIn("maintenance", refusal)
        last_resort = self.boot("gpu.h100.x2", base.BOB)
        self.until(lambda: self.announced(last_resort), "a new server to be told")

        self.cli("maintenance delete bios --apply")
        self.assertIsNone(self.announced(last_resort))
        self.job(endless.id, state="running")

    def test_servers_are_listed_and_the_host_returns_at_the_end(self):
        self.own_flavor("scratch", "h100:2", ephemeral=1)
        direct = self.boot("gpu.h100.x2", host="gpu-01", name="notebook")
        blockers = self.fill("gpu-02", 8) + self.fill("gpu-03", 8)
        with_a_disk = self.run_job("disk", "--flavor scratch --delete-servers")
        doomed = self.run_job("doomed", "--gpus 4 --delete-servers")
        self.window("bios --host gpu-01 --for 45s")
        self.reach(gpu_01="ready")
        (row,) = self.cli("maintenance list").rows
        self.assertEqual(["disk", "notebook"], sorted(each.split()[0] for each in row["servers"]))
        self.assertIn("maintenance", self.job(doomed.id, state="preempted").message)
        self.queue.cancel(doomed.id)
        self.assertEqual([], self.tidied(doomed.id, "cancelled").servers)

        self.sandbox.restart(sandbox_cloud.QUEUE)
        self.reach()
        self.until(lambda: self.states()["gpu-01"] == "up", "the host to return")
        self.assertEqual(["create"], self.actions(direct))
        self.assertEqual(0, self.job(with_a_disk.id, state="running").preemptions)
        self.delete(*blockers)

    def test_a_rolling_window_takes_the_emptiest_and_stops_at_a_failure(self):
        group = self.admin.compute.create_server_group(name="together", policy="affinity")
        self.addCleanup(self.admin.compute.delete_server_group, group)
        stuck = self.boot("gpu.h100.x1", host="gpu-01", scheduler_hints={"group": group.id})
        (large,) = self.fill("gpu-02", 4)
        self.window("fw --all-hosts --for 1h --rolling 1 --move")
        self.reach(gpu_03="ready", gpu_01="planned", gpu_02="planned")
        self.assertIn(
            "is planned", self.cli("maintenance done fw --host gpu-02 --apply", exits=1).err
        )
        self.cli("maintenance done fw --apply")

        self.reach(gpu_01="failed", gpu_02="planned")
        (finding,) = self.cli("audit", exits=1).rows
        self.assertIn("affinity group together", finding["problem"])
        self.assertEqual(["create"], self.actions(stuck))
        self.assertEqual({"gpu-01": "failed", "gpu-02": "planned"}, self.stages())
        self.cli("maintenance done fw --host gpu-01 --apply")

        self.reach(gpu_02="ready")
        self.assertNotEqual("gpu-02", self.guest(large).host)
        self.assertOnOneGroup(large, 4)

    def test_a_host_that_is_down_at_the_end_stays_out(self):
        self.window("bios --host gpu-01 --for 15s")
        self.reach(gpu_01="ready")
        self.force_down("gpu-01")
        self.addCleanup(self.force_down, "gpu-01", False)
        self.reach(gpu_01="failed")
        self.force_down("gpu-01", False)
        self.assertEqual("maintenance", self.states()["gpu-01"])

    def test_bookings_and_windows_never_overlap_silently(self):
        self.allow_bookings("alpha", "h100=24")
        book = "reservation create {} --flavor gpu.h100.x8 --count {} --start {} --for 1h"
        soon, later = from_now(7200), from_now(86400)
        self.window(f"later --host gpu-01 --start {later} --for 1h")
        self.assertIn("Maintenance", self.cli(book.format("x", 3, later), base.ALICE, exits=1).err)
        booking = self.cli(book.format("demo", 3, soon), base.ALICE).rows["id"]
        reasons = {row["reason"] for row in self.cli("hold list").rows}
        self.assertEqual({"later (planned)", "the reservation demo of alpha"}, reasons)

        overlapping = f"bios --host gpu-02 --start {soon} --for 1h"
        self.assertIn(
            "overlaps the reservation demo of alpha", self.window(overlapping, exits=1).err
        )
        self.assertEqual(["gpu-01"], list(self.stages()))
        self.window(f"{overlapping} --over-reservations")
        self.until(lambda: "maintenance" in self.queue.reservation(booking).message, "the risk")
        self.assertEqual(["booking-at-risk"], [r["kind"] for r in self.cli("audit", exits=1).rows])
        self.cli("maintenance delete bios --apply")
        self.until(lambda: not self.queue.reservation(booking).message, "the risk to end")

    def test_bad_windows_are_refused_whole(self):
        self.window(f"bios --host gpu-01 --start {from_now(7200)} --for 1h")
        for flags, exits, words in (
            ("Bios --host gpu-02 --for 1h", 2, "small letters"),
            ("bios --host gpu-02 --for 1h", 2, "already"),
            ("x --host gpu-02,gpu-9 --for 1h", 2, "no GPU host"),
            ("x --clique rack --for 1h", 2, "no clique"),
            ("x --host gpu-02 --start 2020-01-01 --for 1h", 2, "in the past"),
            ("x --host gpu-02 --for 0", 2, "must end after"),
            ("x --host gpu-02 --for 1h --verify-image nothing", 2, "no image"),
            ("x --host gpu-02 gpu-01 --for 3h", 1, "could overlap"),
        ):
            self.assertIn(words, self.cli(f"maintenance create {flags} --apply", exits=exits).err)
        self.cli("maintenance create x --host gpu-02 --for 1h --apply", base.ALICE, exits=2)
        self.assertEqual({"gpu-01": "planned"}, self.stages())
        self.assertIn("has a queue", self.nvlink("maintenance", "run", exits=2).stderr)

    def test_every_view_knows_that_the_queue_is_dead(self):
        self.fill("gpu-01", 4), self.fill("gpu-02", 8), self.fill("gpu-03", 8)
        self.allow_bookings("alpha")
        self.cli("reservation create demo --flavor gpu.h100.x4 --for 1h", base.ALICE)
        self.sandbox.stop(sandbox_cloud.QUEUE)
        self.addCleanup(self.sandbox.restart, sandbox_cloud.QUEUE)
        (finding,) = self.cli("audit", exits=1).rows
        self.assertEqual("abandoned-hold", finding["kind"])
        self.assertIn(
            finding["problem"], [row["problem"] for row in self.cli("doctor", exits=1).rows]
        )
        self.assertIn(finding["problem"], self.nvlink("report", "--html").stdout)
        self.assertIn('findings{kind="abandoned-hold"} 1.0', self.nvlink("metrics").stdout)

    def test_the_runbooks_bill(self):
        start = from_now(0)
        job = self.run_job("train", "--gpus 4")
        (row,) = self.cli("job list --all-projects").rows
        self.assertEqual(("alpha", "alice"), (row["project"], row["user"]))
        self.assertEqual({job.servers[0]: 4}, self.billed())
        (bill,) = self.entry("Bill a month", {"2027-02-01": start, "2027-03-01": from_now(0)})
        (total,), (server,) = (list(csv.DictReader(io.StringIO(each.stdout))) for each in bill())
        self.assertEqual(("alpha", "2.5"), (total["project"], total["price"]))
        self.assertEqual(("alice", total["gpu_hours"]), (server["user"], server["gpu_hours"]))
        self.assertLess(0, float(total["gpu_hours"]))
