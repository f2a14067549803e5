"""A failing Placement refuses a request cleanly, and the next one works."""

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
