"""One decision, judged by brute force where that can be done."""

import itertools
import random

import testtools

from nvlink_sched.model import specs
from nvlink_sched.queue.policy import (
    backfill,
    decide,
    fair_share,
    needs,
    order,
    outlook,
    prediction,
    reservations,
)
from nvlink_sched.queue.policy.decision import Blocker, Memory
from nvlink_sched.queue.policy.hold_price import IdleAccount
from nvlink_sched.queue.policy.host_masks import NEVER, Promise, RunningJob, Stay
from nvlink_sched.queue.policy.settings import PolicySettings, Project, Weights
from tests import machines
from tests.unit.fleet import fleets
from tests.unit.queue import clusters
from tests.unit.queue.clusters import NOW

CHEAP = order.preemption_rank("normal", preemptible=True)


def scattered(rng, hosts=3, load=0.9):
    cloud = fleets.Builder()
    for number in range(hosts):
        fleets.scatter(cloud.host(f"h{number}"), f"h{number}", rng, load)
    return cloud


def gpus_of(cloud):
    """For each server, its host's id and its GPUs' indices."""
    found = {}
    for each in cloud.consumers:
        root, *devices = each.allocations
        found[each.id] = (root, {int(device.rpartition("/")[2]) for device in devices})
    return found


def free_without(cloud, gone):
    taken = [own for name, own in gpus_of(cloud).items() if name not in gone]
    return {
        host.id: set(range(8)).difference(*(gpus for at, gpus in taken if at == host.id))
        for host in cloud.hosts.values()
    }


def has_room(cloud, gone, size, servers):
    by_host = free_without(cloud, gone).values()
    return sum(len(machines.free_groups(machines.HGX, free, size)) for free in by_host) >= servers


class Starts(testtools.TestCase):
    def test_a_lone_job_starts_exactly_where_there_is_room(self):
        for seed in range(60):
            rng = random.Random(seed)
            cloud, size, servers = (
                scattered(rng, load=0.5),
                rng.choice((1, 2, 4)),
                rng.randint(1, 4),
            )
            fleet = cloud.fleet()
            job = clusters.job("j", clusters.need(fleet, size, servers))
            starts = decide.decide(clusters.state(fleet), [job], {}).starts
            self.assertEqual(has_room(cloud, (), size, servers), bool(starts), seed)

    def test_starts_are_whole_groups_and_share_nothing(self):
        started = 0
        for seed in range(40):
            rng = random.Random(seed)
            cloud = scattered(rng, hosts=5, load=0.3)
            fleet, free = cloud.fleet(), free_without(cloud, ())
            asked = ((rng.choice((1, 2, 4, 8)), rng.randint(1, 3)) for _ in range(12))
            jobs = [
                clusters.job(f"j{n}", clusters.need(fleet, *each)) for n, each in enumerate(asked)
            ]
            for start in decide.decide(clusters.state(fleet), jobs, {}).starts:
                self.assertEqual(start.need.servers, len(start.slots))
                for slot in start.slots:
                    gpus = clusters.indices(slot)
                    self.assertEqual(start.need.demand.size, len(gpus))
                    self.assertTrue(machines.is_group(machines.HGX, gpus), seed)
                    self.assertLessEqual(gpus, free[slot.host.id], seed)
                    free[slot.host.id] -= gpus
                    started += 1
        self.assertGreater(started, 100)

    def test_the_quick_count_agrees_with_gathering(self):
        cloud = fleets.Builder()
        for number, clique in enumerate("aaaaabbbcc"):
            cloud.host(f"h{number}", clique=clique)
        fleet = cloud.fleet()
        for servers, segment in itertools.product(range(1, 12), range(6)):
            need = clusters.need(fleet, 8, servers, extra={specs.CLIQUE: "same"}, segment=segment)
            slots = clusters.state(fleet).place_now(need, Stay(1, 1))
            self.assertEqual(bool(slots), needs.is_enough(need, [5, 3, 2]), (servers, segment))

    def test_each_model_has_a_first_job(self):
        cloud = fleets.Builder().host("a").host("b", machines.BOARD)
        fleet = cloud.server("s", "a", [0]).server("t", "b", [0]).fleet()
        wanted = [
            clusters.need(fleet, 8),
            clusters.need(fleet, 8),
            clusters.need(fleet, 4, model="a100"),
        ]
        jobs = [clusters.job(f"j{number}", need) for number, need in enumerate(wanted)]
        state = clusters.state(fleet, {name: RunningJob(name, began=NOW) for name in "st"})
        planned_starts = decide.decide(state, jobs, {}).planned_starts
        self.assertEqual(["j0", "j2"], [each.job.id for each in planned_starts])

    def test_a_quota_is_spent_within_one_decision(self):
        fleet = fleets.Builder().host("a").fleet()
        jobs = [clusters.job(n, clusters.need(fleet, 1), quota=({"instances": 1},)) for n in "abc"]
        decision = decide.decide(
            clusters.state(fleet), jobs, {"p1": Project(quota={"instances": 2})}
        )
        self.assertEqual(({"c": Blocker.QUOTA}, []), (decision.blockers, decision.planned_starts))


