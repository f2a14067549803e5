"""Servers that move: on hosts that run our compute part, and on hosts that do not."""

import copy

import fixtures
from nova import objects

from nvlink_sched.model import traits
from tests import machines
from tests.functional import base

UNSAFE = "be sure to keep its 2 h100 GPUs in the NVLink group allocated"


class Pinned(base.TestCase):
    def test_migrate_shelve_evacuate(self):
        first, second = self.add_host(), self.add_host()
        server = self.boot(2, host=first)
        single = self.boot(1, host=second)

        server = self.act(server, "migrate")
        self.assertOnOneGroup(server, "VERIFY_RESIZE")
        server = self.act(server, "confirmResize")
        self.assertEqual(second, self.host(server))
        self.assertEachOnOneGroup([server, single])

        self.shelve(server)
        server = self.act(server, "unshelve", {"host": first})
        self.assertOnOneGroup(server)

        server = self.evacuate(server)
        self.assertEqual(second, self.host(server))
        self.assertOnOneGroup(server)

        before = self.gpus(server)
        self.restart_host(second)
        self.restart_scheduler()
        self.assertOnOneGroup(self.act(server, "reboot", {"type": "HARD"}))
        other_image = "a2459075-d96c-40d5-893e-577ff92e721c"
        self.assertOnOneGroup(self.act(server, "rebuild", {"imageRef": other_image}))
        self.assertEqual(before, self.gpus(server))

        later = self.boot(2)
        self.assertEachOnOneGroup([server, single, later])
        self.assertNothingLeaked([server, single, later])

    def test_resize(self):
        self.add_host()
        self.add_host()
        server = self.boot(0)
        for gpus in (2, 4, 1, 0):
            server = self.resize(server, gpus)
            self.assertOnOneGroup(server, "VERIFY_RESIZE")
            server = self.act(server, "confirmResize")
            self.assertOnOneGroup(server)
            self.assertNothingLeaked([server])

    def test_resize_on_the_same_host(self):
        self.add_host()
        server = self.resize(self.boot(2), 4)
        self.assertOnOneGroup(server, "VERIFY_RESIZE")
        self.assertEqual({4, 5, 6, 7}, self.gpus(server))
        server = self.act(server, "revertResize")
        self.assertOnOneGroup(server)
        self.assertNothingLeaked([server])
        server = self.act(self.resize(server, 1), "confirmResize")
        self.assertOnOneGroup(server)
        self.assertNothingLeaked([server])

    def test_moves_after_a_revert_follow_the_flavor(self):
        """Nova's request spec keeps the abandoned flavor's PCI requests."""
        self.add_host()
        self.add_host()
        for kept, abandoned in ((2, 4), (4, 0), (0, 2)):
            server = self.resize(self.boot(kept), abandoned)
            server = self.act(server, "revertResize")
            self.assertOnOneGroup(server)
            self.assertOnOneGroup(self.act(server, "migrate"), "VERIFY_RESIZE")
            server = self.act(server, "revertResize")
            self.shelve(server)
            server = self.act(server, "unshelve")
            self.assertOnOneGroup(server)
            self.assertNothingLeaked([server])
            self.delete(server)

    def test_revert_of_eight_gpus_does_not_search_their_mappings(self):
        """That search would try 9^8 of them, but a revert's spec has no PCI request groups."""
        self.add_host()
        self.add_host()
        server = self.resize(self.boot(8), 8, vcpus=2)
        self.assertOnOneGroup(server, "VERIFY_RESIZE")
        search = self.useFixture(
            fixtures.MockPatchObject(objects.RequestSpec, "_is_valid_group_rp_mapping")
        )
        self.assertOnOneGroup(self.act(server, "revertResize"))
        search.mock.assert_not_called()

    def test_two_models_nics_and_pinned_cpus(self):
        self.flags(cpu_dedicated_set="0-11", group="compute")
        first, second = (self.add_host(machines.MIXED, nics=2) for _ in range(2))
        extra = {**base.PINNED, "hw:pci_numa_affinity_policy": "preferred"}
        self.boot("a6000:1", extra, host=second)
        server = self.boot("a100:3,a6000:1,a6000:1,nic:1", extra, host=first)
        self.assertOnOneGroup(self.act(server, "migrate"), "VERIFY_RESIZE")

    def test_a_group_across_numa_nodes_keeps_the_flavors_policy(self):
        self.flags(cpu_dedicated_set="0-11", group="compute")
        first = self.add_host(machines.BOARD)
        self.add_host(machines.BOARD, pinned=False)
        extra = {**base.PINNED, "hw:pci_numa_affinity_policy": "preferred"}
        server = self.boot("a100:4", extra, host=first)
        # Plain nova-compute would drop the policy, fail its claim and leave the server in error.
        self.assertOnOneGroup(self.act(server, "migrate"))
        self.add_host(machines.BOARD)
        resized = self.resize(server, "a100:1,a100:1,a100:2", extra)
        self.assertOnOneGroup(resized, "VERIFY_RESIZE")

    def test_evacuation_after_a_refused_move(self):
        self.add_host(machines.BOARD)
        server = self.act(self.boot("a100:4"), "migrate")
        self.add_host(machines.BOARD)
        self.assertEachOnOneGroup([self.evacuate(server), self.boot("a100:4")])

    def test_a_stale_copy_of_the_traits_does_not_undo_a_cordon(self):
        host = self.add_host(machines.BOARD)
        root, cordon = self.compute_rp_uuids[host], traits.cordon_trait("0000:30:00.0")
        manager = self.computes[host].manager
        stale = copy.deepcopy(manager.rt.provider_tree)
        self.add_traits(host, cordon)
        manager.virtapi.update_compute_provider_status(self.ctxt, root, enabled=False)
        manager.reportclient.update_from_provider_tree(self.ctxt, stale)
        self.assertIn(cordon, self._get_provider_traits(root))


