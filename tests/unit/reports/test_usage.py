import dataclasses
import datetime

import testtools

from nvlink_sched.fleet import server_history
from nvlink_sched.fleet.demand import Demands
from nvlink_sched.fleet.snapshot import Flavor, Snapshot
from nvlink_sched.model import specs
from nvlink_sched.reports import usage
from tests.unit.operations.publish.clouds import cloud, flavors

QUAD = flavors(cloud())["gpu.h100.x4"]


def at(hour):
    return datetime.datetime(2026, 3, 1) + datetime.timedelta(hours=hour)


DAY = server_history.Period(at(0), at(24))


def life(created, deleted=None, started=None, actions=(), flavor=QUAD, project="a1"):
    return server_history.ServerHistory(
        "id",
        project,
        flavor,
        at(created),
        at(created if started is None else started),
        None if deleted is None else at(deleted),
        [server_history.Action(at(hour), name) for hour, name in actions],
    )


class TestHours(testtools.TestCase):
    def test_a_life_is_cut_to_the_period(self):
        for created, deleted, hours in (
            (2, 5, 3), (-9, 5, 5), (20, None, 4), (-9, 90, 24), (-9, -1, 0), (30, None, 0),
        ):  # fmt: skip
            self.assertEqual(hours, life(created, deleted).hours(DAY))

    def test_stopping_and_rebuilding_do_not_stop_the_clock(self):
        self.assertEqual(24, life(0, None, 9, [(2, "stop"), (9, "rebuild")]).hours(DAY))

    def test_the_shelf_does(self):
        twice = [(2, "shelve"), (5, "unshelve"), (6, "shelve"), (20, "unshelve")]
        self.assertEqual(2 + 1 + 4, life(0, None, 20, twice).hours(DAY))
        self.assertEqual(2, life(0, 10, 0, [(2, "shelve")]).hours(DAY))

    def test_a_shelve_that_did_not_take_effect_does_not(self):
        self.assertEqual(24, life(0, None, 0, [(2, "shelve"), (9, "stop")]).hours(DAY))
        stuck = dataclasses.replace(life(0, None, 0, [(2, "shelve")]), is_on_a_host=True)
        self.assertEqual(24, stuck.hours(DAY))
        self.assertEqual(9, life(0, None, 0, [(2, "shelve"), (9, "shelve")]).hours(DAY))

    def test_an_unshelve_that_found_no_host_is_not_counted(self):
        failed = [(2, "shelve"), (5, "unshelve")]
        self.assertEqual(2, life(0, None, 0, failed).hours(DAY))
        self.assertEqual(2 + 4, life(0, None, 20, [*failed, (20, "unshelve")]).hours(DAY))

    def test_by_project_and_model_without_other_devices(self):
        own = Flavor("", "own", 1, 1, extra_specs={specs.ALIAS: "h100:1,nic:4,h100:1"})
        lives = [life(0, 1), life(0, 3, flavor=own), life(0, 2, project="b2")]
        expected = {("a1", "h100"): 4 + 6, ("b2", "h100"): 8}
        self.assertEqual(expected, usage.gpu_hours(lives, Demands(cloud()), DAY))

    def test_a_model_that_has_left_the_cloud_still_counts(self):
        found = usage.gpu_hours([life(0, 1)], Demands(Snapshot()), DAY)
        self.assertEqual({("a1", "h100"): 4}, found)

    def test_a_resize_before_the_period_does_not_matter(self):
        self.assertEqual([], usage.resized([life(-9, actions=[(-1, "resize")])], DAY))
        self.assertEqual(["id"], usage.resized([life(-9, actions=[(30, "resize")])], DAY))
