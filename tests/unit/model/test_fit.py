"""The fit engine on hosts with rails, against brute force."""

import collections
import itertools
import random

import testtools

from nvlink_sched.model import fit, inventory, traits, verdict
from nvlink_sched.model.demand import AliasRequest, Demand, DeviceNeed
from nvlink_sched.model.providers import Provider
from nvlink_sched.model.refusals import Code
from tests import machines

GPU, NIC = "CUSTOM_GPU", "CUSTOM_NIC"


def demand(gpus, nics=0, **resources):
    needs = [DeviceNeed(GPU, True, "gpu", (AliasRequest(gpus),))]
    needs += [DeviceNeed(NIC, False, "nic", (AliasRequest(nics),))] * bool(nics)
    return Demand.of(needs, resources)


def on_rail(rail):
    return frozenset([] if rail is None else [traits.fact(traits.RAIL, rail)])


def host(kind, gpu_rails, nic_rails, taken=(), units=1, **spare):
    """Devices are named ``g0``, ``n0`` and so on."""
    gpus = (
        Provider(f"g{n}", on_rail(rail).union(kind.gpu_traits(gpu)), used=int(f"g{n}" in taken))
        for n, (gpu, rail) in enumerate(zip(kind.gpus, gpu_rails))
    )
    nics = (
        Provider(f"n{n}", on_rail(rail), units, units * (f"n{n}" in taken))
        for n, rail in enumerate(nic_rails)
    )
    return inventory.HostInventory.build("h", {GPU: gpus, NIC: nics}, spare=spare)


def is_fair(gpu_rails, nic_rails):
    """Each rail gives no more than its GPUs' share of the NICs, rounded up."""
    return all(
        (count - 1) * len(gpu_rails) < len(nic_rails) * gpu_rails.count(rail)
        for rail, count in collections.Counter(nic_rails).items()
    )


class Rails(testtools.TestCase):
    def test_a_choice_exists_exactly_where_brute_force_finds_one(self):
        rng, outcomes = random.Random(11), collections.Counter()
        for _ in range(600):
            kind = rng.choice([machines.HGX, machines.BOARD, machines.BRIDGED, machines.DGX1])
            count, per_rail = len(kind.gpus), rng.choice([1, 2])
            gpu_rails = rng.sample([index // per_rail for index in range(count)], count)
            nic_rails = [rng.choice(gpu_rails) for _ in range(rng.randint(2, 8))]
            taken = {f"{each}{n}" for each in "gn" for n in range(8) if rng.random() < 0.2}
            gpus, nics = rng.choice([1, 2, 2, 3, 4]), rng.randint(1, 4)

            free_gpus = {n for n in range(count) if f"g{n}" not in taken}
            free_nics = [n for n in range(len(nic_rails)) if f"n{n}" not in taken]
            valid = {
                frozenset([*(f"g{n}" for n in group), *(f"n{n}" for n in chosen)])
                for group in machines.free_groups(kind, free_gpus, gpus)
                for chosen in itertools.combinations(free_nics, nics)
                if is_fair([gpu_rails[n] for n in group], [nic_rails[n] for n in chosen])
            }
            found = fit.choices(demand(gpus, nics), host(kind, gpu_rails, nic_rails, taken))
            case = (kind.name, gpu_rails, nic_rails, taken, gpus, nics)
            self.assertEqual(bool(valid), bool(found), case)
            self.assertLessEqual({frozenset(each.units) for each in found}, valid, case)
            outcomes[bool(valid)] += 1
        self.assertGreater(min(outcomes[True], outcomes[False]), 150)

    def test_nics_on_no_rail_go_with_any_gpu(self):
        self.assertEqual(2, fit.count(demand(2, 2), host(machines.HGX, range(8), [None] * 5)))

    def test_a_pool_of_functions_is_counted_in_units(self):
        pooled = host(machines.BOARD, [0, 0, 0, 0], [0], units=7)
        self.assertEqual(3, fit.count(demand(1, 2), pooled))
        self.assertEqual(("n0", "n0"), fit.best(demand(1, 2), pooled).providers[1])


class Causes(testtools.TestCase):
    def test_each_obstacle_and_refusal_has_its_code(self):
        hgx = host(machines.HGX, range(8), range(8), {"g0", "n4", "n5"}, VCPU=8)
        for wanted, servers, cause, code in (
            (demand(8), 1, fit.Cause.NO_GROUP, Code.NO_GROUP),
            (demand(4, 4), 1, fit.Cause.OFF_RAIL, Code.OFF_RAIL),
            (demand(4, VCPU=9), 1, fit.Cause.SHORT, Code.NO_ROOM),
            (demand(2, VCPU=4), 3, None, Code.TOO_MANY),
        ):
            obstacle = fit.shortage(wanted, hgx)
            self.assertEqual(cause, obstacle and obstacle.cause)
            self.assertEqual(code, verdict.judge(wanted, [hgx], servers).refusal.code)
        self.assertIsNone(verdict.judge(demand(2, VCPU=4), [hgx], 2).refusal)
