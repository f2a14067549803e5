"""A job that cannot start takes nothing."""

from nvlink_sched.cloud import holds
from nvlink_sched.sandbox import layout
from tests.sandbox import base
from tests.sandbox.queueing.steps import SHELVED
from tests.sandbox.tenants.accounting import UNIFIED_LIMITS


class Admitting:
    def test_a_quota_of_zero_is_no_room(self):
        for name in ("instances", "cores", "ram"):
            self.set_quota(base.ALICE, **{"instances": -1, "cores": -1, "ram": -1, name: 0})
            said = self.submit("none", "--gpus 8", exits=1)
            self.assertIn(f" {name}, and your project's quota is 0.", said)

    def test_what_nova_would_refuse_is_refused_at_submit(self):
        self.set_quota(base.ALICE, server_group_members=10, metadata_items=1)
        compute = self.connections[base.ALICE].compute
        group = compute.create_server_group(name="many", policy="soft-affinity")
        self.addCleanup(compute.delete_server_group, group)
        self.own_image("tpm", hw_tpm_version="2.0")
        self.own_image("huge", min_ram=10**7)
        self.own_image("slow", os_shutdown_timeout="86400")
        self.own_image("picky", **{"trait:CUSTOM_RARE": "required"})
        self.own_image("nosy", **{"trait:CUSTOM_NVLINK_PROJECT_OTHER": "required"})
        for flags, exits, words in (
            ("--image nosy", 2, "not set aside for your project"),
            ("--property a/b=c", 2, "metadata key"),
            ("--property a=1 --property b=2", 2, "at most 1 metadata items"),
            ("--count 16 --server-group many", 1, "16 servers in a server group"),
            ("--image tpm", 2, "vTPM. Add --delete-servers."),
            ("--image huge", 2, "needs more RAM"),
            ("--image slow", 2, "os_shutdown_timeout"),
            ("--image picky", 1, "whose image requires CUSTOM_RARE"),
        ):
            self.assertIn(words, self.submit("j", f"--gpus 1 {flags}", exits=exits))
        self.assertEqual([], self.cli("job list", base.ALICE).rows)

    def test_keystones_refusal_of_a_federated_users_trust_is_explained(self):
        """Keystone answers 404 for a role that it has not stored."""
        self.fail_requests("keystone", "404 POST /v3/OS-TRUST/trusts")
        self.assertIn("the groups of a federated login", self.submit("j", "--gpus 1", exits=2))

    def test_networks_and_the_port_quota(self):
        if not self.options.has_neutron:
            self.skipTest("needs Neutron")
        network, project = self.admin.network, self.connections[base.ALICE].current_project_id
        second = network.create_network(name="second", project_id=project)
        self.addCleanup(network.delete_network, second)
        network.update_quota(project, ports=1)
        self.addCleanup(network.delete_quota, project)
        line = "job submit j --gpus 1 --image sandbox"
        for flags, exits, words in (
            ("", 2, "several networks"),
            ("--network second", 2, "has no subnet"),
            (f"--network {layout.NETWORK} --security-group nope", 2, "no security group"),
            (f"--network {layout.NETWORK} --count 2", 1, "It takes 2 ports"),
        ):
            self.assertIn(words, self.cli(f"{line} {flags}".strip(), base.ALICE, exits).err)

        port = network.create_port(
            network_id=network.find_network(layout.NETWORK).id, project_id=project
        )
        key = self.cli(f"{line} --network {layout.NETWORK}", base.ALICE).rows["id"]
        self.assertIn("of which 1 are in use", self.job(key, reason="quota").message)
        network.delete_port(port)
        self.assertEqual(0, self.job(key, state="running").failed_tries)

    def test_a_job_that_nova_has_refused_neither_holds_nor_preempts_again(self):
        self.configure("retry_seconds = 12")
        self.fill("hgx-2", 8)
        victim = self.run_job("victim", "--gpus 8 --preemptible", base.BOB)
        # Only Nova's ImagePropertiesFilter knows that no host runs this.
        self.own_image("alien", hw_architecture="s390x")
        key = self.submit("alien", "--gpus 8 --image alien")
        self.job(key, state="waiting", failed_tries=1)
        self.job(victim.id, state="running", preemptions=1)
        self.assertIn("only takes GPUs that are free", self.job(key, reason="gpus").message)
        self.billed()  # It waits for two more cycles.
        self.assertEqual([], holds.names(self.admin))
        self.assertIsNone(self.job(victim.id, state="running", preemptions=1).stops_at)

    def test_a_resumption_waits_for_the_cores_that_it_is_charged_again(self):
        self.own_flavor("small", "h100:1", vcpus=2)
        job = self.run_job("pair", "--flavor small --count 2 --time-limit 1s")
        self.tidied(job.id, "ended")
        identity, (nova,) = self.admin.identity, self.admin.identity.services(type="compute")
        limit = identity.create_registered_limit(
            service_id=nova.id, region_id=layout.REGION, resource_name="class:VCPU", default_limit=4
        )
        self.addCleanup(identity.delete_registered_limit, limit)
        self.addCleanup(self.restart_api_with, "")
        self.restart_api_with(UNIFIED_LIMITS)
        other = self.boot("small", base.ALICE)
        self.cli("job resume pair --time-limit 1h", base.ALICE)
        self.job(job.id, reason="quota")
        self.assertEqual([SHELVED] * 2, self.statuses(job.servers))
        self.assertNotIn("unshelve", self.actions(job.servers[0]))
        self.delete(other)
        self.assertEqual(0, self.job(job.id, state="running").failed_tries)

    def restart_api_with(self, text):
        self.sandbox.write_nova_conf(None, self.options.nova_text() + text)
        self.sandbox.restart("nova-api")
