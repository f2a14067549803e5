import dataclasses

from nvlink_sched import exceptions
from nvlink_sched.model import roster
from nvlink_sched.operations.maintenance import cordon
from nvlink_sched.reports import picture
from nvlink_sched.reports.page import render
from tests import machines
from tests.unit.fleet import base
from tests.unit.fleet.fleets import Builder

HGX = """\
GPU        0   1   2   3   4   5   6   7
address    10  11  12  13  14  15  16  17
held by    A   #   A   -   .   .   .   .
sets of 2  o-------o       O=======O
               o-------o       O=======O
sets of 4  o---o---o---o   O===O===O===O
sets of 8  o---o---o---o---o---o---o---o
A = train (alpha)
"""


class HostTest(base.ViewTestCase):
    def setUp(self):
        super().setUp()
        self.cloud = Builder().host("h", cordoned=[1], reserved=[3]).server("train", "h", [0, 2])

    def test_show(self):
        self.assertIn(HGX, self.view(self.cloud.snapshot(), "host", "show", "h"))
        first = self.rows(None, "host", "show", "h")[0]
        self.assertEqual(("train", "alpha"), (first["server"], first["project"]))

    def test_list(self):
        self.cloud.host("t", machines.TRAY, "rack1", pins=False, enabled=False)
        rows = self.rows(self.cloud.snapshot(), "host", "list")
        columns = ("state", "map", "largest_free_group", "clique", "pins_moves")
        self.assertEqual(
            [["up", "A#A-....", 4, None, True], ["disabled", "____", 0, "rack1", False]],
            [[row[column] for column in columns] for row in rows],
        )

    def test_gpus_that_differ_by_domain_alone(self):
        gpus = [picture.Cell("0008:01:00.0"), picture.Cell("0009:01:00.0")]
        self.assertEqual(
            ["address      0008  0009", "held by      .     .", "meshes of 2  O=====O"],
            picture.draw(gpus, [picture.Link("mesh", [1, 0])]),
        )

    def test_a_name_cannot_act_on_the_terminal(self):
        self.cloud.server("s", "h", [4], label="=a\x1b[2J\nB = b")
        text = self.view(self.cloud.snapshot(), "host", "show", "h")
        self.assertIn("B = =a\\x1b[2J B = b (alpha)\n", text)
        self.assertIn("\"'=a", self.view(None, "host", "show", "h", "-f", "csv"))

    def test_cordon_plans(self):
        snapshot = self.cloud.snapshot()

        def plan(*given, on=True, absent=False):
            steps = cordon.plan(snapshot, snapshot.hosts[0], given, on, absent)
            return [(step.address, step.action, step.server) for step in steps]

        self.assertEqual([("0000:10:00.0", "cordon", "train")], plan("00000000:10:00.0", "10:00.0"))
        self.assertEqual([("0000:11:00.0", "none", None)], plan("11:00.0"))
        self.assertEqual([("0000:11:00.0", "uncordon", None)], plan("11:00.0", on=False))
        self.assertEqual([("0000:ab:00.0", "cordon", None)], plan("AB:00.0", absent=True))
        self.assertIn("--absent", str(self.assertRaises(exceptions.Error, plan, "ab:00.0")))
        self.assertEqual([("0000:12:00.0", "cordon", "train")], plan("2"))
        for bad in ("8", "gpu0", "-1", ""):
            self.assertIn("GPU 7 at 0000:17", str(self.assertRaises(exceptions.Error, plan, bad)))


class MissingGpuTest(base.ViewTestCase):
    def shown(self, snapshot):
        rows = self.rows(snapshot, "host", "show", "h")
        return [(row["gpu"], row["address"], row["state"]) for row in rows]

    def test_it_is_missing_everywhere_under_the_same_number(self):
        for kind in (machines.HGX, machines.BOARD, machines.MESH16, machines.MIXED):
            cloud = Builder().host("h", kind).server("train", "h", [2])
            expected = self.shown(cloud.snapshot())
            expected[1] = (1, kind.gpus[1].address, "missing")
            snapshot = cloud.vanish("h", 1).snapshot()
            self.assertEqual(expected, self.shown(snapshot))
            self.assertIn(f"GPU 1 at {kind.gpus[1].address} (", self.said)
            (finding,) = self.rows(None, "audit", exits=1)
            self.assertEqual([kind.gpus[1].address], finding["gpus"])

            (row,) = self.rows(None, "host", "list")
            self.assertEqual((len(kind.gpus), 1), (row["gpus"], row["missing"]))
            self.assertEqual(".?A.", row["map"][:4])
            self.assertEqual(1, self.rows(None, "capacity", "--by", "model")[0]["missing"])
            self.assertIn('missing_gpus{host="h"} 1.0', self.view(None, "metrics"))
            self.assertRegex(render.page(snapshot), r"\b1<[^0-9]{1,40}out of service")
            self.assertEqual(
                2, self.rows(None, "server", "show", "train")["devices"][0]["host_gpu"]
            )
            steps = cordon.plan(snapshot, snapshot.hosts[0], ["1", "2"], True)
            self.assertEqual([g.address for g in kind.gpus[1:3]], [s.address for s in steps])

    def test_numbers_are_the_topologys_in_any_pci_order(self):
        addresses = ("0008:01:00.0", "10000:ff:1f.7", "0000:00:05.0", "0000:00:00.0")
        gpus = (dataclasses.replace(g, address=a) for g, a in zip(machines.TRAY.gpus, addresses))
        cloud = Builder().host("h", dataclasses.replace(machines.TRAY, gpus=tuple(gpus)))
        shown = self.shown(cloud.vanish("h", 1).snapshot())
        self.assertEqual([(n, addresses[n]) for n in (3, 2, 0, 1)], [row[:2] for row in shown])

    def test_without_a_roster_no_number_is_guessed(self):
        self.patch(roster, "traits_of", lambda _: [])
        cloud = Builder().host("h")
        self.assertEqual(list(range(8)), [row[0] for row in self.shown(cloud.snapshot())])
        snapshot = cloud.vanish("h", 1).snapshot()
        self.assertEqual((None, None, "missing"), self.shown(snapshot)[-1])
        self.assertIn("held by", self.view(None, "host", "show", "h"))
        self.assertRaises(exceptions.Error, cordon.plan, snapshot, snapshot.hosts[0], ["1"], True)

    def test_rosters_fit_in_traits_and_must_agree(self):
        longest = {255 - n: f"ffffffff:{n:02x}:1f.7" for n in range(64)}
        written = frozenset(roster.traits_of(longest))
        self.assertLessEqual(max(map(len, written)), 255)
        self.assertEqual({a: n for n, a in longest.items()}, roster.numbers([written]))
        for other in ({255: "0000:01:00.0"}, {1: longest[255]}):
            self.assertEqual({}, roster.numbers([written, frozenset(roster.traits_of(other))]))
