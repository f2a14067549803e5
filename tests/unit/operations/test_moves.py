import dataclasses
import random

import fixtures

from nvlink_sched.fleet import moves
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Flavor, Migration, ServerGroup
from nvlink_sched.model import fit
from nvlink_sched.model.demand import Demand
from nvlink_sched.operations.maintenance import defrag, defrag_chains, drain_plan, resume
from tests import machines
from tests.unit.fleet import base, fleets
from tests.unit.fleet.fleets import Builder


class World:
    """Every cold migration that Nova and our scheduler allow, tried breadth first."""

    def __init__(self, cloud, snapshot):
        self.cloud = cloud
        self.hosts = {host.name: host for host in snapshot.hosts}
        self.apart = {member for group in snapshot.groups for member in group.members}
        self.locked = {server.id for server in snapshot.servers if server.locked}
        self.start = frozenset(
            (each.id, each.host, frozenset(gpu.id for _, gpu in snapshot.held(each.id)))
            for each in snapshot.servers
        )

    def inventory(self, state, host):
        empty = self.hosts[host].inventory.with_devices(lambda gpu: gpu._replace(used=0))
        return empty.with_taken((gpu for _, _, gpus in state for gpu in gpus), {})

    def fits(self, state, count):
        for host, kind in self.cloud.kinds.items():
            free = [int(gpu.partition("/")[2]) for gpu in self.inventory(state, host).free_gpu_ids]
            if machines.free_groups(kind, free, count):
                return True
        return False

    def steps(self, state, only=None):
        for entry in (each for each in state if only in (None, each[0])):
            server, source, gpus = entry
            for name, host in self.hosts.items():
                crowded = server in self.apart and any(
                    other in self.apart and at == name for other, at, _ in state
                )
                stays = server in self.locked or host.zone != self.hosts[source].zone
                if name == source or crowded or stays:
                    continue
                inventory = self.inventory(state, name)
                demand = Demand(dict.fromkeys(inventory.devices, len(gpus)), {})
                if fit.admits_move(demand, inventory):
                    landed = (server, name, frozenset(fit.best(demand, inventory).units))
                    yield (server, name), state - {entry} | {landed}

    def fewest(self, count, limit):
        seen = layer = {self.start}
        for depth in range(limit + 1):
            if any(self.fits(state, count) for state in layer):
                return depth
            if depth < limit:
                layer = {after for state in layer for _, after in self.steps(state)} - seen
                seen = seen | layer
        return None

    def after(self, plan):
        state = self.start
        for move in plan:
            state = dict(self.steps(state, move.server.id))[move.server.id, move.destination.name]
        return state


def small_fleet(rng):
    kind = rng.choice([machines.HGX, machines.HGX, machines.DGX1, machines.BOARD])
    cloud = Builder()
    for name in "abc":
        cloud.host(name, kind, pins=rng.random() < 0.8, zone="az1" if rng.random() < 0.9 else "az2")
        fleets.scatter(cloud, name, rng, rng.uniform(0.3, 0.7), (1, 2, 2, 4))
    pinned = rng.randrange(2 * len(cloud.servers))
    cloud.servers = [
        dataclasses.replace(server, locked=index == pinned)
        for index, server in enumerate(cloud.servers)
    ]
    members = tuple({server.host: server.id for server in cloud.servers}.values())
    groups = (ServerGroup("g", "g", "anti-affinity", members[: rng.randrange(4)]),)
    return cloud, cloud.snapshot(groups=groups), kind


def compare_with_brute_force(test, seed, rounds, limit=3):
    """The lengths of the plans."""
    rng = random.Random(seed)
    lengths = []
    for _ in range(rounds):
        cloud, snapshot, kind = small_fleet(rng)
        count = rng.choice([4, len(kind.gpus)])
        fleet, world = Fleet(snapshot), World(cloud, snapshot)
        plan = defrag.plan(
            fleet, fleet.demands.of(fleets.flavor(count, kind.name)), max_moves=limit
        )
        lengths.append(None if plan.moves is None else len(plan.moves))
        test.assertEqual((world.fewest(count, limit), True), (lengths[-1], plan.proven))
        test.assertEqual(plan.moves is not None, world.fits(world.after(plan.moves or ()), count))
    return lengths


class DefragTest(base.ViewTestCase):
    def plan(self, snapshot, *words, exits=0):
        rows = self.rows(snapshot, "defrag", "--for", *words, exits=exits)
        return [(row["server"], row["destination"]) for row in rows]

    def test_as_short_as_brute_force(self):
        self.assertEqual({None, 0, 1, 2, 3}, set(compare_with_brute_force(self, 8, 60)))

    def chain(self):
        cloud = Builder().host("a").host("b").host("c").server("quad", "a", range(4))
        for host, free in (("b", 1), ("c", 5)):
            cloud.server(f"fixed-{host}", host, range(4, 8) if free == 1 else range(4), locked=True)
        return cloud.server("single", "b", [0]).server("also-fixed", "c", [4], locked=True)

    def test_makes_room_for_the_server_in_the_way(self):
        plan = self.plan(self.chain().snapshot(), "gpu.h100.x8")
        self.assertEqual([("single", "c"), ("quad", "b")], plan)
        self.assertIn("2, the fewest possible", self.said)
        self.assertIn("shuts its guest down", self.said)
        self.assertEqual([], self.plan(None, "gpu.h100.x8", "--max-moves", 1, exits=1))
        self.assertIn("There is no plan", self.said)

    def test_a_search_that_gave_up_says_so(self):
        self.useFixture(fixtures.MockPatchObject(defrag, "MAX_STEPS", 1))
        self.useFixture(fixtures.MockPatchObject(defrag_chains.Chains, "best", return_value=None))
        self.plan(self.chain().snapshot(), "gpu.h100.x8", exits=1)
        self.assertIn("The search found no plan", self.said)

    def test_a_job_in_one_clique(self):
        member = fleets.clique_flavor(2)
        cloud = Builder(fleets.clique_flavor(4))
        for name in ("a1", "a2", "a3", "b1", "b2"):
            cloud.host(name, machines.TRAY, name[0]).server(f"on-{name}", name, [0, 1], member)
        self.assertEqual(
            [], self.plan(cloud.snapshot(), "gpu.gb200.x4.clique", "--count", 2, exits=1)
        )
        cloud.host("a4", machines.TRAY, "a")
        ((server, destination),) = self.plan(cloud.snapshot(), "gpu.gb200.x4.clique", "--count", 2)
        self.assertEqual(("on-a", "a"), (server[:-1], destination[0]))
        self.assertNotEqual("a4", destination)

    def test_never_applies_a_file(self):
        self.view(self.chain().snapshot(), "defrag", "--for", "gpu.h100.x8", "--apply", exits=2)


