"""CI submits with an application credential, and other tools create a job's servers."""

import openstack
from openstack import exceptions as sdk

from nvlink_sched import exceptions
from nvlink_sched.queue import client
from nvlink_sched.sandbox import layout
from tests.sandbox import base
from tests.sandbox.queueing import keeping, steps


class OtherTools:
    def credential(self, name, **limits):
        alice = self.connections[base.ALICE]
        made = alice.identity.create_application_credential(alice.current_user_id, name, **limits)
        self.addCleanup(alice.identity.delete_application_credential, alice.current_user_id, made)
        login = {
            "auth_url": self.sandbox.state.url("keystone"),
            "application_credential_id": made.id,
            "application_credential_secret": made.secret,
        }
        cloud = openstack.connect(
            load_yaml_config=False,
            load_envvars=False,
            auth_type="v3applicationcredential",
            auth=login,
            region_name=layout.REGION,
        )
        cloud.session.session.trust_env = False
        return client.Client(cloud)

    def test_ci_submits_after_one_step_by_a_person(self):
        ci, new = self.credential("ci"), self.new_job("gpu.h100.x1")
        self.assertIn(
            "run 'job authorize'", str(self.assertRaises(exceptions.Error, ci.submit, new))
        )
        self.addCleanup(client.Client(self.connections[base.ALICE]).revoke)
        for _ in range(2):
            self.nvlink("job", "authorize", cloud=base.ALICE)
        first, second = ci.submit(new), ci.submit(new)
        self.assertNotEqual(first.id, second.id)
        self.job(second.id, state="running")
        ci.cancel(self.job(first.id, state="running").id)
        self.tidied(first.id, "cancelled")
        self.job(ci.resume(first.id).id, state="running")
        (trust,) = self.trusts()

        reader = self.credential("reader", roles=[{"name": "reader"}])
        self.assertRaises(client.Forbidden, reader.submit, new)
        new.trust_id, bob = trust.id, client.Client(self.connections[base.BOB])
        self.assertIn(
            "a trust from you",
            str(self.assertRaises(exceptions.Error, bob.call, "POST", "/jobs", dict, new)),
        )
        self.nvlink("job", "authorize", "--revoke", cloud=base.ALICE)
        self.assertRaises(exceptions.Error, ci.submit, new)

    def granted(self, flags):
        self.own_flavor("batch", "h100:4", keeping.QUEUE_ONLY)
        return self.cli(
            f"job submit own --flavor batch --own-servers --wait {flags}", base.ALICE
        ).rows

    def test_an_owners_servers_take_a_jobs_gpus_under_its_limit(self):
        job = self.granted("--count 2 --time-limit 25s")
        hint = {"scheduler_hints": {"nvlink_hold": job["hold"]}}
        self.assertRaises(sdk.ConflictException, self.boot, "batch", base.ALICE)
        self.boot("batch", base.BOB, "ERROR", **hint)
        servers = [self.boot("batch", base.ALICE, **hint).id for _ in range(2)]
        self.boot("batch", base.ALICE, "ERROR", **hint)
        self.assertCountEqual(servers, self.job(job["id"], state="running").servers)
        self.assertIn("Its time is up.", self.tidied(job["id"], "ended").message)
        self.assertEqual([steps.SHELVED] * 2, self.statuses(servers))
        self.cli("job resume own --time-limit 1h --wait", base.ALICE)
        self.assertOnOneGroup(servers[0], 4)

    def test_gpus_that_nobody_takes_are_billed_and_come_back(self):
        job = self.granted("--count 3 --timeout 100d")
        self.assertEqual({job["id"]: 12}, self.billed())
        self.assertIn("No server was created", self.job(job["id"], state="failed").message)
        self.until(lambda: not self.billed(), "its bill to end")

    def test_it_runs_with_the_servers_that_came_in_time(self):
        job = self.granted("--count 3")
        server = self.boot("batch", base.ALICE, scheduler_hints={"nvlink_hold": job["hold"]})
        self.job(job["id"], state="running", servers=[server.id])
        self.until(lambda: self.billed() == {server.id: 4}, "its bill to shrink")
