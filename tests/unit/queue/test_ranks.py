"""Which consoles a job that is stopping reads for a last time."""

from unittest import mock

import testtools

from nvlink_sched.queue import conf, console
from nvlink_sched.queue.engine import ranks
from nvlink_sched.queue.store.records import Phase, Rank, Run
from tests.unit.queue.test_lifecycle import job


class LastOutput(testtools.TestCase):
    def waits_for(self, rank, **readings):
        context = mock.Mock(settings=conf.load([]).queue)
        stopping = job(Phase.STOPPING, run=Run(1, [rank]), stopping_since=100)
        return ranks.is_reading_last_output(context, stopping, None, readings, 102)

    def test_a_rank_may_have_started_since_it_was_last_read(self):
        rank = Rank("s", "ready", is_told=True, read_at=99)
        self.assertTrue(self.waits_for(rank))
        self.assertFalse(self.waits_for(rank, s=console.Reports(101, None, [], None)))

    def test_a_rank_that_cannot_have_more_output_is_not_awaited(self):
        self.assertFalse(self.waits_for(Rank("s", "ready")))
        self.assertFalse(self.waits_for(Rank("s", "exited", is_told=True)))
