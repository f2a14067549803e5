"""What a guest needs to work inside: address bits, q35, a CPU shape, NUMA nodes, a live host."""

from __future__ import annotations

import collections
from typing import Iterator, NamedTuple, Sequence

from nvlink_sched.doctor import flavors
from nvlink_sched.doctor.evidence import Evidence, Finding
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet.snapshot import Flavor, Host, Snapshot
from nvlink_sched.model import facts, specs, traits
from nvlink_sched.operations.publish import catalog, guest, numa, sizing
from nvlink_sched.operations.publish.draft import FlavorDraft

DEFAULT_ADDRESS_BITS = 40
"""What upstream QEMU gives a guest."""
USUAL_BAR_MIB = 128 << 10
"""The BAR size of an H100, assumed for a GPU whose memory is not known."""
MAX_SOCKETS = 8
"""No common server has more sockets, and a guest's software does not expect more."""


class _ServedFlavor(NamedTuple):
    flavor: Flavor
    resource_class: str
    gpus: int
    hosts: Sequence[Host]
    """The hosts that have a group of the flavor's size."""

    @property
    def on_x86(self) -> list[Host]:
        return [host for host in self.hosts if not guest.is_arm(host)]

    def finding(self, check: str, problem: str, remedy: str) -> Finding:
        return Finding(check, f"flavor {self.flavor.name}", problem, remedy)

    def set(self, spec: str) -> str:
        return flavors.command("set", self.flavor, spec)


def check(evidence: Evidence) -> Iterator[Finding]:
    snapshot = evidence.snapshot
    if snapshot is None:
        return
    offered = list(_gpu_flavors(evidence, snapshot))
    for each in offered:
        yield from _address_bits(each, evidence)
        yield from _machine_type(each, evidence)
        yield from _cpu_shape(each)
        yield from _host_memory(each)
    yield from _numa_nodes(offered, snapshot)
    yield from _hosts(offered, evidence)


def _gpu_flavors(evidence: Evidence, snapshot: Snapshot) -> Iterator[_ServedFlavor]:
    for flavor, gpus in flavors.gpu_counts(evidence):
        for name, count in gpus.items():
            groups_by_host = (
                (host, host.inventory.managed_groups.get(name)) for host in snapshot.gpu_hosts
            )
            hosts = [host for host, groups in groups_by_host if groups and count in groups.sizes()]
            if hosts:
                yield _ServedFlavor(flavor, name, count, hosts)


def _all_set(hosts: Sequence[Host], evidence: Evidence, option: str, word: str) -> bool:
    """Whether any of these hosts' files were given, and all have ``word`` in a [libvirt] option."""
    given = filter(None, (evidence.compute_of.get(host.id) for host in hosts))
    settings = [service.conf.last("libvirt", option) for service in given]
    return bool(settings) and all(each and word in each.value for each in settings)


def _bits_needed(each: _ServedFlavor) -> int:
    """A GPU's memory window (BAR) is its memory, rounded up to a power of two.

    The windows go above the RAM, and aligning them can waste as much again. OVMF also keeps them
    within an eighth of the address space.
    """
    gpus = {
        gpu.traits
        for host in each.hosts
        for gpu in host.inventory.managed_groups[each.resource_class].gpus
    }
    memory_mib = max(facts.of_traits("", [own]).memory_mib or USUAL_BAR_MIB for own in gpus)
    bars_mib = each.gpus << (memory_mib - 1).bit_length()
    return (max(each.flavor.ram_mib + 2 * bars_mib, 8 * bars_mib) << 20).bit_length()


def _address_bits(each: _ServedFlavor, evidence: Evidence) -> Iterator[Finding]:
    extra = each.flavor.extra_specs
    mode = extra.get(guest.ADDRESS_MODE)
    passthrough = each.set(f"{guest.ADDRESS_MODE}=passthrough")
    if not guest.address_specs_are_valid(extra):
        problem = (
            f"No guest can start: {guest.ADDRESS_MODE} must be passthrough, or emulate with "
            f"{guest.ADDRESS_BITS}."
        )
        remedy = f"Unset {guest.ADDRESS_BITS}, and run: {passthrough}"
        yield each.finding("flavor-address-bits", problem, remedy)
        return
    if mode == "passthrough" or not each.on_x86:
        return
    if not mode and _all_set(each.on_x86, evidence, "cpu_mode", "host-passthrough"):
        return
    bits = int(extra[guest.ADDRESS_BITS]) if mode else DEFAULT_ADDRESS_BITS
    needed = _bits_needed(each)
    if bits < needed:
        problem = (
            f"Its guests get {bits} address bits, and their RAM and GPUs can need {needed}. Such a "
            "guest may not start, or may start without some of its GPUs."
        )
        remedy = each.set(f"{guest.ADDRESS_BITS}={needed}") if mode else passthrough
        yield each.finding("flavor-address-bits", problem, remedy)


