"""The default hosts of the sandbox and of the queue's simulator."""

from __future__ import annotations

from nvlink_sched.model.topology import GpuSpec, HostKind, Topology


def hgx(hosts: int = 2) -> Topology:
    """HGX H100 hosts, whose pairs are not neighbours on the PCI bus."""
    buses = ("18", "2a", "3a", "5d", "9a", "ab", "ba", "db")
    modules = (2, 1, 4, 3, 7, 8, 5, 6)
    gpus = tuple(
        GpuSpec(
            index=index,
            address=f"0000:{bus}:00.0",
            model="h100",
            vendor_id="10de",
            product_id="2330",
            device_type="type-PF",
            numa_node=index // 4,
            module_id=modules[index],
            memory_mib=81559,
            architecture="hopper",
        )
        for index, bus in enumerate(buses)
    )
    sets = ((0, 2), (1, 3), (4, 6), (5, 7), (0, 1, 2, 3), (4, 5, 6, 7), tuple(range(8)))
    names = tuple(f"hgx-{number + 1}" for number in range(hosts))
    return Topology((HostKind("hgx-h100", gpus, sets, hosts=names),))
