import pathlib

import ddt
import fixtures
import testtools

from nvlink_sched.queue.policy import backfill
from nvlink_sched.queue.simulate import policies, replay, trace
from nvlink_sched.topology import examples
from tests import shell
from tests.unit.queue import clusters

HEAD = "arrival_s,duration_s,gpus,team,limit_s\n"
# With two minutes to boot, each of these runs for an hour, but for the last.
TRACE = f"{HEAD}0,3480,4,a,3480\n1,3480,8,a,3480\n2,3480,4,b,3480\n3,1680,2,b,1680\n"


def cluster(hosts):
    return replay.Cluster(examples.hgx().kinds[0], hosts)


@ddt.ddt
class Replays(testtools.TestCase):
    @ddt.data(policies.backfill, policies.queue)
    def test_nothing_delays_a_promised_start(self, policy):
        promised = {}

        def watched(state, jobs, *others):
            decision = policy(state, jobs, *others)
            for planned in decision.planned_starts:
                if not backfill.is_open_ended(planned.plan, state.now):
                    promised.setdefault(planned.job.id, planned.plan.at)
            for start in decision.starts:
                self.assertLessEqual(state.now, promised.get(start.job.id, state.now))
            return decision

        for seed in range(3):
            promised.clear()
            entries = clusters.saturating("ab", 32, days=2, seed=seed)
            runs = replay.Replay(cluster(4), watched, {}).run(entries).runs
            self.assertEqual(len(entries), len(runs))
            self.assertGreater(len(promised), 20)
            self.assertNotEqual(entries, [each.entry for each in runs], "nothing backfilled")

    def test_gpu_time_follows_shares(self):
        entries = clusters.saturating("ab", 32, days=8, seed=1)
        hours = replay.Replay(cluster(4), policies.queue, {"a": 2}).run(entries).contended_hours
        self.assertAlmostEqual(2 / 3, hours["a"] / sum(hours.values()), delta=0.06)


@ddt.ddt
class Command(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.file = pathlib.Path(self.useFixture(fixtures.TempDir()).path) / "trace.csv"

    def simulate(self, text, *flags):
        self.file.write_text(text)
        return shell.run("queue", "simulate", self.file, "--hosts", 1, *flags, "-f", "json")

    def test_each_policy_on_a_trace_worked_out_by_hand(self):
        waits = {row["policy"]: row["mean_wait_h"] for row in self.simulate(TRACE).rows}
        self.assertEqual(
            {"retry": 0.625, "fifo": 1.25, "fifo-backfill": 0.75, "queue": 0.75}, waits
        )

    @ddt.data(
        "\ufeff" + TRACE.replace("\n", "\r\n"),
        TRACE.replace(",", ";"),
        "Jobs of March, by team\nsep=;\n" + TRACE.replace(",", ";"),
        TRACE.replace("2,b", "2,B"),
        TRACE.replace(",", "\t"),
        "\n" + TRACE.replace(",", " , ").replace("arrival_s", "Arrival_S") + ",,,,\n\n",
        HEAD + "".join(reversed(TRACE.splitlines(True)[1:])),
    )
    def test_a_file_as_people_save_it(self, text):
        self.file.write_text(TRACE)
        clean = trace.load(self.file)
        self.file.write_bytes(text.encode())
        self.assertEqual(clean, trace.load(self.file))

    @ddt.data(
        ("", "has no jobs"),
        ("arrival_s,gpus\n", ":1: has no column duration_s"),
        (f"title\n{HEAD}0,1,1\n0,nan,1\n", ":4: duration_s is"),
        (f"{HEAD}0,1,1.5\n", "whole number"),
        (f"{HEAD}0,1,1,a,1,1\n", "6 cells"),
    )
    @ddt.unpack
    def test_a_bad_file(self, text, words):
        result = self.simulate(text)
        self.assertEqual((2, ""), (result.code, result.out))
        self.assertIn(words, result.err)

    def test_a_job_larger_than_the_fleet_is_left_out_and_counted(self):
        result = self.simulate(f"{TRACE}9,1,16\n", "--policy", "queue")
        self.assertEqual(4, result.rows[0]["jobs"])
        self.assertIn("too large for the fleet: 1 jobs", result.err)
