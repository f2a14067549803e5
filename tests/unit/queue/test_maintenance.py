"""The policy's part in maintenance windows."""

import testtools

from nvlink_sched.model.windows import Member, Stage, Window
from nvlink_sched.queue.policy import decide, maintenance, outlook, reservations
from nvlink_sched.queue.policy.host_masks import RunningJob
from nvlink_sched.queue.policy.settings import PolicySettings, Project, Weights
from tests.unit.fleet import fleets
from tests.unit.queue import clusters
from tests.unit.queue.clusters import NOW

SETTINGS = PolicySettings()
TOMORROW = Window("fw", int(NOW) + 86400, int(NOW) + 90000)


def state_with(fleet, window, hosts="a", running=None):
    state = clusters.state(fleet, running)
    maintenance.promise(state, [[Member(f"id-{each}", window) for each in hosts]], SETTINGS)
    return state


class Windows(testtools.TestCase):
    def test_only_jobs_that_end_in_time_or_are_preemptible_get_the_host(self):
        fleet = fleets.Builder().host("a").fleet()
        one = clusters.need(fleet, 1)
        jobs = [
            clusters.job("endless", one, waited=100),
            clusters.job("long", one, duration=86401),
            clusters.job("short", one, duration=86399),
            clusters.job("cheap", one, preemptible=True),
        ]
        state = state_with(fleet, TOMORROW)
        decision = decide.decide(state, jobs, {})
        self.assertEqual({"short", "cheap"}, {each.job.id for each in decision.starts})
        told = outlook.of(state, decision, Weights())
        self.assertEqual({outlook.Reason.MAINTENANCE}, {each.reason for each in told.values()})
        self.assertLessEqual({each.start for each in told.values()}, {None, TOMORROW.end})

    def test_a_short_job_leaves_the_other_host_to_a_long_one(self):
        fleet = fleets.Builder().host("a").host("b").fleet()
        whole = clusters.need(fleet, 8)
        jobs = [clusters.job("short", whole, waited=9999, duration=60), clusters.job("long", whole)]
        starts = decide.decide(state_with(fleet, TOMORROW, "b"), jobs, {}).starts
        hosts = {each.job.id: each.slots[0].host.id for each in starts}
        self.assertEqual({"short": "id-b", "long": "id-a"}, hosts)

    def test_jobs_are_stopped_once_the_window_has_begun_and_not_before(self):
        cloud = fleets.Builder().host("a").host("b")
        for name, host, gpu in (
            ("job", "a", 0),
            ("disk", "a", 1),
            ("direct", "a", 2),
            ("far", "b", 0),
        ):
            cloud.server(name, host, [gpu])
        running = {name: RunningJob(name, yields_to_maintenance=True) for name in ("job", "far")}
        running["disk"] = RunningJob("disk")
        due = Window("fw", int(NOW) - 5, int(NOW) + 60)
        for window, victims in (
            (due, {}),
            (due._replace(stage=Stage.EMPTYING), {"job": "maintenance"}),
        ):
            state = state_with(cloud.fleet(), window, running=running)
            self.assertEqual(victims, decide.decide(state, [], {}).victims)

    def test_a_reservation_gets_no_gpus_of_a_window(self):
        fleet = fleets.Builder().host("a").fleet()
        state, need = state_with(fleet, TOMORROW), clusters.need(fleet, 8, reservation="r")
        for start, is_found in ((NOW, True), (TOMORROW.start - 10, False), (TOMORROW.end, True)):
            slots = reservations.find(state, need, start, start + 3600, {}, SETTINGS)
            self.assertEqual(is_found, slots is not None)

    def test_a_window_on_every_host_does_not_end_a_guarantee(self):
        fleet = fleets.Builder().host("a").host("b").fleet()
        projects = {"p1": Project(guaranteed={"CUSTOM_GPU_H100": 8})}
        for hosts, kept in (("ab", "id-a"), ("a", "id-b")):
            decision = decide.decide(state_with(fleet, TOMORROW, hosts), [], projects)
            self.assertEqual({kept: 255}, decision.guaranteed["p1"])