def _machine_type(each: _ServedFlavor, evidence: Evidence) -> Iterator[Finding]:
    if specs.wants_mirrored_layout(each.flavor.extra_specs) or not each.on_x86:
        return
    if not _all_set(each.on_x86, evidence, "hw_machine_type", "q35"):
        problem = (
            "Unless the image asks for q35, its guests get the pc machine, which has no PCIe. They "
            "cannot see which GPUs and NICs are near each other."
        )
        yield each.finding("flavor-machine-type", problem, each.set(f"{specs.LAYOUT}=mirror"))


def _cpu_shape(each: _ServedFlavor) -> Iterator[Finding]:
    flavor = each.flavor
    if flavor.vcpus > MAX_SOCKETS and not guest.has_cpu_shape(flavor.extra_specs):
        sockets = max(1, guest.numa_nodes(flavor.extra_specs))
        problem = f"Its guests can see their {flavor.vcpus} vCPUs as {flavor.vcpus} sockets."
        yield each.finding("flavor-cpu-shape", problem, each.set(f"{guest.SOCKETS}={sockets}"))


def _host_memory(each: _ServedFlavor) -> Iterator[Finding]:
    """A host must keep 1/64 of its RAM, which is 16 GiB of 1 TiB."""
    ram_mib = each.flavor.ram_mib
    left_by_host = {}
    for host in each.hosts:
        if memory := host.inventories.get("MEMORY_MB"):
            servers = min(sizing.gpu_count(host) // each.gpus, memory.capacity // max(ram_mib, 1))
            left = memory.total - servers * ram_mib
            if left < memory.total // 64:
                left_by_host[host.name] = left
    if left_by_host:
        share = sizing.share("ram_mib", each.gpus, each.hosts, each.flavor.extra_specs)
        problem = (
            f"Passthrough locks a guest's RAM, and its servers can leave {listed(left_by_host, 3)} "
            f"only {max(0, min(left_by_host.values()))} MiB."
        )
        remedy = (
            f"Replace it with a flavor of at most {share} MiB, as `nvlink-sched flavor publish` "
            "makes. Nova cannot change a flavor's RAM."
        )
        yield each.finding("flavor-host-memory", problem, remedy)


def _numa_nodes(offered: Sequence[_ServedFlavor], snapshot: Snapshot) -> Iterator[Finding]:
    """Report only flavors to which ``flavor publish`` gives nodes. Others would lose capacity."""
    offers = {
        FlavorDraft(
            entry=catalog.Entry(),
            model=traits.model_name(each.resource_class),
            resource_class=each.resource_class,
            gpus=each.gpus,
            hosts=each.hosts,
        ): each
        for each in offered
    }
    for offer, layout in numa.layouts(list(offers), {}, snapshot.servers).items():
        each = offers[offer]
        if layout.nodes > 1 and not guest.numa_nodes(each.flavor.extra_specs):
            problem = f"It spans {layout.nodes} NUMA nodes of its hosts, and its guests see one."
            remedy = (
                f"Publish it again, or replace it with a flavor that has {guest.NUMA_NODES}="
                f"{layout.nodes} and sizes that fit the nodes."
            )
            yield each.finding("flavor-numa-nodes", problem, remedy)


def _hosts(offered: Sequence[_ServedFlavor], evidence: Evidence) -> Iterator[Finding]:
    """The hosts that cannot give the flavors what they ask for, or need."""
    too_old, flat = set(), collections.defaultdict(list)
    for each in offered:
        mode = each.flavor.extra_specs.get(guest.ADDRESS_MODE)
        needs_bits = mode or _bits_needed(each) > DEFAULT_ADDRESS_BITS
        for host in each.on_x86:
            has_host_cpu = _all_set([host], evidence, "cpu_mode", "host-passthrough")
            if needs_bits and not guest.takes_address_mode(host) and (mode or not has_host_cpu):
                too_old.add(host.name)
            mirrors = specs.wants_mirrored_layout(each.flavor.extra_specs)
            if mirrors and not host.inventory.managed_groups[each.resource_class].pins_moves:
                flat[host.name].append(each.flavor.name)

    for name in sorted(too_old):
        problem = "Its libvirt is older than 8.7, and cannot give a guest more address bits."
        remedy = (
            "Upgrade libvirt, and restart nova-compute. Or set [libvirt] cpu_mode = "
            f"host-passthrough, and take {guest.ADDRESS_MODE} off the flavors."
        )
        yield Finding("host-address-bits", name, problem, remedy)
    for name, names in sorted(flat.items()):
        problem = (
            f"It runs plain nova-compute, so guests of {listed(names, 3)} get neither q35 nor the "
            "mirrored layout there."
        )
        remedy = "In [nvlink]: compute_plugin = true. Then restart nova-compute."
        yield Finding("host-compute-plugin", name, problem, remedy)
