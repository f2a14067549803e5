"""Compare what a guest saw with what its flavor and its allocation promised."""

from __future__ import annotations

import collections
import itertools
import re
from typing import Callable, Hashable, Iterable, Iterator, NamedTuple, Sequence, TypeVar

from nvlink_sched import exceptions
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet.snapshot import Device, Flavor, Host
from nvlink_sched.model import specs, traits
from nvlink_sched.operations.publish import guest, rails
from nvlink_sched.operations.verify import inside
from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.hardware import gpu_products

_Device = TypeVar("_Device", Device, surveys.PciDevice)

_DRIVERS = {surveys.NVIDIA: "nvidia", surveys.AMD: "amdgpu"}
_PLUGIN = "Check that the host has [nvlink] compute_plugin = true, and that the image allows q35."


PASSED, FAILED, UNTESTED = "passed", "failed", "untested"


class Expected(NamedTuple):
    flavor: Flavor
    host: Host
    devices: Sequence[Device]
    """The devices that Placement allocated to the server."""

    @property
    def gpus(self) -> list[Device]:
        return [device for device in self.devices if device in self.host.gpus]

    @property
    def nics(self) -> list[Device]:
        return [device for device in rails.nics(self.host) if device in self.devices]

    @property
    def mirrored(self) -> bool:
        return specs.wants_mirrored_layout(self.flavor.extra_specs)


class Result(NamedTuple):
    """One row of ``verify``'s table."""

    result: str
    flavor: str
    host: str = ""
    gpus: tuple[str, ...] = ()
    """Their PCI addresses on the host."""
    passed: tuple[str, ...] = ()
    failed: tuple[str, ...] = ()
    """Both are names of checks."""
    problem: str = ""


def judge(expected: Expected, console: str) -> Result:
    found = _problems_in_console(expected, console)
    failed = tuple(name for name in found if found[name])
    return Result(
        result=FAILED if failed else PASSED,
        flavor=expected.flavor.name,
        host=expected.host.name,
        gpus=tuple(gpu.address for gpu in expected.gpus),
        passed=tuple(name for name in found if not found[name]),
        failed=failed,
        problem=" ".join(problem for name in failed for problem in found[name]),
    )


def _problems_in_console(expected: Expected, console: str) -> dict[str, list[str]]:
    received = inside.find_report(console)
    if received.complete:
        try:
            return _problems(expected, inside.read(received.lines))
        except exceptions.Error as error:
            problem = str(error)
    elif received.total:
        problem = f"Only {len(received.lines)} of the report's {received.total} lines arrived."
    elif console.strip():
        problem = (
            "The guest printed no report. The image needs cloud-init with the ConfigDrive source. "
            "If it is only slow, raise --timeout."
        )
    else:
        problem = (
            "The guest's console is empty. It has not booted, or its image does not use the serial "
            "port. Large BARs can delay a boot by many minutes: try a longer --timeout."
        )
    return {"report": [problem]}


def _problems(expected: Expected, seen: inside.Inside) -> dict[str, list[str]]:
    """What each check that applies found wrong, by the check's name."""
    driver = list(_driver(expected, seen))
    working = not driver
    is_nvidia = any(gpu.vendor_id == surveys.NVIDIA for gpu in seen.gpus)
    checks = {
        "devices": _devices(expected, seen),
        "bars": _bars(seen) if seen.gpus else None,
        "driver": driver,
        "links": _links(expected, seen) if working and len(expected.gpus) > 1 else None,
        "fabric": _fabric(expected, seen) if working and is_nvidia else None,
        "nics": _nics(expected, seen) if expected.nics else None,
        "numa": _numa(expected, seen) if guest.numa_nodes(expected.flavor.extra_specs) else None,
    }
    return {name: list(dict.fromkeys(each)) for name, each in checks.items() if each is not None}


