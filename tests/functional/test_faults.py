"""A failing Placement refuses a request cleanly, and the next one works."""

import fixtures
from nova.scheduler.client import report

from nvlink_sched.model import refusals
from tests import machines
from tests.functional import base, faults

# Nova takes a lost answer for a failure; the scheduler sees that the claim took effect.
HARMLESS = {("query", "slow"), ("claim", "slow"), ("claim", "answer lost")}


class Faults(base.TestCase):
    def test_each_fault(self):
        self.add_host(machines.BOARD)
        for stage in faults.STAGES:
            for kind in faults.KINDS:
                # The second server's claim fails, so the first one's must be given back.
                with faults.Fault(stage, kind, spare=stage == "claim") as fault:
                    servers = self.boot_many(2, "a100:2")
                self.assertGreater(fault.hits, 0)
                if (stage, kind) in HARMLESS:
                    self.assertEachOnOneGroup(servers)
                    self.delete(*servers)
                else:
                    for server in servers:
                        self.assertRefused(server, refusals.UNAVAILABLE)
        self.assertOnOneGroup(self.boot("a100:4"))

    def test_a_failed_move_keeps_the_old_allocation(self):
        self.add_host(machines.BOARD)
        self.add_host(machines.BOARD)
        server = self.boot("a100:2")
        before = self.allocation(server["id"]).keys()
        with faults.Fault("claim", "proxy gave up"):
            self.assertOnOneGroup(self.act(server, "migrate"))
            self.assertEqual("ERROR", self.evacuate(server)["status"])
        self.assertEqual(before, self.allocation(server["id"]).keys())

    def test_a_shelve_ends_though_a_neighbours_allocation_goes_meanwhile(self):
        self.add_host(machines.BOARD)
        server, neighbour = self.boot("a100:2"), self.boot("a100:2")
        read = report.SchedulerReportClient.get_allocs_for_consumer

        def read_after_deletion(client, context, consumer):
            if consumer == neighbour["id"]:
                self.placement.delete(f"/allocations/{consumer}")
            return read(client, context, consumer)

        self.useFixture(
            fixtures.MockPatchObject(
                report.SchedulerReportClient, "get_allocs_for_consumer", read_after_deletion
            )
        )
        shelved = self.act(server, "shelve")
        self.assertFalse(self.allocation(neighbour["id"]))
        self.assertEqual(("SHELVED_OFFLOADED", None), (shelved["status"], self.host(shelved)))

    def test_a_gpu_that_placement_gives_twice_is_given_back(self):
        self.assertEqual({1, 3}, self.gpus_after_sharing_the_first(2))

    def test_a_large_group_with_such_a_gpu_is_given_back(self):
        self.assertEqual({4, 5, 6, 7}, self.gpus_after_sharing_the_first(4))

    def gpus_after_sharing_the_first(self, size):
        """Placement does that on MySQL. Here its capacity check is off for one claim."""
        host = self.add_host()
        claim, rivals = report.SchedulerReportClient.claim_resources, []

        def both_win(*args, **kwargs):
            if rivals:
                return claim(*args, **kwargs)
            rivals.append(self.occupy(host, 0))
            with fixtures.MockPatch(
                "placement.objects.allocation._check_capacity_exceeded", return_value={}
            ):
                self.assertTrue(claim(*args, **kwargs))
            return True

        with fixtures.MockPatchObject(report.SchedulerReportClient, "claim_resources", both_win):
            server = self.boot(size)
        self.assertOnOneGroup(server)
        return self.gpus(server)
