"""Compare a kind of host with this host's PCI devices."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched.model import topology as model
from nvlink_sched.topology.assembly import iommu
from nvlink_sched.topology.hardware import gpu_products
from nvlink_sched.topology.survey import PciDevice, VgpuType

_AGAIN = "Check the hardware, or discover this host again."


class Row(NamedTuple):
    gpu: int | None
    """None for a NIC, and for a GPU that the file lacks."""
    address: str
    driver: str | None
    status: str
    """``ok``, ``error``, or ``unlisted`` for a GPU of another product that the file lacks."""
    problem: str


def compare(
    kind: model.HostKind, devices: Mapping[str, PciDevice], types: Sequence[VgpuType]
) -> list[Row]:
    def rows_of(index: int | None, address: str, problems: Iterable[str]) -> list[Row]:
        driver = devices[address].driver if address in devices else None
        found = [Row(index, address, driver, status="error", problem=each) for each in problems]
        return found or [Row(index, address, driver, status="ok", problem="")]

    rows = []
    for gpu in kind.gpus:
        problems = list(_problems(gpu, kind, devices))
        if gpu.slicing and not problems:
            problems += _slice_problems(model.SlicedGpu(gpu, gpu.slicing), devices, types)
        rows += rows_of(gpu.index, gpu.address, problems)
    for nic in kind.nics:
        rows += rows_of(None, nic.address, _problems(nic, kind, devices))
    listed = {gpu.address for gpu in kind.gpus}
    ids = {(gpu.vendor_id, gpu.product_id) for gpu in kind.gpus}
    for address, device in devices.items():
        if device.is_gpu and address not in listed:
            status = "error" if (device.vendor_id, device.product_id) in ids else "unlisted"
            problem = f"the file lacks this GPU [{device.vendor_id}:{device.product_id}]."
            rows.append(Row(None, address, device.driver, status=status, problem=problem))
    return rows


def _problems(
    spec: model.GpuSpec | model.NicSpec, kind: model.HostKind, devices: Mapping[str, PciDevice]
) -> Iterator[str]:
    device = devices.get(spec.address)
    if device is None:
        yield f"no device is at this address. {_AGAIN}"
        return
    actual, expected = (f"{each.vendor_id}:{each.product_id}" for each in (device, spec))
    if actual != expected:
        yield f"the device is {actual}, and the file says {expected}. {_AGAIN}"
        return
    device_type = "type-VF" if device.is_virtual else "type-PF" if device.sriov else "type-PCI"
    if device_type != spec.device_type:
        yield f"Nova sees {device_type}, which the alias would miss. Correct the device_type."
    if None not in (spec.numa_node, device.numa_node) and spec.numa_node != device.numa_node:
        yield f"it is on NUMA node {device.numa_node}, and the file says {spec.numa_node}. {_AGAIN}"
    if spec.rail is not None:
        yield from _rail_problems(spec.rail, device, kind, devices)
    is_sliced = isinstance(spec, model.GpuSpec) and spec.slicing is not None
    yield from iommu.problems(spec.address, devices, is_sliced)
    if isinstance(spec, model.GpuSpec):
        yield from _driver_problems(device, devices)
    elif device.interfaces_up:
        yield (
            f"the host has its interface {device.interfaces_up[0]} up, and would lose it to a "
            "guest. Take the NIC out of the file, or set the interface down for good."
        )


def _slice_problems(
    sliced: model.SlicedGpu, devices: Mapping[str, PciDevice], types: Sequence[VgpuType]
) -> Iterator[str]:
    slicing, make = sliced.slicing, "Run the script of `config render --format slices`."
    ready = {
        each.address
        for each in types
        if (each.number, each.form) == (slicing.vgpu_type, slicing.form)
        and (each.is_current or sliced.is_mediated)
    }
    if devices[sliced.gpu.address].driver != "nvidia":
        yield "it is sliced, so NVIDIA's vGPU driver must hold it. Bind it to that."
    elif absent := [vf for vf in slicing.vfs if not (vf in devices and devices[vf].is_virtual)]:
        yield f"it has no virtual function at {absent[0]}. Correct first_vf. Or: {make}"
    elif unready := [address for address in sliced.functions if address not in ready]:
        yield (
            f"{unready[0]} has no vGPU type {slicing.vgpu_type} of form {slicing.form}. Correct "
            f"vgpu_type and form. Or: {make}"
        )


def _rail_problems(
    rail: int, device: PciDevice, kind: model.HostKind, devices: Mapping[str, PciDevice]
) -> Iterator[str]:
    present = [gpu for gpu in kind.gpus if gpu.rail == rail and gpu.address in devices]
    if not device.switch:
        yield f"it is under no PCIe switch, and the file puts it on rail {rail}. {_AGAIN}"
    elif present and devices[present[0].address].switch != device.switch:
        yield (
            f"it is not under the PCIe switch of GPU {present[0].index}, and the file puts both "
            f"on rail {rail}. {_AGAIN}"
        )


def _driver_problems(gpu: PciDevice, devices: Mapping[str, PciDevice]) -> Iterator[str]:
    if gpu.driver != gpu_products.VFIO_PCI:
        return
    needed = gpu_products.vfio_driver(gpu.vendor_id, gpu.product_id)
    if needed != gpu.driver:
        yield f"vfio-pci cannot give a guest this GPU's memory. Bind it to {needed}."
    for companion in iommu.companions(gpu.address, devices):
        other = devices[companion.address]
        if (
            other.driver not in (None, gpu_products.VFIO_PCI)
            and other.iommu_group == gpu.iommu_group
        ):
            yield f"{other.driver} holds {other.address} in its IOMMU group. Bind that to vfio-pci."
