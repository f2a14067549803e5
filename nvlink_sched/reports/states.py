"""How many GPUs and slices are in each state."""

from __future__ import annotations

import collections
from typing import Dict, NamedTuple, Tuple

from nvlink_sched.fleet import slots
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.model import slices

OUT_OF_SERVICE = ("cordoned", "reserved", "offline", "missing")

Counts = Dict[Tuple[str, str, str], int]
"""By model, zone and state."""


class Census(NamedTuple):
    gpus: Counts
    """A sliced GPU counts once here, under the model of the whole GPU."""
    slices: Counts


def census(fleet: Fleet) -> Census:
    found = Census(collections.Counter(), collections.Counter())
    for host, gpu in fleet.gpus.values():
        key = (fleet.demands.models[gpu.resource_class], host.zone)
        counts = found.slices if gpu.is_slice else found.gpus
        counts[(*key, host.inventory.device_state(gpu.id))] += 1
    for host, slot in fleet.incomplete:
        counts = found.slices if slot.cut_into else found.gpus
        counts[slot.model, host.zone, slots.MISSING] += slot.absent
    for host in (host for host in fleet.hosts if host.slices_per_gpu):
        for slot in (slot for slot in slots.of(host) if slot.cut_into):
            found.gpus[slices.gpu_model(slot.model), host.zone, slot.state(host)] += 1
    return found


def total(counts: Counts, *states: str) -> int:
    """Of some states, or else of all."""
    return sum(count for (_, _, state), count in counts.items() if not states or state in states)
