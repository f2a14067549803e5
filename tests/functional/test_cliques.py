"""nvlink:clique=same."""

import itertools

from nvlink_sched.model import specs
from tests import machines
from tests.functional import base

SAME = {specs.CLIQUE: "same"}


class Cliques(base.TestCase):
    def racks(self, **trays):
        self.clique = {
            self.add_host(machines.TRAY, clique=None if name == "loose" else name): name
            for name, count in trays.items()
            for _ in range(count)
        }

    def assertInClique(self, clique, servers):
        self.assertEachOnOneGroup(servers)
        self.assertEqual({clique}, {self.clique[self.host(server)] for server in servers})

    def test_a_job_takes_the_tightest_clique_or_nothing(self):
        self.racks(loose=1, big=3, small=2)
        for server in self.boot_many(4, "gb200:4", SAME):
            self.assertRefused(server, "room for 4 servers", "in one clique is 3")
        self.assertNothingLeaked([])

        group = self.server_group("anti-affinity")
        job = self.boot_many(3, "gb200:1", SAME, group=group)
        self.assertInClique("big", job)
        self.assertEqual(3, len({self.host(server) for server in job}))
        self.assertRefused(self.boot("gb200:1", SAME, group=group), "has room for 0 more")
        self.delete(*job)

        self.assertInClique("small", self.boot_many(2, "gb200:4", SAME))

    def test_later_members_and_moves_stay(self):
        self.racks(a=2, b=2)
        group = self.server_group("soft-anti-affinity")
        first = self.boot("gb200:4", SAME, group=group, host="host2")
        self.assertOnOneGroup(self.act(first, "migrate"), "VERIFY_RESIZE")
        first = self.act(first, "confirmResize")
        second = self.boot("gb200:4", SAME, group=group)
        self.assertInClique("b", [first, second])
        self.assertEqual("ACTIVE", self.act(first, "migrate")["status"])
        self.delete(first, second)

        # Without a group, the job is the multi-create.
        job = self.boot_many(2, "gb200:4", SAME)
        self.assertInClique("a", job)
        self.shelve(job[0])
        free = self.occupy(self.host(job[0]), 0)
        self.assertEqual("SHELVED_OFFLOADED", self.act(job[0], "unshelve")["status"])
        free()
        self.assertInClique("a", [self.act(job[0], "unshelve"), job[1]])

    def test_races(self):
        self.racks(a=2, b=2)
        job = {"gpus": "gb200:4", "extra": SAME, "count": 2}
        jobs = self.race(job, job, job)
        placed = [servers for servers in jobs if servers[0]["status"] == "ACTIVE"]
        self.assertEqual(2, len(placed))
        for servers in jobs:
            if servers in placed:
                self.assertInClique(self.clique[self.host(servers[0])], servers)
            else:
                for server in servers:
                    self.assertRefused(server)
        self.assertNothingLeaked(list(itertools.chain(*placed)))
        self.delete(*itertools.chain(*jobs))

        member = {"gpus": "gb200:1", "extra": SAME, "group": self.server_group("soft-affinity")}
        raced = self.race({**member, "host": "host0"}, {**member, "host": "host2"})
        members = [server for (server,) in raced]
        self.assertCountEqual(["ACTIVE", "ERROR"], [server["status"] for server in members])
        self.assertNothingLeaked([server for server in members if server["status"] == "ACTIVE"])

    def test_a_clique_that_only_seemed_to_fit(self):
        """Placement counts CPUs by host, so it is the NUMA filter that runs out, part way."""
        self.flags(cpu_dedicated_set="0-11", group="compute")
        self.racks(a=1, b=2)
        self.assertInClique("b", self.boot_many(3, "gb200:1", {**SAME, **base.PINNED}, vcpus=4))
