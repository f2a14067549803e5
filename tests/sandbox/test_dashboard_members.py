"""What Horizon shows a member of jobs, bookings, maintenance, slices and failing services."""

import datetime
import signal
import time

import psutil

from nvlink_sched.queue import schema
from nvlink_sched.queue.guest import frames
from nvlink_sched.sandbox import cloud
from nvlink_sched.topology import examples
from tests.sandbox import base
from tests.sandbox.dashboard import case
from tests.sandbox.dashboard.browser import FLEET, PROJECT
from tests.sandbox.dashboard.case import MARKUP, SERVER, TABS
from tests.sandbox.queueing import activity, commands, local_guests, steps


class TestMembers(case.DashboardCase):
    options = steps.with_queue(examples.hgx(), commands.SETTINGS, horizon=True)

    def test_a_command_is_followed_resumed_and_tidied(self):
        guests = self.useFixture(local_guests.LocalGuests(self.sandbox))
        stop = guests.disks / "stop"
        self.addCleanup(self.empty_the_queue)
        command = (
            f"echo 'rank' $NVLINK_RANK '{MARKUP}'\nuntil [ -e {stop} ]; do sleep 1; done\nexit 3"
        )
        alice = self.visit("alice").change_settings("Asia/Tokyo").open(PROJECT)
        fields = {**SERVER, "name": "train", "count": 2, "command": command, "time_limit": 1}
        alice.submit(alice.fill(alice.action("gpu.h100.x2", "Queue Job"), **fields))
        alice.submit(alice.page.get_by_role("link", name="train"))
        self.follows(alice, "gpu_job_servers", "Rank", ["0", "1"])
        alice.page.locator("#nvlink-output", has_text=f"rank 0 {MARKUP}").wait_for()
        self.assertEqual(command, alice.page.inner_text("#nvlink-command"))
        self.assertEqual(0, alice.page.locator("img[src=x]").count())
        alice.page.fill("#nvlink-rank", "1")
        alice.submit(alice.page.get_by_role("button", name="Show"))
        alice.page.locator("#nvlink-output", has_text=f"rank 1 {MARKUP}").wait_for()
        self.assertRegex(alice.rows("gpu_job")[0]["When"], "^Stops at .* JST$")
        self.assertFits(alice, "job")
        self.assertNotRegex(alice.page.content(), "hgx-")
        bob = self.visit("bob").open(alice.page.url)
        self.assertIn("There is no job", bob.notes[0])
        self.assertNotIn("train", bob.page.content())

        job = self.queue(base.ALICE).job("train")
        stop.touch()
        self.follows(alice, "gpu_job", "State", ["Failed"])
        self.assertRegex(alice.page.inner_text(".nvlink-facts"), r"Exit Status\s+3")
        self.follows(alice, "gpu_job_servers", "Status", ["SHELVED_OFFLOADED"] * 2)
        base.wait_for(lambda: not self.queue().job(job.id).cleanup, "the shelving")
        stop.unlink()

        stale = self.visit("alice").open(f"{PROJECT}jobs/past/")
        stale.stop_following()
        self.assertEqual(
            "3", alice.open(f"{PROJECT}jobs/past/").rows("gpu_past_jobs")[0]["Exit Status"]
        )
        alice.submit(alice.action("train", "Resume Job"))
        self.assertIn("Resumed Job: train", alice.messages)
        self.assertEqual(job.servers, self.wait_for_job(job, "running").servers)
        stale.confirm("train", "Delete Its Servers")
        self.assertIn("It has been resumed.", stale.messages)
        self.assertEqual("running", self.queue().job(job.id).state)

        alice.open(f"{PROJECT}jobs/{job.id}/").confirm("Running", "Cancel Job")
        self.follows(alice, "gpu_job_servers", "Status", ["SHELVED_OFFLOADED"] * 2)
        self.wait_for_job(job, "cancelled")
        alice.open(f"{PROJECT}jobs/past/").confirm("train", "Delete Its Servers")
        base.wait_for(lambda: not list(self.connections[base.ALICE].compute.servers()), "deletes")

    def test_activity_is_shown_on_the_jobs_page_and_on_the_map(self):
        job = self.wait_for_job(self.queue_job("half", base.ALICE, "gpu.h100.x2"), "running")
        idle, _silent = (self.boot("gpu.h100.x1", base.BOB).id for _ in range(2))
        for server, gpus in (
            (job.servers[0], [activity.BUSY, activity.IDLE]),
            (idle, [activity.IDLE]),
        ):
            line = frames.frame(kind="activity", at=time.time(), idle_s=0, gpus=gpus)
            self.sandbox.set_console(self.guest(server).host, line, server)
        alice = self.visit("alice").open(f"{PROJECT}jobs/{job.id}/")
        self.follows(alice, "gpu_job_servers", "GPU Utilisation", ["48%"])
        base.wait_for(lambda: self.queue().job(job.id).gpu_hours["active"], "activity")
        bar = alice.open(alice.page.url).page.locator(".nvlink-chart div").last
        active, idle = (bar.locator(f"i.{s}").bounding_box()["height"] for s in ("active", "idle"))
        self.assertEqual((True, active), (active > 0, idle))
        alice.photograph("activity")

        admin = self.visit("admin").open(f"{FLEET}?fresh=1")
        for label, wanted in (
            ("By Activity", {"active": 2, "idle": 1, "unknown": 1}),
            ("By Project", {"project-1": 2, "project-2": 2, "project-3": 0}),
        ):
            admin.submit(admin.page.get_by_text(label))
            found = {kind: admin.page.locator(f".nvlink-host i.{kind}").count() for kind in wanted}
            self.assertEqual(wanted, found)
            self.assertFits(admin, label.lower().replace(" ", "-"))
        self.assertRegex(admin.page.inner_text(".nvlink-key"), r"1\s*alpha\s*2\s*beta")

    def test_the_forms_offer_what_works_and_say_when_a_job_stops(self):
        bob = self.visit("bob").change_settings("Asia/Kolkata").open(f"{PROJECT}reservations/")
        self.assertIn("may book no GPUs", bob.notes[0])
        self.assertEqual(0, bob.page.get_by_text("Create Reservation").count())
        self.allow_bookings(base.BOB)
        self.book_tomorrow("other", base.BOB)
        booking = self.book_tomorrow("six", base.BOB, flavor="gpu.h100.x2", hours=6)

        button = bob.fill(
            bob.open(PROJECT).action("gpu.h100.x2", "Queue Job"), name="ten", **SERVER
        )
        self.assertEqual(["Low", "Normal"], bob.choices("priority"))
        self.assertEqual(["None", "six"], bob.choices("reservation"))
        self.assertFits(bob, "queue-job")
        bob.enter(time_limit=10, reservation="six", priority="Low")
        bob.submit(button)
        stop = self.queue(base.BOB).job("ten").reservation_stops_at
        self.assertTrue(booking.end - datetime.timedelta(hours=1) < stop <= booking.end)
        local = f"{stop + datetime.timedelta(hours=5.5):%F %R} IST"
        self.assertIn(f"Its reservation stops it at {local}", bob.messages)
        (row,) = bob.rows("gpu_jobs")
        self.assertEqual(
            ("Low", "10 h", "six"), (row["Priority"], row["Time Limit"], row["Reservation"])
        )
        self.assertIn(f"only until {local}", row["Reason"])
        self.assertFits(bob, "jobs")
        bob.submit(bob.fill(bob.action("ten", "Extend")))
        self.assertIn(f"now 11 h. Its reservation stops it at {local}", bob.messages)
        self.assertNotIn("Success", bob.messages)
        self.assertIn(
            "only until", self.nvlink_json("job", "show", "ten", cloud=base.BOB)["message"]
        )

        admin = self.visit("admin")
        admin.fill(admin.action("gpu.h100.x2", "Queue Job"))
        self.assertEqual(["Low", "Normal", "High"], admin.choices("priority"))
        self.empty_the_queue()
        none = schema.ShareChange(booking_allowance={"h100": 0})
        self.queue().set_share(booking.project_id, none)

    def test_maintenance_is_shown_without_its_host(self):
        job = self.wait_for_job(self.queue_job("hit", base.ALICE), "running")
        self.queue().extend(job.id, 3 * 86400)
        self.boot("gpu.h100.x8", base.BOB, metadata={"nvlink_maintenance": "0001-01-01T00:00:00Z"})
        base.wait_for(lambda: not self.queue().job(job.id).pending_time_limit_s, "the extension")
        day = datetime.datetime.now(case.UTC).date() + datetime.timedelta(days=2)
        period = ("--start", f"{day}T00:00", "--for", "2h")
        host = self.guest(job.servers[0]).host
        self.nvlink("maintenance", "create", "bios", "--host", host, *period, "--apply")
        self.addCleanup(self.nvlink, "maintenance", "delete", "bios", "--apply")

        alice = self.visit("alice").change_settings("Asia/Tokyo").open(PROJECT)
        local = f"{day} 09:00 JST to {day} 11:00 JST"
        self.assertEqual([f"Maintenance is planned for hit: {local}. Expect a stop."], alice.notes)
        self.assertEqual(
            [local], alice.open(f"{PROJECT}servers/").column("gpu_servers", "Maintenance")
        )
        reason = f"Its GPUs are due for maintenance from {day} 09:00 JST."
        self.follows(alice.open(f"{PROJECT}jobs/"), "gpu_jobs", "Reason", [reason])
        for tab in TABS:
            self.assertNotRegex(alice.open(PROJECT + tab).page.content(), "hgx-|bios")
            self.assertFits(alice, f"project-{tab.replace('/', '')}")
        self.assertEqual([], self.visit("bob").notes)

    def test_a_service_that_is_down_or_hangs_is_named_in_plain_words(self):
        self.boot("gpu.h100.x1", base.ALICE)
        alice, admin = self.visit("alice"), self.visit("admin")
        self.sandbox.stop("placement")
        try:
            (note,) = admin.open(FLEET).notes
            self.assertRegex(note, "^The cloud's placement service does not answer. Running")
            for tab in ("", "servers/"):
                notes = " ".join(alice.open(PROJECT + tab).notes)
                self.assertNotRegex(notes, "^$|http|HTTP|proxy|discover|[Cc]onnection")
        finally:
            self.sandbox.start("placement")

        (service,) = (each for each in self.sandbox.services() if each.name == cloud.QUEUE)
        queue = psutil.Process(service.pid)
        queue.send_signal(signal.SIGSTOP)
        self.addCleanup(queue.send_signal, signal.SIGCONT)
        # The browser gives up long before a call with the connection's own timeout would.
        alice.page.set_default_timeout(45_000)
        for tab in ("", "reservations/"):
            self.assertRegex(alice.open(PROJECT + tab).notes[0], "^The queue does not answer. Run")


class TestSlices(case.DashboardCase):
    options = steps.with_queue(base.topology("mig"), horizon=True)

    def test_a_slice_is_called_a_slice(self):
        flavor = "gpu.h100.1g.10gb"
        self.wait_for_job(self.queue_job("small", base.ALICE, flavor), "running")
        alice = self.visit("alice")
        (row,) = (each for each in alice.rows("gpu_flavors") if each["Flavor"] == flavor)
        self.assertEqual("1 slice", row["GPUs"])
        self.assertIn(f"{row['Model']} (slices)", alice.column("gpu_quota", "Model"))
        self.assertIn("h100", alice.column("gpu_quota", "Model"))
        devices = alice.open(f"{PROJECT}servers/").column("gpu_servers", "Devices")
        self.assertEqual([f"1 x {row['Model']} slice"], devices)
        self.assertEqual(["1 slice"], alice.open(f"{PROJECT}jobs/").column("gpu_jobs", "GPUs"))
        admin = self.visit("admin").open(f"{FLEET}queue/")
        self.assertEqual(["1 slice"], admin.column("gpu_projects", "Running GPUs"))
