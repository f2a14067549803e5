import itertools
import random

from nvlink_sched.fleet import freeing
from nvlink_sched.fleet.snapshot import Aggregate, Flavor, Limit, ServerGroup
from tests import machines
from tests.unit.fleet import base, fleets
from tests.unit.fleet.fleets import Builder


class ExplainTest(base.ViewTestCase):
    def explain(self, snapshot, *words, exits=0):
        return {row["host"]: row for row in self.rows(snapshot, "explain", *words, exits=exits)}

    def chosen(self, snapshot, *words):
        rows = self.explain(snapshot, *words)
        return sorted(host for host, row in rows.items() if row["verdict"] == "chosen")

    def test_lands_where_it_does_least_damage(self):
        cloud = Builder().host("empty").host("used").server("s", "used", [0, 2])
        rows = self.explain(cloud.snapshot(), "gpu.h100.x2")
        self.assertEqual(["chosen", "fits"], [rows[host]["verdict"] for host in ("used", "empty")])
        self.assertEqual(["0000:11:00.0", "0000:13:00.0"], rows["used"]["gpus"])

    def test_each_host_has_its_reason(self):
        cloud = Builder().host("off", up=False).host("aside").host("far", zone="az2")
        cloud.host("broken", cordoned=[0, 4]).host("frag").host("cpu")
        cloud.server("a", "frag", [0]).server("b", "frag", [1]).server("c", "frag", [4, 6])
        cloud.server("hog", "cpu", [], Flavor("", "big", 40, 1, 1))
        aside = (Aggregate("theirs", ("aside",), {"trait:CUSTOM_P": "required"}),)
        snapshot = cloud.snapshot(aggregates=aside)
        rows = self.explain(snapshot, "gpu.h100.x4", "--zone", "az1", exits=1)
        self.assertEqual(
            {
                "off": ("is down", []),
                "aside": ("is set aside by aggregate theirs, which asks for CUSTOM_P", []),
                "far": ("is not in zone az1", []),
                "broken": ("has 6 free GPUs, but no free group of 4", []),
                "frag": ("has 4 free GPUs, but no free group of 4", ["c"]),
                "cpu": ("is short of 8 vCPUs", ["hog"]),
            },
            {host: (row["reason"], row["to_free"]) for host, row in rows.items()},
        )
        self.assertIn("The least to free for it on cpu: hog.", self.said)

    def test_the_tightest_clique_that_holds_the_job(self):
        cloud = Builder(fleets.clique_flavor(2)).host("alone", machines.TRAY)
        for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
            cloud.host(name, machines.TRAY, name[0])
        job = (cloud.snapshot(), "gpu.gb200.x2.clique", "--count")
        self.assertEqual(["c1"], self.chosen(*job, 2))
        self.assertEqual(["b1", "b2"], self.chosen(*job, 3))
        self.assertEqual(["a1", "a2", "a3"], self.chosen(*job, 3, "--anti-affinity"))
        self.assertEqual("is in no clique", self.explain(*job, 7, exits=1)["alone"]["reason"])
        self.assertIn("room for 6 of 7 in one clique", self.said)

    def test_project_limit(self):
        snapshot = Builder().host("h").snapshot(limits=(Limit("CUSTOM_GPU_H100", 2),))
        self.explain(snapshot, "gpu.h100.x2", "--project", "alpha")
        self.explain(snapshot, "gpu.h100.x4", "--project", "alpha", exits=1)
        self.assertIn("GPU limit allows 0 more", self.said)

    def test_a_server_is_explained_as_a_move(self):
        cloud = Builder().host("here").host("plain", pins=False).host("peer").host("good")
        cloud.server("s", "here", [0, 1]).server("t", "peer", [0])
        groups = (ServerGroup("g", "apart", "anti-affinity", ("s", "t")),)
        rows = self.explain(cloud.snapshot(groups=groups), "s", exits=1)
        self.assertIn("not one NVLink group", rows["here"]["reason"])
        self.assertIn("plain nova-compute", rows["plain"]["reason"])
        self.assertIn("anti-affinity group apart", rows["peer"]["reason"])
        self.assertEqual("chosen", rows["good"]["verdict"])

    def test_a_shelved_member_returns_to_its_clique(self):
        wanted = fleets.clique_flavor(4)
        cloud = Builder(wanted)
        for name in ("a1", "a2", "a3", "b1"):
            cloud.host(name, machines.TRAY, name[0])
        cloud.server("peer", "a1", range(4), wanted)
        cloud.server("s", "a2", [], wanted, nova_host=None, status="SHELVED_OFFLOADED")
        cloud.consumers.pop()
        groups = (ServerGroup("g", "job", "anti-affinity", ("s", "peer")),)
        self.assertEqual(["a2"], self.chosen(cloud.snapshot(groups=groups), "s"))

    def test_a_name_that_two_servers_have(self):
        cloud = (
            Builder().host("h").server("1", "h", [0], label="x").server("2", "h", [1], label="x")
        )
        self.view(cloud.snapshot(), "explain", "x", exits=2)
        self.assertIn("Give an id: 1, 2", self.said)

    def test_the_least_to_free_is_what_brute_force_finds(self):
        rng = random.Random(3)
        for _ in range(150):
            kind = rng.choice(machines.ALL[:4])
            cordoned = rng.sample(range(4), rng.choice([0, 0, 1]))
            cloud = Builder().host("h", kind, cordoned=cordoned)
            fleets.scatter(cloud, "h", rng, rng.random())
            for name in range(rng.randrange(3)):
                cloud.server(f"cpu{name}", "h", [], Flavor("", "cpu", rng.randrange(1, 17), 1))
            wanted = fleets.flavor(rng.choice([1, 2, 3, 4, 8]), kind.name)

            def fits(staying, kind=kind, cordoned=cordoned, wanted=wanted):
                held = {p.partition("/")[2] for each in staying for p in each.allocations}
                free = {g.index for g in kind.gpus if str(g.index) not in held} - set(cordoned)
                root = [each.allocations["id-h"] for each in staying]
                return machines.free_groups(kind, free, wanted.aliases[kind.name]) and all(
                    sum(each[name] for each in root) + need <= share * len(kind.gpus)
                    for name, need, share in (
                        ("VCPU", wanted.vcpus, fleets.VCPUS),
                        ("MEMORY_MB", wanted.ram_mib, fleets.RAM_MIB),
                    )
                )

            everyone = cloud.consumers
            subsets = (
                each
                for n in range(len(everyone) + 1)
                for each in itertools.combinations(everyone, n)
            )
            fewest = min(
                (len(everyone) - len(each) for each in subsets if fits(each)), default=None
            )
            fleet = cloud.fleet()
            found = freeing.least(fleet.inventories["id-h"], fleet.demands.of(wanted))
            self.assertEqual(fewest, None if found is None else len(found))
            if found:
                gone = {each.id for each in found}
                self.assertTrue(fits([each for each in everyone if each.id not in gone]))