class Keeping(testtools.TestCase):
    def test_the_soonest_group_is_kept_and_no_more(self):
        for seed in range(60):
            rng = random.Random(seed)
            cloud, size = scattered(rng), rng.choice((2, 4, 8))
            if has_room(cloud, (), size, 1):
                continue
            fleet = cloud.fleet()
            ends = {each.id: NOW + rng.randint(1, 9999) for each in cloud.servers}
            state = clusters.state(
                fleet, {name: RunningJob(name, ends=end) for name, end in ends.items()}
            )
            job = clusters.job("j", clusters.need(fleet, size))
            (planned,) = decide.decide(state, [job], {}).planned_starts
            soonest = min(
                at
                for at in ends.values()
                if has_room(cloud, [name for name in ends if ends[name] <= at], size, 1)
            )
            (slot,) = planned.plan.slots
            self.assertEqual((soonest, size), (planned.plan.at, len(clusters.indices(slot))), seed)

    def test_an_old_server_without_a_limit_is_not_counted_on(self):
        cloud = fleets.Builder().host("a").host("b")
        fleet = cloud.server("endless", "a", [0]).server("long", "b", list(range(8))).fleet()
        for age, host in ((60, "id-a"), (86400, "id-b")):
            running_jobs = {
                "endless": RunningJob("endless", began=NOW - age),
                "long": RunningJob("long", ends=NOW + 86400),
            }
            job = clusters.job("j", clusters.need(fleet, 8), waited=86400)
            (planned,) = decide.decide(
                clusters.state(fleet, running_jobs), [job], {}
            ).planned_starts
            self.assertEqual([host], list(planned.plan.masks))

    def test_of_new_servers_without_limits_the_fewest_are_waited_for(self):
        cloud = fleets.Builder().host("a").host("b").server("r", "a", [0]).server("s", "a", [1])
        fleet = cloud.server("t", "b", [0]).fleet()
        state = clusters.state(fleet, {name: RunningJob(name, began=NOW) for name in "rst"})
        job = clusters.job("j", clusters.need(fleet, 8))
        self.assertEqual(
            ["id-b"], list(decide.decide(state, [job], {}).planned_starts[0].plan.masks)
        )

    def behind_a_hold(self, blocker, waited=0, memory=Memory(), **job):  # noqa: B008
        """Whether a whole host is held, and whether a later job gets one of its GPUs."""
        fleet = fleets.Builder().host("a").server("s", "a", [0]).fleet()
        jobs = [
            clusters.job(
                "whole", clusters.need(fleet, 8), waited=waited, expected_s=1, duration=60
            ),
            clusters.job("later", clusters.need(fleet, 1), **job),
        ]
        made = decide.decide(clusters.state(fleet, {"s": blocker}), jobs, {}, memory=memory)
        return bool(made.planned_starts), bool(made.starts)

    def test_only_a_limit_lets_a_job_onto_promised_gpus(self):
        blocker = RunningJob("s", ends=NOW + 3600, began=NOW)
        self.assertEqual((True, True), self.behind_a_hold(blocker, duration=3600))
        self.assertEqual((True, False), self.behind_a_hold(blocker, duration=3601, expected_s=60))

    def test_a_prediction_lets_a_job_of_the_same_class_onto_other_held_gpus(self):
        blocker = RunningJob("s", began=NOW, expected_s=3600)
        self.assertEqual((True, True), self.behind_a_hold(blocker, expected_s=3600))
        self.assertEqual((True, False), self.behind_a_hold(blocker, expected_s=86400))
        self.assertEqual((True, False), self.behind_a_hold(blocker, expected_s=60, priority="low"))
        self.assertEqual((True, False), self.behind_a_hold(blocker))
        long_overdue = Memory(oldest_since={"whole": NOW - 3 * 86400})
        self.assertEqual((True, False), self.behind_a_hold(blocker, 1, long_overdue, expected_s=60))
        older = blocker._replace(began=NOW - 2 * 86400, expected_s=60)
        self.assertEqual(
            (True, True), self.behind_a_hold(older, 9 * 86400, long_overdue, expected_s=60)
        )

    def test_preemptible_work_uses_held_gpus_if_it_can_have_its_minimum_run(self):
        for left_s, starts in ((3600, True), (600, False)):
            blocker = RunningJob("s", ends=NOW + left_s, began=NOW)
            self.assertEqual((True, starts), self.behind_a_hold(blocker, preemptible=True))

    def test_a_costly_hold_is_made_only_after_a_long_wait(self):
        blocker = RunningJob("s", began=NOW, expected_s=30 * 86400)
        self.assertEqual((False, True), self.behind_a_hold(blocker))
        self.assertEqual((True, False), self.behind_a_hold(blocker, waited=300 * 86400))

    def test_while_holds_rest_none_is_made_but_a_promise_is_kept(self):
        resting = Memory(idle=IdleAccount(NOW, debt_s=60, is_resting=True))
        blocker = RunningJob("s", ends=NOW + backfill.PROMISE_S, began=NOW)
        self.assertEqual((False, True), self.behind_a_hold(blocker, memory=resting))
        fleet = fleets.Builder().host("a").server("s", "a", [0]).fleet()
        job = clusters.job("whole", clusters.need(fleet, 8), kept={"id-a": 255})
        made = decide.decide(
            clusters.state(fleet, {"s": blocker}),
            [job],
            {},
            memory=resting._replace(first=("whole",)),
        )
        self.assertEqual(1, len(made.planned_starts))

    def test_holds_keep_a_quarter_of_the_gpus_idle_at_most(self):
        account, idle_s = IdleAccount(), 0
        for now in range(0, 30 * 86400, 60):
            account = account.advanced(now, credit_s=3600, longest_wait_s=0)
            if not account.is_resting:
                account, idle_s = account._replace(idle_part=1), idle_s + 60
        self.assertAlmostEqual(0.25, idle_s / now, delta=0.005)

    def test_a_job_joins_the_host_that_stays_in_use_longest(self):
        cloud = fleets.Builder().host("a").host("b").host("c")
        fleet = cloud.server("brief", "a", [0]).server("long", "b", [0, 1]).fleet()
        running_jobs = {
            name: RunningJob(name, began=NOW, expected_s=seconds)
            for name, seconds in (("brief", 600), ("long", 86400))
        }
        job = clusters.job("j", clusters.need(fleet, 1))
        (start,) = decide.decide(clusters.state(fleet, running_jobs), [job], {}).starts
        self.assertEqual("id-b", start.slots[0].host.id)

    def test_a_borrowers_hold_leaves_guaranteed_gpus_open_to_their_owner(self):
        fleet = fleets.Builder().host("a").host("b").server("s", "a", [0]).fleet()
        state = clusters.state(fleet, {"s": RunningJob("s", ends=NOW + 600)})
        job = clusters.job("j", clusters.need(fleet, 8, 2), preemptible=True)
        (name,) = job.needs[0].model
        made = decide.decide(state, [job], {"owner": Project(guaranteed={name: 8})})
        self.assertEqual({"owner": {"id-b": 255}}, made.guaranteed)
        self.assertEqual({"id-a": 255}, made.held_for(*made.planned_starts))


