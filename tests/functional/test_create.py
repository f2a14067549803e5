"""Creating servers. A test is a story, because starting a cloud costs more than using it."""

import fixtures
from nova.tests.fixtures import libvirt as fakelibvirt

from nvlink_sched.model import specs, traits
from tests import machines
from tests.functional import base

PAIRS = [set(pair) for pair in machines.PAIRS]


class OneHost(base.TestCase):
    def test_groups_and_refusals(self):
        host = self.add_host()
        pair, whole = self.boot(2), self.boot(8)
        self.assertOnOneGroup(pair)
        self.assertIn(self.gpus(pair), PAIRS)
        self.assertRefused(
            whole,
            "No host has 8 free h100 GPUs in one NVLink group. The largest free group has 4. "
            "Try a smaller flavor, or ask your administrator.",
        )
        self.assertRefused(self.boot("v100:1"), "No host has a free v100 GPU.")
        self.assertRefused(self.boot(3), "Free groups have 1, 2 or 4.")
        self.assertRefused(self.boot(2, vcpus=1000), "meets the rest of the request")
        self.assertRefused(self.boot(1, {"resources:CUSTOM_GPU_H100": "1"}), "by resource class")
        self.delete(pair)

        free = self.occupy(host, 0, 1, 4, 5)
        self.assertRefused(self.boot(2), "The largest free group has 1.")
        free()

        twice = self.boot("h100:1,h100:1")
        self.assertOnOneGroup(twice)
        self.assertIn(self.gpus(twice), PAIRS)
        self.delete(twice)

        self.assertOnOneGroup(self.boot(8))
        self.assertRefused(self.boot(1), "No host has a free h100 GPU.")

    def test_singles_leave_pairs_whole(self):
        self.add_host()
        self.assertEachOnOneGroup([self.boot(n) for n in (1, 1, 1, 1, 2, 2)])

    def test_four_pairs_at_once(self):
        self.add_host()
        # One attempt only, so that it is the claim retry that places them.
        self.flags(race_attempts=1, group="nvlink")
        racers = [server for (server,) in self.race(*[{"gpus": 2}] * 4)]
        self.assertEachOnOneGroup(racers)
        self.delete(*racers)

        for server in self.boot_many(5, 2):
            self.assertRefused(server, "Only 4 of 5 servers")
        self.assertEachOnOneGroup(self.boot_many(4, 2))

    def test_named_and_forced_host(self):
        self.add_host()
        host = self.add_host()
        self.occupy(host, 0)
        servers = [self.boot(2, host=host), *self.boot_many(2, 2, availability_zone=f"nova:{host}")]
        self.assertEachOnOneGroup(servers)
        self.assertEqual({host}, {self.host(server) for server in servers})
        self.assertRefused(self.boot(2, availability_zone=f"nova:{host}"), "group has 1.")

    def test_vanished_gpu_and_cordon(self):
        host = self.add_host(missing=[2])
        self.assertRefused(self.boot(8))
        quad, pair = self.boot(4), self.boot(2)
        self.assertEqual([{4, 5, 6, 7}, {1, 3}], [self.gpus(quad), self.gpus(pair)])
        self.assertRefused(self.boot(2), "group has 1.")
        self.delete(quad)

        self.add_traits(host, traits.cordon_trait("0000:14:00.0"))
        self.restart_host(host)
        self.assertRefused(self.boot(4), "group has 2.")
        self.assertEqual({5, 7}, self.gpus(self.boot(2)))

    def test_gpus_with_nics(self):
        self.add_host(nics=8)
        halves = self.boot_many(2, "h100:4,nic:4")
        self.assertEachOnOneGroup(halves)
        self.delete(*halves)
        self.assertOnOneGroup(self.boot("h100:8,nic:8"))


