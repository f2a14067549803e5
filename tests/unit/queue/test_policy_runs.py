"""Whole runs of many decisions: reported situations, and seeded runs judged by brute force."""

import collections
import itertools
import math
import random

import ddt
import testtools

from nvlink_sched.queue.policy import backfill, needs
from nvlink_sched.queue.policy.quota import UserCap
from nvlink_sched.queue.policy.settings import PolicySettings, Project
from nvlink_sched.queue.simulate import policies, replay
from nvlink_sched.queue.simulate.entries import Entry, with_preemptible
from tests.unit.queue import clusters

HOUR, DAY = 3600, 86400
SETTINGS = PolicySettings()


def run(hosts, entries, teams=None, policy=policies.BY_NAME["queue"]):
    """What became of each entry, in the order given."""
    result = replay.Replay(clusters.hgx(hosts), policy, teams or {}).run(sorted(entries))
    by_entry = collections.defaultdict(list)
    for each in result.runs:
        by_entry[each.entry].append(each)
    return [by_entry[entry].pop(0) for entry in entries]


def lent(arrival, gpus, team="borrower", duration=10 * DAY, **fields):
    return Entry(arrival, duration, gpus, team, math.inf, preemptible=True, **fields)


def job(arrival, duration, gpus, team="a", limit=math.inf, **fields):
    return Entry(arrival, duration, gpus, team, limit, **fields)


def stream(every, until, duration, gpus=1, first=60, **fields):
    return [job(at, duration, gpus, **fields) for at in range(first, until, every)]


@ddt.ddt
class Situations(testtools.TestCase):
    @ddt.data((math.inf, math.inf), (math.inf, HOUR), (30 * DAY, math.inf))
    @ddt.unpack
    def test_short_jobs_run_beside_a_job_that_waits_for_a_month(self, first_limit, limit):
        short = stream(HOUR, 30 * DAY - HOUR, HOUR, team="c", limit=limit)
        _, whole, *others = run(
            4, [job(0, 30 * DAY, 1, limit=first_limit), job(1, HOUR, 32, "b"), *short]
        )
        self.assertLess(max(each.wait_s for each in others), 6 * HOUR)
        self.assertLess(sum(each.wait_s > 0 for each in others), 8)
        self.assertLess(whole.started, 30 * DAY + HOUR)

    @ddt.data((0, 0), (0, 10), (10, 0))
    @ddt.unpack
    def test_two_preemptors_stop_two_jobs(self, small_at, large_at):
        running = [lent(0, 8), lent(1, 4), *(lent(2 + n, 1) for n in range(4))]
        runs = run(2, [*running, job(HOUR + small_at, DAY, 1), job(HOUR + large_at, DAY, 8)])
        self.assertEqual([1, 8], sorted(each.gpus for each in runs if each.preemptions))
        self.assertEqual([SETTINGS.preemption_s] * 2, [each.wait_s for each in runs[-2:]])

    @ddt.data(math.inf, 1200)
    def test_minimum_runs_do_not_follow_each_other(self, limit):
        short = stream(300, DAY, 1200, limit=limit, priority="low", preemptible=True)
        high = job(2 * HOUR + 100, HOUR, 8, "b", priority="high")
        waited, *_ = run(1, [high, lent(0, 4, priority="low", duration=DAY), *short])
        self.assertLessEqual(waited.wait_s, SETTINGS.recall_s)

    @ddt.data(math.inf, DAY)
    def test_quota_is_waited_for_in_turn(self, limit):
        low = stream(4 * HOUR, 10 * DAY, DAY, first=2 * HOUR, limit=limit, priority="low")
        entries = [job(0, DAY, 1, limit=limit), job(HOUR, HOUR, 8, priority="high"), *low]
        first, high, *others = run(4, entries, {"a": Project(quota={"h100": 8})})
        self.assertEqual(first.ended, high.started)
        self.assertEqual(high.ended, others[0].started)

    def test_a_job_that_waits_for_quota_behind_an_endless_server_hides_no_job(self):
        entries = [job(0, 30 * DAY, 1), job(HOUR, HOUR, 8), job(7 * DAY, DAY, 1, user="new")]
        self.assertEqual(0, run(4, entries, {"a": Project(quota={"h100": 8})})[-1].wait_s)

    def test_preemptible_work_yields_its_quota(self):
        own = [lent(0, 4, "a"), lent(1, 2, "a"), lent(2, 1, "a"), lent(3, 8)]
        runs = run(4, [*own, job(HOUR, HOUR, 2)], {"a": Project(quota={"h100": 7})})
        self.assertEqual([0, 1, 0, 0, 0], [each.preemptions for each in runs])
        self.assertEqual(SETTINGS.preemption_s, runs[-1].wait_s)

    def test_a_user_at_their_cap_keeps_nobody_else_waiting(self):
        teams = {"a": Project(quota={"h100": 8, UserCap("ada", "h100"): 4})}
        entries = [
            job(0, DAY, 4, user="ada"),
            job(1, DAY, 4, user="ada"),
            job(2, 9 * DAY, 4, user="ben"),
        ]
        first, second, other = run(2, entries, teams)
        self.assertEqual((first.ended, 0), (second.started, other.wait_s))

    @ddt.data(0, 1, 2)
    def test_a_job_for_the_whole_cloud_starts_in_a_flood_that_misleads_predictions(self, seed):
        """Most jobs of the flood are brief, and one in ten takes 30 hours."""
        rng = random.Random(seed)
        flood = [
            job(at, 30 * HOUR if rng.random() < 0.1 else 300, 1, f"team {at % 7}")
            for at in range(0, 24 * DAY, 1800)
        ]
        entries = [job(3 * DAY, DAY, 16, "big"), job(0, 2 * DAY, 1, "big"), *flood]
        self.assertGreater(run(2, entries, policy=policies.retry)[0].started, 24 * DAY)
        self.assertLess(run(2, entries)[0].wait_s, 18 * DAY)