class Reserving(testtools.TestCase):
    def hosts(self, fleet, state, start, end, servers=1):
        need = clusters.need(fleet, 8, servers, reservation="mine")
        slots = reservations.find(state, need, NOW + start, NOW + end, {}, PolicySettings())
        return sorted(needs.masks(slots or ()))

    def test_a_booking_avoids_another_and_what_may_still_run(self):
        cloud = fleets.Builder().host("a").host("b").host("c")
        fleet = cloud.server("endless", "a", [0]).server("short", "b", [0]).fleet()
        state = clusters.state(fleet, {"short": RunningJob("short", ends=NOW + 100)})
        state.add_promise(Promise({"id-c": 1}, NOW + 150, NOW + 300, "other"))
        self.assertEqual(["id-c"], self.hosts(fleet, state, 99, 150))
        self.assertEqual([], self.hosts(fleet, state, 99, 151))
        self.assertEqual(["id-b"], self.hosts(fleet, state, 100, 151))
        self.assertEqual(["id-b", "id-c"], self.hosts(fleet, state, 300, 400, 2))
        self.assertEqual([], self.hosts(fleet, state, 300, 400, 3))

    def test_gpus_of_preemptible_jobs_without_limits_are_booked_and_taken_back_in_time(self):
        fleet = fleets.Builder().host("a").server("s", "a", [0]).fleet()
        running_jobs = {"s": RunningJob("s", 1, preemption_rank=CHEAP)}
        state = clusters.state(fleet, running_jobs)
        self.assertEqual(["id-a"], self.hosts(fleet, state, 86400, 90000))
        self.assertEqual([], self.hosts(fleet, state, 60, 90000))

        jobs = [
            clusters.job(n, clusters.need(fleet, 1), preemptible=n == "lent") for n in ("lent", "b")
        ]
        for ahead_s, started, victims in (
            (86400, ["lent"], {}),
            (600, [], {}),
            (290, [], {"s": "mine"}),
        ):
            state = clusters.state(fleet, running_jobs)
            period = (NOW + ahead_s, NOW + 90000)
            state.add_promise(
                reservations.promise({"id-a": 255}, *period, "mine", PolicySettings())
            )
            made = decide.decide(state, jobs, {})
            self.assertEqual((started, victims), ([s.job.id for s in made.starts], made.victims))


