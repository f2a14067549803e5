import pathlib
import re

import testtools

from nvlink_sched.queue import conf, lifecycle, schema
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import Phase, Setback, StartAttempt
from tests.unit.fleet import fleets

DOCS = pathlib.Path(__file__).parents[3] / "docs" / "tenants.md"


def job(phase, **progress):
    terms = records.Terms(records.Ask([fleets.flavor(1)], 1), "hint")
    return records.JobRecord(
        "j", "j", "p", "u", "t", 0, 1, terms, records.Progress(**progress), phase
    )


class Table(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.settings = conf.load([]).queue

    def deadline(self, *args, **progress):
        at, transition = lifecycle.next_deadline(job(*args, **progress), self.settings)
        return at, transition.phase

    def test_the_docs_show_each_phase_with_its_state_and_sentence(self):
        section = DOCS.read_text().partition("## A job's life")[2].partition("\n## ")[0]
        shown = re.findall(r"(?m)^\| `(\w+)` \| `(\w+)` \|.*\| *(.*?) *\|$", section)
        stages = [(phase.value, s.state, s.sentence) for phase, s in lifecycle.LIFE.items()]
        self.assertEqual(stages, shown)
        self.assertEqual(set(Phase), set(lifecycle.LIFE))

    def test_each_phase_that_holds_gpus_has_a_deadline(self):
        attempt = StartAttempt("f", {}, began=1000)
        self.assertEqual((1120, Phase.UNDOING), self.deadline(Phase.ASKING, attempt=attempt))
        self.assertEqual((2800, Phase.UNDOING), self.deadline(Phase.BUILDING, attempt=attempt))
        self.assertEqual((1360, Phase.WAITING), self.deadline(Phase.UNDOING, stopping_since=1000))
        self.assertEqual((1120, Phase.STOPPING), self.deadline(Phase.RUNNING, off_since=1000))
        self.assertEqual((1000, Phase.STOPPING), self.deadline(Phase.RUNNING, notice_for=1000))
        self.assertEqual((1360, Phase.ENDED), self.deadline(Phase.STOPPING, stopping_since=1000))

    def test_no_loop_is_endless(self):
        week = 7 * 86400
        refused = StartAttempt("f", {}, began=0, setback=Setback.REFUSED)
        paused = records.Pause(since=0, message="Why.")
        self.assertEqual((week, Phase.FAILED), self.deadline(Phase.WAITING, failed_attempt=refused))
        self.assertEqual((week, Phase.FAILED), self.deadline(Phase.PREEMPTED, pause=paused))
        self.assertEqual(Phase.FAILED, self.deadline(Phase.UNDOING, failed_tries=3)[1])
        self.assertEqual(Phase.FAILED, self.deadline(Phase.UNDOING, setbacks=24)[1])

    def test_a_job_that_is_preempted_as_its_time_is_up_does_not_wait_again(self):
        for message, phase in (("Preempted.", Phase.PREEMPTED), ("Its time is up.", Phase.ENDED)):
            found = self.deadline(Phase.STOPPING, preempted_for="other", message=message)
            self.assertEqual(phase, found[1])

    def test_retries_back_off_to_an_hour(self):
        pauses = [lifecycle.retry_pause_s(failures, self.settings) for failures in (1, 2, 3, 10**4)]
        self.assertEqual([60, 120, 240, 3600], pauses)

    def test_the_metric_has_each_problem_of_a_cleanup(self):
        self.assertEqual({each.value for each in records.Problem}, set(schema.CLEANUP_PROBLEMS))
