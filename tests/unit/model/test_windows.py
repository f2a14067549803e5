import random
import uuid

import testtools

from nvlink_sched.model import windows
from nvlink_sched.model.windows import Member, Stage, Window

ROLLING = Window("fw", 1000, 1100, at_a_time=2)


class Windows(testtools.TestCase):
    def test_the_longest_window_fits_in_traits_and_reads_back(self):
        longest = Window(
            name="a-" * 32,
            start=windows.LATEST - 1,
            end=windows.LATEST,
            stage=Stage.FAILED,
            at_a_time=999_999_999,
            moves_servers=True,
            image=str(uuid.UUID(int=7)),
            failure="é" * 60,
        )
        for trait in longest.traits:
            self.assertRegex(trait, "^CUSTOM_[A-Z0-9_]{1,248}$")
        later = Window("0", 5, 6)
        others = {"CUSTOM_NVLINK_WINDOW_SOMEDAY_1_2_0_LIST_0_X", "CUSTOM_NVLINK_WINDOW_"}
        self.assertEqual(
            (longest, later), windows.of_host({*longest.traits, *later.traits, *others})
        )

    def test_overlaps(self):
        first = Window("a", 10, 20)
        self.assertTrue(first.overlaps(Window("b", 19, 30)))
        self.assertFalse(first.overlaps(Window("b", 20, 30)))
        self.assertFalse(first.overlaps(ROLLING))
        self.assertTrue(Window("b", 9000, 9001).overlaps(ROLLING))

    def test_a_rolling_window_takes_the_emptiest_first(self):
        members = [Member(name, ROLLING, used) for name, used in zip("abcde", (8, 0, 4, 1, 8))]
        expected = {"b": 1000, "d": 1000, "c": 1100, "a": 1100, "e": 1200}
        self.assertEqual(expected, windows.turns(members, 0))

    def test_a_late_host_keeps_its_place_and_a_failed_one_stops_the_rest(self):
        late = [Member(name, ROLLING._replace(stage=Stage.READY)) for name in "ab"]
        self.assertLess(5000, windows.turns([*late, Member("c", ROLLING)], 5000)["c"])
        self.assertEqual({"c": 5000}, windows.turns([late[0], Member("c", ROLLING)], 5000))
        failed = Member("a", ROLLING._replace(stage=Stage.FAILED))
        self.assertEqual({}, windows.turns([failed, Member("c", ROLLING)], 5000))

    def test_turns_keep_to_their_number_and_off_reservations(self):
        for seed in range(200):
            rng = random.Random(seed)
            window = Window("fw", 0, 3600, at_a_time=rng.randint(1, 4))
            members = []
            for name in range(rng.randint(1, 12)):
                starts = (rng.randrange(40_000) for _ in range(rng.randrange(3)))
                booked = [(at, at + rng.randrange(1, 20_000)) for at in starts]
                members.append(Member(str(name), window, rng.randrange(9), booked))
            turns = windows.turns(members, 0)
            for each in members:
                at = turns[each.host_id]
                at_once = sum(other <= at < other + 3600 for other in turns.values())
                self.assertLessEqual(at_once, window.at_a_time, seed)
                self.assertEqual([], [(s, e) for s, e in each.booked if s < at + 3600 and at < e])