class Predicting(testtools.TestCase):
    def history(self, *runs):
        history = prediction.History()
        for at, (gpus, seconds, limit_s) in enumerate(runs):
            history.record("ada", gpus, prediction.Run(at, str(at), at + seconds, limit_s))
        return history

    def test_runs_of_the_same_user_and_size_count_most(self):
        history = self.history(*[(1, 600, NEVER), (8, 36000, NEVER)] * 20)
        small, large, other = (history.predict("ada", n, NEVER, NOW) for n in (1, 8, 4))
        self.assertTrue(600 < small < other < large < 36000, (small, other, large))
        self.assertIsNone(history.predict("ben", 1, NEVER, NOW))

    def test_the_part_of_a_limit_carries_over_and_a_limit_is_never_passed(self):
        self.assertAlmostEqual(50_000, self.history((1, 500, 1000)).predict("ada", 1, 100_000, NOW))
        self.assertAlmostEqual(100, self.history((1, 500, NEVER)).predict("ada", 1, 100, NOW))

    def test_a_job_that_outlasts_its_users_short_runs_counts_while_it_runs(self):
        history = self.history(*[(1, 60, NEVER)] * 20)
        history.record("ada", 1, prediction.Run(NOW - 86400, "long", None, NEVER))
        self.assertGreater(history.predict("ada", 1, NEVER, NOW), 8 * 3600)
        history.record("ada", 1, prediction.Run(NOW - 86400, "long", NOW - 86340, NEVER))
        self.assertAlmostEqual(60, history.predict("ada", 1, NEVER, NOW))


