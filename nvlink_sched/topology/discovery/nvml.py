"""NVIDIA GPUs and their links, from NVML."""

from __future__ import annotations

import ctypes
import itertools
import uuid
from typing import Any, Callable

import pynvml

from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys

_PLACE = surveys.Place("NVML")
_ARCHITECTURE = "NVML_DEVICE_ARCH_"
# This GPU or driver lacks the feature. Any other failure stops discovery.
_ABSENT = (
    "NVML_ERROR_NOT_SUPPORTED",
    "NVML_ERROR_FUNCTION_NOT_FOUND",
    "NVML_ERROR_INVALID_ARGUMENT",
    "NVML_ERROR_ARGUMENT_VERSION_MISMATCH",
)


class NotStarted(Exception):
    """NVML did not start."""


def read(survey: surveys.Survey) -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NotStarted(str(error)) from error
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
        survey.driver = _text(pynvml.nvmlSystemGetDriverVersion())
        gpus = [_gpu(index, handle, survey.warn) for index, handle in enumerate(handles)]
        seen = {
            (i, j)
            for (i, one), (j, other) in itertools.permutations(enumerate(handles), 2)
            if _optional(
                pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
            )
            == pynvml.NVML_P2P_STATUS_OK
        }
    except pynvml.NVMLError as error:
        raise _PLACE.error(f"{error}. Check the GPUs with nvidia-smi, and try again.") from error
    finally:
        pynvml.nvmlShutdown()
    survey.listings.append(surveys.Listing(gpus))
    survey.matrices.append(surveys.Matrix.of_pairs(surveys.NVIDIA, _PLACE, len(gpus), seen))


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (getattr(pynvml, name, None) for name in _ABSENT):
            return None
        raise


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _gpu(index: int, handle: Any, warn: surveys.Warn) -> surveys.Sighting:
    states = {
        link: _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link)
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
    }
    if down := [link for link, state in states.items() if state == pynvml.NVML_FEATURE_DISABLED]:
        warn(surveys.links_down(index, down, sum(state is not None for state in states.values())))

    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    gpu = surveys.Sighting(
        _PLACE,
        index,
        names.address(_text(pci.busId)),
        uuid=_text(pynvml.nvmlDeviceGetUUID(handle)).lower(),
        vendor_id=f"{pci.pciDeviceId & 0xFFFF:04x}",
        product_id=f"{pci.pciDeviceId >> 16:04x}",
        module_id=_optional(pynvml.nvmlDeviceGetModuleId, handle),
        name=_text(pynvml.nvmlDeviceGetName(handle)),
        architecture=_architecture(_optional(pynvml.nvmlDeviceGetArchitecture, handle)),
        memory_mib=memory.total >> 20 if memory else None,
        mig=mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE if mig else None,
    )

    up = (link for link, state in states.items() if state == pynvml.NVML_FEATURE_ENABLED)
    peers = (_optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) for link in up)
    gpu.switched = pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH in peers or None

    fabric = _fabric(handle)
    if fabric is not None and fabric.state != pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        if (fabric.state, fabric.status) == (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, 0):
            # Read raw bytes: older bindings declare the UUID as a string, which ends at a zero.
            start = type(fabric).clusterUuid.offset
            cluster = uuid.UUID(bytes=bytes(fabric)[start : start + 16])
            gpu.clique = surveys.clique_id(str(cluster), str(fabric.cliqueId))
        else:
            warn(surveys.not_registered(str(gpu.address)))
    return gpu


def _architecture(value: int | None) -> str | None:
    for name, constant in vars(pynvml).items():
        if name.startswith(_ARCHITECTURE) and constant == value and not name.endswith("UNKNOWN"):
            return names.slug(name[len(_ARCHITECTURE) :])
    return None


def _fabric(handle: Any) -> Any:
    """The newest structure that both the bindings and the driver know."""
    for structure, call in (
        ("c_nvmlGpuFabricInfo_v3_t", "nvmlDeviceGetGpuFabricInfoV"),
        ("c_nvmlGpuFabricInfo_v2_t", "nvmlDeviceGetGpuFabricInfoV"),
        ("c_nvmlGpuFabricInfo_t", "nvmlDeviceGetGpuFabricInfo"),
    ):
        if hasattr(pynvml, structure):
            info = getattr(pynvml, structure)()
            if _optional(getattr(pynvml, call), handle, ctypes.byref(info)) is not None:
                return info
    return None
