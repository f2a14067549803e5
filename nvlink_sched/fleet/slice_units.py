"""Give each slice a ``Device`` of its own, where Placement has one provider for several.

The tool and the queue then treat a slice as they do a single GPU. Placement does not know which
consumer has which of a provider's slices, and it does not matter, so they are assigned here.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import AbstractSet, Iterator, Mapping, Sequence

from nvlink_sched.fleet.snapshot import Consumer, Device, Snapshot
from nvlink_sched.model import slices

_NOBODY: Mapping[str, AbstractSet[str]] = {}


def by_provider(consumer: Consumer) -> Consumer:
    """A consumer as Placement has it."""
    if all(slices.provider_of(unit) == unit for unit in consumer.allocations):
        return consumer
    allocations: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for unit, amounts in consumer.allocations.items():
        allocations[slices.provider_of(unit)].update(amounts)
    return dataclasses.replace(consumer, allocations={k: dict(v) for k, v in allocations.items()})


def is_one_of_several(snapshot: Snapshot, unit: str) -> bool:
    return slices.unit_id(slices.provider_of(unit), 1) in snapshot.gpus


def assign_slices(
    snapshot: Snapshot,
    own: Mapping[str, AbstractSet[str]] = _NOBODY,
    kept: AbstractSet[str] = frozenset(),
) -> Snapshot:
    """The snapshot with a device for each slice. Any earlier assignment is replaced.

    :param own: by consumer, the units that it takes if it can.
    :param kept: the units that other consumers take last.
    """
    sliced: dict[str, list[Device]] = collections.defaultdict(list)
    for host in snapshot.gpu_hosts:
        for gpu in (each for each in host.gpus if each.is_slice):
            sliced[slices.provider_of(gpu.id)].append(gpu)
    units = {provider: _units(provider, devices) for provider, devices in sliced.items()}
    units = {provider: each for provider, each in units.items() if len(each) > 1}
    if not units:
        return snapshot

    holders: dict[str, list[str]] = collections.defaultdict(list)
    consumers = {}
    for consumer in sorted(snapshot.consumers, key=lambda each: (each.id not in own, each.id)):
        allocations = dict(by_provider(consumer).allocations)
        for provider in units.keys() & allocations.keys():
            ((name, amount), *_) = allocations.pop(provider).items()
            wanted = own.get(consumer.id, frozenset())
            for _ in range(amount):
                unit = min(
                    (each.id for each in units[provider]),
                    key=lambda each: (len(holders[each]), each not in wanted, each in kept),
                )
                holders[unit].append(consumer.id)
                allocations[unit] = {name: holders[unit].count(consumer.id)}
        consumers[consumer.id] = dataclasses.replace(consumer, allocations=allocations)

    def parts(device: Device) -> Iterator[Device]:
        if slices.provider_of(device.id) not in units:
            yield device
        for unit in units.get(device.id, ()):
            found = holders[unit.id]
            yield dataclasses.replace(unit, used=len(found), consumer=min(found, default=None))

    hosts = (
        dataclasses.replace(host, devices=tuple(p for each in host.devices for p in parts(each)))
        if any(gpu.id in units for gpu in host.gpus)
        else host
        for host in snapshot.hosts
    )
    in_order = (consumers[each.id] for each in snapshot.consumers)
    return dataclasses.replace(snapshot, hosts=tuple(hosts), consumers=tuple(in_order))


def _units(provider: str, devices: Sequence[Device]) -> list[Device]:
    return [
        dataclasses.replace(devices[0], id=slices.unit_id(provider, number), capacity=1)
        for number in range(sum(each.capacity for each in devices))
    ]