class Preempting(testtools.TestCase):
    def cases(self, servers):
        """A cloud, the sizes of its preemptible servers, a job's size, and its victims."""
        for seed in range(80):
            rng = random.Random(seed)
            cloud, size = scattered(rng), rng.choice((2, 4, 8))
            fleet = cloud.fleet()
            sizes = {name: len(gpus) for name, (_, gpus) in gpus_of(cloud).items()}
            cheap = {name: n for name, n in sizes.items() if rng.random() < 0.7}
            running_jobs = {
                name: RunningJob(name, n, preemption_rank=CHEAP) for name, n in cheap.items()
            }
            job = clusters.job("j", clusters.need(fleet, size, servers))
            decision = decide.decide(clusters.state(fleet, running_jobs), [job], {})
            victims = {
                running_job.id
                for planned in decision.planned_starts
                for running_job in planned.plan.victims
            }
            self.assertLessEqual(victims, set(cheap), seed)
            is_needed = not has_room(cloud, (), size, servers)
            self.assertEqual(is_needed and has_room(cloud, cheap, size, servers), bool(victims))
            if victims:
                self.assertTrue(has_room(cloud, victims, size, servers), seed)
                yield cloud, cheap, size, victims

    def test_one_server_takes_the_fewest_gpus(self):
        cases = list(self.cases(servers=1))
        self.assertGreater(len(cases), 20)
        for cloud, cheap, size, victims in cases:
            own = gpus_of(cloud)
            costs = []
            for host, group in itertools.product(cloud.hosts.values(), machines.HGX.sets):
                met = {n for n, (at, gpus) in own.items() if at == host.id and gpus & set(group)}
                if len(group) == size and met <= set(cheap):
                    costs.append(sum(map(cheap.get, met)))
            self.assertEqual(min(costs), sum(map(cheap.get, victims)))

    def test_several_servers_have_no_victim_to_spare(self):
        cases = list(self.cases(servers=3))
        self.assertGreater(len(cases), 10)
        for cloud, _, size, victims in cases:
            for spared in victims:
                self.assertFalse(has_room(cloud, victims - {spared}, size, 3))

    def test_who_may_preempt_whom(self):
        fleet = fleets.Builder().host("a").server("s", "a", list(range(8))).fleet()

        def preempts(began=0, **job):
            running_job = RunningJob("s", 8, preemption_rank=CHEAP, began=began)
            jobs = [clusters.job("j", clusters.need(fleet, 1), **job)]
            return bool(decide.decide(clusters.state(fleet, {"s": running_job}), jobs, {}).victims)

        self.assertTrue(preempts())
        self.assertTrue(preempts(priority="high", preemptible=True))
        self.assertFalse(preempts(preemptible=True))
        self.assertFalse(preempts(priority="low"))
        self.assertFalse(preempts(began=NOW - 599))

    def test_jobs_that_can_preempt_nobody_hide_no_job_that_can(self):
        cloud = fleets.Builder().host("a").server("cheap", "a", [0])
        fleet = cloud.server("firm", "a", list(range(1, 8))).fleet()
        state = clusters.state(fleet, {"cheap": RunningJob("cheap", 1, preemption_rank=CHEAP)})
        sizes = [(8, 1), (4, 2), (4, 1), *((2, servers) for servers in range(1, 30)), (1, 1)]
        jobs = [
            clusters.job(f"j{size}", clusters.need(fleet, *size), priority="high", duration=600)
            for size in sizes
        ]
        self.assertEqual({"cheap": "j(1, 1)"}, decide.decide(state, jobs, {}).victims)

    def test_one_job_on_two_hosts_is_less_than_two_larger_jobs_on_one_each(self):
        cloud, running_jobs = fleets.Builder(), {}
        for host, job, gpus in zip("abcd", "xyzz", (12, 12, 16, 16)):
            cloud.host(host).server(host, host, list(range(8)))
            running_jobs[host] = RunningJob(job, gpus, preemption_rank=CHEAP)
        fleet = cloud.fleet()
        job = clusters.job("j", clusters.need(fleet, 8, 2))
        self.assertEqual(
            {"z": "j"}, decide.decide(clusters.state(fleet, running_jobs), [job], {}).victims
        )


