"""Which GPUs of a host are behind a switch, and whether Fabric Manager agrees."""

from __future__ import annotations

from typing import Sequence

from nvlink_sched import exceptions
from nvlink_sched.fabric import fmpm
from nvlink_sched.model import topology


def modules(kind: topology.HostKind) -> dict[str, int]:
    """Module id by PCI address. Empty for a host without an NVSwitch."""
    found: dict[str, int] = {}
    for gpu in kind.switched_gpus:
        if gpu.module_id is None or gpu.module_id in found.values():
            raise exceptions.Error(
                f"GPU {gpu.index} of {kind.name} has no module_id of its own, and partitions are "
                "made of module ids. Add them from `nvidia-smi -q`. A host without an NVSwitch "
                "needs no hook."
            )
        found[gpu.address] = gpu.module_id
    return found


def groups(kind: topology.HostKind) -> list[frozenset[int]]:
    """The module ids of everything that the scheduler may give a server, largest first."""
    by_address = modules(kind)
    by_index = {
        gpu.index: by_address[gpu.address] for gpu in kind.gpus if gpu.address in by_address
    }
    found = {frozenset([module]) for module in by_index.values()}
    found.update(
        frozenset(by_index[index] for index in members)
        for members in kind.sets
        if by_index.keys() >= set(members)
    )
    return sorted(found, key=lambda group: (-len(group), sorted(group)))


def missing(kind: topology.HostKind, table: Sequence[fmpm.Partition]) -> list[frozenset[int]]:
    """The groups that are no partition, so that a server placed on one would not start.

    :raises exceptions.Error: if Fabric Manager has the same GPUs under other module ids.
    """
    ours = modules(kind)
    theirs = {
        # Fabric Manager writes the PCI domain with eight digits.
        bus_id.lower()[-12:]: module
        for partition in table
        for module, bus_id in partition.bus_ids.items()
    }
    if theirs.keys() == ours.keys():
        for address, module in ours.items():
            if theirs[address] != module:
                raise exceptions.Error(
                    f"GPU {address} is module {module} in the topology, but {theirs[address]} to "
                    "Fabric Manager. Mend the topology file."
                )
    offered = {partition.modules for partition in table}
    return [group for group in groups(kind) if group not in offered]
