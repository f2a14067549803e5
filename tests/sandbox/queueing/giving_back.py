"""Time limits, preemption, and the servers that must be left alone."""

from tests.sandbox import base
from tests.sandbox.queueing.steps import SHELVED


class GivingBack:
    def test_at_the_time_limit(self):
        bystander = self.boot("gpu.h100.x1", base.ALICE, name="kept")
        stopped = self.boot("gpu.h100.x1", base.ALICE)
        self.admin.compute.stop_server(stopped)
        kept = self.run_job("kept", "--gpus 2 --model h100 --time-limit 8s")
        self.connections[base.ALICE].compute.lock_server(kept.servers[0])
        deleted = self.run_job("deleted", "--gpus 2 --model h100 --time-limit 3s --delete-servers")

        said = self.tidied(kept.id, "ended").message
        self.assertEqual("Its time is up. Its servers are shelved.", said)
        server = self.server(kept.servers[0])
        self.assertEqual((SHELVED, {}, True), (server.status, server.metadata, server.is_locked))
        self.tidied(deleted.id, "ended")
        self.assertEqual(["create", "stop", "delete"], self.actions(deleted.servers[0]))
        self.assertEqual(["create"], self.actions(bystander))
        self.assertEqual(["create", "stop"], self.actions(stopped))
        self.assertEqual([bystander.id], [guest.id for guest in self.sandbox.guests()])

    def test_the_least_is_preempted_and_resumes(self):
        (direct,) = self.fill("hgx-2", 8)
        large = self.run_job("large", "--gpus 4 --model h100 --preemptible", base.BOB)
        firm = self.run_job("firm", "--gpus 2 --model h100 --priority low", base.BOB)
        small = self.run_job("small", "--gpus 2 --model h100 --preemptible", base.BOB)
        whole = self.submit("whole", "--gpus 8 --model h100 --priority low")
        self.job(whole, reason="gpus")

        urgent = self.run_job("urgent", "--gpus 2 --model h100")
        (victim,) = self.job(small.id, state="preempted", preemptions=1).servers
        self.assertEqual(SHELVED, self.server(victim).status)

        self.cli("job cancel urgent", base.ALICE)
        self.assertEqual([victim], self.job(small.id, state="running").servers)
        self.assertOnOneGroup(victim, 2)
        self.assertEqual({}, self.server(victim).metadata)
        self.assertEqual(SHELVED, self.server(urgent.servers[0]).status)
        for untouched in (direct, *large.servers, *firm.servers):
            self.assertEqual(["create"], self.actions(untouched))

    def test_nothing_is_preempted_before_its_minimum_run(self):
        self.configure("min_run_seconds = 3600")
        young = self.run_job("young", "--gpus 8 --model h100 --count 2 --preemptible", base.BOB)
        self.job(self.submit("urgent", "--gpus 1 --model h100"), reason="gpus")
        self.assertIsNone(self.job(young.id, state="running").stops_at)

    def test_a_guest_has_notice_until_the_stop_is_called_off(self):
        self.configure("notice_seconds = 600")
        self.fill("hgx-2", 8)
        (server,) = self.run_job("brief", "--gpus 8 --time-limit 5m --preemptible").servers

        def notice():
            return self.server(server).metadata.get("nvlink_notice", "")

        self.assertRegex(self.until(notice, "the notice"), r"^time-limit \d{4}-.*Z$")
        self.cli("job extend brief --by 1h", base.ALICE)
        self.until(lambda: not notice(), "the notice to go")
        self.submit("urgent", "--gpus 1", base.BOB)
        self.assertRegex(self.until(notice, "the notice"), r"^preempted \d{4}-.*Z$")

    def test_a_job_ends_with_its_last_server(self):
        job = self.run_job("mine", "--gpus 1 --model h100 --count 2 --time-limit 1h")
        self.delete(job.servers[0])
        self.job(job.id, servers=job.servers[1:])
        self.delete(job.servers[1])
        self.job(job.id, state="ended")

    def test_servers_that_stay_stopped_are_shelved_as_an_option(self):
        running, stopped, locked = self.fill("hgx-1", 1, 1, 1)
        plain = self.create_flavor("plain")
        self.addCleanup(self.admin.compute.delete_flavor, plain)
        without_gpus = self.boot(plain)
        scratch = self.boot(self.own_flavor("scratch", "h100:1", ephemeral=1))
        for server in (locked, without_gpus, scratch, stopped):
            self.admin.compute.stop_server(server)
            self.wait(server, "SHUTOFF")
        self.admin.compute.lock_server(locked)
        mend = self.fail_requests("glance", "403 POST /v2/images$")
        self.configure("shelve_stopped_after_seconds = 1\nlost_seconds = 2")
        self.until(lambda: self.actions(stopped).count("shelve") > 1, "a second try")
        mend()
        self.wait(stopped, SHELVED)
        self.assertEqual(
            ["ACTIVE", "SHUTOFF", "SHUTOFF", "SHUTOFF"],
            self.statuses(each.id for each in (running, locked, without_gpus, scratch)),
        )
        self.assertEqual([(stopped.project_id, "active")], self.images_of(stopped.id))
