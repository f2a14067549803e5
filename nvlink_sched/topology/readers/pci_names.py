"""The ids behind the names that ``lspci`` prints without ``-nn``, for the devices that matter."""

from __future__ import annotations

import re

from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.hardware import nic_products

_CLASSES = {
    "Ethernet controller": "0200",
    "Infiniband controller": "0207",
    "Network controller": "0280",
    "VGA compatible controller": "0300",
    "3D controller": "0302",
    "Display controller": "0380",
    "Host bridge": "0600",
    "PCI bridge": "0604",
    "Bridge": "0680",
    "Processing accelerators": "1200",
}
_VENDORS = {
    "NVIDIA Corporation": surveys.NVIDIA,
    "Advanced Micro Devices, Inc. [AMD/ATI]": surveys.AMD,
    "Mellanox Technologies": nic_products.MELLANOX,
    "Broadcom Inc. and subsidiaries": "14e4",
    "Intel Corporation": "8086",
}
_GPUS = {
    "A100 SXM4 40GB": "20b0",
    "A100 SXM4 80GB": "20b2",
    "H100 SXM5 80GB": "2330",
    "H200 SXM 141GB": "2335",
    "A800-SXM4-80GB": "20f3",
    "H800": "2324",
    "H20": "2329",
    "H20 HBM3e": "232c",
    "H100 SXM5 94GB": "2339",
    "B200": "2901",
    "HGX B200 168GB": "2909",
    "HGX GB200": "2941",
    "B300 SXM6 AC": "3182",
}
_PRODUCTS = {**{f"[{name}": value for name, value in _GPUS.items()}, **nic_products.IDS_BY_NAME}


def ids(class_name: str, description: str) -> tuple[str, str, str]:
    """The class, vendor and product. Each is empty where its name is not known."""
    vendor = next((value for name, value in _VENDORS.items() if description.startswith(name)), "")
    # lspci gives the id itself for a product that its own list lacks.
    if unnamed := re.search(r"\bDevice ([0-9a-f]{4})$", description):
        product = unnamed[1]
    else:
        known = (
            value for name, value in _PRODUCTS.items() if description.rstrip("]").endswith(name)
        )
        product = next(known, "")
    return _CLASSES.get(class_name, ""), vendor, product if vendor else ""
