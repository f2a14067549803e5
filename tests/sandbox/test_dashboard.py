"""The Horizon plugin, in Chromium, on real Horizon."""

import base64
import dataclasses
import datetime
import sys

from nvlink_sched.cloud import holds as cloud_holds
from nvlink_sched.cloud import host_traits, writes
from nvlink_sched.model import cordons, holds, traits
from nvlink_sched.sandbox import cloud
from tests.sandbox import base
from tests.sandbox.dashboard import case, large
from tests.sandbox.dashboard.browser import FLEET, PROJECT
from tests.sandbox.dashboard.case import AS_TEXT, HOST, MARKUP, SERVER, TABS, UTC


class TestDashboard(case.DashboardCase):
    def test_a_member_launches_and_sees_the_links(self):
        self.boot("gpu.h100.x8", base.BOB, name="bobs-secret")
        alice = self.visit("alice")
        self.assertEqual(["8", "4", "2", "1"], alice.column("gpu_flavors", "Fit Now"))
        self.assertEqual(["80"] * 4, alice.column("gpu_flavors", "GiB Each"))

        fields = {**SERVER, "name": MARKUP, "user_data": "#!/bin/sh\ntrue"}
        button = alice.fill(alice.action("gpu.h100.x4", "Launch"), count=3, **fields)
        self.assertIn("2 of 3", alice.refusal(button))
        alice.photograph("launch")
        alice.page.fill("#id_count", "1")
        alice.page.fill("#id_name", MARKUP)
        alice.submit(button)
        self.follows(alice, "gpu_servers", "Status", ["ACTIVE"])
        (server,) = self.connections[base.ALICE].compute.servers()
        self.assertEqual(MARKUP, server.name)
        self.assertOnOneGroup(server, 4)
        self.assertEqual(b"#!/bin/sh\ntrue\n", base64.b64decode(self.wait(server).user_data))
        drawn = [
            alice.page.locator(f".nvlink-links {shape}").count() for shape in ("circle", "line")
        ]
        self.assertEqual([4, 6], drawn)
        self.assertOnlyText(alice)
        alice.photograph("servers")

        self.assertEqual(["4", "2", "1", "0"], alice.open(PROJECT).column("gpu_flavors", "Fit Now"))
        self.assertEqual("Queue Job", alice.rows("gpu_flavors")[-1]["Actions"])
        (quota,) = alice.rows("gpu_quota")
        self.assertEqual(("h100", "4", "No limit"), tuple(quota.values())[:3])
        alice.photograph("flavors")
        self.admin.compute.update_quota_set(server.project_id, instances=2)
        self.addCleanup(self.admin.compute.revert_quota_set, server.project_id)
        self.assertEqual(["1", "1", "1", "0"], alice.open(PROJECT).column("gpu_flavors", "Fit Now"))
        self.assertIn("quota is 2 servers", alice.column("gpu_flavors", "Remark")[0])

        self.visit("admin").open(FLEET)  # What it read is now kept in Horizon.
        for path in (*(PROJECT + tab for tab in TABS), FLEET, f"{FLEET}hosts/", f"{FLEET}jobs/"):
            alice.page.goto(path)
            self.assertNotRegex(alice.page.content(), "hgx-|bobs-secret|beta|0000:", path)

    def test_a_job_waits_is_extended_and_is_cancelled(self):
        self.boot("gpu.h100.x8", base.BOB)
        alice = self.visit("alice")
        for name in ("first", MARKUP):
            opener = alice.open(PROJECT).action("gpu.h100.x8", "Queue Job")
            alice.submit(alice.fill(opener, name=name, time_limit=2, **SERVER))
            if name == "first":
                self.follows(alice, "gpu_jobs", "State", ["Running"])
                alice.submit(alice.fill(alice.action("first", "Extend"), hours=1.5))
                self.assertIn("is now 3 h 30 min. It stops at", alice.messages)
                self.assertEqual(["3 h 30 min"], alice.column("gpu_job", "Time Limit"))
                job = self.nvlink_json("job", "show", "first", cloud=base.ALICE)
                self.assertEqual(3.5 * 3600, job["time_limit_s"])
        self.follows(alice, "gpu_jobs", "Place", ["1", "-"])
        waiting, running = alice.rows("gpu_jobs")
        self.assertEqual(
            "Too few GPUs are free. Its start time is an estimate, and no promise.",
            waiting["Reason"],
        )
        self.assertLessEqual(running["When"][-20:], waiting["When"][-20:])
        self.assertRegex(waiting["When"], r"^Starts about \d{4}-\d\d-\d\d \d\d:\d\d UTC$")
        self.assertOnlyText(alice)
        alice.photograph("jobs")
        self.assertIn("Not extended.", alice.refusal(alice.fill(alice.action("first", "Extend"))))
        self.assertEqual([], self.visit("bob").open(f"{PROJECT}jobs/").rows("gpu_jobs"))

        admin = self.visit("admin").open(f"{FLEET}queue/")
        (row,) = admin.rows("gpu_projects")
        counted = (row["Project"], row["Waiting GPUs"], row["Running GPUs"])
        self.assertEqual(("alpha", "8", "8"), counted)
        admin.submit(admin.row("alpha").get_by_text("alpha"))
        self.assertOnlyText(admin)

        for name in ("onerror", "first"):
            alice.open(f"{PROJECT}jobs/").confirm(name, "Cancel Job")
            self.assertIn("Cancelled Job", alice.messages)
        self.follows(alice, "gpu_jobs", "Name", [])
        self.until(alice, f"{PROJECT}jobs/past/", "gpu_past_jobs", "State", ["Cancelled"] * 2)

    def test_a_reservation(self):
        self.allow_bookings(base.ALICE)
        alice = self.visit("alice").open(f"{PROJECT}reservations/")
        opener = alice.page.get_by_text("Create Reservation")
        button = alice.fill(opener, name="demo", flavor="gpu.h100.x8", count=3, hours=2)
        self.assertIn("This can never fit.", alice.refusal(button))
        alice.page.fill("#id_count", "1")
        alice.page.fill("#id_start", "9999-12-31T23:00")
        button.click()
        alice.page.get_by_text("after the year 9999").wait_for()
        alice.page.fill("#id_start", "")
        alice.submit(button)
        self.until(alice, f"{PROJECT}reservations/", "gpu_reservations", "State", ["Active"])
        self.until(alice, PROJECT, "gpu_flavors", "Fit Now", ["8", "4", "2", "1"])
        alice.open(f"{PROJECT}reservations/").confirm("demo", "Cancel Reservation")
        self.until(alice, PROJECT, "gpu_flavors", "Fit Now", ["16", "8", "4", "2"])

    def test_each_user_books_in_their_own_time_zone(self):
        # Neither zone has summer time.
        users = (
            ("bob", base.BOB, "Asia/Tokyo", "JST", "00:00"),
            ("admin", base.ADMIN, "Asia/Kolkata", "IST", "03:30"),
        )
        day = datetime.datetime.now(UTC).date() + datetime.timedelta(days=2)
        for _, owner, *_ in users:
            self.allow_bookings(owner)
        visitors = [self.visit(user).change_settings(zone) for user, _, zone, *_ in users]
        for visitor in visitors:
            visitor.open(f"{PROJECT}reservations/")
        for visitor, (_, owner, zone, abbreviation, in_utc) in zip(visitors, users):
            opener = visitor.page.get_by_text("Create Reservation")
            fields = {"name": "morning", "flavor": "gpu.h100.x1", "start": f"{day}T09:00"}
            button = visitor.fill(opener, hours=1, **fields)
            label = visitor.page.inner_text(".modal label[for=id_start]")
            visitor.submit(button)
            booking = self.queue(owner).reservation("morning")
            self.assertEqual(f"{day} {in_utc}", f"{booking.start.astimezone(UTC):%F %R}")
            self.assertEqual(f"Start ({zone})", label.strip())
            shown = visitor.rows("gpu_reservations")[0]
            self.assertEqual(f"{day} 09:00 {abbreviation}", shown["Start"])

    def test_a_hosts_times_are_in_the_users_time_zone(self):
        host, address = self.provider(HOST), self.address(0)
        # Berlin's clocks show 02:30 twice in that night, and only the zone's name tells which.
        failed_at = int(datetime.datetime(2025, 10, 26, 0, 30, tzinfo=UTC).timestamp())
        note = cordons.Note(address, True, failed_at, "It fell off the bus.")
        names = [traits.cordon_trait(address), note.trait]
        for name in names:
            writes.send(self.admin, "placement", "PUT", f"/traits/{name}")
        host_traits.change(self.admin, host.id, add=names)
        self.addCleanup(self.nvlink, "gpu", "uncordon", HOST, address, "--apply")
        lapses_at = int(datetime.datetime(2099, 1, 1, 12, tzinfo=UTC).timestamp())
        providers = self.admin.placement.resource_providers(in_tree=host.id)
        devices = [each.id for each in providers if each.id != host.id]
        hold = holds.Hold(holds.Kind.DEFRAG, "A" * 24, lapses_at).traits(devices)
        cloud_holds.change(self.admin, host.id, add=hold)
        self.addCleanup(cloud_holds.remove, self.admin, hold)

        admin = self.visit("admin").change_settings("Europe/Berlin")
        admin.open(f"{FLEET}hosts/{host.id}/")
        self.assertEqual("2025-10-26 02:30 CEST", admin.column("gpu_devices", "Cordoned Since")[0])
        self.assertIn("until 2099-01-01 13:00 CET:", admin.page.inner_text(".nvlink-drawing"))
        failure = "failed a guest's start at 2025-10-26 02:30 CEST,"
        self.assertIn(failure, " ".join(admin.notes))
        admin.open(f"{FLEET}findings/")
        self.assertIn(failure, " ".join(admin.column("gpu_findings", "Problem")))

    def test_a_job_that_moved_to_another_page_is_cancelled(self):
        for _ in range(2):
            self.boot("gpu.h100.x8", base.ALICE)
        for user, path, table in (("bob", PROJECT, "gpu_jobs"), ("admin", FLEET, "gpu_all_jobs")):
            ahead, moved, behind = (
                self.queue_job(name, base.BOB) for name in ("ahead", "moved", "behind")
            )
            visitor = self.visit(user).change_settings(page_size=1)
            self.until(visitor, f"{path}jobs/?page=3", table, "Place", ["3"])
            self.until(visitor, f"{path}jobs/?page=2", table, "Name", ["moved"])
            visitor.stop_following()
            self.queue().cancel(ahead.id)
            base.wait_for(lambda job=moved: self.queue().job(job.id).place == 1, "the job to move")
            visitor.confirm("moved", "Cancel Job")
            self.assertEqual("cancelled", self.queue().job(moved.id).state)
            self.assertIn("Cancelled Job: moved", visitor.messages)
            self.assertEqual("waiting", self.queue().job(behind.id).state)
            self.empty_the_queue()

    def test_actions_on_jobs_and_reservations_that_moved_or_ended(self):
        self.allow_bookings(base.BOB)
        kept, moved = (self.book_tomorrow(name, base.BOB) for name in ("kept", "moved"))
        failing = self.queue_job(MARKUP, base.BOB, reservation_id=moved.id)
        waiting = self.queue_job("other", base.BOB, reservation_id=kept.id)
        cancels, extends = (self.visit("bob").open(f"{PROJECT}jobs/") for _ in range(2))
        bob = self.visit("bob").change_settings(page_size=1).open(f"{PROJECT}reservations/")
        for visitor in (cancels, extends, bob):
            visitor.stop_following()
        self.book_tomorrow("newest", base.BOB)
        bob.confirm("moved", "Cancel Reservation")
        self.assertEqual("cancelled", self.queue().reservation(moved.id).state)

        self.wait_for_job(failing, "failed")
        opener = extends.action("onerror", "Extend")
        self.assertIn("The job is over", extends.refusal(extends.fill(opener)))
        cancels.confirm_for_all_rows("Cancel Jobs")
        self.assertIn(f"{AS_TEXT}: The job has already failed.", cancels.messages)
        self.assertIn("Cancelled Job: other", cancels.messages)
        self.assertEqual("cancelled", self.queue().job(waiting.id).state)

        # A pending reservation is refused too soon to be clicked, so another's button gets its id.
        refused = self.book_tomorrow("too-many", base.BOB, count=16, state="refused")
        button = bob.action("newest", "Cancel Reservation")
        button.evaluate(
            "(button, id) => button.value = `gpu_reservations__cancel__${id}`", refused.id
        )
        bob.confirm("newest", "Cancel Reservation")
        self.assertIn("too-many: It is already over (Refused).", bob.messages)

        self.sandbox.stop(cloud.QUEUE)
        self.addCleanup(self.sandbox.start, cloud.QUEUE)
        bob.confirm("newest", "Cancel Reservation")
        self.assertIn("The queue does not answer.", bob.messages)

    def test_actions_on_a_gpu_and_a_flavor_that_changed(self):
        address = self.address(1)
        self.nvlink("gpu", "cordon", HOST, address, "--apply")
        admin = self.visit("admin").open(f"{FLEET}hosts/{self.provider(HOST).id}/")
        admin.stop_following()
        self.nvlink("gpu", "uncordon", HOST, address, "--apply")
        admin.submit(admin.action(address, "Uncordon"))
        self.assertIn(f"Uncordoned: {address}", admin.messages)

        admin.open(PROJECT)
        self.admin.compute.delete_flavor(self.admin.compute.find_flavor("gpu.h100.x2"))
        self.addCleanup(self.nvlink, "flavor", "publish", "--apply")
        admin.fill(admin.action("gpu.h100.x2", "Launch"), name="late")
        self.assertIn("could not be found", " ".join(admin.notes))

    def test_a_shelved_jobs_snapshot_is_not_preselected(self):
        job = self.wait_for_job(self.queue_job("done", base.BOB), "running")
        self.queue(base.BOB).cancel(job.id)
        self.wait_for_job(job, "cancelled")
        self.wait(job.servers[0], "SHELVED_OFFLOADED")
        bob = self.visit("bob")
        for label in ("Launch", "Queue Job"):
            bob.fill(bob.open(PROJECT).action("gpu.h100.x1", label), name="next")
            self.assertIn("done-shelved", bob.page.locator("#id_image option").all_inner_texts())
            self.assertEqual("", bob.page.input_value("#id_image"))

    def test_a_refused_form_keeps_what_was_typed(self):
        script = "#!/bin/sh\nawk '{$1=$2}' </textarea> &amp; {$ 6*7 $}"
        name = f'"{MARKUP}'
        alice = self.visit("alice")
        dialog = alice.action("gpu.h100.x8", "Launch")
        address = dialog.get_attribute("href")
        button = alice.fill(dialog, name=name, count=3, user_data=script, **SERVER)
        self.assertIn("2 of 3", alice.refusal(button))
        self.assertEqual(name, alice.page.input_value("#id_name"))
        self.assertEqual(script, alice.page.input_value("#id_user_data"))

        # The same form as a page of its own, all of which AngularJS compiles.
        alice.open(address).page.select_option("#id_image", label="sandbox")
        for field, text in (("name", name), ("count", "3"), ("user_data", script)):
            alice.page.fill(f"#id_{field}", text)
        alice.submit(alice.page.locator("#nvlink_form input[type=submit]"))
        self.assertEqual(name, alice.page.input_value("#id_name"))
        self.assertEqual(script, alice.page.input_value("#id_user_data"))

    def test_an_administrator_cordons_a_gpu(self):
        server = self.boot("gpu.h100.x2", base.ALICE, name=MARKUP)
        host, (gpu, _) = self.guest(server).host, self.gpus(server)
        address = self.options.topology.kind_of(host).gpus[gpu].address
        admin = self.visit("admin").open(f"{FLEET}?fresh=1")
        self.assertEqual(2, admin.page.locator(".nvlink-host i.used").count())
        self.assertEqual(14, admin.page.locator(".nvlink-host i.free").count())
        admin.submit(admin.page.locator(".nvlink-host", has_text=host))

        button = admin.fill(admin.action(address, "Cordon"), reason="x" * 500)
        self.assertIn("Shorten it", admin.refusal(button))
        admin.page.fill("#id_reason", "<b>ECC</b>")
        admin.submit(button)
        self.assertIn(f"Cordoned {address}. {AS_TEXT} keeps it", admin.messages)
        self.assertEqual("<b>ECC</b>", admin.rows("gpu_devices")[gpu]["Reason"])
        self.assertEqual("<b>ECC</b>", self.nvlink_json("host", "show", host)[gpu]["cordon_reason"])
        self.assertOnlyText(admin)
        admin.photograph("host")
        admin.submit(admin.action(address, "Uncordon"))
        self.assertFalse(self.nvlink_json("host", "show", host)[gpu]["cordoned"])

        admin.open(f"{FLEET}capacity/")
        self.assertEqual(["14", "7", "3", "1"], admin.column("gpu_capacity", "Launchable"))
        admin.photograph("capacity")
        self.assertEqual([], admin.open(f"{FLEET}findings/").rows("gpu_findings"))
        self.nvlink("gpu", "cordon", host, "0000:ff:00.0", "--absent", "--apply")
        self.addCleanup(self.nvlink, "gpu", "uncordon", host, "0000:ff:00.0", "--apply")
        (found,) = admin.open(f"{FLEET}holds/?fresh=1").rows("gpu_holds")
        self.assertEqual(("cordon", "0000:ff:00.0"), (found["Kind"], found["GPUs"]))
        self.assertIn("no GPU host", admin.open(f"{FLEET}hosts/nowhere/").notes[0])

    def test_a_dead_host_is_the_same_as_in_the_tool(self):
        host = self.guest(self.boot("gpu.h100.x2", base.ALICE)).host
        (service,) = self.admin.compute.services(host=host, binary="nova-compute")
        self.admin.compute.update_service_forced_down(service, forced=True)
        self.addCleanup(self.admin.compute.update_service_forced_down, service, forced=False)
        (finding,) = self.nvlink_json("audit", exits=1)
        admin = self.visit("admin").open(f"{FLEET}findings/?fresh=1")
        (row,) = admin.rows("gpu_findings")
        self.assertEqual((finding["problem"], "alpha"), (row["Problem"], row["Project"]))
        admin.open(FLEET)
        self.assertEqual(8, admin.page.locator(".nvlink-host i.offline").count())
        admin.submit(admin.page.locator(".nvlink-host", has_text=host))
        self.assertEqual({"offline"}, set(admin.column("gpu_devices", "State")))
        self.assertIn("alice", admin.column("gpu_devices", "User"))

    def test_the_reports_filter(self):
        server = self.boot("gpu.h100.x8", base.ALICE, name="train")
        host, address = self.guest(server).host, self.address(0)
        (other,) = set(self.options.hosts) - {host}
        self.nvlink("gpu", "cordon", host, address, "--reason", "ECC", "--apply")
        self.addCleanup(self.nvlink, "gpu", "uncordon", host, address, "--apply")
        page = self.visit("admin").page
        page.goto("about:blank")
        page.set_content(self.nvlink("report", "--html").stdout)
        for words, expected in (
            *((each, {host}) for each in ("alpha", "ALICE", "cordoned", "ecc", "train alpha")),
            ("free", {other}),
            (address, {host, other}),
            *((each, set()) for each in ("held", "missing", "beta")),
        ):
            page.fill("input[type=search]", words)
            shown = page.locator(".host:visible .name span").all_inner_texts()
            self.assertEqual(expected, set(shown), words)

    def test_horizons_own_dialog_shows_the_refusal(self):
        for _ in range(2):
            self.boot("gpu.h100.x8", base.BOB)
        alice = self.visit("alice").open("/project/instances/")
        page = alice.page
        page.get_by_text("Launch Instance").first.click()
        page.fill("#name", "late")
        for step, choice in (("Source", "sandbox"), ("Flavor", "gpu.h100.x4")):
            page.locator(".modal .nav-item", has_text=step).click()
            page.locator(".modal tr:visible", has_text=choice).locator("button").click()

        def assertRefused(words):
            page.locator(".modal button.finish").click()
            reason = page.locator(".modal .error-message:visible", has_text=words)
            reason.wait_for()
            base.wait_for(lambda: 0 <= reason.bounding_box()["y"] < 700, "the reason in view", 5)
            self.assertNotRegex(alice.messages, "Scheduled creation|Insufficient permissions")

        assertRefused("No host has a free h100 GPU. Try again later")
        alice.photograph("wizard")
        self.delete()
        project_id = self.connections[base.ALICE].current_project_id
        self.admin.compute.update_quota_set(project_id, instances=0)
        self.addCleanup(self.admin.compute.revert_quota_set, project_id)
        assertRefused("Quota exceeded for instances")

    def test_without_the_queue_and_the_middleware(self):
        alice = self.visit("alice")
        self.sandbox.stop(cloud.QUEUE)
        self.addCleanup(self.sandbox.start, cloud.QUEUE)
        for tab in ("", "jobs/"):
            (note,) = alice.open(PROJECT + tab).notes
            self.assertRegex(note, "^The queue does not answer[^:]*$")

        service = self.admin.identity.find_service(cloud.QUEUE)
        self.admin.identity.update_service(service, is_enabled=False)
        self.addCleanup(self.admin.identity.update_service, service.id, is_enabled=True)
        self.addCleanup(self.reconfigure, self.options)
        self.reconfigure(dataclasses.replace(self.options, middleware=False))
        alice = self.visit("alice")
        self.assertEqual(["This cloud does not tell how many servers fit."], alice.notes)
        self.assertEqual(["Unknown"] * 4, alice.column("gpu_flavors", "Fit Now"))
        self.assertEqual(["Launch"] * 4, alice.column("gpu_flavors", "Actions"))
        alice.submit(alice.fill(alice.action("gpu.h100.x2", "Launch"), name="pair", **SERVER))
        self.until(alice, f"{PROJECT}servers/", "gpu_servers", "Status", ["ACTIVE"])
        self.assertEqual(["This cloud does not tell which GPUs a server has."], alice.notes)
        admin = self.visit("admin")
        self.assertEqual(2, admin.open(FLEET).page.locator(".nvlink-host i.used").count())
        for visitor, path in ((alice, f"{PROJECT}reservations/"), (admin, f"{FLEET}queue/")):
            self.assertIn("has no queue", visitor.open(path).notes[0])

    def reconfigure(self, wanted):
        self.sandbox.configure(wanted)
        self.sandbox.restart("nova-api")

    def test_1000_hosts_and_500_jobs(self):
        state = self.sandbox.state
        state.ports[large.NAME] = self.sandbox.reserve_port()
        self.sandbox.layout.save(state)
        program = [sys.executable, "-m", large.__name__]
        self.sandbox.run_program(large.NAME, program, {"PYTHONPATH": str(base.ROOT)})
        self.addCleanup(self.sandbox.stop, large.NAME)
        admin = self.visit("admin", large.NAME).open(FLEET)
        self.assertEqual(1000, admin.page.locator(".nvlink-host").count())
        self.assertFits(admin, "large-map")

        admin.open(f"{FLEET}hosts/")
        admin.submit(admin.page.get_by_text("Next").first)
        self.assertEqual([f"gpu-{n:04}" for n in range(20, 40)], admin.column("gpu_hosts", "Host"))
        admin.search("GPU-099")
        self.assertEqual(10, len(admin.rows("gpu_hosts")))
        admin.search("gpu-01")
        admin.submit(admin.page.get_by_text("Next").first)
        self.assertEqual("gpu-0120", admin.column("gpu_hosts", "Host")[0])

        for path, table in ((f"{PROJECT}jobs/", "gpu_jobs"), (f"{FLEET}jobs/", "gpu_all_jobs")):
            places = admin.open(f"{path}?page=25").column(table, "Place")
            self.assertEqual([str(place) for place in range(481, 501)], places)
        self.assertEqual("Page 25 of 25, 500 rows in all.", admin.page.inner_text(".nvlink-page"))
        admin.photograph("all-jobs")
        self.assertEqual(20, len(admin.open(f"{FLEET}queue/?page=nonsense").rows("gpu_projects")))
