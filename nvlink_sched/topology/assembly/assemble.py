"""Turn the survey of one host into a kind of host."""

from __future__ import annotations

import collections
import dataclasses
from typing import Iterable, Mapping, Sequence

from nvlink_sched import exceptions
from nvlink_sched.model import topology as model
from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.assembly import groups, iommu, join, rails, slicing
from nvlink_sched.topology.hardware import gpu_products


@dataclasses.dataclass(frozen=True)
class Choices:
    """What the operator decides."""

    whole_host: bool = False
    skip_hidden: bool = False
    model: str | None = None
    device_type: str | None = None
    groups_only: bool = False
    """Leave a field empty if no input gives it. Such a kind can be shown, but not written."""
    nics: tuple[str, ...] | None = None
    """The models, addresses or RDMA names of the NICs for guests. None leaves the choice to us."""


def kind(survey: surveys.Survey, host: str | None, choices: Choices) -> model.HostKind:
    gpus = join.gpus(survey)
    matrix = join.matrix(survey, gpus)
    hidden = join.hidden(survey, gpus)
    if hidden and not choices.skip_hidden:
        raise exceptions.Error(
            f"{join.describe_hidden(hidden)} Their links cannot be read. Bind them to that "
            "driver and try again, or leave them out with --skip-hidden."
        )
    if hidden:
        survey.warn(f"{join.describe_hidden(hidden)} They are left out.")
    for index, ((place, _), *_) in survey.mig_instances.items():
        if index not in gpus:
            raise place.error(f"no other input has a GPU {index}. {join.ONE_HOST}")
    matrix = matrix and matrix._replace(hidden=frozenset(survey.mig_instances))
    if in_mig := [at for at, gpu in gpus.items() if gpu.mig and at not in survey.mig_instances]:
        survey.warn(
            f"MIG mode is on for GPU {names.ranges(in_mig)}, which hides its NVLinks. "
            "Turn it off with `nvidia-smi -mig 0` and try again, or to sell its slices add the "
            "output of `nvidia-smi mig -lgi`."
        )
    _drop_meaningless_module_ids(gpus.values())
    if not choices.groups_only:
        _require_identity(gpus)

    products = {
        index: gpu_products.identify(gpu.vendor_id, gpu.product_id, gpu.name)
        for index, gpu in gpus.items()
    }
    if not all(product.model for product in products.values()):
        products = dict.fromkeys(products, gpu_products.Product(""))
    surveyed = groups.SurveyedHost(
        survey=survey, gpus=gpus, products=products, matrix=matrix, has_hidden_gpus=bool(hidden)
    )
    found = groups.derive(surveyed, choices.whole_host)
    if choices.model and len({product.model for product in products.values()}) > 1:
        raise exceptions.Error("--model names one model, and this host has several. Leave it out.")

    specs = tuple(_spec(surveyed, index, choices, found.notes) for index in gpus)
    if not choices.groups_only:
        specs = tuple(slicing.as_found(spec, survey) for spec in specs)
    if survey.mig_instances and not survey.partitions and not found.sets:
        found.notes.append(
            f"MIG mode hides the NVLinks of GPU {names.ranges(survey.mig_instances)}. If one is "
            "to be whole again, discover the host anew."
        )
    for spec in specs:
        for problem in iommu.problems(spec.address, survey.devices, bool(spec.slicing)):
            survey.warn(f"GPU {spec.index} ({spec.address}): {problem}")
    host_rails = rails.find(survey, gpus)
    rail_of = {index: number for number, rail in enumerate(host_rails) for index in rail.gpus}
    specs = tuple(dataclasses.replace(spec, rail=rail_of.get(spec.index)) for spec in specs)
    counts = collections.Counter(spec.model or "gpu" for spec in specs)
    rail_nics = _nics(host_rails, specs, survey, choices, found.notes)
    return model.HostKind(
        name="-".join(f"{name}-x{count}" for name, count in sorted(counts.items()))[:190],
        gpus=specs,
        sets=model.in_order(found.sets),
        meshes=model.in_order(found.meshes),
        hosts=(host,) if host else (),
        cliques={} if choices.groups_only else _cliques(gpus.values(), host, survey.warn),
        driver=survey.driver,
        notes=tuple(dict.fromkeys(found.notes)),
        nics=rail_nics,
    )


