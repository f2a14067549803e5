"""GPUs come back, whatever a tenant, a host or Glance does."""

import contextlib
import threading

from openstack import exceptions as sdk

from nvlink_sched.cloud import holds
from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.sandbox import base
from tests.sandbox.queueing.steps import SHELVED


class Recovering:
    def failing_cleanups(self):
        return [each.problem for each in self.queue.status().failing_cleanups]

    def test_a_job_ends_when_all_its_servers_have_powered_off(self):
        compute = self.connections[base.ALICE].compute
        job = self.run_job("done", "--gpus 4 --count 2 --time-limit 12h")
        first, second = job.servers
        compute.stop_server(first)
        self.wait(first, "SHUTOFF")
        compute.reboot_server(second, "HARD")
        self.wait(second)
        self.admin.compute.migrate_server(second)
        self.wait(second, "VERIFY_RESIZE")
        compute.confirm_server_resize(second)
        self.wait(second)
        self.assertEqual(job.stops_at, self.job(job.id, state="running").stops_at)
        compute.stop_server(second)
        self.assertIn("All its servers have powered off.", self.tidied(job.id, "ended").message)
        self.assertEqual(([SHELVED] * 2, {}), (self.statuses(job.servers), self.billed()))

    def test_a_dead_host_fails_its_job_and_is_tidied_up_when_it_returns(self):
        job = self.run_job("pair", "--gpus 8 --count 2")
        alive, dead = sorted(job.servers, key=lambda each: self.guest(each).host)
        self.sandbox.stop(sandbox_cloud.compute("hgx-2"))
        self.force_down("hgx-2")
        sentence = f"The host of server {self.server(dead).name} is down."
        self.assertIsNotNone(self.job(job.id, state="running", message=sentence).stops_at)
        failed = self.job(job.id, state="failed", cleanup="failing")
        self.assertNotIn("hgx", failed.message)
        self.wait(alive, SHELVED)
        self.assertEqual(({}, ["host-down"]), (self.billed(), self.failing_cleanups()))
        self.assertIn('failing_cleanups{problem="host-down"} 1.0', self.nvlink("metrics").stdout)

        self.cli("job resume pair", base.ALICE)
        self.job(job.id, reason="cleanup")
        self.assertEqual([], self.held("hgx-1"))
        self.sandbox.restart(sandbox_cloud.compute("hgx-2"))
        self.force_down("hgx-2", False)
        self.assertEqual(job.servers, self.job(job.id, state="running").servers)

    def test_a_job_on_a_dead_host_can_be_cancelled(self):
        job = self.run_job("stranded", "--gpus 8")
        (server,) = job.servers
        host = self.guest(server).host
        self.force_down(host)
        self.cli("job cancel stranded", base.ALICE)
        self.job(job.id, state="cancelled", cleanup="failing")
        self.assertEqual([], self.images_of(server))
        self.force_down(host, False)
        self.tidied(job.id, "cancelled")
        self.assertEqual([(job.project_id, "active")], self.images_of(server))

    def test_a_server_in_error_fails_its_job_unless_it_is_mended_in_time(self):
        job = self.run_job("pair", "--gpus 1 --count 2")
        sentence = f"Server {self.server(job.servers[0]).name} is in ERROR."
        self.admin.compute.reset_server_state(job.servers[0], "error")
        self.job(job.id, state="running", message=sentence)
        self.admin.compute.reset_server_state(job.servers[0], "active")
        self.job(job.id, state="running", message="", stops_at=None)
        self.admin.compute.reset_server_state(job.servers[0], "error")
        self.assertIn(sentence, self.tidied(job.id, "failed").message)
        self.assertEqual([SHELVED] * 2, self.statuses(job.servers))

    def test_an_owner_cannot_keep_a_server_busy_past_its_limit(self):
        compute = self.connections[base.ALICE].compute
        job = self.run_job("selfish", "--gpus 1 --count 3 --time-limit 3s")
        actions = ({"rescue": None}, {"createImage": {"name": "again"}}, {"os-start": None})
        done = threading.Event()

        def insist(server, action):
            while not done.wait(0.2):
                compute.post(f"/servers/{server}/action", json=action)

        threads = [threading.Thread(target=insist, args=each) for each in zip(job.servers, actions)]
        for thread in threads:
            thread.start()
            self.addCleanup(thread.join)
        self.addCleanup(done.set)
        self.tidied(job.id, "ended")
        self.assertEqual(([SHELVED] * 3, []), (self.statuses(job.servers), self.sandbox.guests()))
        self.assertEqual([False] * 3, [self.server(each).is_locked for each in job.servers])

    def assertSurvivesGlance(self, rule):
        job = self.run_job("stuck", "--gpus 8")
        (server,) = job.servers
        mend = self.fail_requests("glance", rule)
        self.cli("job cancel stuck", base.ALICE)
        self.job(job.id, state="cancelled", cleanup="failing")
        self.assertEqual(([], {}), (self.sandbox.guests(), self.billed()))
        self.assertIn(f"(failing): the GPUs of server {server}", self.cli("queue show").err)
        self.until(lambda: self.actions(server).count("shelve") >= 3, "three tries")
        self.assertLessEqual(len(self.images_of(server)), 1)
        mend()
        self.tidied(job.id, "cancelled")
        self.assertEqual([(job.project_id, "active")], self.images_of(server))
        self.until(lambda: not self.failing_cleanups(), "the alert to end")
        self.assertEqual(
            job.servers, self.cli("job resume stuck --wait", base.ALICE).rows["servers"]
        )

    def test_glance_refuses_the_image(self):
        self.assertSurvivesGlance("403 POST /v2/images$")

    def test_the_upload_fails(self):
        self.assertSurvivesGlance("413 PUT /v2/images/.*/file")

    def test_an_owner_cannot_keep_gpus_by_deleting_each_image_of_the_shelve(self):
        job = self.run_job("selfish", "--gpus 8")
        (server,) = job.servers
        mend = self.fail_requests("glance", "413 PUT /v2/images/.*/file")
        self.cli("job cancel selfish", base.ALICE)
        self.job(job.id, cleanup="failing")
        # While nova-compute stands still, the next shelve has made its image and not filled it.
        compute = self.process_of(sandbox_cloud.compute(self.server(server).compute_host))
        self.until(lambda: not self.server(server).task_state, "the shelve to fail")
        compute.suspend()
        self.addCleanup(compute.resume)
        self.until(lambda: self.server(server).task_state and self.images_of(server), "a retry")
        own = self.connections[base.ALICE].image.images()
        self.assertEqual([], [each for each in own if each.name == "selfish-shelved"])
        mend()
        compute.resume()
        self.tidied(job.id, "cancelled")
        self.assertEqual([(job.project_id, "active")], self.images_of(server))
        self.assertFalse(self.server(server).is_locked)

    def test_a_job_whose_victim_cannot_be_shelved_stops_no_other(self):
        victims = [self.run_job(name, "--gpus 8 --preemptible", base.BOB) for name in "ab"]
        mend = self.fail_requests("glance", "413 PUT /v2/images/.*/file")
        key = self.submit("urgent", "--gpus 8")
        failing = self.until(lambda: self.queue.status().failing_cleanups, "a failing cleanup")
        server, (spared,) = failing[0].server_id, [j for j in victims if j.id != failing[0].job_id]
        self.until(lambda: self.actions(server).count("shelve") >= 4, "four tries")
        self.assertIsNone(self.job(spared.id, state="running").stops_at)
        mend()
        self.job(key, state="running")

    def test_a_preempted_job_whose_image_is_deleted_fails_and_holds_nothing(self):
        self.fill("hgx-2", 8)
        cheap = self.run_job("cheap", "--gpus 8 --preemptible")
        self.run_job("urgent", "--gpus 1", base.BOB)
        images = self.connections[base.ALICE].image
        images.delete_image(images.find_image("cheap-shelved", ignore_missing=False))
        self.assertIn("cheap-shelved, which had", self.job(cheap.id, state="failed").message)
        self.until(lambda: not holds.names(self.admin), "its hold to go")
        self.assertEqual([SHELVED], self.statuses(cheap.servers))
        self.assertIn("has been deleted", self.cli("job resume cheap", base.ALICE, exits=1).err)

    def test_one_projects_failing_quota_and_one_hosts_failing_hold_stall_nobody_else(self):
        beta = self.connections[base.BOB].current_project_id
        limited = self.run_job("limited", "--gpus 8 --time-limit 6s")
        host = self.guest(limited.servers[0]).host
        (root,) = self.admin.placement.resource_providers(name=host)
        bobs = self.submit("bobs", "--gpus 8 --count 2", base.BOB)
        self.job(bobs, place=1)
        self.fail_requests("nova-api", f"403 GET .*/limits.*{beta}")
        self.fail_requests("placement", f"503 PUT /resource_providers/{root.id}/traits")
        self.tidied(limited.id, "ended")
        (server,) = self.run_job("other", "--gpus 1").servers
        self.assertNotEqual(host, self.guest(server).host)

    def test_limits_and_cancels_hold_while_the_fleet_cannot_be_read(self):
        limited = self.run_job("limited", "--gpus 1 --time-limit 8s")
        cancelled = self.run_job("cancelled", "--gpus 1")
        self.fail_requests("placement", r"403 GET /resource_providers($|\?)")
        self.cli("job cancel cancelled", base.ALICE)
        self.job(cancelled.id, state="cancelled")
        self.job(limited.id, state="ended")
        self.assertEqual([], self.sandbox.guests())

    @contextlib.contextmanager
    def newcomer(self):
        """A user with a project of their own, and the queue's client for them."""
        identity = self.admin.identity
        project = identity.create_project(name="gamma", domain_id="default")
        user = identity.create_user(name="carol", domain_id="default", password="Secret-1")
        identity.assign_project_role_to_user(project, user, identity.find_role("member"))
        try:
            yield project, user, self.client_for("carol", "Secret-1", "gamma")
        finally:
            with contextlib.suppress(sdk.NotFoundException):
                identity.delete_user(user)
                identity.delete_project(project)

    def test_the_job_and_the_booking_of_a_deleted_project_end(self):
        self.fill("hgx-1", 1)
        with self.newcomer() as (_, _, queue):
            self.cli("share set gamma --booking-allowance h100=1")
            booking = queue.reserve(self.new_reservation("gpu.h100.x1", ahead_s=86400))
            self.until(lambda: queue.reservation(booking.id).state == "booked", "the booking")
            job = queue.submit(self.new_job("gpu.h100.x8", count=2, time_limit_s=3600))
            self.until(lambda: len(self.held("hgx-1") + self.held("hgx-2")) == 16, "its holds")
        self.until(lambda: not holds.names(self.admin), "its holds to go")
        self.assertIn(self.job(job.id).state, ("failed", "cancelled"))
        self.assertEqual("cancelled", self.queue.reservation(booking.id).state)

    def test_a_job_pauses_while_its_user_has_no_role(self):
        (last,) = self.fill("hgx-1", 1)
        identity, member = self.admin.identity, self.admin.identity.find_role("member")
        with self.newcomer() as (project, user, queue):
            job = queue.submit(self.new_job("gpu.h100.x8", count=2))
            self.job(job.id, place=1)
            identity.unassign_project_role_from_user(project, user, member)
            self.assertIn("federated login", self.job(job.id, reason="paused").message)
            self.until(lambda: not holds.names(self.admin), "its holds to go")
            self.delete(last)
            identity.assign_project_role_to_user(project, user, member)
            self.assertEqual(0, self.job(job.id, state="running").failed_tries)
