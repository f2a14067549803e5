"""The files and scripts that prepare a host's devices for guests, outside nova.conf.

Whole GPUs, the other functions of their cards, and rail NICs are bound to VFIO for good. Sliced
GPUs are cut into their slices.
"""

from __future__ import annotations

from typing import Iterable, Sequence

import yaml

from nvlink_sched.model import topology as model
from nvlink_sched.topology.hardware import gpu_products, nic_products

_GPU_DRIVERS = {"10de": ("nouveau", "nvidia", "nvidiafb"), "1002": ("amdgpu",)}
_COMPANION_DRIVERS = ("snd_hda_intel", "xhci_pci", "i2c_nvidia_gpu")
_SLICING_FUNCTIONS = """\
# Makes only what is missing, so it can run while servers do. One GPU's failure stops no other.
devices=${SYSFS:-/sys}/bus/pci/devices
drivers=${SYSFS:-/sys}/bus/pci/drivers
PATH=$PATH:/usr/lib/nvidia
failed=0

# sriov-manage moves a GPU from NVIDIA's driver to pci-pf-stub and back. If it fails on the way, the
# GPU stays on that stub or on no driver, and neither it nor nvidia-smi can find the GPU again.
nvidia_driver() {
    driver=$(readlink "$devices/$1/driver")
    case ${driver##*/} in
    nvidia) return 0 ;;
    "") ;;
    pci-pf-stub) echo "$1" > "$drivers/pci-pf-stub/unbind" || return ;;
    *)
        echo "GPU $1 is held by ${driver##*/}, perhaps for a guest, and is left alone." >&2
        return 1
        ;;
    esac
    if echo "$1" > "$drivers/nvidia/bind"; then
        drop_unfinished_functions "$1"
    fi
}

# Only for a GPU that has just been off NVIDIA's driver or without functions, and so has no vGPU.
drop_unfinished_functions() {
    if has_functions "$1"; then
        sriov-manage -d "$1"
    fi
}

has_functions() {
    [ -e "$devices/$1/sriov_numvfs" ] && [ "$(cat "$devices/$1/sriov_numvfs")" -gt 0 ]
}

mig_mode() {
    [ "$(nvidia-smi -i "$1" --query-gpu=mig.mode.current --format=csv,noheader)" = Enabled ] ||
        nvidia-smi -i "$1" -mig 1
}

# Early in a boot, sriov-manage can lose a race with the driver's own start.
virtual_functions() {
    has_functions "$1" && return
    tries=1
    until sriov-manage -e "$1"; do
        nvidia_driver "$1" && drop_unfinished_functions "$1" || return
        [ "$tries" -lt 5 ] || return
        tries=$((tries + 1))
        sleep 10
    done
}

# GPU PROFILE COUNT
instances() {
    made=$(nvidia-smi mig -i "$1" -lgi | grep -cF " MIG $2 ")
    while [ "$made" -lt "$3" ]; do
        nvidia-smi mig -i "$1" -cgi "$2" -C || return
        made=$((made + 1))
    done
}

# TYPE FUNCTION...
vgpus() {
    wanted=$1
    shift
    for function; do
        current=$devices/$function/nvidia/current_vgpu_type
        [ "$(cat "$current")" = "$wanted" ] || echo "$wanted" > "$current" || return
    done
}

fail() {
    echo "GPU $1 did not get its slices." >&2
    failed=1
}
"""


def modprobe(kind: model.HostKind) -> str:
    """A file for /etc/modprobe.d.

    GPUs are selected by PCI ids, which takes every card of these products. NICs are selected by
    address, because the host's own NIC may be of the same product. A GPU is selected by address too
    if it needs a variant driver, which takes no ids, or if its host has sliced GPUs, which stay on
    NVIDIA's driver.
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
    """The GPUs behind NVSwitches, without PCIe cards that --whole-host or --sizes put into sets."""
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


def slices_script(kind: model.HostKind) -> str:
    """A shell script that cuts GPUs into slices. Neither MIG instances nor vGPUs outlast a reboot.

    The script makes no mediated devices: Nova makes those by itself, when a server needs one.
    """
    blocks = [_SLICING_FUNCTIONS]
    for sliced in kind.sliced:
        address, slicing = sliced.gpu.address, sliced.slicing
        steps = [f"nvidia_driver {address}"]
        if slicing.is_mig:
            steps.append(f"mig_mode {address}")
        # Enabling the functions rebinds the GPU's driver, which would destroy the instances.
        if slicing.vfs:
            steps.append(f"virtual_functions {address}")
        if slicing.is_mig:
            steps.append(f"instances {address} {slicing.mig_profile} {slicing.mig_instances}")
        if not sliced.is_mediated:
            steps.append(f"vgpus {slicing.vgpu_type} {' '.join(slicing.vfs)}")
        blocks.append(" &&\n    ".join(steps) + f" ||\n    fail {address}\n")
    return "\n".join([*blocks, 'exit "$failed"\n'])


def mig_parted(kind: model.HostKind) -> str:
    """A config for NVIDIA's mig-parted, which leaves the GPUs that it does not list alone."""
    order = sorted(gpu.address for gpu in kind.gpus if model.VENDORS.get(gpu.vendor_id) == "nvidia")
    entries = [
        {
            "devices": [order.index(gpu.address)],
            "mig-enabled": True,
            "mig-devices": {slicing.mig_profile: slicing.mig_instances},
        }
        for gpu, slicing in kind.sliced
        if slicing.is_mig
    ]
    document = {
        "version": "v1",
        "mig-configs": {"nvlink-sched": entries or [{"devices": "all", "mig-enabled": False}]},
    }
    return (
        "# mig-parted numbers only the GPUs that NVIDIA's driver holds. Apply this while it holds\n"
        "# them all, with no server running. `--format slices` goes by address instead.\n"
        + yaml.safe_dump(document, sort_keys=False, default_flow_style=None)
    )
