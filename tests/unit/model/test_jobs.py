import itertools
import random

import testtools

from nvlink_sched.model import jobs, matching

ROOMS = [
    jobs.Room("a1", "a", 2),
    jobs.Room("a2", "a", 2),
    jobs.Room("b1", "b", 3),
    jobs.Room("loose", None, 8),
]


class Plan(testtools.TestCase):
    def test_table(self):
        rule = jobs.CliqueRule
        for servers, cliques, one_host, hosts, fit in (
            (3, rule(), False, {"b1"}, 3),
            (4, rule(), False, {"a1", "a2"}, 4),
            (5, rule(), False, set(), 4),
            (4, rule(), True, set(), 3),
            (1, rule(occupied={"a"}), False, {"a1", "a2"}, 4),
            (1, rule(occupied={"a", "b"}), False, set(), 0),
            (1, rule(excluded={"b"}), False, {"a1", "a2"}, 4),
            (15, None, False, {"a1", "a2", "b1", "loose"}, 15),
            (3, None, True, {"b1", "loose"}, 8),
        ):
            plan = jobs.plan(ROOMS, servers, cliques, one_host)
            self.assertEqual((hosts, fit), (plan.hosts, plan.fit), (servers, cliques))


class Matching(testtools.TestCase):
    def test_agrees_with_brute_force(self):
        rng = random.Random(3)
        for _ in range(300):
            wants = [set(rng.sample("abc", rng.randint(0, 2))) for _ in range(rng.randint(1, 4))]
            has = [set(rng.sample("abc", rng.randint(1, 3))) for _ in range(rng.randint(1, 4))]
            valid = [
                list(order)
                for order in itertools.permutations(range(len(has)), len(wants))
                if all(want <= has[device] for want, device in zip(wants, order))
            ]
            self.assertIn(matching.assign(wants, has), valid or [None])