@ddt.ddt
class Shares(testtools.TestCase):
    OWNER = {"owner": Project(guaranteed={"h100": 8})}

    def test_guaranteed_gpus_are_lent_only_to_preemptible_jobs(self):
        firm = [job(n, DAY, 1, "other") for n in range(9)]
        *others, borrower = run(2, [*firm, lent(60, 8, duration=HOUR)], self.OWNER)
        self.assertEqual([False] * 8 + [True], [each.wait_s > 0 for each in others])
        self.assertEqual(0, borrower.wait_s)

    def test_the_owner_has_a_whole_group_back_within_the_notice(self):
        """The borrowers are of a higher class, and have not had their minimum run."""
        scattered = [job(n, DAY if n % 2 else 60, 1, "other") for n in range(16)]
        borrowers = [lent(HOUR + n, 1, priority="high") for n in range(8)]
        asked = job(HOUR + 200, HOUR, 8, "owner", priority="low")
        owner, *others = run(2, [asked, *scattered, *borrowers], self.OWNER)
        self.assertEqual(SETTINGS.preemption_s, owner.wait_s)
        self.assertEqual(8, sum(each.preemptions for each in others))

    def test_only_the_guarantee_is_taken_back_and_nobody_preempts_within_it(self):
        entries = [lent(0, 8, priority="high"), lent(1, 8, priority="high")]
        entries += [lent(HOUR, 8, "owner", DAY), lent(HOUR + 1, 8, "owner", DAY)]
        entries += [job(5 * HOUR, HOUR, 8, "other", priority="high")]
        *_, within, beyond, urgent = run(2, entries, self.OWNER)
        self.assertEqual((SETTINGS.preemption_s, 0), (within.wait_s, within.preemptions))
        self.assertGreater(beyond.wait_s, DAY)
        self.assertEqual(SETTINGS.preemption_s, urgent.wait_s)

    @ddt.data((2, True), (9, False))
    @ddt.unpack
    def test_gpu_time_follows_shares(self, weight, has_limits):
        entries = clusters.saturating("ab", 32, days=9, seed=1)
        entries = [each if has_limits else each._replace(limit=None) for each in entries]
        cloud = replay.Replay(clusters.hgx(4), policies.BY_NAME["queue"], {"a": Project(weight)})
        hours = cloud.run(entries).contended_hours
        self.assertAlmostEqual(weight / (weight + 1), hours["a"] / sum(hours.values()), delta=0.03)


def groups(size):
    return [((1 << size) - 1) << first for first in range(0, 8, size)]


