import testtools

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.model import holds
from nvlink_sched.model.holds import Hold, Kind
from nvlink_sched.operations.maintenance import drain_plan
from tests.unit.fleet import base, fleets

KEY = holds.key_for_hint("p1", "secret")


class Traits(testtools.TestCase):
    def test_version_1(self):
        trait = "CUSTOM_NVLINK_HOLD_DEFRAG_99959F96671067298BE618FD_99_E3C5BA51"
        self.assertEqual({trait}, Hold(Kind.DEFRAG, KEY, 99).traits(["gpu"]))

    def test_any_number_of_devices(self):
        hold, ids = Hold(Kind.RESERVATION, KEY, 10**10), [f"d{number}" for number in range(64)]
        names = hold.traits(ids[:40])
        self.assertLessEqual(max(map(len, names)), 255)
        self.assertEqual({each: [hold] for each in ids[:40]}, holds.on_providers(names, ids))

    def test_a_hold_lapses(self):
        names = Hold(Kind.DEFRAG, KEY, 100).traits(["gpu"])
        self.assertEqual(
            [1, 0], [len(holds.on_providers(names, ["gpu"], now)) for now in (99, 100)]
        )

    def test_of_two_holds_the_operators_and_then_a_starting_jobs_is_served_first(self):
        kinds = (Kind.DEFRAG, Kind.STARTING, Kind.RESERVATION, Kind.WAITING)
        in_order = [Hold(kind, digit * 24) for kind, digit in zip(kinds, "8F04")]
        names = {name for hold in in_order for name in hold.traits(["gpu"])}
        self.assertEqual({"gpu": in_order}, holds.on_providers(names, ["gpu"]))

    def test_the_longest_traits_of_a_reservation_fit_and_are_read_back(self):
        ahead = Hold(Kind.RESERVATION, KEY, starts=10**10)
        in_use = ahead._replace(occupant=holds.tag("server"))
        for hold, count in ((ahead, 64), (in_use, 1)):
            names = hold.traits(f"d{number}" for number in range(count))
            self.assertLessEqual(max(map(len, names)), 255)
            self.assertEqual({hold}, {holds.parse(name)[0] for name in names})

    def test_a_key_is_one_projects(self):
        keys = (holds.key_for_hint("p2", "secret"), holds.key_for_flavor("p1", "secret"), KEY)
        self.assertEqual(3, len(set(keys)))


class Views(base.ViewTestCase):
    def setUp(self):
        super().setUp()
        fence = Hold(Kind.WAITING, KEY).traits(f"a/{index}" for index in range(8))
        cloud = fleets.Builder().host("a", traits={*fleets.NEW_LIBVIRT, *fence}).host("b")
        self.cloud = cloud.server("last", "a", [0]).server("other", "b", [0]).snapshot()

    def test_capacity(self):
        (row,) = self.rows(self.cloud, "capacity", "--by", "model")
        self.assertEqual((7, 2, 7), (row["free"], row["used"], row["held"]))

    def test_a_hold_is_listed_and_is_no_leak(self):
        self.assertEqual([], self.rows(self.cloud, "audit"))
        (row,) = self.rows(None, "hold", "list")
        self.assertEqual(("a waiting job", 8, 1), (row["reason"], len(row["gpus"]), row["in_use"]))

    def test_the_report(self):
        self.assertIn("7 idle, 1 fenced", self.view(self.cloud, "report", "--html"))

    def test_a_drain_uses_a_reservation_only_for_a_server_that_ends_before_it(self):
        booking = Hold(Kind.RESERVATION, KEY, starts=2000)
        booked = booking.traits(f"b/{index}" for index in range(8))
        cloud = fleets.Builder().host("a").host("b", traits={*fleets.NEW_LIBVIRT, *booked})
        cloud.server("early", "a", [0, 1, 2, 3], tags=tuple(holds.move_tags(1999, None)))
        cloud.server("late", "a", [4], tags=tuple(holds.move_tags(2001, None)))
        snapshot = cloud.server("direct", "a", [5]).snapshot()
        plan = drain_plan.plan(Fleet(snapshot), snapshot.hosts[0])
        self.assertEqual(["early"], [move.server.id for move in plan.moves])
        self.assertEqual(["late", "direct"], [each.server.id for each in plan.staying])
        self.assertIn("the room on b is held (reservation)", plan.staying[0].reason)

    def test_a_plan_opens_a_fenced_gpu_to_its_reservation_once_its_server_has_left(self):
        booked = Hold(Kind.RESERVATION, holds.closed_key("r")).traits(["a/0"])
        cloud = fleets.Builder().host("a", traits=booked).server("leaves", "a", [0])
        (host,) = cloud.fleet().inventories.values()
        left = host.without(*host.occupants)
        self.assertEqual("held", left.device_state("a/0"))
        self.assertEqual(
            "free", left.opened_for_move(holds.move_tags(None, "r")).device_state("a/0")
        )

    def test_defrag_empties_the_fenced_host_and_moves_nothing_to_it(self):
        (move,) = self.rows(self.cloud, "defrag", "--for", "gpu.h100.x8")
        self.assertEqual(("last", "b"), (move["server"], move["destination"]))
