"""Cluster states, jobs and traces for the tests and the benchmark of the queue's policy."""

import math
import random

from nvlink_sched.queue.policy import host_masks, order
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.simulate import cluster
from nvlink_sched.queue.simulate.entries import Entry
from nvlink_sched.topology import examples
from tests.unit.fleet import fleets

NOW = 1_000_000.0


def state(fleet, running_jobs=None):
    """:param running_jobs: by the name of a server that has a job."""
    return ClusterState(
        host_masks.of_fleet(fleet, lambda occupant: (running_jobs or {}).get(occupant.id)), NOW
    )


def need(fleet, gpus, servers=1, model="h100", extra=None, **fields):
    return JobNeed(fleet.demands.of(fleets.flavor(gpus, model, extra=extra)), servers, **fields)


def job(name, wanted, project="p1", waited=0, **fields):
    return order.WaitingJob(name, project, (wanted,), NOW - waited, **fields)


def hgx(hosts):
    return cluster.Cluster([cluster.hardware_of(examples.hgx().kinds[0])] * hosts)


def indices(slot):
    """The topology's, of a slot's GPUs."""
    return {int(provider.rpartition("/")[2]) for provider in slot.host.providers(slot.mask)}


def saturating(teams, gpus, days, seed):
    """A trace in which each team alone asks for a fifth more than a fleet of some GPUs has."""
    rng, sizes, mean_s = random.Random(seed), (1, 1, 2, 4, 8, 16), 4 * 3600
    rate = 1.2 * gpus / (sum(sizes) / len(sizes) * mean_s)
    entries = []
    for team in teams:
        at = 0
        while (at := at + rng.expovariate(rate)) < days * 86400:
            length = rng.lognormvariate(math.log(mean_s) - 0.5, 1)
            entries.append(Entry(at, length, rng.choice(sizes), team, length * rng.uniform(1, 3)))
    return sorted(entries)
