"""What cuts a host's GPUs into their slices. Neither MIG instances nor vGPUs outlast a reboot."""

from __future__ import annotations

import yaml

from nvlink_sched.model import topology as model

MIG_CONFIG = "nvlink-sched"

_FUNCTIONS = """\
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


def script(kind: model.HostKind) -> str:
    """For ``sh``. Nova makes a mediated device by itself, when a server needs one."""
    blocks = [_FUNCTIONS]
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
        "mig-configs": {MIG_CONFIG: entries or [{"devices": "all", "mig-enabled": False}]},
    }
    return (
        "# mig-parted numbers only the GPUs that NVIDIA's driver holds. Apply this while it holds\n"
        "# them all, with no server running. `--format slices` goes by address instead.\n"
        + yaml.safe_dump(document, sort_keys=False, default_flow_style=None)
    )
