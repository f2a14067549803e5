"""No job is lost or started twice, whatever dies. ``Steps.clear`` looks for what is left behind."""

import sys
import time

from nvlink_sched.queue import client, schema
from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.sandbox import base

SETTINGS = "lease_seconds = 1\nlost_seconds = 8\n"


class Surviving:
    copies = ("first",)

    def start_dying_copies(self):
        steps = self.sandbox.layout.root / "steps"
        steps.write_text("")
        self.sandbox.stop(sandbox_cloud.QUEUE)
        self.addCleanup(self.sandbox.restart, sandbox_cloud.QUEUE)
        for name in ("api", *self.copies):
            program = [sys.executable, "-m", "tests.production.dying", name]
            arguments = [str(self.sandbox.layout.queue_conf), str(steps)]
            self.sandbox.run_program(name, program + arguments, {"PYTHONPATH": str(base.ROOT)})
            self.addCleanup(self.sandbox.stop, name)
        return steps

    def ever_created(self, name):
        query = {"all_projects": True, "name": f"^{name}", "changes_since": "2000-01-01"}
        return sorted(server.id for server in self.admin.compute.servers(**query))

    def test_a_kill_at_every_step(self):
        steps = self.start_dying_copies()
        cheap = self.run_job("cheap", "--gpus 8 --count 2 --preemptible", base.BOB)
        urgent = self.run_job("urgent", "--gpus 4 --count 2")
        self.job(cheap.id, state="preempted", preemptions=1)
        for server in urgent.servers:
            self.assertOnOneGroup(server, 4)

        self.cli("job cancel urgent --delete-servers", base.ALICE)
        self.assertEqual(0, self.tidied(urgent.id, "cancelled").failed_tries)
        self.job(cheap.id, state="running", servers=cheap.servers)
        self.assertEqual(cheap.servers, sorted(guest.id for guest in self.sandbox.guests()))
        self.cli("job cancel cheap", base.BOB)
        self.tidied(cheap.id, "cancelled")
        self.clear()

        self.assertEqual(urgent.servers, self.ever_created("urgent"))
        self.assertEqual(cheap.servers, self.ever_created("cheap"))
        for server in cheap.servers:
            # A copy that does not know whether a shelve was sent locks the server to try again.
            aside = ("shelveOffload", "lock", "unlock")
            done = [name for name in self.actions(server) if name not in aside]
            self.assertFalse(self.server(server).is_locked)
            self.assertEqual(["create", "stop", "shelve", "unshelve", "stop", "shelve"], done)
        kills = steps.read_text()
        print(f"Copies: {len(self.copies)}. Kills: {len(kills.splitlines())}.", file=sys.stderr)
        calls = (
            "POST /servers ",
            "os-stop'",
            "shelve'",
            "unshelve'",
            "forceDelete",
            "DELETE /OS-TRUST",
        )
        for call in (*calls, "PUT /servers//metadata", "PUT /resource_providers//traits"):
            self.assertRegex(kills, f"before .*{call}")
            self.assertRegex(kills, f"after .*{call}")

    def test_a_cancel_at_any_moment_of_a_start(self):
        for number, state in enumerate(("waiting", "starting", "running")):
            key = self.submit(f"brief{number}", "--gpus 2 --count 2 --delete-servers")
            if state != "waiting":
                self.until(lambda: self.job(key).state in (state, "running"), state)  # noqa: B023
            self.cli(f"job cancel {key} --wait", base.ALICE)
        self.clear()
        self.assertEqual([], self.all_servers())

    def test_other_services_go_away(self):
        for service in ("keystone", "nova-api", "placement"):
            name = f"without-{service}"
            key = self.submit(name, "--gpus 4 --count 2 --time-limit 4s")
            self.until(lambda: self.job(key).state != "waiting", "its turn")  # noqa: B023
            self.sandbox.stop(service)
            time.sleep(4)
            self.sandbox.restart(service)
            job = self.tidied(key, "ended")
            own = sorted(job.servers + job.kept_servers)
            ran = [each for each in self.ever_created(name) if "shelve" in self.actions(each)]
            self.assertEqual((2, own, own), (len(job.servers), self.all_servers(), ran))
            self.delete()

    def test_a_trust_whose_client_died_is_deleted(self):
        alice = client.Client(self.connections[base.ALICE])
        info = alice.call("GET", "/info", schema.Info)
        alice._make_trust(info, schema.TRUST_MARK)
        of_another_queue = schema.Info("another", info.trustee_user_id, ["member"])
        others = alice._make_trust(of_another_queue, schema.TRUST_MARK)
        self.addCleanup(self.admin.identity.delete_trust, others)
        self.until(lambda: [each.id for each in self.trusts()] == [others], "the orphan to go")

    def test_a_job_whose_trust_is_deleted_fails_but_gives_its_gpus_back(self):
        running = self.run_job("running", "--gpus 8 --count 2")
        waiting = self.submit("waiting", "--gpus 1")
        for trust in self.trusts():
            self.admin.identity.delete_trust(trust)
        self.cli("job cancel running", base.ALICE)
        self.tidied(running.id, "cancelled")
        self.assertIn("Submit it again", self.job(waiting, state="failed").message)
        self.assertEqual([], self.sandbox.guests())
