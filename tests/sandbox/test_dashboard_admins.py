"""What an administrator changes in Horizon: cordons, windows, shares, reservations and jobs."""

import datetime
import signal
import time

import psutil

from nvlink_sched.topology import examples
from tests.sandbox import base
from tests.sandbox.dashboard import case
from tests.sandbox.dashboard.browser import FLEET, PROJECT
from tests.sandbox.dashboard.case import HOST, MARKUP
from tests.sandbox.queueing import steps


class TestAdministrators(case.DashboardCase):
    options = steps.with_queue(examples.hgx(), steps.IMPATIENT, horizon=True)

    def reason(self):
        return self.nvlink_json("host", "show", HOST)[3]["cordon_reason"]

    def test_a_poll_does_not_read_the_fleet_while_another_does(self):
        admin = self.visit("admin").open(FLEET).open(PROJECT)
        time.sleep(31)  # The read is old now.
        (service,) = (each for each in self.sandbox.services() if each.name == "placement")
        placement = psutil.Process(service.pid)
        placement.send_signal(signal.SIGSTOP)
        self.addCleanup(placement.send_signal, signal.SIGCONT)
        two_polls = "url => Promise.race([1, 2].map(n => $.get(url, {n})))"
        self.assertIn(HOST, admin.page.evaluate(two_polls, FLEET))

    def test_a_cordon_names_its_host_and_keeps_anothers_reason(self):
        address = self.address(3)
        admin = self.visit("admin").open(f"{FLEET}hosts/{HOST}/")
        button = admin.fill(admin.action(address, "Cordon"), reason="mine")
        self.assertEqual(f"{HOST}, {address}", admin.page.inner_text(".modal .word-break"))
        self.nvlink("gpu", "cordon", HOST, address, "--reason", "theirs", "--apply")
        self.addCleanup(self.nvlink, "gpu", "uncordon", HOST, address, "--apply")
        self.assertIn("cordoned it meanwhile (theirs)", admin.refusal(button))
        self.assertEqual("theirs", self.reason())

        self.assertFits(admin.open(f"{FLEET}hosts/{HOST}/"), "host")
        self.assertFits(admin.open(f"{FLEET}holds/"), "holds")
        button = admin.fill(admin.action(address, "Change Reason"))
        self.assertEqual("theirs", admin.page.input_value("#id_reason"))
        admin.enter(reason="both")
        admin.submit(button)
        self.assertEqual("both", self.reason())
        admin.submit(admin.open(f"{FLEET}holds/").action(address, "Uncordon"))
        self.assertEqual([], admin.rows("gpu_holds"))
        self.assertFalse(self.nvlink_json("host", "show", HOST)[3]["cordoned"])

    def test_windows_are_made_finished_and_called_off(self):
        self.boot("gpu.h100.x1", base.ALICE, name="bystander")
        day = datetime.datetime.now(case.UTC).date() + datetime.timedelta(days=2)
        admin = self.visit("admin").change_settings("Asia/Tokyo").open(f"{FLEET}maintenance/")
        fields = {"name": "bios", "start": f"{day}T09:00", "hours": 2}
        button = admin.fill(admin.page.get_by_text("Create Window"), **fields)
        self.assertFits(admin, "new-window")
        self.assertIn("Name its hosts", admin.refusal(button))
        self.assertIn("no GPU host", admin.refusal(admin.enter(hosts="hgx-1, nowhere")))
        hit = "bystander (alpha): stays on the host."
        self.assertIn(hit, admin.refusal(admin.enter(hosts="hgx-1, hgx-2")))
        self.assertEqual([], self.nvlink_json("maintenance", "list"))
        admin.submit(admin.enter(over_servers=True))
        self.addCleanup(self.nvlink, "maintenance", "delete", "bios", "--apply", exits=None)
        starts = [row["start"] for row in self.nvlink_json("maintenance", "list")]
        self.assertEqual([f"{day}T00:00:00+00:00"] * 2, starts)
        self.assertEqual([f"{day} 09:00 JST"] * 2, admin.column("gpu_windows", "Start"))
        (server,) = self.connections[base.ALICE].compute.servers()
        self.assertIn("nvlink_maintenance", server.metadata)
        self.assertFits(admin, "windows")

        admin.confirm("hgx-2", "Take Host Out")
        self.assertEqual(["hgx-1"], admin.column("gpu_windows", "Host"))
        admin.confirm("hgx-1", "Call Window Off")
        self.assertEqual([], self.nvlink_json("maintenance", "list"))

        self.delete()
        opener = admin.page.get_by_text("Create Window")
        admin.submit(admin.fill(opener, name="now", hosts="hgx-2", hours=1))
        self.addCleanup(self.nvlink, "maintenance", "delete", "now", "--apply", exits=None)
        self.follows(admin, "gpu_windows", "Stage", ["ready"])
        admin.submit(admin.action("hgx-2", "Work Is Done"))
        self.assertEqual([], admin.rows("gpu_windows"))
        (service,) = self.admin.compute.services(host="hgx-2", binary="nova-compute")
        self.assertEqual("enabled", service.status)

    def test_a_share_is_set_and_a_user_is_capped(self):
        admin = self.visit("admin").open(f"{FLEET}shares/")
        opener = admin.page.get_by_text("Set Share")
        button = admin.fill(opener, project_id="beta", weight=3, guaranteed_h100=17)
        self.assertIn("would add up to 17", admin.refusal(button))
        admin.submit(admin.enter(guaranteed_h100=2))
        button = admin.fill(admin.action("beta", "Cap a User"), user="nobody", gpus=4)
        self.assertIn("no user nobody", admin.refusal(button))
        admin.submit(admin.enter(user="bob"))
        (row,) = (each for each in admin.rows("gpu_shares") if each["Project"] == "beta")
        shown = (row["Weight"], row["Guaranteed"], row["Users' Caps"])
        self.assertEqual(("3", "2 h100", "bob: 4 h100"), shown)
        self.assertFits(admin, "shares")
        admin.page.goto(FLEET)
        admin.page.locator(".nvlink-host", has_text="Held for the guarantee of beta").wait_for()

        admin.open(f"{FLEET}shares/")
        admin.submit(admin.fill(admin.action("beta", "Edit"), guaranteed_h100=0))
        admin.submit(admin.fill(admin.action("beta", "Cap a User"), user="bob"))
        (share,) = self.queue(base.BOB).shares()
        self.assertEqual((3, {}, {}), (share.weight, share.guaranteed, share.user_caps))
        self.empty_the_queue()

    def test_the_timeline_and_the_lists_of_the_queue(self):
        self.allow_bookings(base.ALICE)
        running = [self.queue_job(name, base.ALICE, "gpu.h100.x8") for name in ("run-1", "run-2")]
        for job in running:
            self.wait_for_job(job, "running")
        booking = self.book_tomorrow("demo", base.ALICE, hours=18)
        waiting = self.queue_job(MARKUP, base.BOB, "gpu.h100.x8")
        start = datetime.datetime.now(case.UTC) + datetime.timedelta(days=5)
        period = ("--start", f"{start:%FT%R}", "--for", "2h")
        self.nvlink("maintenance", "create", "bios", "--all-hosts", *period, "--apply")
        self.addCleanup(self.nvlink, "maintenance", "delete", "bios", "--apply")

        admin = self.visit("admin").open(f"{FLEET}timeline/")
        kinds = ["Reservation", "GPUs held for its start", "Running job", "Running job"]
        self.follows(admin, "gpu_timeline", "What", kinds)
        self.assertOnlyText(admin)
        track = admin.page.locator(".nvlink-scale").bounding_box()
        bar = admin.page.locator(".nvlink-span.booking").bounding_box()
        self.assertAlmostEqual(1 / 3, (bar["x"] - track["x"]) / track["width"], delta=0.03)
        self.assertAlmostEqual(1 / 4, bar["width"] / track["width"], delta=0.03)
        admin.submit(admin.page.get_by_text("7 days"))
        self.assertEqual(["Maintenance", *kinds], admin.column("gpu_timeline", "What"))
        for tab in ("timeline", "hosts", "capacity", "findings", "queue", "jobs", "reservations"):
            self.assertFits(admin.open(f"{FLEET}{tab}/?days=7"), f"fleet-{tab}")

        # A search stays with its own page.
        admin.open(f"{FLEET}jobs/").search("onerror")
        self.assertEqual(["beta"], admin.column("gpu_all_jobs", "Project"))
        admin.submit(admin.open(f"{FLEET}queue/").row("alpha").get_by_text("alpha"))
        self.assertEqual(["run-1", "run-2"], admin.column("gpu_all_jobs", "Name"))
        admin.submit(admin.page.get_by_role("link", name="run-1"))
        self.assertEqual(["ACTIVE"], admin.column("gpu_job_servers", "Status"))

        for label, is_held in (("Hold Job", True), ("Release Job", False)):
            admin.submit(admin.open(f"{FLEET}jobs/").action("onerror", label))
            self.assertEqual(is_held, self.queue().job(waiting.id).held)
        admin.open(f"{FLEET}reservations/").confirm("demo", "Cancel Reservation")
        self.assertEqual("cancelled", self.queue().reservation(booking.id).state)