def _devices(expected: Expected, seen: inside.Inside) -> Iterator[str]:
    if len(seen.gpus) != len(expected.gpus):
        yield f"The guest's PCI bus has {len(seen.gpus)} GPUs, not {len(expected.gpus)}."
    described = {gpu.address: gpu for gpu in seen.listed}
    for gpu in seen.gpus:
        sighting = described.get(gpu.address) or surveys.Sighting(gpu.place)
        model = gpu_products.identify(gpu.vendor_id, gpu.product_id, sighting.name).model
        alike = [each for each in expected.gpus if _same_family(each.model, model)]
        promised = listed(sorted({each.model for each in expected.gpus}))
        if not alike:
            yield f"The guest has a GPU of the model {model}, not {promised}."
        elif not any(_has_memory(each, sighting.memory_mib) for each in alike):
            yield f"The guest has a GPU with {sighting.memory_mib} MiB, less than was promised."


def _same_family(promised: str, seen: str) -> bool:
    """Operators name their models, so only the product's family counts: the h100 of h100-sxm.

    If either name has no family in it, the two count as the same.
    """
    ours, theirs = (set(re.findall("[a-z]+[0-9]{2,}", name)) for name in (promised, seen))
    return bool(ours & theirs) or not (ours and theirs)


def _has_memory(gpu: Device, seen_mib: int | None) -> bool:
    """ECC and the driver's version change the total by a few percent."""
    promised = traits.facts(traits.MEMORY_MIB, gpu.traits)
    if seen_mib is None or len(promised) != 1 or not promised[0].isdecimal():
        return True
    return seen_mib >= 0.9 * int(promised[0])


def _bars(seen: inside.Inside) -> Iterator[str]:
    broken = [
        device.address
        for device in (*seen.gpus, *seen.nics)
        if seen.unmapped[device.address] or not seen.mapped[device.address]
    ]
    if broken:
        yield (
            f"The guest could not map the memory of {listed(broken)}. It needs more address bits, "
            "or newer firmware: see 'nvlink-sched doctor'."
        )


def _driver(expected: Expected, seen: inside.Inside) -> Iterator[str]:
    unbound = [gpu.address for gpu in seen.gpus if gpu.driver != _DRIVERS[gpu.vendor_id]]
    if not seen.tool:
        yield "The image has no nvidia-smi, rocm-smi or amd-smi. Use an image with the GPU driver."
    elif seen.tool_error:
        yield f"{seen.tool} failed: {seen.tool_error}"
    elif unbound:
        yield f"The GPU driver has not taken {listed(unbound)}."
    elif seen.tool == "nvidia-smi" and len(seen.listed) != len(expected.gpus):
        yield f"nvidia-smi shows {len(seen.listed)} GPUs, not {len(expected.gpus)}."
    elif any(gpu.mig for gpu in seen.listed):
        yield "A GPU is in MIG mode, which turns its NVLinks off."


def _links(expected: Expected, seen: inside.Inside) -> Iterator[str]:
    matrix = seen.matrix
    if matrix is None:
        yield f"{seen.tool} gave no usable link matrix. {seen.matrix_error}".strip()
        return
    if len(matrix.rows) != len(expected.gpus):
        yield f"The link matrix has {len(matrix.rows)} GPUs, not {len(expected.gpus)}."
        return
    if len({gpu.resource_class for gpu in expected.gpus}) > 1:
        # Each model is a group of its own, so it is enough that each model's GPUs are connected.
        sizes = collections.Counter(gpu.resource_class for gpu in expected.gpus).values()
        if sorted(map(len, _islands(matrix))) != sorted(sizes):
            yield "The GPUs of one model are not all linked."
        return

    ids = {gpu.id for gpu in expected.gpus}
    groups = expected.host.inventory.managed_groups[expected.gpus[0].resource_class].all
    in_mesh = any(group.kind == "mesh" and ids <= group.gpus for group in groups)
    pairs = list(itertools.combinations(sorted(matrix.rows), 2))
    unlinked = [f"{one}-{other}" for one, other in pairs if not matrix.linked(one, other)]
    # A set need not be all-to-all, as a whole DGX-1 is not, but it must be connected.
    if unlinked and (in_mesh or len(_islands(matrix)) > 1):
        yield f"These pairs of the guest's GPUs have no link: {listed(unlinked)}."
    elif not in_mesh and seen.gpus:
        yield from _lost_links(matrix, seen.gpus[0])


