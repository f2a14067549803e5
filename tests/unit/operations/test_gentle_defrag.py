"""Plans that need chains of moves, and plans that spare servers."""

import dataclasses
import random

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Flavor, Host, Inventory
from nvlink_sched.operations.maintenance import defrag
from tests.unit.fleet import base, fleets
from tests.unit.fleet.fleets import Builder
from tests.unit.operations.test_moves import World

WEB = Flavor("", "web", 4, 512)


def quad_and_singles(cloud, name, **fields):
    """Two GPUs are left free."""
    cloud.host(name).server(f"{name}-quad", name, range(4), **fields)
    return cloud.server(f"{name}-4", name, [4], **fields).server(f"{name}-5", name, [5], **fields)


def planted(rng, hosts):
    """A fleet in which no quad is free, and only one host can be emptied, by a chain.

    Every other host has a locked quad, and singles. Only one of them has none of those locked, so
    it alone can take the movable quad. Gives the length of that plan too.
    """
    cloud, moves = Builder(), 1
    target, helper = rng.sample(range(hosts), 2)
    for number in range(hosts):
        name = f"h{number:04}"
        quad, rest = rng.sample([range(4), range(4, 8)], 2)
        cloud.host(name).server(f"{name}-quad", name, quad, locked=number != target)
        singles = rng.sample(rest, rng.randint(1, 3))
        is_free_to_move = number in (target, helper)
        for gpu in singles:
            cloud.server(
                f"{name}-{gpu}", name, [gpu], locked=gpu == singles[0] and not is_free_to_move
            )
        moves += len(singles) * is_free_to_move
    return cloud, moves


class ChainTest(base.ViewTestCase):
    def assertPlanned(self, cloud, moves):
        snapshot = cloud.snapshot()
        fleet, world = Fleet(snapshot), World(cloud, snapshot)
        plan = defrag.plan(fleet, fleet.demands.of(fleets.flavor(8)))
        self.assertEqual(moves, len(plan.moves or ()))
        self.assertTrue(world.fits(world.after(plan.moves), 8))

    def test_a_quad_and_two_singles_on_each_host(self):
        for hosts in (5, 30):
            cloud = Builder()
            for number in range(hosts):
                quad_and_singles(cloud, f"h{number}")
            self.assertPlanned(cloud, 5)

    def test_planted_plans(self):
        rng = random.Random(3)
        for hosts in (10, 20, 40, 300):
            self.assertPlanned(*planted(rng, hosts))


class GentleTest(base.ViewTestCase):
    def plan(self, snapshot, *words, exits=0):
        rows = self.rows(snapshot, "defrag", "--for", "gpu.h100.x8", *words, exits=exits)
        return sorted((row["server"], row["destination"]) for row in rows)

    def test_stopped_servers_move_before_a_running_one(self):
        cloud = Builder().host("a").host("b").server("runs", "a", [0])
        for gpu in (0, 1):
            cloud.server(f"off{gpu}", "b", [gpu], status="SHUTOFF")
        self.assertEqual([("off0", "a"), ("off1", "a")], self.plan(cloud.snapshot()))
        self.assertIn("2, all of stopped servers", self.said)

    def test_of_equal_plans_the_one_that_reboots_fewer(self):
        cloud = Builder().host("a").host("b").server("a0", "a", [0]).server("a1", "a", [1])
        cloud.server("b0", "b", [0]).server("off", "b", [1], status="SHUTOFF")
        self.assertEqual([("b0", "a"), ("off", "a")], self.plan(cloud.snapshot()))

    def test_a_server_without_gpus_is_moved_out_of_the_way(self):
        cloud = Builder().host("a").host("b").server("web", "a", [], WEB)
        snapshot = cloud.server("fixed", "b", [0], locked=True).snapshot()
        self.assertEqual([("web", "b")], self.plan(snapshot))

        def with_host(vcpus):
            stock = {"VCPU": Inventory(vcpus), "MEMORY_MB": Inventory(4096)}
            plain = Host("id-cpu", "cpu", zone="az1", inventories=stock)
            return dataclasses.replace(snapshot, hosts=(*snapshot.hosts, plain))

        self.assertEqual([("web", "cpu")], self.plan(with_host(4)))
        self.assertEqual([("web", "b")], self.plan(with_host(3)))

    def test_a_server_stays_in_its_cell(self):
        cloud = Builder().host("a", cell="one").host("b", cell="two")
        cloud.server("s", "a", [0]).server("t", "b", [0], locked=True)
        self.assertEqual([], self.plan(cloud.snapshot(), exits=1))
        rows = self.rows(None, "host", "drain", "a", exits=1)
        self.assertIn("is in another cell", rows[0]["note"])
        cloud.host("c", cell="one").server("u", "c", [0], locked=True)
        self.assertEqual([("s", "c")], self.plan(cloud.snapshot()))

    def test_named_projects_are_left_alone(self):
        cloud = Builder().host("a").host("b").server("s", "a", [0])
        cloud.server("t", "b", [0], project="p2").server("u", "b", [1], project="p2")
        self.assertEqual([("s", "b")], self.plan(cloud.snapshot()))
        self.assertEqual([("t", "a"), ("u", "a")], self.plan(None, "--exclude-project", "alpha"))
        self.assertEqual([], self.plan(None, "--exclude-project", "alpha,p2", exits=1))
        self.view(None, "defrag", "--for", "gpu.h100.x8", "--exclude-project", "typo", exits=2)

    def test_explain_says_whose_servers_are_in_the_way(self):
        made = {"status": "SHUTOFF", "created_at": "2026-01-01T06:30:00Z"}
        cloud = Builder().host("a").server("s", "a", [0], **made)
        (row,) = self.rows(cloud.snapshot(), "explain", "gpu.h100.x8", exits=1)
        self.assertEqual((["s"], ["alpha SHUTOFF 5h"]), (row["to_free"], row["whose"]))