class Plain(base.TestCase):
    def test_a_move_is_admitted_only_where_it_cannot_split(self):
        first, second = self.add_host(pinned=False), self.add_host(pinned=False)
        server = self.boot(2, host=first)
        self.shelve(server)
        server = self.act(server, "unshelve", {"host": first})
        self.assertOnOneGroup(server)

        others = [self.boot(1, host=second)]
        server = self.act(server, "migrate")
        self.assertEqual(first, self.host(server))
        self.assertOnOneGroup(server)
        self.assertIn(UNSAFE, self.refusals())

        others += [self.boot(1, host=second), self.boot(4, host=second)]
        self.assertOnOneGroup(self.act(server, "migrate"), "VERIFY_RESIZE")
        server = self.act(server, "confirmResize")
        self.assertEachOnOneGroup([server, *others])

        self.shelve(server)
        self.assertEqual(
            "SHELVED_OFFLOADED", self.act(server, "unshelve", {"host": first})["status"]
        )
        server = self.act(server, "unshelve")
        self.assertOnOneGroup(server)
        self.assertNothingLeaked([server, *others])

    def test_gpus_of_another_model_count_as_a_choice(self):
        """For a move, plain nova-compute matches an alias by device type, not by class."""
        first = self.add_host(machines.BOARD, pinned=False)
        self.add_host(machines.join(machines.BRIDGED, machines.BOARD), pinned=False)
        server = self.act(self.boot("a100-by-class:4", host=first), "migrate")
        self.assertEqual(first, self.host(server))
        self.assertOnOneGroup(server)

    def test_no_unshelve_while_the_old_gpus_are_on_record(self):
        """The guest would get those as well as the new ones."""
        first, second = self.add_host(machines.BOARD), self.add_host(machines.BOARD, pinned=False)
        server = self.act(self.boot("a100:4", host=first), "migrate")
        self.act(self.act(server, "confirmResize"), "shelve")
        self.assertEqual("SHELVED_OFFLOADED", self.act(server, "unshelve")["status"])
        self.run_periodic_update(second)
        self.assertOnOneGroup(self.act(server, "unshelve"))

    def test_the_trait_follows_the_program(self):
        host = self.add_host(machines.BOARD)

        def advertised():
            gpus = self.providers(host).values()
            return {traits.PINNED_MOVES in self._get_provider_traits(uuid) for uuid in gpus}

        self.assertEqual({True}, advertised())
        self.pinned.clear()
        self.restart_host(host)
        self.assertEqual({False}, advertised())

    def test_gpus_that_the_tracker_still_holds(self):
        """It loses sight of a server that has just moved. Our compute part does not."""
        first, second = self.add_host(machines.BOARD), self.add_host(machines.BOARD, pinned=False)
        for source, target in ((second, first), (first, second)):
            server = self.act(self.boot("a100:4", host=source), "migrate")
            self.delete(self.act(server, "confirmResize"))
            again = self.boot("a100:4", host=target)
            if target not in self.pinned:
                self.assertRefused(again, "freed a moment ago")
                self.run_periodic_update(target)
                again = self.boot("a100:4", host=target)
            self.assertOnOneGroup(again)
            self.delete(again)
