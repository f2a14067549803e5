"""What nvidia-smi would print in a guest that has some of a simulated host's GPUs."""

from __future__ import annotations

import uuid
from typing import Sequence

from nvlink_sched.model.topology import GpuSpec, HostKind
from nvlink_sched.queue.guest import reporter
from nvlink_sched.topology import survey
from nvlink_sched.topology.hardware import gpu_products

_LINKS_OF_A_BRIDGE = 12
_AT_REST = "0, 0, 71.50, 31, 0\n"
"""A GPU's utilisation, memory in use, power, temperature and errors."""
_GPU = """GPU {bus_id}
    Product Name                          : {name}
    MIG Mode
        Current                           : Disabled
    PCI
        Device Id                         : 0x{ids}
        Bus Id                            : {bus_id}
    FB Memory Usage
        Total                             : {memory}
    Fabric
        State                             : Completed
        Status                            : Success
        CliqueId                          : {clique}
        ClusterUUID                       : {cluster}

"""


def outputs(kind: HostKind, host: str, addresses: Sequence[str]) -> dict[str, str]:
    """The text for each list of arguments, in a guest with the devices at these host addresses.

    The text has the host's addresses, as a recording has. The guest puts its own in their place.
    """
    gpus = sorted(
        (gpu for gpu in kind.gpus if gpu.address in addresses and gpu.vendor_id == survey.NVIDIA),
        key=lambda gpu: gpu.address,
    )
    cluster, clique = _fabric(kind.cliques.get(host))
    query = f"Attached GPUs                             : {len(gpus)}\n" + "".join(
        _GPU.format(
            bus_id=f"0000{gpu.address.upper()}",
            name=_name(gpu),
            ids=(gpu.product_id + gpu.vendor_id).upper(),
            memory=f"{gpu.memory_mib} MiB" if gpu.memory_mib else "N/A",
            clique=clique,
            cluster=cluster,
        )
        for gpu in gpus
    )
    names = "".join(f"GPU {number}: {_name(gpu)}\n" for number, gpu in enumerate(gpus))
    found = {"-q": query, "-L": names, "topo -m": _matrix(kind, gpus)}
    return {**found, " ".join(reporter.QUERY): _AT_REST * len(gpus)} if gpus else {}


def _name(gpu: GpuSpec) -> str:
    return f"NVIDIA {gpu.model.upper()}"


def _fabric(clique: str | None) -> tuple[str, str]:
    """The cluster's UUID and the clique's number. They are made up if the operator named it."""
    if clique is None:
        return str(uuid.UUID(int=0)), "0"
    cluster, _, number = clique.rpartition("-")
    if survey.clique_id(cluster, number):
        return cluster, number
    return str(uuid.uuid5(uuid.NAMESPACE_OID, clique)), "1"


def _matrix(kind: HostKind, gpus: Sequence[GpuSpec]) -> str:
    names = [f"GPU{number}" for number in range(len(gpus))]
    rows = [["", *names, "CPU Affinity", "NUMA Affinity"]]
    for name, gpu in zip(names, gpus):
        rows.append([name, *(_link(kind, gpu, peer) for peer in gpus), "N/A", "N/A"])
    return "".join("\t".join(row) + "\n" for row in rows)


def _link(kind: HostKind, gpu: GpuSpec, peer: GpuSpec) -> str:
    if gpu == peer:
        return " X "
    # Where a host has meshes, they are its direct links, and its sets are unions of them.
    if not any({gpu.index, peer.index} <= set(group) for group in kind.meshes or kind.sets):
        return "SYS"
    product = gpu_products.identify(gpu.vendor_id, gpu.product_id)
    return f"NV{product.sxm_links or _LINKS_OF_A_BRIDGE}"
