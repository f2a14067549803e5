"""Plans of ``host evacuate``. tests/sandbox/maintaining carries some out."""

import random

from nvlink_sched.fleet.queue_state import QueueJob, QueueState
from tests import machines
from tests.unit.fleet import base, fleets

NO_QUEUE = QueueState("absent")


class Plans(base.ViewTestCase):
    def plan(self, cloud, *flags, exits=0, queue=NO_QUEUE, **fields):
        snapshot = cloud.snapshot(queue=queue, **fields)
        rows = self.rows(snapshot, "host", "evacuate", "dead", *flags, exits=exits)
        return {row["server"]: row for row in rows}

    def test_each_server_gets_one_free_group_and_the_largest_go_first(self):
        for seed in range(20):
            rng, cloud = random.Random(seed), fleets.Builder()
            fleets.scatter(cloud.host("dead", up=False), "dead", rng, 1)
            for name in "ab":
                fleets.scatter(cloud.host(name), name, rng, 0.3)
            before = cloud.snapshot()
            taken = {(host.name, gpu.address) for host, gpu in before.gpus.values() if gpu.used}
            moves = [row for row in self.plan(cloud, exits=None).values() if row["destination"]]
            sizes = [len(row["gpus"]) for row in moves]
            self.assertEqual(sorted(sizes, reverse=True), sizes)
            for row in moves:
                own = {(row["destination"], address) for address in row["gpus"]}
                indices = [gpu.index for gpu in machines.HGX.gpus if gpu.address in row["gpus"]]
                self.assertTrue(machines.is_group(machines.HGX, indices) and taken.isdisjoint(own))
                taken |= own

    def test_it_says_whose_disks_are_lost_and_leaves_jobs_and_locks_alone(self):
        cloud = fleets.Builder().host("dead", up=False).host("a")
        cloud.server("local", "dead", [0], user_id="u").server("kept", "dead", [1])
        cloud.server("safe", "dead", [2], volume_backed=True).server("rank", "dead", [3])
        scratch = fleets.flavor(1, ephemeral_gib=1)
        cloud.server("scratch", "dead", [4], scratch, "p2", volume_backed=True)
        cloud.server("locked", "dead", [5], locked=True).server(
            "paused", "dead", [6], status="PAUSED"
        )
        queue = QueueState("deciding", (QueueJob("j", "train", "p1", ("rank",), restarts_left=2),))
        rows = self.plan(
            cloud, "--exclude-server", "kept", exits=1, queue=queue, users={"u": "alice"}
        )
        self.assertEqual(
            {
                **dict.fromkeys(("local", "safe", "scratch"), "planned"),
                **dict.fromkeys(("kept", "locked", "paused"), "stays"),
                "rank": "left",
            },
            {name: row["status"] for name, row in rows.items()},
        )
        self.assertEqual(
            [
                "local (alpha, alice) loses its root disk.",
                "scratch (beta) loses its ephemeral disk.",
            ],
            [line for line in self.said.splitlines() if "loses" in line],
        )

    def test_it_refuses_what_it_cannot_know(self):
        for fields, of_cloud, words in (
            ({}, {"queue": NO_QUEUE}, "is not down"),
            ({"up": False}, {"queue": NO_QUEUE, "unseen": ("A cell.",)}, "not known to be down"),
            ({"up": False}, {"queue": QueueState("silent")}, "--include-jobs"),
        ):
            cloud = fleets.Builder().host("dead", **fields).host("a").server("s", "dead", [0])
            self.view(cloud.snapshot(**of_cloud), "host", "evacuate", "dead", exits=2)
            self.assertIn(words, self.said)

    def racks(self, **trays):
        """A job of two servers on a dead tray of the clique ``home``."""
        cloud = fleets.Builder().host("dead", machines.TRAY, "home", up=False)
        for name, gpus in (("one", [0, 1]), ("two", [2, 3])):
            cloud.server(name, "dead", gpus, fleets.clique_flavor(2), reservation_id="r")
        for clique, used in trays.items():
            cloud.host(clique, machines.TRAY, clique)
            for gpu in range(used):
                cloud.server(f"{clique}-{gpu}", clique, [gpu])
        return cloud

    def test_a_job_goes_whole_into_one_clique_or_stays(self):
        for trays, where in (
            ({"home": 0, "other": 0}, "home"),
            ({"home": 2, "other": 0}, "other"),
            ({"home": 2, "other": 2}, None),
        ):
            rows = self.plan(self.racks(**trays), exits=int(where is None))
            self.assertEqual([where] * 2, [row["destination"] for row in rows.values()])
        self.assertIn("cannot hold its whole job", self.said)

    def test_a_job_that_still_runs_keeps_its_clique(self):
        cloud = self.racks(home=0, other=0)
        cloud.server("three", "home", [0, 1], fleets.clique_flavor(2), reservation_id="r")
        rows = self.plan(cloud, exits=1)
        self.assertEqual(["home", None], [row["destination"] for row in rows.values()])
