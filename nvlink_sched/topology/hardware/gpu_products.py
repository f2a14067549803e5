"""What is known of a GPU from its PCI ids alone."""

from __future__ import annotations

import re
from typing import NamedTuple

from nvlink_sched.model import topology as model
from nvlink_sched.topology import names

HGX_HOPPER = ((1, 3), (2, 4), (5, 7), (6, 8), (1, 2, 3, 4), (5, 6, 7, 8), (1, 2, 3, 4, 5, 6, 7, 8))
"""Fabric Manager's partitions on an HGX board of Hopper GPUs, by module id."""

VFIO_PCI = "vfio-pci"
VFIO_GRACE = "nvgrace_gpu_vfio_pci"
# The id table of Linux's drivers/vfio/pci/nvgrace-gpu: three GH200s, GB200 and GB300.
_GRACE = ("10de:2342", "10de:2345", "10de:2348", "10de:2941", "10de:31c2")
GRACE_WARNING = (
    "Warning: the guest of a Grace GPU needs an accelerated SMMU, iommufd and eight more NUMA "
    "nodes for each GPU, and Nova gives it none of these. Servers are placed correctly, but "
    "NVIDIA's driver is not expected to work in them."
)


class Product(NamedTuple):
    model: str
    architecture: str | None = None
    sriov: bool | None = None
    """Whether the GPU is usually set up with SR-IOV. None where that is not known."""
    sxm_links: int = 0
    """How many NVLinks a GPU has, if it is sold on boards with NVSwitches."""
    partitions: tuple[tuple[int, ...], ...] = ()
    on_trays: bool = False
    """The GPU uses a rack's switches, which join any of a host's GPUs and make hosts a clique."""

    @property
    def is_known(self) -> bool:
        return self.architecture is not None


_KNOWN = {
    "10de:15f9": Product("p100", "pascal", False),
    "10de:1db1": Product("v100-16gb", "volta", False),
    "10de:1db4": Product("v100-pcie-16gb", "volta", False),
    "10de:1db5": Product("v100-32gb", "volta", False),
    "10de:1db6": Product("v100-pcie-32gb", "volta", False),
    "10de:1db8": Product("v100-sxm3", "volta", False, 6),
    "10de:1eb8": Product("t4", "turing", True),
    "10de:20b0": Product("a100-40gb", "ampere", True, 12),
    "10de:20b2": Product("a100-80gb", "ampere", True, 12),
    "10de:20b5": Product("a100-pcie-80gb", "ampere", True),
    "10de:20b7": Product("a30", "ampere", True),
    "10de:20bd": Product("a800-40gb", "ampere", True, 8),
    "10de:20f1": Product("a100-pcie-40gb", "ampere", True),
    "10de:20f3": Product("a800-80gb", "ampere", True, 8),
    "10de:20f5": Product("a800-pcie-80gb", "ampere", True),
    "10de:2230": Product("rtx-a6000", "ampere", False),
    "10de:2235": Product("a40", "ampere", True),
    "10de:2236": Product("a10", "ampere", True),
    "10de:2321": Product("h100-nvl", "hopper", True),
    "10de:2322": Product("h800-pcie", "hopper", True),
    "10de:2324": Product("h800", "hopper", True, 8, HGX_HOPPER),
    "10de:2329": Product("h20", "hopper", True, 18, HGX_HOPPER),
    "10de:232c": Product("h20-3e", "hopper", True, 18, HGX_HOPPER),
    "10de:2330": Product("h100", "hopper", True, 18, HGX_HOPPER),
    "10de:2331": Product("h100-pcie", "hopper", True),
    "10de:2335": Product("h200", "hopper", True, 18, HGX_HOPPER),
    "10de:2337": Product("h100-64gb", "hopper", True, 18, HGX_HOPPER),
    "10de:2338": Product("h100-96gb", "hopper", True, 18, HGX_HOPPER),
    "10de:2339": Product("h100-94gb", "hopper", True, 18, HGX_HOPPER),
    "10de:233a": Product("h800-nvl", "hopper", True),
    "10de:233b": Product("h200-nvl", "hopper", True),
    "10de:2342": Product("gh200", "hopper"),
    "10de:2348": Product("gh200-144gb", "hopper"),
    "10de:2684": Product("rtx-4090", "ada", False),
    "10de:26b5": Product("l40", "ada", True),
    "10de:26b9": Product("l40s", "ada", True),
    "10de:27b8": Product("l4", "ada", True),
    "10de:2901": Product("b200", "blackwell", None, 18),
    "10de:2909": Product("b200-168gb", "blackwell", None, 18),
    "10de:2941": Product("gb200", "blackwell", True, on_trays=True),
    "10de:2bb5": Product("rtx-pro-6000-server", "blackwell", True),
    "10de:3041": Product("rubin", "rubin", on_trays=True),
    "10de:3182": Product("b300", "blackwell", None, 18),
    "10de:31c2": Product("gb300", "blackwell", True, on_trays=True),
    "10de:31c3": Product("gb300", "blackwell", True, on_trays=True),
    "1002:738c": Product("mi100", "cdna"),
    "1002:7408": Product("mi250x", "cdna2"),
    "1002:740c": Product("mi250", "cdna2"),
    "1002:740f": Product("mi210", "cdna2"),
    "1002:74a0": Product("mi300a", "cdna3"),
    "1002:74a1": Product("mi300x", "cdna3"),
    "1002:74a2": Product("mi308x", "cdna3"),
    "1002:74a5": Product("mi325x", "cdna3"),
    "1002:75a0": Product("mi350x", "cdna4"),
    "1002:75a3": Product("mi355x", "cdna4"),
}
_MODELS = {product.model for product in _KNOWN.values()}
_UNRELEASED = "graphics-device"
"""The name that the driver reports for every unannounced product."""
# `topology show` also takes inputs that name a GPU but lack its ids.
_IDS_BY_NAME = {
    "h100-80gb-hbm3": "10de:2330",
    "h200": "10de:2335",
    "h800": "10de:2324",
    "h20": "10de:2329",
    "b200": "10de:2901",
    "gb200": "10de:2941",
    "gb300": "10de:31c2",
}


def identify(vendor_id: str | None, product_id: str | None, name: str | None = None) -> Product:
    """Look a product up by its ids, or else by its name. Without either, the model is empty."""
    plain = names.slug(re.sub(r"(?i)\b(NVIDIA|Tesla|GeForce|AMD|Instinct)\b", "", name or ""))
    ids = f"{vendor_id}:{product_id}" if product_id else _IDS_BY_NAME.get(plain, "")
    if ids in _KNOWN:
        return _KNOWN[ids]
    if product_id and plain in ("", _UNRELEASED):
        plain = f"{model.VENDORS.get(vendor_id or '', 'gpu')}-{product_id}"
    elif product_id and plain in _MODELS:
        plain = f"{plain}-{product_id}"  # A variant, which must not share the known one's alias.
    return Product(plain)


def has_grace(kind: model.HostKind) -> bool:
    """Whether any GPU of a kind shares its memory with a Grace CPU."""
    return any(f"{gpu.vendor_id}:{gpu.product_id}" in _GRACE for gpu in kind.gpus)


def vfio_driver(vendor_id: str, product_id: str) -> str:
    """The host's driver through which a GPU goes to a guest."""
    return VFIO_GRACE if f"{vendor_id}:{product_id}" in _GRACE else VFIO_PCI
