"""The paste filter in Nova's real API pipeline, judged against the real scheduler."""

import fixtures
from keystoneauth1 import exceptions as keystone

from nvlink_sched.api import capacity
from nvlink_sched.model import refusals, specs, traits
from nvlink_sched.nova_common import survey
from tests import machines
from tests.functional import base
from tests.functional.middleware import MiddlewareCase

SAME_CLIQUE = {specs.CLIQUE: "same"}


class Create(MiddlewareCase):
    def test_refuses_in_the_schedulers_words(self):
        host = self.add_host()
        free = self.occupy(host, 0, 1, 4, 5)
        self.assertRefusedAtOnce("The largest free group has 1.", 2)
        free()
        self.assertRefusedAtOnce("Free groups have 1, 2, 4 or 8.", 3)
        self.assertRefusedAtOnce("meets the rest of the request", 2, ram=10**9)
        self.assertRefusedAtOnce("Only 2 of 3 servers", 4, count=3)
        self.assertRefusedAtOnce("in one clique is 0", 2, SAME_CLIQUE)
        self.assertRefusedAtOnce("Free groups have", 3, group=self.server_group("anti-affinity"))

        self.add_traits(host, traits.cordon_trait(machines.HGX.gpus[0].address))
        self.assertRefusedAtOnce("The largest free group has 4.", "h100:4,h100:4")

        self.flags(resource_classes=["CUSTOM_PCI_10DE_2330"], group="nvlink")
        adopted = self.add_host(edit=lambda _, spec: spec.pop("resource_class"))
        self.add_aggregate("east", [adopted], zone="east")
        self.assertRefusedAtOnce("Free groups have 1, 2, 4 or 8.", "h100-by-id:3")
        self.assertEqual(adopted, self.host(self.boot("h100-by-id:2")))

        self.assertRefusedAtOnce("No host has a free h100 GPU.", 1, availability_zone="east")

        self.asked.clear()
        self.assertOnOneGroup(self.boot(2))
        self.assertEqual(1, sum("resources" in query for query in self.asked))
        self.asked.clear()
        self.assertOnOneGroup(self.boot(4))
        self.assertRefusedAtOnce("The largest free group has 1.", 2)
        trees = [query.get("in_tree") for query in self.asked]
        self.assertIn([self.compute_rp_uuids[host]], trees)

    def test_leaves_the_rest_to_nova(self):
        host = self.add_host(nics=1)
        self.occupy(host, 0)
        whole = self.flavor(8)
        reply = self.post(
            f"http://cloud.invalid/flavors/{whole}", path=f"/{self.api.project_id}/servers"
        )
        self.assertEqual(409, reply.status_code)
        self.assertEqual(f"compute {self.microversion}", reply.headers["OpenStack-API-Version"])
        self.assertIn("x-openstack-request-id", reply.headers)

        self.asked.clear()
        self.assertEqual("ACTIVE", self.boot(0)["status"])
        self.assertEqual("ACTIVE", self.boot("nic:1", {specs.INTERLOCK: None})["status"])
        self.assertEqual(
            403, self.post(whole, self.api_fixture.reader_api, networks=[]).status_code
        )
        self.assertEqual(400, self.post(self.private_flavor()).status_code)
        self.assertEqual(400, self.post("missing").status_code)
        self.assertEqual(400, self.post(self.flavor("undefined:1")).status_code)
        self.assertEqual(400, self.post(whole, min_count=2, max_count=1).status_code)
        self.assertEqual(400, self.post(whole, min_count="many").status_code)
        self.assertEqual(400, self.post(whole, availability_zone=7).status_code)
        self.assertEqual(400, self.post(whole, path="/abc123/servers").status_code)
        for text in ("", "{", "[]", '{"server": 1}', '{"server": {}}'):
            self.assertEqual(400, self.post_text(text).status_code, text)
        self.assertRefused(self.boot(8, host=host))
        self.assertEqual([], self.asked)

        # Quota cuts this request to the one server that fits.
        self.flags(instances=len(self.api.get_servers(False)) + 1, group="quota")
        reply = self.post(self.flavor(4), min_count=1, max_count=5)
        self.assertOnOneGroup(self.settle(reply.json()["server"]))
        self.flags(instances=-1, group="quota")

        for failure in (keystone.ConnectTimeout(), survey.Unavailable(), ZeroDivisionError()):
            with fixtures.MockPatchObject(capacity.PlacementReader, "get", side_effect=failure):
                self.assertRefused(self.boot(8), "The largest free group has 2.")
                logged = self.stdlog.logger.output.rpartition("Leaving a create to")[2]
                is_unexpected = isinstance(failure, ZeroDivisionError)
                self.assertEqual(is_unexpected, logged.splitlines()[1].startswith("Traceback"))
                reply = self.member.api_request("/nvlink/availability", check_response_status=None)
            self.assertEqual(503, reply.status_code)
            self.assertEqual(refusals.UNAVAILABLE, reply.json()["serviceUnavailable"]["message"])

    def private_flavor(self):
        body = {"name": "private", "ram": 512, "vcpus": 1, "disk": 1}
        flavor = self.api.post_flavor({"flavor": {**body, "os-flavor-access:is_public": False}})
        self.api.post_extra_spec(flavor["id"], {"extra_specs": {specs.ALIAS: "h100:8"}})
        listed = self.member.api_get("/nvlink/availability").body["flavors"]
        self.assertNotIn("private", [entry["name"] for entry in listed])
        self.asked.clear()
        return flavor["id"]


