"""Read what a guest saw from the report that ``report.sh`` printed to its console.

The script frames each line as ``nvlink-verify-1< NUMBER/TOTAL TEXT >CHECKSUM`` and prints the
report three times. A line counts wherever it stands and whatever precedes it, if its checksum is
right. So one good copy of each line is enough, though the log may have lost its beginning and other
writers may have cut into any copy.
"""

from __future__ import annotations

import collections
import dataclasses
import pathlib
import re
from typing import Iterator, NamedTuple, Sequence

from nvlink_sched import exceptions
from nvlink_sched.topology import readers
from nvlink_sched.topology import survey as surveys

_START = "nvlink-verify-1< "
_FRAME = re.compile(r"(([0-9]{1,5})/([0-9]{1,5}) ([ -~]{0,400})) >([0-9]{6})")
_KERNEL_MESSAGE = re.compile(r"\[ *[0-9]+\.[0-9]{6}\](?!.*nvlink-verify-1<).*\n")


_PLACE = surveys.Place("the guest's report")

# Bits of a BAR's register.
_IO_SPACE, _WIDE = 0x1, 0x4
# Flags in a sysfs resource file: IORESOURCE_MEM, and IORESOURCE_UNSET or _DISABLED.
_MEMORY, _NOT_PLACED = 0x200, 0x30000000


class ReportLines(NamedTuple):
    lines: list[str]
    """In order, with gaps unless the report is complete."""
    total: int
    """How many lines the report has; 0 if none has arrived."""

    @property
    def complete(self) -> bool:
        return 0 < self.total == len(self.lines)


def checksum(text: str) -> int:
    total = 0
    for character in text:
        total = (total * 131 + ord(character)) % 1000003
    return total % 1000000


def find_report(console: str) -> ReportLines:
    by_total: dict[int, dict[int, str]] = {}
    # The kernel prints whole messages, so removing a message mends the line that it cut into.
    for text in (console, _KERNEL_MESSAGE.sub("", console)):
        for piece in text.split(_START)[1:]:
            frame = _FRAME.match(piece)
            if frame and checksum(frame[1]) == int(frame[5]):
                by_total.setdefault(int(frame[3]), {})[int(frame[2])] = frame[4]
    total = max(by_total, key=lambda each: len(by_total[each]) / max(each, 1), default=0)
    lines = by_total.get(total, {})
    return ReportLines([lines[number] for number in range(1, total + 1) if number in lines], total)


@dataclasses.dataclass
class Inside:
    devices: list[surveys.PciDevice]
    nodes: int
    mapped: dict[str, list[int]]
    unmapped: dict[str, list[int]]
    """Both are the numbers of memory BARs, by PCI address."""
    tool: str = ""
    """The vendor's tool that the image has, if any."""
    tool_error: str = ""
    """The tool's message, if it failed."""
    listed: list[surveys.Sighting] = dataclasses.field(default_factory=list)
    """The GPUs that nvidia-smi describes."""
    fabric_problems: list[str] = dataclasses.field(default_factory=list)
    matrix: surveys.Matrix | None = None
    matrix_error: str = ""

    @property
    def gpus(self) -> list[surveys.PciDevice]:
        return [device for device in self.devices if device.is_gpu]

    @property
    def nics(self) -> list[surveys.PciDevice]:
        """The NICs, without the virtio NICs of the server's ports."""
        return [each for each in self.devices if each.is_nic and each.vendor_id != "1af4"]


def script() -> bytes:
    """The user data that makes a guest report."""
    return pathlib.Path(__file__).with_name("report.sh").read_bytes()


def read(lines: Sequence[str]) -> Inside:
    """:raises exceptions.Error: if the lines are not what the script prints."""
    parts: dict[str, list[str]] = collections.defaultdict(list)
    for line in lines:
        kind, _, text = line.partition(" ")
        parts[kind].append(text.strip())
    try:
        found = _hardware(parts)
        for text in parts["tool"]:
            found.tool, status = text.split()
            if status != "0":
                found.tool_error = " ".join(parts["error"]).strip() or f"exit status {status}"
    except (ValueError, KeyError):
        raise exceptions.Error("The guest's report has a line that cannot be read.") from None

    # The only thing that the reader of `nvidia-smi -q` warns of is a GPU outside its fabric.
    query = surveys.Survey(found.fabric_problems.append)
    readers.read("\n".join(parts["query"]), "nvidia-smi -q", query)
    found.listed = [gpu for listing in query.listings for gpu in listing.gpus]
    links = surveys.Survey(lambda _: None)
    try:
        readers.read("\n".join(parts["links"]), found.tool, links)
    except exceptions.InputError as error:
        found.matrix_error = error.problem
    found.matrix = next(iter(links.matrices), None)
    return found


def _hardware(parts: dict[str, list[str]]) -> Inside:
    found = Inside(list(map(_device, parts["pci"])), len(parts["node"]), {}, {})
    registers, bars = (
        {address: values for address, *values in map(str.split, parts[kind])}
        for kind in ("registers", "bars")
    )
    for device in found.devices:
        placed = dict(_memory_bars(registers[device.address], bars[device.address]))
        found.mapped[device.address] = [number for number in placed if placed[number]]
        found.unmapped[device.address] = [number for number in placed if not placed[number]]
    return found


def _device(text: str) -> surveys.PciDevice:
    address, class_id, vendor_id, product_id, node, driver, path = text.split()
    return surveys.PciDevice(
        _PLACE,
        address,
        class_id=class_id[2:6],
        vendor_id=vendor_id[2:],
        product_id=product_id[2:],
        numa_node=int(node) if int(node) >= 0 else None,
        driver=None if driver == "-" else driver,
        # The path starts with the root bus, and ends with the device itself.
        switch=surveys.switch(path.split("/")[1:-1]),
    )


def _memory_bars(registers: Sequence[str], bars: Sequence[str]) -> Iterator[tuple[int, bool]]:
    """Each memory BAR's number, and whether the kernel has given it an address."""
    values = [int(text, 16) for text in registers] or [0] * len(bars)
    is_upper_half = False
    for number, (value, bar) in enumerate(zip(values, bars)):
        start, flags = (int(text, 16) for text in bar.split("/"))
        in_register = bool(value) and not value & _IO_SPACE and not is_upper_half
        is_upper_half = in_register and bool(value & _WIDE)
        if in_register or flags & _MEMORY:
            yield number, bool(start) and not flags & _NOT_PLACED