def _nics(
    host_rails: Sequence[rails.Rail],
    gpus: Sequence[model.GpuSpec],
    survey: surveys.Survey,
    choices: Choices,
    notes: list[str],
) -> tuple[model.NicSpec, ...]:
    # A switch is on one NUMA node, which the matrix gives only for the GPUs.
    nodes = {gpu.rail: gpu.numa_node for gpu in gpus}
    chosen = [
        dataclasses.replace(nic, numa_node=nodes[nic.rail])
        for nic in rails.choose_nics(host_rails, len(gpus), survey, choices.nics, notes)
    ]
    for nic in chosen:
        for problem in iommu.problems(nic.address, survey.devices):
            survey.warn(f"NIC {nic.address}: {problem}")
    if choices.groups_only:
        for number, rail in enumerate(host_rails):
            chosen += (
                model.NicSpec(name, rails.UNKNOWN_MODEL, vendor_id="", product_id="", rail=number)
                for name in rail.unplaced
            )
    return tuple(chosen)


def _drop_meaningless_module_ids(gpus: Iterable[surveys.Sighting]) -> None:
    """PCIe cards all call themselves module 1."""
    counts = collections.Counter(gpu.module_id for gpu in gpus)
    for gpu in gpus:
        if counts[gpu.module_id] > 1 or (gpu.module_id or 0) > model.MAX_ID:
            gpu.module_id = None


def _require_identity(gpus: Mapping[int, surveys.Sighting]) -> None:
    amd = any(gpu.vendor_id == surveys.AMD for gpu in gpus.values())
    missing = []
    if lacking := [index for index, gpu in gpus.items() if not gpu.address]:
        command = join.SHOWBUS if amd else join.QUERY
        missing.append(f"the PCI address of GPU {names.ranges(lacking)}: `{command}`")
    # nvidia-smi's query has the ids too.
    lacking = [index for index, gpu in gpus.items() if not gpu.product_id]
    if lacking and (amd or not missing):
        missing.append(f"the PCI ids of GPU {names.ranges(lacking)}: `lspci -Dnn`")
    if missing:
        raise exceptions.Error(f"Add the output that gives {'; and '.join(missing)}.")
    for index, gpu in gpus.items():
        if not names.nova_accepts(gpu.address or ""):
            raise gpu.place.error(
                f"Nova takes no PCI domain above ffff, so it cannot use GPU {index} "
                f"({gpu.address})."
            )


def _spec(
    host: groups.SurveyedHost, index: int, choices: Choices, notes: list[str]
) -> model.GpuSpec:
    gpu, product = host.gpus[index], host.products[index]
    device = host.survey.devices.get(gpu.address or "")
    sriov = device.sriov if device else None
    if sriov is None and not choices.device_type and not choices.groups_only:
        sriov = product.sriov
        if sriov is None:
            raise exceptions.Error(
                f"No input says whether {product.model} has SR-IOV, which its alias must match. "
                "Add the output of `sudo lspci -Dnnvv`, or give --device-type."
            )
        notes.append(
            f"The device_type is the usual one for {product.model}. "
            "`nvlink-sched topology check` on the host confirms it."
        )
    return model.GpuSpec(
        index=index,
        address=gpu.address or "",
        model=choices.model or product.model,
        vendor_id=gpu.vendor_id or "",
        product_id=gpu.product_id or "",
        device_type=choices.device_type or ("type-PF" if sriov else "type-PCI"),
        numa_node=gpu.numa_node if (gpu.numa_node or 0) <= model.MAX_ID else None,
        module_id=gpu.module_id,
        memory_mib=gpu.memory_mib,
        architecture=gpu.architecture or product.architecture,
        companions=iommu.companions(gpu.address or "", host.survey.devices),
    )


def _cliques(
    gpus: Iterable[surveys.Sighting], host: str | None, warn: surveys.Warn
) -> dict[str, str]:
    cliques = {gpu.clique for gpu in gpus}
    if len(cliques) > 1:
        warn("The GPUs do not agree on one clique, so the host gets none. Check the fabric.")
        return {}
    clique = cliques.pop()
    if clique and not host:
        raise exceptions.Error(f"This host is in clique {clique}. Name it with --host.")
    return {host: clique} if host and clique else {}