class Availability(MiddlewareCase):
    def test_counts_what_would_launch(self):
        self.assertFalse(self.available(2)["fits"])
        first, second = self.add_host(clique="rack1"), self.add_host(clique="rack2")
        self.flavor(0), self.flavor("undefined:1")
        self.assertEqual(
            {
                **{"id": self.flavor(2), "name": self.flavor(2), "model": "h100", "gpus": 2},
                **{"fits": True, "servers": 8, "servers_in_one_clique": 4, "reason": ""},
                "reason_code": "",
            },
            self.available(2),
        )
        self.assertEqual(1, len(self.member.api_get("/nvlink/availability").body["flavors"]))
        self.assertRefusedAtOnce("in one clique is 2", 4, SAME_CLIQUE, count=3)
        self.assertIn("Free groups have", self.available(3)["reason"])
        # More CPUs than a host has, though fewer than it may overcommit to.
        self.assertIn("the rest of the request", self.available(1, vcpus=32)["reason"])
        self.assertFalse(self.available(1, {"trait:HW_CPU_X86_AVX512F": "required"})["fits"])
        self.assertTrue(self.available(1, base.PINNED)["fits"])

        self.set_down(second, True)
        self.assertEqual(4, self.available(2)["servers"])
        self.set_down(second, False)

        aggregate = self.add_aggregate("east", [first], zone="east")
        self.assertEqual(4, self.available(2, query="?availability_zone=east")["servers"])
        self.member.api_get("/nvlink/availability?availability_zone=x", check_response_status=[400])
        self.api_fixture.other_api.api_get("/nvlink/availability", check_response_status=[403])

        isolate = {"set_metadata": {"metadata": {"trait:CUSTOM_THEIRS": "required"}}}
        self.api.api_post(f"/os-aggregates/{aggregate['id']}/action", isolate)
        self.flags(enable_isolated_aggregate_filtering=True, group="scheduler")
        self.assertEqual(4, self.available(2)["servers"])

        # Memory runs out before GPUs do.
        inventory = self._get_provider_inventory(self.compute_rp_uuids[second])["MEMORY_MB"]
        ram = inventory["total"] // 3
        promised = self.available(1, ram=ram)["servers"]
        self.assertIn(promised, range(1, 8))
        self.assertEachOnOneGroup(self.boot_many(promised, 1, ram=ram))
        self.assertFalse(self.available(1, ram=ram)["fits"])
        self.assertRefusedAtOnce("the rest of the request", 1, ram=ram)

    def test_validates_our_extra_specs(self):
        def status(key, value):
            path, body = f"/flavors/{self.flavor(0)}/os-extra_specs", {"extra_specs": {key: value}}
            return self.api.api_post(path, body, check_response_status=[200, 400]).status

        good = {
            specs.CLIQUE: "same",
            specs.LAYOUT: "mirror",
            specs.QUEUE: "required",
            specs.OWNER: "true",
            specs.MODEL: "a100-80gb",
            specs.GPUS: "4",
            specs.RESOURCE_CLASS: "CUSTOM_PCI_10DE_2330",
            specs.VENDOR: "nvidia",
            specs.ARCHITECTURE: "hopper",
            specs.MEMORY_MIB: "81559",
            specs.SLICES: "7",
        }
        ours = {v for v in vars(specs).values() if isinstance(v, str) and v.startswith("nvlink:")}
        self.assertEqual(ours, set(good))
        for key, value in good.items():
            self.assertEqual((200, 400), (status(key, value), status(key, "-1")), key)
        self.assertEqual(400, status(specs.CLIQUE, "Same"))
        self.assertEqual(400, status("nvlink:clqiue", "same"))
