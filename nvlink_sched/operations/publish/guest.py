"""Nova's extra specs that make a GPU guest work inside, and what they ask of a host."""

from __future__ import annotations

import re
from typing import Mapping

from nvlink_sched.fleet.snapshot import Host
from nvlink_sched.model import specs

ADDRESS_MODE = "hw:maxphysaddr_mode"
ADDRESS_BITS = "hw:maxphysaddr_bits"
ADDRESS_SPECS = (ADDRESS_MODE, ADDRESS_BITS)
CPU_POLICY = "hw:cpu_policy"
NUMA_NODES = "hw:numa_nodes"
PCI_NUMA_POLICY = "hw:pci_numa_affinity_policy"
SOCKETS = "hw:cpu_sockets"

DEFAULTS = (ADDRESS_MODE, NUMA_NODES, PCI_NUMA_POLICY, SOCKETS, specs.LAYOUT)
"""The extra specs that an operator can take off a published flavor, by giving them no value."""

ARM = "HW_ARCH_AARCH64"
NOT_ON_ARM = f"trait:{ARM}"

MAX_VCPUS = 255
"""On x86, more vCPUs need a virtual IOMMU with extended interrupts, which Nova does not add."""

_ADDRESS_TRAITS = {
    "passthrough": "COMPUTE_ADDRESS_SPACE_PASSTHROUGH",
    "emulate": "COMPUTE_ADDRESS_SPACE_EMULATED",
}
_CPU_SHAPE = (SOCKETS, "hw:cpu_cores", "hw:cpu_max_sockets", "hw:cpu_max_cores")


def is_arm(host: Host) -> bool:
    return ARM in host.traits


def takes_address_mode(host: Host, mode: str = "passthrough") -> bool:
    """Whether a guest with this ``hw:maxphysaddr_mode`` can start on the host.

    Nova reports the traits from libvirt 8.7 on, on Arm too, where libvirt then refuses the guest.
    An Arm guest needs no mode: QEMU sizes its address space to the machine.
    """
    return not is_arm(host) and _ADDRESS_TRAITS.get(mode) in host.traits


def address_specs_are_valid(extra_specs: Mapping[str, str]) -> bool:
    """libvirt takes a number of bits with ``emulate``, and only with that."""
    mode, bits = (extra_specs.get(key, "") for key in ADDRESS_SPECS)
    if mode == "emulate":
        return re.fullmatch("[3-6][0-9]", bits) is not None
    return mode in ("passthrough", "") and ADDRESS_BITS not in extra_specs


def has_cpu_shape(extra_specs: Mapping[str, str]) -> bool:
    """Whether the specs give a CPU topology. Without one, Nova gives each vCPU its own socket."""
    return any(key in extra_specs for key in _CPU_SHAPE)


def numa_nodes(extra_specs: Mapping[str, str]) -> int:
    """How many NUMA nodes Nova confines the guest to; 0 where it floats over the host."""
    if re.fullmatch("[0-9]{1,4}", extra_specs.get(NUMA_NODES, "")):
        return int(extra_specs[NUMA_NODES])
    pinned = extra_specs.get(CPU_POLICY) in ("dedicated", "mixed")
    pcpus = extra_specs.get("resources:PCPU", "0") != "0"
    return int(pinned or pcpus or any(map(extra_specs.get, ("hw:mem_page_size", "hw:pmem"))))
