import fixtures
import testtools

from nvlink_sched.model import fit
from nvlink_sched.scheduler import retry
from nvlink_sched.scheduler.retry import (
    CacheFailed,
    CliqueFailed,
    LostRace,
    NoFit,
    Placed,
    ShortlistFailed,
)

PLACED = Placed([])


class Settle(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.pauses = []
        self.useFixture(fixtures.MonkeyPatch("time.sleep", self.pauses.append))

    def settle(self, *outcomes, max_races=3):
        """Every outcome must be used. The terms of each attempt are in ``self.terms``."""
        self.terms = []

        def attempt(terms):
            self.terms.append(terms)
            return outcomes[len(self.terms) - 1]

        final = retry.settle(attempt, 32, max_races)
        self.assertEqual(len(outcomes), len(self.terms))
        return final

    def test_a_placement_or_a_refusal_is_final(self):
        for outcome in (PLACED, NoFit(2)):
            self.assertIs(outcome, self.settle(outcome))
        self.assertEqual([], self.pauses)

    def test_a_failed_shortlist_grows_for_good_and_costs_no_race(self):
        self.assertIs(PLACED, self.settle(ShortlistFailed(), LostRace(), PLACED, max_races=2))
        self.assertEqual([32, 128, 128], [terms.shortlist for terms in self.terms])
        self.assertEqual(1, len(self.pauses))

    def test_failed_cliques_add_up_across_races(self):
        self.assertIs(PLACED, self.settle(CliqueFailed("a"), LostRace(), CliqueFailed("b"), PLACED))
        self.assertEqual(
            [set(), {"a"}, {"a"}, {"a", "b"}], [terms.failed_cliques for terms in self.terms]
        )

    def test_a_clique_that_failed_by_memory_gets_another_try_after_a_rehearsal(self):
        self.assertIs(PLACED, self.settle(CliqueFailed("a"), CacheFailed(), PLACED, max_races=1))
        self.assertEqual(
            [(set(), True, False), ({"a"}, True, True), (set(), False, True)],
            [(terms.failed_cliques, terms.may_use_cache, terms.rehearse) for terms in self.terms],
        )

    def test_a_request_that_was_overtaken_looks_once_more(self):
        overtaken = NoFit(overtaken=True)
        self.assertIs(overtaken, self.settle(overtaken, overtaken, max_races=1))

    def test_a_count_that_leaves_out_a_failed_clique_is_not_told(self):
        causes = {fit.Cause.NO_GROUP}
        self.assertEqual(NoFit(None, causes), self.settle(CliqueFailed("a"), NoFit(1, causes)))

    def test_lost_races_end_with_the_last_one(self):
        last = LostRace(job_is_split=True)
        self.assertIs(last, self.settle(LostRace(), LostRace(), last))
        self.assertEqual(2, len(self.pauses))
        self.assertLessEqual(max(self.pauses), 2)

    def test_an_error_is_not_retried(self):
        self.assertRaises(IndexError, self.settle, LostRace())
        self.assertEqual(2, len(self.terms))
