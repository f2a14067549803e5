"""One decision, judged by brute force where that can be done."""

import itertools
import random

import testtools

from nvlink_sched.model import specs
from nvlink_sched.queue.policy import decide, needs, order, outlook, plans, usage
from nvlink_sched.queue.policy.host_masks import Promise, RunningJob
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
            starts = decide.decide(clusters.state(fleet), [job], {}, {}).starts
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
            for start in decide.decide(clusters.state(fleet), jobs, {}, {}).starts:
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
            slots = clusters.state(fleet).place_now(need, 1)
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
        planned_starts = decide.decide(clusters.state(fleet), jobs, {}, {}).planned_starts
        self.assertEqual(["j0", "j2"], [each.job.id for each in planned_starts])

    def test_a_quota_is_spent_within_one_decision(self):
        fleet = fleets.Builder().host("a").fleet()
        jobs = [clusters.job(n, clusters.need(fleet, 1), quota=({"instances": 1},)) for n in "abc"]
        decision = decide.decide(
            clusters.state(fleet), jobs, {}, {}, quotas={"p1": {"instances": 2}}
        )
        self.assertEqual(
            ({"c": decide.Blocker.QUOTA}, []), (decision.blockers, decision.planned_starts)
        )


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
            (planned,) = decide.decide(state, [job], {}, {}).planned_starts
            soonest = min(
                at
                for at in ends.values()
                if has_room(cloud, [name for name in ends if ends[name] <= at], size, 1)
            )
            (slot,) = planned.plan.slots
            self.assertEqual((soonest, size), (planned.plan.at, len(clusters.indices(slot))), seed)

    def test_a_server_without_a_limit_is_not_counted_on(self):
        cloud = fleets.Builder().host("a").host("b")
        fleet = cloud.server("endless", "a", [0]).server("long", "b", list(range(8))).fleet()
        state = clusters.state(fleet, {"long": RunningJob("long", ends=NOW + 10**7)})
        (planned,) = decide.decide(
            state, [clusters.job("j", clusters.need(fleet, 8))], {}, {}
        ).planned_starts
        self.assertEqual(["id-b"], list(planned.plan.masks))

    def test_a_hold_without_a_near_end_lets_jobs_through_and_is_lifted(self):
        fleet = fleets.Builder().host("a").server("s", "a", [0]).fleet()
        jobs = [
            clusters.job("whole", clusters.need(fleet, 8), duration=60, priority="high"),
            clusters.job("day", clusters.need(fleet, 1), duration=86400),
            clusters.job("endless", clusters.need(fleet, 1)),
        ]
        hold_s = decide.PolicySettings().open_hold_s
        for running_jobs in ({}, {"s": RunningJob("s", ends=NOW + 365 * 86400)}):
            for age, held, started, since in (
                (None, ["whole"], {"day"}, NOW),
                (hold_s - 1, ["whole"], {"day"}, NOW - hold_s + 1),
                (hold_s, [], {"day", "endless"}, NOW - hold_s),
                (4 * hold_s, ["whole"], {"day"}, NOW),
            ):
                state = clusters.state(fleet, running_jobs)
                made = decide.decide(state, jobs, {}, {}, open_holds_since=age and NOW - age)
                self.assertEqual(held, [each.job.id for each in made.planned_starts], age)
                self.assertEqual(started, {each.job.id for each in made.starts}, age)
                self.assertEqual(since, made.open_holds_since)

    def test_a_hold_that_ends_within_a_day_is_never_lifted(self):
        fleet = fleets.Builder().host("a").server("s", "a", [0]).fleet()
        state = clusters.state(fleet, {"s": RunningJob("s", ends=NOW + 86400)})
        resting = NOW - decide.PolicySettings().open_hold_s
        job = clusters.job("whole", clusters.need(fleet, 8))
        self.assertEqual(
            1, len(decide.decide(state, [job], {}, {}, open_holds_since=resting).planned_starts)
        )

    def test_a_booking_avoids_another_and_what_may_still_run(self):
        cloud = fleets.Builder().host("a").host("b").host("c")
        fleet = cloud.server("endless", "a", [0]).server("short", "b", [0]).fleet()
        state = clusters.state(fleet, {"short": RunningJob("short", ends=NOW + 100)})
        state.add_promises([Promise("id-c", 1, NOW + 150, NOW + 300, "other")])

        def hosts(start, end, servers=1):
            need = clusters.need(fleet, 8, servers, reservation="mine")
            slots = plans.for_booking(state, need, NOW + start, NOW + end, {})
            return sorted(needs.masks(slots or ()))

        self.assertEqual(["id-c"], hosts(99, 150))
        self.assertEqual([], hosts(99, 151))
        self.assertEqual(["id-b"], hosts(100, 151))
        self.assertEqual(["id-b", "id-c"], hosts(300, 400, 2))
        self.assertEqual([], hosts(300, 400, 3))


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
            decision = decide.decide(clusters.state(fleet, running_jobs), [job], {}, {})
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

        def preempts(began=0, reservation=None, **job):
            running_job = RunningJob(
                "s", 8, preemption_rank=CHEAP, began=began, reservation=reservation
            )
            jobs = [clusters.job("j", clusters.need(fleet, 1), **job)]
            return (
                decide.decide(clusters.state(fleet, {"s": running_job}), jobs, {}, {})
                .planned_starts[0]
                .preempts
            )

        self.assertTrue(preempts())
        self.assertTrue(preempts(priority="high", preemptible=True))
        self.assertFalse(preempts(preemptible=True))
        self.assertFalse(preempts(priority="low"))
        self.assertFalse(preempts(began=NOW - 599))
        self.assertFalse(preempts(reservation="booked"))