class Oracle:
    """Judges each decision of a replay on HGX hosts, by trying every choice of groups."""

    def __init__(self, case, quota):
        self.case, self.quota = case, quota
        self.seen = collections.Counter()
        self.promised, self.preempted_for, self.stopped_for = {}, {}, {}

    def __call__(self, state, jobs, *others):
        self.now, self.hosts = state.now, dict(state.hosts)
        self.running = dict(state.running_jobs)
        for each in jobs:
            if preemptor := self.preempted_for.pop(each.id, None):
                self.stopped_for.setdefault(preemptor, self.now)
        decision = policies.BY_NAME["queue"](state, jobs, *others)
        self.preempted_for = decision.victims

        taken = [needs.masks(each.slots) for each in decision.starts]
        held = {each.job.id: each.plan.masks for each in decision.planned_starts}
        held.update((f"{each.id} before", each.kept) for each in jobs if each.has_preempted)
        self.check_starts(state, decision)
        for planned in decision.planned_starts:
            new = [each for each in planned.plan.victims if not each.preempted_for]
            if new and planned.job.project not in self.quota:
                others = [masks for key, masks in held.items() if key != planned.job.id]
                self.check_victims(planned, new, taken + others)
        for job in decision.waiting:
            if job.id not in held and job.id not in decision.blockers:
                self.case.assertIsNone(self.least(job, [*taken, *held.values()]), "it is hidden")
                self.seen["waits"] += 1
        return decision

    def check_starts(self, state, decision):
        for start in decision.starts:
            self.seen["starts after a stop"] += start.job.id in self.stopped_for
            self.stopped_for.pop(start.job.id, None)
            self.preempted_for = {k: v for k, v in self.preempted_for.items() if v != start.job.id}
        for since in self.stopped_for.values():
            self.case.assertLess(self.now, since + SETTINGS.preemption_s, "a stop was in vain")
        for project, most in self.quota.items():
            own = (each for each in state.running_jobs.values() if each.project == project)
            self.case.assertLessEqual(sum(each.gpus for each in own), most)

    def check_victims(self, planned, victims, closed):
        job = planned.job
        self.case.assertTrue(all(self.yields(each, job) for each in victims))
        cost = (max(each.preemption_rank for each in victims), sum(each.gpus for each in victims))
        self.case.assertLessEqual(cost, self.least(job, closed) or cost)
        self.seen["several servers" if planned.need.servers > 1 else "one server"] += 1

    def yields(self, other, job):
        has_had_its_run = other.began + SETTINGS.min_run_s <= self.now
        return other.preemption_rank < job.preemption_rank and has_had_its_run

    def least(self, job, closed):
        """The highest rank and the GPUs of the least victims; None if the job fits nowhere."""
        (need,), options = job.needs, []
        for host, group in itertools.product(self.hosts.values(), groups(need.demand.size)):
            if not any(masks.get(host.id, 0) & group for masks in closed):
                there = {each.running_job for each in host.allocations if each.mask & group}
                if all(self.yields(each, job) for each in there):
                    staying = {
                        each for each in there if each.ends > self.now + SETTINGS.preemption_s
                    }
                    options.append(staying)
        sets = (set().union(*each) for each in itertools.combinations(options, need.servers))
        costs = (
            (max((j.preemption_rank for j in each), default=-1), sum(j.gpus for j in each))
            for each in sets
        )
        return min(costs, default=None)


def random_entries(rng):
    found, at = [], 0
    for _ in range(50):
        at += rng.choice((0, 30, 600, 1800, 3600))
        size, servers = rng.choice((1, 1, 2, 4, 8)), rng.choice((1, 1, 1, 2, 3))
        length = rng.choice((300, HOUR, 3 * HOUR, 8 * HOUR))
        entry = Entry(
            arrival=at,
            duration=length,
            gpus=size * servers,
            team=rng.choice("abc"),
            limit=rng.choice((math.inf, length, 2 * length)),
            priority=rng.choice(("low", "normal", "high")),
            preemptible=rng.random() < 0.6,
            servers=servers,
        )
        found.append(entry)
    return found


@ddt.ddt
class AgainstBruteForce(testtools.TestCase):
    SEEDS = 25

    def test_victims_are_least_no_stop_is_in_vain_and_no_job_is_hidden(self):
        seen = collections.Counter()
        for seed in range(self.SEEDS):
            quota = {"c": 24} if seed % 2 else {}
            oracle, rng = Oracle(self, quota), random.Random(seed)
            teams = {key: Project(quota={"h100": most}) for key, most in quota.items()}
            runs = run(rng.choice((3, 4)), random_entries(rng), teams, oracle)
            self.assertTrue(all(each.ended for each in runs), seed)
            self.assertEqual({}, oracle.stopped_for, seed)
            seen += oracle.seen
        for kind in ("one server", "several servers", "starts after a stop", "waits"):
            self.assertGreater(seen[kind], 30, kind)

    @ddt.data(("fifo-backfill", 0), ("queue", 0), ("queue", 0.4))
    @ddt.unpack
    def test_nothing_of_its_class_delays_a_promised_start(self, name, preemptible):
        promised = {}
        # A replay decides only now and then, so a notice can come late.
        slack_s = 600 + SETTINGS.preemption_s if preemptible else 0

        def watched(state, jobs, *others):
            decision = policies.BY_NAME[name](state, jobs, *others)
            for job, _, plan, _ in decision.planned_starts:
                is_first = job.id in decision.memory.first or name != "queue"
                if is_first and plan.at <= state.now + backfill.PROMISE_S:
                    promised.setdefault(job.id, plan.at)
            for start in decision.starts:
                seen.append(start.job.id in promised)
                self.assertLessEqual(state.now, promised.pop(start.job.id, state.now) + slack_s)
            return decision

        for seed in range(3):
            seen, trace = [], clusters.saturating("ab", 32, days=2, seed=seed)
            runs = run(4, with_preemptible(trace, preemptible, seed), policy=watched)
            self.assertGreater(sum(seen), 20)
            starts = [each.started for each in runs]
            self.assertNotEqual(sorted(starts), starts, "nothing backfilled")
