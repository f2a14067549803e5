"""Starts QEMU for libvirt, with an emulated device in the place of each host device.

``python -m nvlink_sched.sandbox.real.emulator SANDBOX HOST QEMU ARGUMENT...``

A stand-in is an ivshmem device with the host device's name and guest address. Its memory begins
with a line of JSON, from which ``guest/stand_in_driver.py`` learns what it stands for.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Iterator, Sequence

from nvlink_sched.model.topology import VENDORS, GpuSpec, NicSpec
from nvlink_sched.sandbox import devices
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.real import nvidia_smi
from nvlink_sched.topology import file as topology_file

_MEMORY_BYTES = 16 << 20
_GPU_DRIVERS = {"nvidia": "nvidia", "amd": "amdgpu"}
_KEPT_PROPERTIES = ("id", "bus", "addr", "multifunction")


def with_stand_ins(layout: SandboxFiles, host: str, arguments: Sequence[str]) -> Iterator[str]:
    host_devices = {
        index: json.loads(value)
        for index, value in enumerate(arguments)
        if arguments[index - 1] == "-device" and value.startswith('{"driver":"vfio-pci"')
    }
    descriptions = _describe(layout, host, [each["host"] for each in host_devices.values()])
    for index, argument in enumerate(arguments):
        if index in host_devices:
            device = host_devices[index]
            yield from _stand_in(device, descriptions[device["host"]])
        else:
            yield argument


def _describe(layout: SandboxFiles, host: str, addresses: Sequence[str]) -> dict[str, Any]:
    for address in addresses:
        # These are QEMU's own words for such a device.
        if layout.missing_gpu(host, address).exists():
            sys.exit(f"vfio {address}: no such host device: No such file or directory")
        if layout.broken_gpu(host, address).exists():
            sys.exit(f"vfio {address}: failed to read device config space: Input/output error")
    kind = topology_file.load(layout.topology).kind_of(host)
    assert kind, "libvirt takes only the devices of the host's kind"
    outputs = nvidia_smi.outputs(kind, host, addresses)
    for recording in layout.recordings(host).glob("*"):
        outputs[recording.name] = recording.read_text(errors="replace")
    return {
        function.address: {
            "driver": _driver(function),
            "sysfs": {
                "vendor": f"0x{function.vendor_id}",
                "device": f"0x{function.product_id}",
                "class": f"0x{function.pci_class:06x}",
            },
            "address": function.address,
            "nvidia-smi": outputs,
        }
        for function in devices.functions(kind)
        if function.address in addresses
    }


def _driver(function: devices.Function) -> str:
    card: GpuSpec | NicSpec = function.card
    is_gpu = isinstance(card, GpuSpec) and function.address == card.address
    return _GPU_DRIVERS.get(VENDORS.get(card.vendor_id, ""), "other") if is_gpu else "other"


def _stand_in(device: dict[str, Any], description: dict[str, Any]) -> list[str]:
    """The value of a ``-device`` option, and an option for that device's memory."""
    memory = os.memfd_create("stand-in", flags=0)  # QEMU inherits it.
    os.write(memory, json.dumps(description).encode() + b"\n")
    os.ftruncate(memory, _MEMORY_BYTES)
    backend = {
        "qom-type": "memory-backend-file",
        "id": f"{device['id']}-memory",
        "mem-path": f"/proc/self/fd/{memory}",
        "size": _MEMORY_BYTES,
        "share": True,
    }
    kept = {name: device[name] for name in _KEPT_PROPERTIES if name in device}
    stand_in = {"driver": "ivshmem-plain", "memdev": backend["id"], **kept}
    return [json.dumps(stand_in), "-object", json.dumps(backend)]


if __name__ == "__main__":
    _, _root, _host, _qemu, *_arguments = sys.argv
    os.execv(_qemu, [_qemu, *with_stand_ins(SandboxFiles(_root), _host, _arguments)])
