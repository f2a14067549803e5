"""The lines by which a guest reports on its serial console: ``nvlink-1< JSON >CHECKSUM``."""

import contextlib
import json
import os
import re
import zlib
from typing import Iterator

ROOT = os.environ.get("NVLINK_GUEST_ROOT", "")
"""Tests point this at a made-up machine."""

_START = "nvlink-1< "
_FRAME = re.compile(r"([ -~]{1,8000}) >([0-9a-f]{8})\r*$", re.MULTILINE)


def frame(**report: object) -> str:
    # With "<" escaped, nothing that a command prints can begin a frame.
    text = json.dumps(report, separators=(",", ":")).replace("<", r"\u003c")
    return f"{_START}{text} >{zlib.crc32(text.encode()):08x}\n"


def find(console: str) -> Iterator[str]:
    """The JSON of each frame that is whole. The kernel and systemd write to the console too."""
    for piece in console.split(_START)[1:]:
        found = _FRAME.match(piece)
        if found and zlib.crc32(found.group(1).encode()) == int(found.group(2), 16):
            yield found.group(1)


def send(**report: object) -> int:
    """Write a report, and return its length. The port is opened anew, since getty hangs it up."""
    line = frame(**report).encode()
    for port in ("ttyAMA0", "ttyS0", "console"):
        with contextlib.suppress(OSError):
            descriptor = os.open(f"{ROOT}/dev/{port}", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
            with open(descriptor, "wb") as console:
                console.write(line)
            break
    return len(line)
