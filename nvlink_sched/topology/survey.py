"""What vendors' tools and sysfs said about one host, before any of it is joined or trusted."""

from __future__ import annotations

import dataclasses
import re
from typing import Callable, Mapping, NamedTuple, Sequence

from nvlink_sched import exceptions
from nvlink_sched.topology import names

NVIDIA = "10de"
AMD = "1002"
INFINIBAND = "0207"
"""The PCI class of InfiniBand controllers."""
CLUSTER_UUID = "[0-9a-fA-F-]{32,36}"
CLIQUE_NUMBER = "[0-9]{1,10}"

Warn = Callable[[str], None]


class Place(NamedTuple):
    """A file and line, or the name of a tool."""

    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"

    def error(self, problem: str) -> exceptions.InputError:
        return exceptions.InputError(self.source, self.line, problem)


@dataclasses.dataclass
class Sighting:
    """What one tool reported about one GPU. A field is None if the tool did not report it."""

    place: Place
    index: int | None = None
    address: str | None = None
    uuid: str | None = None
    vendor_id: str | None = None
    product_id: str | None = None
    module_id: int | None = None
    name: str | None = None
    architecture: str | None = None
    memory_mib: int | None = None
    numa_node: int | None = None
    clique: str | None = None
    mig: bool | None = None
    switched: bool | None = None
    """True if the NVLinks lead to a switch. Never False: a switched GPU may report direct links."""


class Listing(NamedTuple):
    gpus: list[Sighting]
    complete: bool = True
    """False where the tool counted more GPUs than it listed."""


class Matrix(NamedTuple):
    vendor_id: str
    rows: Mapping[int, Place]
    links: Mapping[tuple[int, int], int]
    """Linked pairs, lower index first, with the number of links (0 where it is not known)."""
    same_switch: tuple[tuple[int, int | str], ...] = ()
    """A GPU, and another GPU's index or a NIC's name that is under the same PCIe switch."""
    hidden: frozenset[int] = frozenset()
    """The GPUs whose links MIG mode hides, so that they contradict no other input."""

    @classmethod
    def of_pairs(
        cls, vendor_id: str, place: Place, count: int, seen: set[tuple[int, int]]
    ) -> Matrix:
        """Build a matrix from (GPU, reported peer) pairs. Both ends must report a link."""
        for one, other in sorted(seen):
            if (other, one) not in seen:
                raise place.error(
                    f"GPU{one} reports a link to GPU{other}, but not the other way round. "
                    "Check that link."
                )
        links = {(one, other): 0 for one, other in seen if one < other}
        return cls(vendor_id, dict.fromkeys(range(count), place), links)

    def linked(self, one: int, other: int) -> bool:
        pair = (min(one, other), max(one, other))
        return pair in self.links or not self.hidden.isdisjoint(pair)


class PartitionGpu(NamedTuple):
    """A GPU as Fabric Manager names it."""

    physical_id: int
    address: str | None = None
    uuid: str | None = None


class Partition(NamedTuple):
    place: Place
    id: int
    members: tuple[PartitionGpu, ...]


class VgpuType(NamedTuple):
    place: Place
    address: str | None
    """The address of the function that lists the type, where the input gives it."""
    number: int
    name: str
    form: str
    is_current: bool = False
    """The function is a vGPU of this type now. The type's name is then not known."""


@dataclasses.dataclass
class PciDevice:
    place: Place
    address: str
    class_id: str
    vendor_id: str
    product_id: str
    """The class, vendor and product ids are each empty where lspci gave only an unknown name."""
    name: str | None = None
    numa_node: int | None = None
    iommu_group: str | None = None
    """Empty where the device is known to be in none."""
    driver: str | None = None
    sriov: bool | None = None
    virtual_functions: int = 0
    is_virtual: bool = False
    switch: str | None = None
    """The address of the PCIe switch above the device. Empty where there is known to be none."""
    interfaces_up: tuple[str, ...] = ()
    """Its network interfaces that the host has set up. Only sysfs shows them."""
    vf_offset: int | None = None
    """The distance, in functions, from the device to its first virtual function."""

    @property
    def is_gpu(self) -> bool:
        """Display controllers, and AMD's "processing accelerators"."""
        classes = {NVIDIA: ("03",), AMD: ("03", "12")}.get(self.vendor_id, ())
        return self.class_id.startswith(classes) and not self.is_virtual

    @property
    def is_nic(self) -> bool:
        return self.class_id.startswith("02") and not self.is_virtual

    @property
    def is_nvswitch(self) -> bool:
        return (self.vendor_id, self.class_id) == (NVIDIA, "0680")

    @property
    def card(self) -> str:
        return self.address.partition(".")[0]


@dataclasses.dataclass
class Survey:
    warn: Warn
    matrices: list[Matrix] = dataclasses.field(default_factory=list)
    listings: list[Listing] = dataclasses.field(default_factory=list)
    partitions: list[Partition] = dataclasses.field(default_factory=list)
    devices: dict[str, PciDevice] = dataclasses.field(default_factory=dict)
    driver: str | None = None
    rdma_devices: dict[str, str] = dataclasses.field(default_factory=dict)
    """PCI address by a name such as ``mlx5_0``."""
    vgpu_types: list[VgpuType] = dataclasses.field(default_factory=list)
    mig_profiles: dict[int, dict[str, int]] = dataclasses.field(default_factory=dict)
    """By GPU index, the most instances of each profile."""
    mig_instances: dict[int, list[tuple[Place, str]]] = dataclasses.field(default_factory=dict)
    """By GPU index, the profile of each instance."""

    @property
    def has_nvswitch(self) -> bool:
        return any(device.is_nvswitch for device in self.devices.values())


def switch(bridges: Sequence[str]) -> str:
    """The topmost PCIe switch among the bridges above a device, which start at the root port.

    A switch is two bridges, its upstream and a downstream port. Devices under nested switches
    reach each other without the CPU too, so they count as under the same one.
    """
    return bridges[1] if len(bridges) >= 3 else ""


def clique_id(cluster_uuid: str, clique: str) -> str | None:
    """Hosts share an NVLink domain when both parts are equal. A zero UUID means none."""
    if not re.fullmatch(CLUSTER_UUID, cluster_uuid) or not cluster_uuid.strip("0-"):
        return None
    return f"{cluster_uuid.lower()}-{clique}" if re.fullmatch(CLIQUE_NUMBER, clique) else None


def not_registered(gpu: str) -> str:
    return (
        f"GPU {gpu} has not joined its NVLink fabric, so its clique is not known. "
        "If it should have one, check Fabric Manager and try again."
    )


def links_down(index: int, down: list[int], total: int) -> str:
    if len(down) == total:
        return f"GPU {index}: all of its NVLinks are down, as on a card without a bridge."
    return f"GPU {index}: NVLink {names.ranges(down)} of its {total} is down. Check the hardware."
