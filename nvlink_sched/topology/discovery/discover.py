"""Survey this host: sysfs, the vendor's library or tool, and Fabric Manager."""

from __future__ import annotations

import collections
import re
import shutil
import subprocess

from nvlink_sched import exceptions
from nvlink_sched.files import text
from nvlink_sched.model import topology as model
from nvlink_sched.topology import readers
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.assembly import join
from nvlink_sched.topology.discovery import nvml, sysfs

TIMEOUT = 120


def survey(root: str, partitions: str | None, warn: surveys.Warn) -> surveys.Survey:
    """``partitions`` is a saved ``fmpm -l``, for a Fabric Manager that runs elsewhere."""
    found = surveys.Survey(warn, devices=sysfs.devices(root), rdma_devices=sysfs.rdma_devices(root))
    vendors = collections.Counter(d.vendor_id for d in found.devices.values() if d.is_gpu)
    if not vendors:
        raise exceptions.Error(
            "This host has no NVIDIA or AMD GPU. Run this on a GPU host, or give its saved "
            "output to `nvlink-sched topology import`."
        )
    # Many servers also have a small display adapter.
    vendor = max(vendors, key=lambda each: (vendors[each], each == surveys.NVIDIA))
    for other in vendors.keys() - {vendor}:
        warn(f"Its {vendors[other]} {model.VENDORS[other]} GPUs are left out: one vendor is read.")

    gpus = [d for d in found.devices.values() if d.is_gpu and d.vendor_id == vendor]
    driver = "nvidia" if vendor == surveys.NVIDIA else "amdgpu"
    if all(gpu.driver != driver for gpu in gpus):
        raise exceptions.Error(
            f"{join.describe_hidden(gpus)} Bind them to {driver} and try again. To test a file "
            "that you already have, use `nvlink-sched topology check`."
        )
    if vendor == surveys.NVIDIA:
        _nvidia(found)
        _fabric_manager(found, partitions)
        _slices(found, root)
    elif not sysfs.read_kfd(root, found):
        _read(found, "amd-smi", "topology")
    return found


def _nvidia(found: surveys.Survey) -> None:
    try:
        nvml.read(found)
        return
    except nvml.NotStarted as error:
        found.warn(f"NVML did not start ({error}), so nvidia-smi is used.")
    _read(found, "nvidia-smi", "--query-gpu=index,pci.bus_id", "--format=csv")
    _read(found, "nvidia-smi", "-q", "-x")
    _read(found, "nvidia-smi", "topo", "-m")
    try:
        status = _run("nvidia-smi", "nvlink", "-s")
    except exceptions.Error as error:
        found.warn(f"The state of the links is not known. {error}")
        return
    _, *parts = re.split(r"(?m)^GPU ([0-9]+):", status)
    for index, body in zip(parts[::2], parts[1::2]):
        links = re.findall(r"Link ([0-9]+): *(.*)", body)
        down = [int(link) for link, state in links if "inactive" in state.lower()]
        if down or "inactive" in body.lower():
            found.warn(surveys.links_down(int(index), down, len(links)))


def _slices(found: surveys.Survey, root: str) -> None:
    """Without the vGPU driver, which lists the types, no MIG instance can reach a guest."""
    found.vgpu_types += sysfs.vgpu_types(root)
    if found.vgpu_types and any(gpu.mig for each in found.listings for gpu in each.gpus):
        try:
            _read(found, "nvidia-smi", "mig", "-lgip")
            _read(found, "nvidia-smi", "mig", "-lgi")
        except exceptions.Error as error:
            found.warn(f"The MIG instances are not known. {error}")


def _fabric_manager(found: surveys.Survey, partitions: str | None) -> None:
    if partitions:
        readers.read(text.read(partitions), partitions, found)
        if not found.partitions:
            raise exceptions.InputError(partitions, None, "not the output of `fmpm -l`.")
    elif shutil.which("fmpm"):
        try:
            _read(found, "fmpm", "-l")
        except exceptions.Error as error:
            found.warn(f"Fabric Manager's partitions are not used. {error}")
    if found.partitions:
        # In shared mode a link is up only while its partition is active.
        found.matrices.clear()


def _read(found: surveys.Survey, *command: str) -> None:
    source = f"`{' '.join(command)}`"
    if not readers.read(_run(*command), source, found):
        raise exceptions.Error(f"{source} printed nothing that could be read.")


def _run(*command: str) -> str:
    shown = f"`{' '.join(command)}`"
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT,
        )
    except OSError as error:
        raise exceptions.Error(
            f"Cannot run {shown}: {error.strerror}. Install it, or put it on the PATH."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise exceptions.Error(f"{shown} did not answer in {TIMEOUT} seconds.") from error
    if done.returncode:
        said = text.quote(" ".join((done.stdout + done.stderr).split()), 200)
        raise exceptions.Error(f"{shown} failed with status {done.returncode}: {said}.")
    return done.stdout