class Fleet(base.TestCase):
    def test_small_servers_leave_a_host_whole(self):
        self.add_host()
        self.add_host()
        servers = [self.boot(n) for n in (1, 2, 4, 8)]
        self.assertEachOnOneGroup(servers)
        self.delete(*servers)

        # However they interleave, racing requests waste no more than in a row.
        raced = self.race(*({"gpus": n} for n in (1, 2, 1, 4)))
        self.assertEachOnOneGroup([*(server for (server,) in raced), self.boot(8)])

    def test_spreading(self):
        hosts = {self.add_host(), self.add_host()}
        self.flags(weight_multiplier=-1000, group="nvlink")
        spread = self.boot_many(2, 1)
        self.assertEqual(hosts, {self.host(server) for server in spread})
        self.delete(*spread)

        aggregate = self.add_aggregate("packed", hosts)
        self.api.api_post(
            f"/os-aggregates/{aggregate['id']}/action",
            {"set_metadata": {"metadata": {"nvlink_weight_multiplier": "1000"}}},
        )
        self.assertEqual(1, len({self.host(server) for server in self.boot_many(2, 1)}))
        apart = self.boot_many(2, 1, group=self.server_group("soft-anti-affinity"))
        self.assertEqual(hosts, {self.host(server) for server in apart})

    def test_meshes_and_several_models(self):
        for kind in (machines.MIXED, machines.DGX1):
            self.add_host(kind)
        servers = [self.boot(alias) for alias in ("a100:3,a6000:2", "a6000:1", "a6000:2", "v100:2")]
        self.assertEachOnOneGroup([*servers, self.boot("v100:4")])
        self.assertIn(self.gpus(servers[1]), [{8}, {9}], "a single takes a card with no bridge")
        self.assertRefused(self.boot("a100:1,v100:1"), "meets the rest")
        self.assertRefused(self.boot("a100:1,a6000:2"), "2 free a6000 GPUs")

    def test_alias_by_ids_in_an_adopted_class(self):
        self.add_host(edit=lambda _index, spec: spec.pop("resource_class"))
        self.flags(resource_classes=["CUSTOM_PCI_10DE_2330"], group="nvlink")
        self.assertEachOnOneGroup(self.boot_many(4, "h100-by-id:2", {specs.INTERLOCK: None}))

    def test_bad_traits_take_out_only_their_group(self):
        def spoil(index, spec):
            spec["traits"] += {0: ",CUSTOM_NVLINK_SET_X", 1: ",CUSTOM_NVLINK_SET_2_0"}.get(
                index, ""
            )

        spoilt, sound = self.add_host(edit=spoil), self.add_host()
        pairs = self.boot_many(3, 2, host=spoilt)
        self.assertCountEqual(PAIRS[1:], [self.gpus(server) for server in pairs])
        self.assertEqual(sound, self.host(self.boot(2)))
        log = self.stdlog.logger.output
        self.assertEqual(1, log.count("CUSTOM_NVLINK_SET_2_0 needs 2 GPUs, but is on 3"))
        self.assertEqual(1, log.count("CUSTOM_NVLINK_SET_X is not a well-formed"))

    def test_reschedule_gives_each_server_its_own_group(self):
        broken, spare = self.add_host(), self.add_host()
        self.occupy(broken, 0)
        driver = self.computes[broken].driver
        self.useFixture(fixtures.MockPatchObject(driver, "spawn", side_effect=OSError("broken")))
        servers = self.boot_many(3, 2)
        self.assertEachOnOneGroup(servers)
        self.assertEqual({spare}, {self.host(server) for server in servers})
        self.assertEqual(3, driver.spawn.call_count)


class TwoCells(base.TestCase):
    NUMBER_OF_CELLS = 2

    def test_zones_cells_and_server_groups(self):
        first, second = self.add_host(cell_name="cell1"), self.add_host(cell_name="cell2")
        self.add_aggregate("far", [second], zone="far")
        apart = self.boot_many(2, 2, group=self.server_group("anti-affinity"))
        self.assertEqual({first, second}, {self.host(server) for server in apart})

        far = self.boot(4, availability_zone="far")
        self.assertEqual(second, self.host(far))
        self.assertRefused(self.boot(4, availability_zone="far"), "group has 2.")

        # The tightest host has one pair left, so the first member must not start there.
        together = self.boot_many(2, 2, group=self.server_group("affinity"))
        self.assertEqual({first}, {self.host(server) for server in together})
        self.assertEachOnOneGroup([*apart, far, *together])


class Numa(base.TestCase):
    def test_pinned_cpus(self):
        self.flags(cpu_dedicated_set="0-11", group="compute")
        host = self.add_host(nics=4)
        self.flags(packing_host_numa_cells_allocation_strategy=True, group="compute")
        filler = self.boot(0, base.PINNED, vcpus=6)
        for request in ({}, {"availability_zone": f"nova:{host}"}):
            quad = self.boot("h100:4,nic:2", base.PINNED, vcpus=2, **request)
            self.assertOnOneGroup(quad)
            self.assertEqual({4, 5, 6, 7}, self.gpus(quad))
            self.delete(quad)

        # The loser of a race may not fall back on a group that the NUMA filter rejected.
        raced = [s for (s,) in self.race(*[{"gpus": 2, "extra": base.PINNED, "vcpus": 2}] * 3)]
        active = [server for server in raced if server["status"] == "ACTIVE"]
        self.assertCountEqual(PAIRS[2:], [self.gpus(server) for server in active])
        self.assertRefused(*(server for server in raced if server not in active), "NUMA")
        self.delete(filler, *active)

        preferred = {**base.PINNED, "hw:pci_numa_affinity_policy": "preferred"}
        self.assertOnOneGroup(self.boot(8, preferred, vcpus=2))

    def test_an_alias_named_twice_across_nodes(self):
        """Nova wants the first request's GPU beside the CPUs, and lets the second span nodes."""
        self.flags(cpu_dedicated_set="6-11", group="compute")
        self.add_host(machines.BOARD)
        preferred = {**base.PINNED, "hw:pci_numa_affinity_policy": "preferred"}
        self.assertOnOneGroup(self.boot("a100:1,a100:1,a100:2", preferred))

    def test_huge_pages(self):
        small = (4, 1 << 20)
        pages = [[small], [small, (2048, 1024)]]
        info = self.host_info(mempages=[fakelibvirt.create_mempages(node) for node in pages])
        self.add_host(host_info=info)
        pair = self.boot(2, {"hw:mem_page_size": "large"})
        self.assertOnOneGroup(pair)
        self.assertIn(self.gpus(pair), PAIRS[2:])
