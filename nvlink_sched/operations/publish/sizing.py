"""A flavor's vCPUs, RAM and disk: its GPUs' share of the hosts that can serve it."""

from __future__ import annotations

from fractions import Fraction
from typing import Mapping, Sequence

from nvlink_sched.fleet import slots
from nvlink_sched.fleet.snapshot import Host
from nvlink_sched.operations.publish import guest
from nvlink_sched.operations.publish.catalog import SIZES, Entry

PER_NODE = ("vcpus", "ram_mib")
"""The sizes that Nova splits over a guest's NUMA nodes."""
_UNITS = {"vcpus": "vCPUs", "ram_mib": "MiB of RAM", "disk_gib": "GiB of disk"}


def cpu_policy(hosts: Sequence[Host]) -> dict[str, str]:
    """The extra spec without which a flavor would find no CPUs on these hosts."""
    only_pinned = all("PCPU" in h.inventories and "VCPU" not in h.inventories for h in hosts)
    return {guest.CPU_POLICY: "dedicated"} if only_pinned else {}


def cpu_class(hosts: Sequence[Host], extra_specs: Mapping[str, str]) -> str:
    pinned = extra_specs.get(guest.CPU_POLICY) == "dedicated"
    # Nova falls back to VCPU for pinned servers on hosts without cpu_dedicated_set.
    return "PCPU" if pinned and any("PCPU" in host.inventories for host in hosts) else "VCPU"


def gpu_count(host: Host) -> int:
    """A GPU that has dropped off the bus still counts, or its host's flavors would grow."""
    return len(slots.of(host))


def host_memory_mib(total_mib: int) -> int:
    """The RAM that a host needs for itself when passthrough guests have locked all the rest.

    8 GiB are for its services and QEMU's processes. The page tables of the kernel, of KVM and of
    the IOMMU each take 1/512 of the guests' RAM; 1/64 covers them, and NUMA nodes that differ a
    little. That makes 24 GiB of 1 TiB. A very small host keeps an eighth.
    """
    return min(8192 + total_mib // 64, total_mib // 8)


def root_disks(hosts: Sequence[Host]) -> dict[str, int]:
    """By GPU resource class, the disk for all its flavors: the share of the smallest flavor.

    Nova refuses a resize to a smaller disk, so only flavors with equal disks resize both ways.
    """
    shares: dict[str, list[int]] = {}
    for host in hosts:
        for name, groups in host.inventory.managed_groups.items():
            found = shares.setdefault(name, [])
            if "DISK_GB" in host.inventories and groups.sizes():
                smallest = Fraction(min(groups.sizes()), host.slices_per_gpu.get(name, 1))
                found.append(_share(host, "DISK_GB", smallest))
    return {name: min(found, default=0) for name, found in shares.items()}


def sizes(
    entry: Entry,
    name: str,
    gpus: Fraction | int,
    hosts: Sequence[Host],
    extra_specs: Mapping[str, str],
    disk_gib: int,
) -> dict[str, int]:
    """A flavor's value for each key of ``SIZES``. ``disk_gib`` applies if the entry has no disk."""
    classes = _classes(hosts, extra_specs)
    found = {}
    for size, resource in classes.items():
        own = entry.size(size, gpus)
        fixed = disk_gib if own is None and size == "disk_gib" else own
        found[size] = share(size, gpus, hosts, extra_specs) if fixed is None else fixed
        if own is None and found[size] < 1:
            key = size if size == "disk_gib" else f"{size}_per_gpu"
            raise entry.error(
                f"the hosts of {name} have no {resource} to share out. Give {key} "
                "in a catalog, or its flag."
            )

    if not any(all(_holds(host, classes[size], found[size]) for size in SIZES) for host in hosts):
        asked = ", ".join(f"{found[size]} {_UNITS[size]}" for size in SIZES)
        raise entry.error(f"no host with the GPUs of {name} has {asked}. Ask for less.")
    return found


def share(
    size: str, gpus: Fraction | int, hosts: Sequence[Host], extra_specs: Mapping[str, str]
) -> int:
    """How much of one of ``SIZES`` goes with so many GPUs, on the host that has the least."""
    resource = _classes(hosts, extra_specs)[size]
    shares = [_share(host, resource, gpus) for host in hosts if resource in host.inventories]
    if shares and size == "vcpus" and not all(map(guest.is_arm, hosts)):
        shares.append(guest.MAX_VCPUS)
    amount = _usable(size, min(shares, default=0), extra_specs)
    # A host can have more slices than CPUs. The slices then rely on CPU overcommit.
    return max(amount, 1) if shares and size == "vcpus" and gpus < 1 else amount


def _classes(hosts: Sequence[Host], extra_specs: Mapping[str, str]) -> dict[str, str]:
    return {"vcpus": cpu_class(hosts, extra_specs), "ram_mib": "MEMORY_MB", "disk_gib": "DISK_GB"}


def _share(host: Host, resource: str, gpus: Fraction | int) -> int:
    """The GPUs' share, without overcommit. It is rounded down, so that any mix of flavors fits."""
    inventory = host.inventories[resource]
    kept = host_memory_mib(inventory.total) if resource == "MEMORY_MB" else 0
    whole = min(inventory.capacity, inventory.total - max(inventory.reserved, kept))
    amount = min(whole * gpus // gpu_count(host), inventory.max_unit)
    return amount - amount % inventory.step_size


def _usable(size: str, amount: int, extra_specs: Mapping[str, str]) -> int:
    """Nova refuses a flavor that does not divide into its NUMA nodes and its pages."""
    nodes = extra_specs.get(guest.NUMA_NODES, "")
    step = max(1, int(nodes)) if nodes.isdecimal() and size != "disk_gib" else 1
    if size == "ram_mib" and "hw:mem_page_size" in extra_specs:
        step *= 1024
    if size == "vcpus" and extra_specs.get("hw:emulator_threads_policy") == "isolate":
        amount -= 1
    return amount - amount % step


def _holds(host: Host, resource: str, amount: int) -> bool:
    inventory = host.inventories.get(resource)
    if inventory is None:
        # A provider that the hosts share may have the disk.
        return resource == "DISK_GB"
    return amount <= min(inventory.capacity, inventory.max_unit)
