"""Runs in a guest at boot, in the place of the GPUs' driver.

QEMU cannot give an emulated device a GPU's PCI ids. So each stand-in's memory says what it stands
for (``emulator.py`` wrote that), and this program covers the device's folder in sysfs with one that
has those ids. The device's address, NUMA node, switch and memory windows stay the kernel's.
"""

from __future__ import annotations

import json
import mmap
import re
import subprocess
from pathlib import Path
from typing import Any

STAND_IN = "pci:v00001AF4d00001110"
ADDRESS = r"[0-9A-F]{4}:[0-9A-F]{2}:[0-9A-F]{2}\.[0-7]"
STATE = Path("/run/stand-ins")


def read_description(device: Path) -> dict[str, Any]:
    (device / "enable").write_text("1")
    with (device / "resource2").open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        description: dict[str, Any] = json.loads(memory.readline())
    return description


def cover(device: Path, description: dict[str, Any]) -> None:
    folder, driver = STATE / device.name, STATE / description["driver"]
    folder.mkdir(parents=True)
    driver.mkdir(exist_ok=True)
    (folder / "driver").symlink_to(driver)
    for name in ("config", "numa_node", "resource", "uevent"):
        (folder / name).write_bytes((device / name).read_bytes())
    for name, value in description["sysfs"].items():
        (folder / name).write_text(f"{value}\n")
    subprocess.run(["mount", "--bind", folder, device], check=True)


def main() -> None:
    in_guest, outputs = {}, {}
    for device in Path("/sys/bus/pci/devices").iterdir():
        if (device / "modalias").read_text().startswith(STAND_IN):
            description = read_description(device)
            cover(device, description)
            in_guest[description["address"].upper()] = device.name.upper()
            outputs = description["nvidia-smi"]
    for arguments, text in outputs.items():
        text = re.sub(ADDRESS, lambda found: in_guest.get(found[0], found[0]), text)
        (STATE / f"nvidia-smi {arguments}".strip()).write_text(text)


if __name__ == "__main__":
    main()
