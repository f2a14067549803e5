"""No disk is destroyed unasked, and a job goes on with the servers that it had."""

from nvlink_sched.model import specs
from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.sandbox import base
from tests.sandbox.queueing.steps import SHELVED

QUEUE_ONLY = {specs.QUEUE: "required", specs.INTERLOCK: "required"}


class Keeping:
    @property
    def alice(self):
        return self.connections[base.ALICE]

    def building_job(self, flags, stalled_host):
        """A job whose servers on one host stay in BUILD, until the returned function is called."""
        process = self.process_of(sandbox_cloud.compute(stalled_host))
        process.suspend()
        self.addCleanup(process.resume)
        key = self.submit("slow", flags)
        self.until(lambda: self.job(key).servers, "its servers")
        return self.job(key), process.resume

    def test_servers_that_came_up_while_the_queue_was_down_are_kept(self):
        job, go_on = self.building_job("--gpus 4 --count 3", "hgx-2")
        self.sandbox.stop(sandbox_cloud.QUEUE)
        go_on()
        deleted, shelved, locked = map(self.wait, job.servers)
        self.delete(deleted)
        self.alice.compute.shelve_server(shelved)
        self.wait(shelved, SHELVED)
        self.alice.compute.lock_server(locked)
        self.sandbox.restart(sandbox_cloud.QUEUE)
        self.assertIn("Deleted: 1 of its 3 servers.", self.tidied(job.id, "failed").message)
        self.assertEqual([SHELVED] * 2, self.statuses([shelved.id, locked.id]))

    def test_a_cancel_during_a_start_keeps_what_has_run(self):
        job, go_on = self.building_job("--gpus 2 --count 6", "hgx-2")
        self.until(lambda: "ACTIVE" in self.statuses(job.servers), "a server to be active")
        self.assertIn("BUILD", self.statuses(job.servers))
        self.cli("job cancel slow", base.ALICE)
        go_on()
        self.assertEqual(job.servers, self.tidied(job.id, "cancelled").servers)
        self.assertEqual([SHELVED] * 6, self.statuses(job.servers))

    def test_no_lock_is_passed_to_delete_a_server(self):
        job = self.run_job("mine", "--gpus 1 --count 3")
        by_admin, by_owner, unlocked = job.servers
        self.admin.compute.lock_server(by_admin)
        self.alice.compute.lock_server(by_owner)
        done = self.cli("job cancel mine --delete-servers --wait", base.ALICE, exits=1)
        self.assertIn("locked are shelved, and not deleted", done.rows["message"])
        self.assertEqual([by_admin, by_owner], self.all_servers())
        self.assertEqual([], self.sandbox.guests())
        for server in (by_admin, by_owner):
            self.assertEqual([(job.project_id, "active")], self.images_of(server))

        self.alice.compute.unlock_server(by_owner)
        self.cli("job cancel mine --delete-servers --wait", base.ALICE, exits=1)
        self.assertEqual([by_admin], self.all_servers())
        self.assertEqual([[], []], [self.images_of(each) for each in (by_owner, unlocked)])

    def test_an_ephemeral_disk_goes_only_with_its_owners_word(self):
        scratch = self.own_flavor("scratch", "h100:2", ephemeral=1)
        self.assertIn("--discard-ephemeral", self.submit("no", "--flavor scratch", exits=2))
        agreed = self.run_job("yes", "--flavor scratch --discard-ephemeral --time-limit 1s")
        self.assertEqual([SHELVED], self.statuses(self.tidied(agreed.id, "ended").servers))

        self.own_flavor("plain", "h100:1")
        job = self.run_job("grown", "--flavor plain")
        (server,) = job.servers
        self.alice.compute.resize_server(server, scratch)
        self.wait(server, "VERIFY_RESIZE")
        said = self.cli("job cancel grown --wait", base.ALICE, exits=1).rows["message"]
        self.assertIn("cannot be shelved without a loss", said)
        self.assertEqual((["SHUTOFF"], {server: 2}), (self.statuses([server]), self.billed()))
        self.alice.compute.start_server(server)
        self.job(job.id, cleanup=None, servers=[])
        self.assertEqual("ACTIVE", self.wait(server).status)

    def test_a_job_goes_on_after_its_limit_and_after_a_cancel(self):
        self.own_flavor("batch", "h100:2", QUEUE_ONLY)
        job = self.run_job("long", "--flavor batch --count 2 --time-limit 2s")
        self.assertIn("Only a job that has", self.cli("job resume long", base.ALICE, exits=1).err)
        self.tidied(job.id, "ended")
        self.assertIn("There is no job", self.cli(f"job resume {job.id}", base.BOB, exits=2).err)
        resumed = self.cli("job resume long --time-limit 1h --wait", base.ALICE).rows
        self.assertEqual(("running", job.servers), (resumed["state"], resumed["servers"]))
        for server in job.servers:
            self.assertOnOneGroup(server, 2)
            self.assertEqual({}, self.server(server).metadata)

        self.cli("job cancel long", base.ALICE)
        self.job(job.id, state="cancelled")
        resumed = self.cli("job resume long --wait", base.ALICE).rows
        self.assertEqual((job.servers, 3600), (resumed["servers"], resumed["time_limit_s"]))
        self.cli("job cancel long --delete-servers --wait", base.ALICE)
        self.assertIn("no server left", self.cli("job resume long", base.ALICE, exits=1).err)

    def test_a_server_that_its_owner_unshelves_has_no_notice_and_is_left_alone(self):
        job = self.run_job("brief", "--gpus 1 --count 2 --time-limit 2s")
        taken, _ = self.tidied(job.id, "ended").servers
        self.alice.compute.unshelve_server(taken)
        self.assertEqual({}, self.wait(taken).metadata)
        self.cli("job cancel brief --delete-servers --wait", base.ALICE)
        self.assertEqual(([taken], ["ACTIVE"]), (self.all_servers(), self.statuses([taken])))

    def test_a_locked_server_is_preempted_and_resumes(self):
        self.fill("hgx-2", 8)
        cheap = self.run_job("cheap", "--gpus 4 --count 2 --preemptible")
        self.alice.compute.lock_server(cheap.servers[0])
        self.admin.compute.lock_server(cheap.servers[1])
        self.run_job("urgent", "--gpus 8", base.BOB)
        self.tidied(cheap.id, "preempted")
        # This lock is set on the shelf, and so is meant to keep the server there.
        self.admin.compute.lock_server(cheap.servers[0])
        self.cli("job cancel urgent --delete-servers", base.BOB)
        self.assertIn("An administrator has locked", self.job(cheap.id, reason="paused").message)
        self.until(lambda: not self.held("hgx-1"), "its hold to go")
        self.admin.compute.unlock_server(cheap.servers[0])
        self.assertEqual(0, self.job(cheap.id, state="running").failed_tries)
        self.assertTrue(self.server(cheap.servers[1]).is_locked)

    def test_shelved_servers_fill_the_quota_and_one_command_tidies_up(self):
        self.set_quota(base.ALICE, instances=3)
        for key in [self.submit(name, "--gpus 1 --time-limit 1s") for name in "abc"]:
            self.tidied(key, "ended")
        key = self.submit("next", "--gpus 1")
        self.assertIn("the project has 3. To delete those", self.job(key, reason="quota").message)
        self.assertIn("no job", self.cli("job cancel a x --delete-servers", base.ALICE, 2).err)
        self.assertEqual(3, len(self.all_servers()))
        states = self.cli("job cancel a b --delete-servers --wait", base.ALICE).rows
        self.assertEqual(["ended", "ended"], list(states.values()))
        running = self.job(key, state="running")
        self.cli("job cancel --ended --delete-servers --wait", base.ALICE)
        self.assertEqual(running.servers, self.all_servers())

    def test_a_purge_keeps_the_ledger_the_metrics_and_jobs_with_servers(self):
        kept = self.submit("kept", "--gpus 1 --time-limit 1s")
        gone = self.submit("gone", "--gpus 2 --time-limit 1s --delete-servers")
        for key in (kept, gone):
            self.tidied(key, "ended")
        self.assertEqual({}, self.billed())

        def figures():
            hours = [row["gpu_hours"] for row in self.cli("usage --by server").rows]
            return hours, self.queue.status().waits

        def names():
            return [job.name for job in self.queue.jobs(all="true", all_projects="true")]

        def is_purged():
            self.cli("queue purge --older-than 0 --apply")
            return "gone" not in names()

        before = figures()
        self.cli("queue purge --older-than 0 --apply", base.ALICE, exits=2)
        self.assertEqual(0, self.cli("queue purge --older-than 1d --apply").rows["jobs"])
        self.until(lambda: self.cli("queue purge --older-than 0").rows["jobs_kept"], "a closed job")
        self.assertIn("gone", names())
        self.until(is_purged, "the purge")
        self.assertIn("kept", names())
        self.assertEqual(before, figures())
