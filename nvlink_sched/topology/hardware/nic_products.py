"""What is known of an RDMA NIC from its PCI ids alone."""

from __future__ import annotations

MELLANOX = "15b3"

DRIVERS = {MELLANOX: "mlx5_core", "14e4": "bnxt_en", "1dd8": "ionic", "8086": "ice"}
"""By vendor, the host's driver that would take a NIC before vfio-pci can."""

# Mellanox's physical functions: our model name, and how lspci's name for the product ends.
_KNOWN = {
    "1013": ("cx4", "ConnectX-4"),
    "1015": ("cx4-lx", "ConnectX-4 Lx"),
    "1017": ("cx5", "ConnectX-5"),
    "1019": ("cx5-ex", "ConnectX-5 Ex"),
    "101b": ("cx6", "ConnectX-6"),
    "101d": ("cx6-dx", "ConnectX-6 Dx"),
    "101f": ("cx6-lx", "ConnectX-6 Lx"),
    "1021": ("cx7", "ConnectX-7"),
    "1023": ("cx8", "ConnectX-8"),
    "a2d6": ("bf2", "BlueField-2 integrated ConnectX-6 Dx network controller"),
    "a2dc": ("bf3", "BlueField-3 integrated ConnectX-7 network controller"),
}
IDS_BY_NAME = {name: product_id for product_id, (_, name) in _KNOWN.items()}


def is_known(vendor_id: str, product_id: str) -> bool:
    return vendor_id == MELLANOX and product_id in _KNOWN


def model(vendor_id: str, product_id: str) -> str:
    known = is_known(vendor_id, product_id)
    return _KNOWN[product_id][0] if known else f"nic-{vendor_id}-{product_id}"