class Order(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.fleet = fleets.Builder().host("a").server("s", "a", list(range(8))).fleet()

    def first(self, *jobs, used=None, shares=None, memory=Memory()):  # noqa: B008
        state = clusters.state(self.fleet)
        projects = {key: Project((shares or {}).get(key, 1), n) for key, n in (used or {}).items()}
        return decide.decide(state, jobs, projects, memory=memory).waiting[0].id

    def job(self, name, gpus=1, **fields):
        return clusters.job(name, clusters.need(self.fleet, gpus), **fields)

    def test_each_factor(self):
        plain = self.job("a", duration=600)
        for better in ({"waited": 60}, {"gpus": 2}, {"duration": 60}, {"priority": "high"}):
            other = self.job("b", **{"duration": 600, **better})
            self.assertEqual("b", self.first(plain, other), better)
        self.assertEqual("b", self.first(plain, self.job("b", expected_s=60)))
        other, used = self.job("b", project="p2", duration=600), {"p1": 3, "p2": 1}
        self.assertEqual("b", self.first(plain, other, used=used))
        self.assertEqual("a", self.first(plain, other, used=used, shares={"p1": 4}))

    def test_an_overdue_job_goes_before_all_but_a_higher_class(self):
        """The brief job's project is past its share, and still that job is the more urgent."""
        brief = self.job("brief", 8, project="p2", duration=60, waited=1)
        old = self.job("old", waited=10**7)
        used, just_oldest = {"p2": 1.1, "p1": 1}, Memory({"old": NOW - 3600, "brief": NOW})
        self.assertEqual("brief", self.first(brief, old, used=used, memory=just_oldest))
        overdue = Memory({"old": NOW - 86400, "brief": NOW - 80000})
        self.assertEqual("old", self.first(brief, old, used=used, memory=overdue))
        self.assertEqual("c", self.first(old, self.job("c", priority="high"), memory=overdue))

    def test_only_a_higher_class_takes_a_promised_start(self):
        kept, brief = self.job("kept", 8, kept={"id-a": 255}), self.job("brief", duration=60)

        def first(running_jobs, *jobs):
            state, memory = clusters.state(self.fleet, running_jobs), Memory(first=("kept",))
            return decide.decide(state, jobs, {}, memory=memory).planned_starts[0].job.id

        limited = {"s": RunningJob("s", ends=NOW + 100)}
        self.assertEqual("kept", first(limited, kept, brief))
        self.assertEqual("brief", first(limited, kept, brief._replace(priority="high")))
        self.assertEqual("brief", first({}, kept, brief))

    def test_usage_halves(self):
        self.assertEqual({"a": 5, "b": 2}, fair_share.advanced({"a": 8}, {"a": 1, "b": 2}, 10, 10))

    def test_estimates_follow_the_limits_of_those_ahead(self):
        state = clusters.state(self.fleet, {"s": RunningJob("s", ends=NOW + 100)})
        jobs = [self.job("a", 8, duration=50), self.job("b", 8), self.job("c", 8)]
        found = outlook.of(state, decide.decide(state, jobs, {}), Weights())
        self.assertEqual(
            [(1, NOW + 100), (2, NOW + 150), (3, None)],
            [(found[name].place, found[name].start) for name in "abc"],
        )

    def test_estimates_follow_predictions_where_there_are_any(self):
        state = clusters.state(self.fleet, {"s": RunningJob("s", began=NOW, expected_s=1000)})
        jobs = [self.job("a", 8, expected_s=50), self.job("b", 8, expected_s=60)]
        starts = outlook.estimated_starts(state, decide.decide(state, jobs, {}))
        self.assertTrue(NOW < starts["a"] < starts["b"] <= NOW + 1050, starts)
