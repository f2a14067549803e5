"""The pure choice against brute force, on named and on random hosts."""

import collections
import itertools
import random

import testtools

from nvlink_sched.model import choice, fit, gpu_groups, traits
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.providers import Provider
from tests import machines


def host_of(kind, taken=(), missing=()):
    gpus = (
        Provider(f"{gpu.index:02}", frozenset(kind.gpu_traits(gpu)), used=int(gpu.index in taken))
        for gpu in kind.gpus
        if gpu.index not in missing
    )
    return HostInventory.build("host", {"GPU": gpus})


def question(host, count):
    return Demand({"GPU": count}, {}), host


def best_group(host, count):
    chosen = fit.best(*question(host, count))
    return chosen and chosen.units


def indices(ids):
    return set(map(int, ids))


def random_kind(rng):
    count = rng.randint(2, 9)

    def groups():
        drawn = (rng.sample(range(count), rng.randint(2, count)) for _ in range(rng.randint(0, 4)))
        return sorted({tuple(sorted(group)) for group in drawn})

    return machines.machine("x", count, "0000", groups(), groups())


def left_whole(kind, free):
    """Free groups by size, largest first; a mesh counts whole and in powers of two."""
    counts = collections.Counter(len(group) for group in kind.sets if set(group) <= free)
    for mesh in kind.meshes:
        for size in {2, 4, 8, len(mesh)}:
            counts[size] += len(free & set(mesh)) // size
    return [counts[size] for size in range(len(kind.gpus), 1, -1)]


class Choice(testtools.TestCase):
    def test_agrees_with_brute_force(self):
        rng = random.Random(2)
        named = [machines.HGX, machines.BOARD, machines.BRIDGED, machines.DGX1]
        for _ in range(600):
            kind = rng.choice(named) if rng.random() < 0.4 else random_kind(rng)
            everything = set(range(len(kind.gpus)))
            taken = {index for index in everything if rng.random() < rng.choice((0.1, 0.4))}
            host, free = host_of(kind, taken), everything - taken
            fitting = set()
            for count in range(1, len(kind.gpus) + 2):
                valid, chosen = machines.free_groups(kind, free, count), best_group(host, count)
                context = (kind.sets, kind.meshes, taken, count)
                if not valid:
                    self.assertIsNone(chosen, context)
                    continue
                fitting.add(count)
                self.assertIn(indices(chosen), valid, context)
                self.assertTrue(host.groups("GPU").is_group(chosen))
                best = max(left_whole(kind, free - group) for group in valid)
                self.assertEqual(best, left_whole(kind, free - indices(chosen)), context)
            self.assertEqual(fitting, host.groups("GPU").sizes(host.free_gpu_ids))

    def test_any_order_fills_a_host(self):
        for kind in (machines.HGX, machines.DGX1):
            for order in set(itertools.permutations((1, 1, 2, 4))):
                host = host_of(kind)
                for count in order:
                    host = host.with_taken(best_group(host, count), {})
                self.assertEqual(set(), host.free_gpu_ids)

    def test_how_many_is_the_most_that_fit(self):
        for free in range(256):
            taken = {index for index in range(8) if not free >> index & 1}
            whole = sum(not taken & set(pair) for pair in machines.PAIRS)
            self.assertEqual(whole, fit.count(*question(host_of(machines.HGX, taken), 2)))

    def test_a_large_mesh_has_one_option_for_each_spread_over_kinds(self):
        layout = host_of(machines.MESH16).groups("GPU").masks
        self.assertEqual(1, len(choice.free_groups(layout, 0xFFFF, 8)))
        self.assertEqual(9, len(choice.free_groups(layout, 0xFFFF, 8, (0,) * 8 + (1,) * 8)))

    def test_no_packing_beats_the_upper_bound(self):
        def most(groups):
            if not groups:
                return 0
            first, *rest = groups
            return max(most(rest), 1 + most([each for each in rest if not each & first]))

        rng = random.Random(7)
        for _ in range(300):
            kind = rng.choice((machines.HGX, machines.BOARD, machines.BRIDGED, machines.DGX1))
            taken = {gpu.index for gpu in kind.gpus if rng.random() < 0.3}
            count, host = rng.choice((1, 2, 2, 3, 4, 8)), host_of(kind, taken)
            best = most(machines.free_groups(kind, indices(host.free_gpu_ids), count))
            groups = host.groups("GPU")
            bound = choice.most_groups(groups.masks, groups.mask(host.free_gpu_ids), count)
            self.assertGreaterEqual(bound, best)
            if kind is not machines.DGX1 or not best:
                self.assertEqual(best, bound)

    def test_nothing_free(self):
        self.assertEqual((), choice.free_groups(choice.GroupMasks(meshes=(0,)), 0, 1))


class Traits(testtools.TestCase):
    def host(self, *named):
        own = (frozenset(f"CUSTOM_NVLINK_{name}" for name in each.split()) for each in named)
        return gpu_groups.GpuGroups([Provider(str(index), each) for index, each in enumerate(own)])

    def test_a_set_with_a_member_missing_is_no_set(self):
        host = host_of(machines.HGX, missing=[2]).groups("GPU")
        groups = [indices(group.gpus) for group in host.all]
        self.assertCountEqual([{1, 3}, {4, 6}, {5, 7}, {4, 5, 6, 7}], groups)
        self.assertEqual(3, len(host.problems))

    def test_malformed_traits_make_no_group(self):
        for bad in (
            "SET",
            "SET_2",
            "SET_02_0",
            "SET_0_0",
            "SET_2_0_0",
            "MESH",
            "MESH_A",
            "SET_1_0",
        ):
            host = self.host(bad, bad)
            self.assertEqual(({1}, 1), (host.sizes(), len(host.problems)), bad)

    def test_gpus_must_agree_on_a_clique(self):
        self.assertEqual("a", self.host("CLIQUE_A", "CLIQUE_A").clique)
        for other in ("CLIQUE_B", "", "CLIQUE_A CLIQUE_B"):
            host = self.host("CLIQUE_A", other)
            self.assertEqual((None, 1), (host.clique, len(host.problems)))

    def test_a_cordon_names_its_address(self):
        trait = traits.cordon_trait("0008:1b:00.0")
        self.assertEqual("CUSTOM_NVLINK_CORDON_0008_1B_00_0", trait)
        self.assertEqual({"0008:1b:00.0"}, traits.cordoned([trait, traits.CORDON + "X", "HW_CPU"]))
