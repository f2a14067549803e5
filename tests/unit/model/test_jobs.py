import itertools
import random

import testtools

from nvlink_sched.model import jobs, selection

ROOMS = [
    jobs.HostCount("a1", "a", 2),
    jobs.HostCount("a2", "a", 2),
    jobs.HostCount("b1", "b", 3),
    jobs.HostCount("loose", None, 8),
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
            (1, rule(roomiest=True), False, {"a1", "a2"}, 4),
            (1, rule(job_size=3), False, {"b1"}, 3),
            (1, rule(job_size=4), False, {"a1", "a2"}, 4),
            (1, rule(job_size=5), False, set(), 4),
            (1, rule(job_size=3, home={"a"}), False, {"a1", "a2"}, 4),
            (1, rule(job_size=4, home={"b"}), False, {"a1", "a2"}, 4),
            (1, rule(job_size=5, home={"b"}), False, {"b1"}, 3),
            (15, None, False, {"a1", "a2", "b1", "loose"}, 15),
            (3, None, True, {"b1", "loose"}, 8),
        ):
            plan = jobs.plan(ROOMS, servers, cliques, one_host)
            self.assertEqual((hosts, fit), (plan.hosts, plan.fit), (servers, cliques))


class Sharing(testtools.TestCase):
    def test_agrees_with_brute_force(self):
        rng = random.Random(3)
        for _ in range(300):
            size = rng.randint(1, 4)
            colours = [
                (rng.randint(0, 1), tuple(rng.random() < 0.8 for _ in range(size)))
                for _ in range(size)
            ]
            valid = {
                tuple(colours[device] for device in order)
                for order in itertools.permutations(range(size))
                if all(colours[device][1][request] for request, device in enumerate(order))
            }
            found = selection.splits((1 << size) - 1, [1] * size, colours)
            self.assertCountEqual(valid, [tuple(colours[d] for (d,) in way) for way in found])
