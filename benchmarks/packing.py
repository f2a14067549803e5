"""Replay arrivals and departures through the real choice: python -m benchmarks.packing"""

import argparse
import functools
import heapq
import json
import random

from nvlink_sched.model import choice, fit, inventory
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.providers import Provider
from tests import machines

MIXES = {
    "mostly small": {1: 50, 2: 25, 4: 15, 8: 10},
    "even": {1: 25, 2: 25, 4: 25, 8: 25},
    "mostly large": {1: 15, 2: 15, 4: 35, 8: 35},
}
LOADS = (0.80, 0.88, 0.95)
GPUS = [Provider(str(g.index), frozenset(machines.HGX.gpu_traits(g))) for g in machines.HGX.gpus]
EMPTY = inventory.HostInventory.build("host", {"GPU": GPUS})


@functools.lru_cache(maxsize=None)
def offer(policy, free, count):
    """A host's (rank, group) under a policy. All four hand out only valid groups."""
    numbered = enumerate(EMPTY.devices["GPU"])
    gpus = tuple(gpu._replace(id=bit, used=~free >> bit & 1) for bit, gpu in numbered)
    demand, host = Demand({"GPU": count}, {}), inventory.HostInventory("host", {"GPU": gpus})
    options = choice.free_groups(host.groups("GPU").masks, free, count, tuple(range(8)))
    if not options:
        return None
    if policy == "ours":
        best = fit.best(demand, host)
        return fit.rank(demand, host, best), sum(1 << bit for bit in best.units)
    rank = {"spreading": -choice.size(free), "first fit": 0, "most allocated": choice.size(free)}
    return rank[policy], min(option.mask for option in options)


POLICIES = ("ours", "most allocated", "first fit", "spreading")


def trace(seed, mix, load, gpus, arrivals):
    """Poisson arrivals with lognormal lifetimes of mean 1, offering ``load`` of the fleet."""
    rng, now = random.Random(seed), 0.0
    mean_size = sum(size * share for size, share in mix.items()) / sum(mix.values())
    for size in rng.choices(list(mix), list(mix.values()), k=arrivals):
        now += rng.expovariate(load * gpus / mean_size)
        yield now, size, rng.lognormvariate(-0.5, 1)


def replay(policy, requests, fleet):
    """Large requests refused though enough GPUs were free in total, and all large requests."""
    free, spare, leaving = [0xFF] * fleet, 8 * fleet, []
    refused = large = 0
    for now, size, lifetime in requests:
        while leaving and leaving[0][0] <= now:
            _, host, mask = heapq.heappop(leaving)
            free[host] |= mask
            spare += choice.size(mask)
        offers = ((offer(policy, mask, size), host) for host, mask in enumerate(free))
        chosen = min(((found[0], host, found[1]) for found, host in offers if found), default=None)
        # The first lifetimes only fill the empty fleet.
        if size >= 4 and now > 3:
            large += 1
            refused += chosen is None and spare >= size
        if chosen:
            _, host, mask = chosen
            free[host] &= ~mask
            spare -= size
            heapq.heappush(leaving, (now + lifetime, host, mask))
    return refused, large


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=64)
    parser.add_argument("--arrivals", type=int, default=20000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--json", type=argparse.FileType("w"), help="also write the rows here")
    options = parser.parse_args()

    rows = []
    print(f"{'mix':14}load" + "".join(f"{policy:>16}" for policy in POLICIES))
    for name, mix in MIXES.items():
        for load in LOADS:
            traces = [
                list(trace(seed, mix, load, 8 * options.hosts, options.arrivals))
                for seed in range(options.seeds)
            ]
            row = {"mix": name, "load": load}
            for policy in POLICIES:
                refused, large = map(sum, zip(*(replay(policy, t, options.hosts) for t in traces)))
                row[policy] = round(100 * refused / large, 2)
            rows.append(row)
            shares = "".join(f"{row[policy]:15.2f}%" for policy in POLICIES)
            print(f"{name:14}{load:4.0%}{shares}", flush=True)
    if options.json:
        with options.json as stream:
            stream.write("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


if __name__ == "__main__":
    main()