def _islands(matrix: surveys.Matrix) -> set[frozenset[int]]:
    """Split the GPUs into sets that are connected by links, directly or not."""
    island = {gpu: frozenset([gpu]) for gpu in matrix.rows}
    for one, other in matrix.links:
        joined = island[one] | island[other]
        island.update(dict.fromkeys(joined, joined))
    return set(island.values())


def _lost_links(matrix: surveys.Matrix, gpu: surveys.PciDevice) -> Iterator[str]:
    """Through a switch, every peer gets all of a GPU's links. On a board, the peers share them."""
    full = gpu_products.identify(gpu.vendor_id, gpu.product_id, None).sxm_links
    counts = {
        index: [matrix.links.get(_pair(index, peer), 0) for peer in matrix.rows if peer != index]
        for index in matrix.rows
    }
    short = [index for index, each in counts.items() if full not in (min(each), sum(each))]
    if full and short:
        yield f"The guest's GPU {names.ranges(short)} cannot use all {full} NVLinks to each peer."


def _pair(one: int, other: int) -> tuple[int, int]:
    return min(one, other), max(one, other)


def _fabric(expected: Expected, seen: inside.Inside) -> Iterator[str]:
    if seen.fabric_problems:
        yield (
            f"{len(seen.fabric_problems)} of the guest's GPUs have not joined their NVLink fabric. "
            "Check Fabric Manager, and that the guest's driver has its version."
        )
        return
    promised = {name for gpu in expected.gpus for name in traits.facts(traits.CLIQUE, gpu.traits)}
    cliques = {gpu.clique for gpu in seen.listed}
    # A clique that the operator has named cannot be compared with the fabric's own id.
    has_fabric_id = all(surveys.clique_id(*name.rpartition("-")[::2]) for name in promised)
    if promised and (None in cliques or len(cliques) > 1):
        yield "The host is in a clique, but the guest's GPUs are not all in one."
    elif promised and has_fabric_id and cliques != promised:
        yield f"The guest's GPUs are in the clique {cliques.pop()}, not in the host's."


def _nics(expected: Expected, seen: inside.Inside) -> Iterator[str]:
    if len(seen.nics) < len(expected.nics):
        yield f"The guest has {len(seen.nics)} RDMA NICs, not {len(expected.nics)}."
    elif expected.mirrored:
        wanted = _together(expected.gpus, expected.nics, _position(traits.RAIL))
        found = _together(seen.gpus, seen.nics, lambda device: device.switch or None)
        if [each for each in wanted if all(each)] != [each for each in found if all(each)]:
            yield f"The NICs are not under their GPUs' PCIe switches. {_PLUGIN}"


def _numa(expected: Expected, seen: inside.Inside) -> Iterator[str]:
    nodes = guest.numa_nodes(expected.flavor.extra_specs)
    wanted = _together(expected.gpus, (), _position(traits.NUMA))
    all_known = sum(gpus for gpus, _ in wanted) == len(expected.gpus)
    is_comparable = expected.mirrored and all_known and nodes >= max(2, len(wanted))
    if seen.nodes != nodes:
        yield f"The guest has {seen.nodes} NUMA nodes, not {nodes}."
    elif is_comparable and wanted != _together(seen.gpus, (), lambda device: device.numa_node):
        yield f"The GPUs are not on the NUMA nodes that they are on in the host. {_PLUGIN}"


def _position(prefix: str) -> Callable[[Device], int | None]:
    return lambda device: traits.numbered(prefix, device.traits)


def _together(
    gpus: Iterable[_Device], nics: Iterable[_Device], place: Callable[[_Device], Hashable]
) -> list[tuple[int, int]]:
    """How many GPUs and NICs each place has. Only counts compare: a guest renumbers its places."""
    gpus_at: collections.Counter[Hashable] = collections.Counter(map(place, gpus))
    nics_at: collections.Counter[Hashable] = collections.Counter(map(place, nics))
    return sorted((gpus_at[key], nics_at[key]) for key in {*gpus_at, *nics_at} - {None})