class Order(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.fleet = fleets.Builder().host("a").server("s", "a", list(range(8))).fleet()

    def first(self, *jobs, used=None, shares=None):
        state = clusters.state(self.fleet)
        return decide.decide(state, jobs, used or {}, shares or {}).waiting[0].id

    def job(self, name, gpus=1, **fields):
        return clusters.job(name, clusters.need(self.fleet, gpus), **fields)

    def test_each_factor(self):
        plain = self.job("a", duration=600)
        for better in ({"waited": 60}, {"gpus": 2}, {"duration": 60}, {"priority": "high"}):
            other = self.job("b", **{"duration": 600, **better})
            self.assertEqual("b", self.first(plain, other), better)
        self.assertEqual("a", self.first(self.job("a"), self.job("b", gpus=8)))
        other, used = self.job("b", project="p2", duration=600), {"p1": 3, "p2": 1}
        self.assertEqual("b", self.first(plain, other, used=used))
        self.assertEqual("a", self.first(plain, other, used=used, shares={"p1": 4}))

    def test_age_beats_all_but_a_higher_class(self):
        best, old = self.job("a", 8, project="p2", duration=1), self.job("b", waited=1e18)
        self.assertEqual("b", self.first(best, old, used={"p1": 1}))
        self.assertEqual("c", self.first(old, self.job("c", priority="high")))

    def test_only_a_higher_class_takes_a_promised_start(self):
        kept, brief = self.job("kept", 8, kept={"id-a": 255}), self.job("brief", duration=60)

        def first(running_jobs, *jobs):
            return (
                decide.decide(clusters.state(self.fleet, running_jobs), jobs, {}, {})
                .planned_starts[0]
                .job.id
            )

        limited = {"s": RunningJob("s", ends=NOW + 100)}
        self.assertEqual("kept", first(limited, kept, brief))
        self.assertEqual("brief", first(limited, kept, brief._replace(priority="high")))
        self.assertEqual("brief", first({}, kept, brief))

    def test_usage_halves(self):
        self.assertEqual({"a": 5, "b": 2}, usage.advanced({"a": 8}, {"a": 1, "b": 2}, 10, 10))

    def test_estimates_follow_the_limits_of_those_ahead(self):
        state = clusters.state(self.fleet, {"s": RunningJob("s", ends=NOW + 100)})
        jobs = [self.job("a", 8, duration=50), self.job("b", 8), self.job("c", 8)]
        found = outlook.of(state, decide.decide(state, jobs, {}, {}), order.Weights())
        self.assertEqual(
            [(1, NOW + 100), (2, NOW + 150), (3, None)],
            [(found[name].place, found[name].start) for name in "abc"],
        )
