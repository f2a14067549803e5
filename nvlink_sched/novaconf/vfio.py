"""Hand a host's GPUs, the other functions of their cards, and its rail NICs to VFIO for good."""

from __future__ import annotations

from typing import Iterable, Sequence

from nvlink_sched.model import topology as model
from nvlink_sched.topology.hardware import gpu_products, nic_products

_GPU_DRIVERS = {"10de": ("nouveau", "nvidia", "nvidiafb"), "1002": ("amdgpu",)}
_COMPANION_DRIVERS = ("snd_hda_intel", "xhci_pci", "i2c_nvidia_gpu")


def modprobe(kind: model.HostKind) -> str:
    """For /etc/modprobe.d.

    GPUs go by ids, which takes every card of these products. NICs go by address, because the
    host's own NIC may be of the same product. So do GPUs with a variant driver, which takes no ids,
    and those beside sliced GPUs, which stay on NVIDIA's driver.
    """
    ids = set()
    addresses: dict[str, list[str]] = {}
    softdeps: dict[str, set[str]] = {}
    for gpu in kind.unsliced.gpus:
        driver = gpu_products.vfio_driver(gpu.vendor_id, gpu.product_id)
        if driver == gpu_products.VFIO_PCI and not kind.sliced:
            ids.add(f"{gpu.vendor_id}:{gpu.product_id}")
        else:
            addresses.setdefault(driver, []).append(gpu.address)
        ids.update(f"{each.vendor_id}:{each.product_id}" for each in gpu.companions)
        for other in _GPU_DRIVERS.get(gpu.vendor_id, ()):
            softdeps.setdefault(other, set()).add(driver)
    if any(gpu.companions for gpu in kind.gpus):
        softdeps.update({other: {gpu_products.VFIO_PCI} for other in _COMPANION_DRIVERS})
    for nic in kind.nics:
        addresses.setdefault(gpu_products.VFIO_PCI, []).append(nic.address)
        if nic.vendor_id in nic_products.DRIVERS:
            softdeps[nic_products.DRIVERS[nic.vendor_id]] = {gpu_products.VFIO_PCI}

    lines = [f"options vfio-pci ids={','.join(sorted(ids))}"] if ids else []
    lines += (_install(driver, members) for driver, members in addresses.items())
    lines += (f"softdep {other} pre: {' '.join(sorted(ours))}" for other, ours in softdeps.items())
    return "".join(f"{line}\n" for line in lines)


def _install(driver: str, addresses: Iterable[str]) -> str:
    """Reserve devices for a driver just before it loads."""
    return (
        f"install {driver} for device in {' '.join(addresses)}; "
        f"do echo {driver} > /sys/bus/pci/devices/$device/driver_override; done; "
        f"/sbin/modprobe --ignore-install {driver} $CMDLINE_OPTS"
    )


def driverctl(kind: model.HostKind) -> str:
    """Shell commands that go by address, and last across reboots."""
    return _overrides(kind.unsliced.gpus, kind.nics)


def bind(kind: model.HostKind) -> str:
    """As ``driverctl``, except that GPUs behind NVSwitches stay on NVIDIA's driver.

    libvirt runs the ``prepare`` hook before it binds a guest's devices to vfio-pci, and gives them
    back to their driver before the ``release`` hook. So a partition is activated and deactivated
    while NVIDIA's driver holds its GPUs, which is the order of NVIDIA's DRA driver for Kubernetes.
    """
    switched = behind_nvswitches(kind)
    comment = "# The GPUs behind NVSwitches stay on NVIDIA's driver until libvirt starts a guest.\n"
    others = [gpu for gpu in kind.unsliced.gpus if gpu not in switched]
    return (comment if switched else "") + _overrides(others, kind.nics)


def behind_nvswitches(kind: model.HostKind) -> list[model.GpuSpec]:
    """Leaves out PCIe cards, which --whole-host and --sizes put into sets too."""
    return [
        gpu
        for gpu in kind.switched_gpus
        if gpu.module_id is not None
        or gpu_products.identify(gpu.vendor_id, gpu.product_id).sxm_links
    ]


def _overrides(gpus: Sequence[model.GpuSpec], nics: Sequence[model.NicSpec]) -> str:
    drivers = {gpu.address: gpu_products.vfio_driver(gpu.vendor_id, gpu.product_id) for gpu in gpus}
    for gpu in gpus:
        drivers.update((companion.address, gpu_products.VFIO_PCI) for companion in gpu.companions)
    drivers.update((nic.address, gpu_products.VFIO_PCI) for nic in nics)
    return "set -e\n" + "".join(
        f"driverctl set-override {address} {driver}\n" for address, driver in drivers.items()
    )
