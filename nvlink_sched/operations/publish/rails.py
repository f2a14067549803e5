"""The RDMA NICs that go with a model's GPUs: those under the same PCIe switches."""

from __future__ import annotations

import collections
from fractions import Fraction
from typing import NamedTuple, Sequence

from nvlink_sched.fleet.snapshot import Device, Host
from nvlink_sched.model import specs, traits
from nvlink_sched.operations.publish.catalog import Entry


class Rails(NamedTuple):
    alias: str
    per_gpu: Fraction
    hosts: frozenset[str]
    """The ids of the hosts on which every GPU has such NICs."""

    def nics(self, gpus: int) -> dict[str, int]:
        """NIC counts by alias, rounded down so that a server never takes another GPU's NIC."""
        count = int(gpus * self.per_gpu)
        return {self.alias: count} if count else {}


def nics(host: Host) -> list[Device]:
    return [
        device
        for device in host.devices
        if traits.facts(traits.RAIL, device.traits)
        and traits.MANAGED not in device.traits
        and not traits.facts(traits.CARD, device.traits)
    ]


def of_model(entry: Entry, model: str, resource_class: str, hosts: Sequence[Host]) -> Rails | None:
    """None where no host has a NIC on the rail of each of these GPUs."""
    ratios = {host.id: found for host in hosts if (found := _per_gpu(host, resource_class))}
    aliases = sorted({alias for found in ratios.values() for alias in found})
    if not aliases:
        return None
    if len(aliases) > 1:
        raise entry.error(
            f"the rails of the {model} GPUs have NICs of several models: {', '.join(aliases)}. "
            f"Name one in the extra spec {specs.ALIAS} instead, as {aliases[0]}:{{gpus}}."
        )
    least = min(found[aliases[0]] for found in ratios.values())
    return Rails(aliases[0], least, frozenset(ratios))


def _per_gpu(host: Host, resource_class: str) -> dict[str, Fraction]:
    """By NIC model, the NICs for each GPU on the rail that has the fewest."""

    def rail(device: Device) -> int | None:
        return traits.numbered(traits.RAIL, device.traits)

    gpus = collections.Counter(map(rail, host.gpus))
    used = {rail(gpu) for gpu in host.gpus if gpu.resource_class == resource_class}
    if not used or None in used:
        return {}
    counts = collections.Counter((nic.model, rail(nic)) for nic in nics(host))
    ratios = {
        model: min(Fraction(counts[model, each], gpus[each]) for each in used)
        for model, _ in counts
    }
    return {model: ratio for model, ratio in ratios.items() if ratio}
