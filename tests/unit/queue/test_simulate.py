import math
import pathlib
import re
from xml.etree import ElementTree

import ddt
import fixtures
import testtools

from nvlink_sched.fleet import snapshot_file
from nvlink_sched.queue.simulate import entries, trace
from nvlink_sched.queue.simulate.entries import Entry
from tests import machines, shell
from tests.unit.fleet import fleets

HEAD = "arrival_s,duration_s,gpus,team,limit_s\n"
# With two minutes to boot, each of these runs for an hour, but for the last.
TRACE = f"{HEAD}0,3480,4,a,3480\n1,3480,8,a,3480\n2,3480,4,b,3480\n3,1680,2,b,1680\n"
SACCT = """\
JobID|JobName|Account|User|State|Submit|Start|End|Elapsed|Timelimit|AllocTRES
7|"a|vision|ada|COMPLETED|2026-03-01T00:00:00|2026-03-01T01:00:00|2026-03-02T03:00:00|1-02:00:00|2-00:00:00|cpu=8,gres/gpu:h100=4,gres/gpu=4,gres/gpumem=80G
7.batch|batch|vision||COMPLETED|2026-03-01T01:00:00|2026-03-01T01:00:00|2026-03-02T03:00:00|1-02:00:00||cpu=8,gres/gpu=4
8_1|b|speech|ben|TIMEOUT|2026-03-01T00:01:00|2026-03-01T00:01:00|2026-03-01T00:31:20|00:30:20|30:00|gres/gpu:a100=1,gres/gpu:h100=1
8_[2-9%2]|b|speech|ben|PENDING|2026-03-01T00:01:00|Unknown|Unknown|00:00:00|30:00|
9|c|speech|ben|CANCELLED by 5|2026-03-01T00:02:00|None|2026-03-01T00:03:00|00:00:00|30:00|
10|d|speech|ben|COMPLETED|2026-03-01T00:03:00|2026-03-01T00:03:00|2026-03-01T00:04:00|00:01:00|30:00|cpu=1
11|e|vision|ada|RUNNING|2026-03-01T00:04:00|2026-03-01T00:04:00|Unknown|00:10:00|UNLIMITED|gres/gpu=8
"""
MARCH = 1772323200
SWF = """\
; Version: 2.2
;
   1    0   5  600  4 -1 -1  4 900 -1 1 3  7 -1 1 -1 -1 -1
   2   60  -1   -1 -1 -1 -1  8 900 -1 5 3  7 -1 1 -1 -1 -1
   3  120   0 30.5 -1 -1 -1  2  -1 -1 0 4 -1 -1 1 -1 -1 -1

"""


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
        (f"{HEAD}01/02/2026,1,1\n", ":2: arrival_s is '01/02/2026'. Write seconds, or a time"),
        (f"{HEAD}0,01:30,1\n", "duration_s is '01:30'. Write seconds, or a length"),
        ("arrival_s;duration_s;gpus\n0;3.480;1\n", ":2: the point in 3.480 may separate thousands"),
        (f"{HEAD}0,1,0\n", "has no jobs. Skipped, as the job has no GPUs"),
        ("JobID|JobName|State\n1|a|COMPLETED\n", ":1: lacks some of sacct's columns. Run: sacct"),
        (f"{SWF}5 1 2\n", ":7: has 3 fields"),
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

    def test_a_wait_of_centuries_is_replayed(self):
        (row,) = self.simulate(f"{HEAD}0,{10**10},8\n1,1,8\n", "--policy", "queue").rows
        self.assertAlmostEqual(10**10 / 3600, row["longest_wait_h"], delta=1)

    def load(self, text):
        self.file.write_text(text)
        return trace.load(self.file)

    @ddt.data(SACCT, SACCT.replace("\n", "|\n"), f"$ sacct -P -o JobID,AllocTRES\n{SACCT}")
    def test_sacct(self, text):
        found, notes = self.load(text)
        self.assertEqual(
            [
                Entry(MARCH, 26 * 3600, 4, "vision", 48 * 3600, "ada"),
                Entry(MARCH + 60, 1820, 2, "speech", 1820, "ben"),
                Entry(MARCH + 240, 600, 8, "vision", math.inf, "ada"),
            ],
            found,
        )
        self.assertEqual(
            ["the row is a step of a job", "the job has not started", "the job has no GPUs"],
            [re.search("as (.*):", each)[1] for each in notes],
        )

    def test_swf(self):
        found, notes = self.load(SWF)
        self.assertEqual(
            [Entry(0, 600, 4, "7", 900, "3"), Entry(120, 30.5, 2, "4", None, "4")], found
        )
        self.assertEqual(["Skipped, as the job has not run: line 4."], notes)

    def test_unix_times_no_gpus_and_limits_that_mean_none(self):
        rows = f"{MARCH},9,1,a,-1\n{MARCH},9,0,a,9\n{MARCH + 1},9,1,a,0\n"
        found, notes = self.load(HEAD + rows)
        self.assertEqual([Entry(MARCH + n, 9, 1, "a", math.inf) for n in (0, 1)], found)
        self.assertEqual(["Skipped, as the job has no GPUs: line 3."], notes)

    def test_a_spreadsheets_day_numbers_get_a_note(self):
        self.assertIn("*86400", self.load(f"{HEAD}46094.3,9,1\n46095.5,9,1\n").notes[0])

    def test_limits_in_minutes_cut_no_job_short(self):
        text, flags = (
            TRACE.replace(",3480\n", ",58\n").replace(",1680\n", ",28\n"),
            ("--by", "team"),
        )
        clean, warned = self.simulate(TRACE, *flags), self.simulate(text, *flags)
        self.assertEqual(*([row["gpu_hours"] for row in each.rows] for each in (clean, warned)))
        self.assertIn("ran longer than its limit: line 2 and 3 more", warned.err)
        mended = self.simulate(text, *flags, "--map", "limit_s=limit_s*60")
        self.assertEqual((clean.rows, ""), (mended.rows, mended.err))

    def test_other_columns_by_a_mapping(self):
        text = "Owner,Num GPU,created,scheduled,deleted\na,8,0,5,3485\nb,8,1,,9\nb,8,1,1,61\n"
        mapping = "team=owner,gpus=num gpu,arrival_s=created,start_s=scheduled,end_s=deleted"
        result = self.simulate(text, "--map", mapping, "--policy", "queue", "--by", "team")
        self.assertEqual(
            [("a", 0, 8), ("b", 1, 0.4)],
            [(row["team"], row["mean_wait_h"], row["gpu_hours"]) for row in result.rows],
        )
        self.assertIn("not started or not ended: line 3", result.err)
        self.assertIn("no column 'gpu'", self.simulate(TRACE, "--map", "gpus=gpu").err)

    def test_each_team_gets_the_round_limit_that_covers_its_longest_job(self):
        given = [Entry(0, 60, 1, "a"), Entry(0, 5 * 3600, 1, "a"), Entry(0, 60, 1, "b")]
        limits = [each.limit / 3600 for each in entries.with_round_limits(given)]
        self.assertEqual([12, 12, 1], limits)

    def test_a_share_of_preemptible_jobs(self):
        text = HEAD + "".join(f"{3600 * n},5000,8\n" for n in range(20))
        for share, is_any in (("0", False), ("50%", True), ("1", False)):
            (row,) = self.simulate(text, "--policy", "queue", "--preemptible", share).rows
            self.assertEqual(is_any, row["preemptions"] > 0, share)

    def test_a_purchase_is_compared_by_size_and_drawn(self):
        cloud = fleets.Builder().host("a").host("b", machines.BOARD).server("s", "a", [0])
        saved, chart = self.file.with_name("cloud.json"), self.file.with_name("waits.svg")
        saved.write_text(snapshot_file.dump(cloud.snapshot()))
        self.file.write_text(f"{HEAD}0,3480,8,<b>&\x1b\n0,3480,8,b\n0,3480,4,b\n")

        def simulate(*flags):
            return shell.run(
                "queue", "simulate", self.file, "--snapshot", saved, *flags, "-f", "json"
            )

        result = simulate("--add", "h100=2", "--remove", "b=1", "--by", "size", "--chart", chart)
        self.assertEqual(
            [
                ("current", 2, 4, 0),
                ("planned", 3, 4, 0),
                ("current", 2, 8, 0.5),
                ("planned", 3, 8, 0),
            ],
            [(r["fleet"], r["hosts"], r["gpus"], r["mean_wait_h"]) for r in result.rows],
        )
        texts = set(ElementTree.parse(chart).getroot().itertext())
        self.assertLessEqual(
            {"<b>&?", "5 to 8 GPUs", "0.50", "queue, planned fleet of 3 hosts"}, texts
        )
        self.assertIn("only 1 hosts like a100", simulate("--remove", "a100=2").err)
        self.assertIn("no kind, host or GPU model 'b200'", simulate("--add", "b200=1").err)
