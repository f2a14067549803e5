"""Named hosts for tests and benchmarks, and a brute-force judge that shares no code with ours."""

import dataclasses
import itertools

from nvlink_sched.model import topology


def machine(model, count, product_id, sets=(), meshes=(), device_type="type-PCI", first_bus=0x10):
    """The first half of the GPUs is on NUMA node 0, and the second on node 1."""
    gpus = tuple(
        topology.GpuSpec(
            index=index,
            address=f"0000:{first_bus + index:02x}:00.0",
            model=model,
            vendor_id="10de",
            product_id=product_id,
            device_type=device_type,
            numa_node=2 * index // count,
        )
        for index in range(count)
    )
    return topology.HostKind(model, gpus, tuple(map(tuple, sets)), tuple(map(tuple, meshes)))


def join(first, second):
    """One host with the GPUs of both."""
    shift = len(first.gpus)

    def shifted(groups):
        return tuple(tuple(index + shift for index in group) for group in groups)

    return topology.HostKind(
        f"{first.name}-{second.name}",
        first.gpus + tuple(dataclasses.replace(g, index=g.index + shift) for g in second.gpus),
        first.sets + shifted(second.sets),
        first.meshes + shifted(second.meshes),
    )


PAIRS = [(0, 2), (1, 3), (4, 6), (5, 7)]
HGX = machine("h100", 8, "2330", [*PAIRS, range(4), range(4, 8), range(8)], device_type="type-PF")
BOARD = machine("a100", 4, "20b0", meshes=[range(4)], first_bus=0x30)
BRIDGED = machine("a6000", 6, "2230", meshes=[(0, 3), (1, 2)], first_bus=0x40)
DGX1 = machine(
    "v100", 8, "1db5", [range(8)], [range(4), range(4, 8), (0, 4), (1, 5), (2, 6), (3, 7)]
)
TRAY = machine("gb200", 4, "2941", meshes=[range(4)])
MESH16 = machine("mesh16", 16, "1db8", meshes=[range(16)])
MIXED = join(BOARD, BRIDGED)
ALL = (HGX, BOARD, BRIDGED, DGX1, TRAY, MESH16, MIXED)


def is_group(kind, indices):
    chosen = set(indices)
    return (
        len(chosen) == 1
        or any(chosen == set(group) for group in kind.sets)
        or any(chosen <= set(group) for group in kind.meshes)
    )


def free_groups(kind, free, count):
    subsets = itertools.combinations(sorted(free), count)
    return [set(subset) for subset in subsets if is_group(kind, subset)]
