"""Readers of what vendors' tools print.

Each reader looks for its own format anywhere in a text, so one file may hold several outputs.
"""

from __future__ import annotations

from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.readers import amd_smi, capture, fmpm, matrix, nvidia_smi, pci, slices

FORMATS = (
    "`nvidia-smi topo -m`, `nvidia-smi --query-gpu=... --format=csv`, `nvidia-smi -q [-x]`, "
    "`fmpm -l`, `lspci -Dnn`, `ls -l /sys/class/infiniband`, "
    "`nvidia-smi mig -lgip|-lgi`, `mdevctl types`, creatable_vgpu_types, "
    "`rocm-smi --showtopo` or `amd-smi topology|list|static`"
)

_READERS = (
    matrix.read,
    nvidia_smi.read_csv,
    nvidia_smi.read_text,
    nvidia_smi.read_xml,
    fmpm.read,
    pci.read_lspci,
    pci.read_rdma,
    amd_smi.read_rocm_smi,
    amd_smi.read_amd_smi,
    slices.read_mig,
    slices.read_types,
)


def read(text: str, source: str, survey: surveys.Survey) -> bool:
    """Add what ``text`` says to the survey, and tell whether any format was recognised."""
    cleaned = capture.Capture.of(text, source)
    found = [reader(cleaned, survey) for reader in _READERS]
    return any(found)