class DrainTest(base.ViewTestCase):
    def test_names_those_that_stay(self):
        cloud = Builder().host("h").host("other").host("far", zone="az2")
        cloud.server("there", "other", [0]).server("quad", "other", range(4, 8))
        cloud.server("big", "h", range(4)).server("pair", "h", [4, 6])
        cloud.server("locked", "h", [5], locked=True).server("tied", "h", [7])
        cloud.server("web", "h", [], Flavor("", "small", 1, 1))
        snapshot = cloud.snapshot(groups=(ServerGroup("g", "near", "affinity", ("tied",)),))
        rows = self.rows(snapshot, "host", "drain", "h", exits=1)
        self.assertEqual(
            [
                ("pair", "other", ""),
                ("web", None, ""),
                ("big", None, "has nowhere to go: each host with room is not in zone az1"),
                ("locked", None, "is locked"),
                ("tied", None, "is held on its host by the affinity group near"),
            ],
            [(row["server"], row["destination"], row["note"]) for row in rows],
        )

    def test_one_gpu_and_a_locked_server(self):
        cloud = Builder().host("h").host("other").server("quad", "h", range(4, 8))
        cloud.server("pair", "h", [1, 3], locked=True, created_at="2025-12-29T11:00:00Z")
        (row,) = self.rows(cloud.snapshot(), "host", "drain", "h", "--gpu", 3, exits=1)
        self.assertEqual(("pair", "is locked"), (row["server"], row["note"]))
        (row,) = self.rows(None, "host", "drain", "h", "--gpu", "3,0", "--move-locked")
        shown = [row[key] for key in ("server", "destination", "project", "state", "age")]
        self.assertEqual(["pair", "other", "alpha", "ACTIVE", "3d"], shown)
        self.assertIn("first cordons 0000:13:00.0, 0000:10:00.0.", self.said)

    def test_goes_back_on_a_choice_that_strands_a_server(self):
        cloud = Builder().host("h").host("x").host("y").server("a", "h", [0, 2])
        cloud.server("b", "h", [1, 3]).server("peer", "y", [0])
        cloud.server("quad", "x", range(4)).server("pair", "x", [4, 6])
        fleet = cloud.fleet(groups=(ServerGroup("g", "g", "anti-affinity", ("b", "peer")),))
        plan = drain_plan.plan(fleet, fleet.snapshot.hosts[0])
        self.assertEqual(["y", "x"], [move.destination.name for move in plan.moves])

    def test_plans_hold_only_moves_that_are_allowed(self):
        rng = random.Random(2)
        for _ in range(40):
            cloud, snapshot, _ = small_fleet(rng)
            plan = drain_plan.plan(Fleet(snapshot), snapshot.hosts[0])
            world = World(cloud, snapshot)
            state = world.after(plan.moves)
            left = {server for server, host, _ in state if host == "a"}
            self.assertEqual(left, {each.server.id for each in plan.staying})
            self.assertFalse(left & {server for (server, _), _ in world.steps(state)})


class CarryingOutTest(base.ViewTestCase):
    def test_only_our_own_cold_migrations_are_taken_up(self):
        cloud = Builder().host("a").host("b")
        migrations = []
        for gpu, (kind, user) in enumerate(
            [("migration", "me"), ("migration", "x"), ("resize", "me")]
        ):
            cloud.server(f"s{gpu}", "b", [gpu], status="VERIFY_RESIZE").allocate(
                f"m{gpu}", "a", [gpu]
            )
            migrations.append(Migration(f"m{gpu}", f"s{gpu}", kind, "finished", "a", "b", user))
        snapshot = cloud.snapshot(migrations=tuple(migrations))
        begun = resume.begun(snapshot, "me")
        self.assertEqual(["s0"], [move.server.id for move in begun])
        source = resume.finished(snapshot, begun).hosts[0]
        self.assertEqual([None, "m1", "m2"], [gpu.consumer for gpu in source.gpus[:3]])
        self.assertEqual(2 * fleets.VCPUS, source.inventories["VCPU"].used)

    def test_a_result_is_checked(self):
        fleet = Builder().host("a").host("b").server("s", "a", [0, 2]).fleet()
        a, b = fleet.snapshot.hosts
        move = moves.Move(fleet.snapshot.servers[0], a, b)

        def fault(host, *gpus):
            return moves.fault(fleet, move, host.name, [(host, host.gpus[gpu]) for gpu in gpus])

        self.assertIsNone(fault(b, 5, 7))
        self.assertIn("not one NVLink group", fault(b, 1, 2))
        self.assertIn("holds 1 GPUs on b, not 2", fault(b, 1))
        self.assertEqual("landed on a, not on b", fault(a, 0, 2))
