"""The spelling of everything that ends up in rendered configuration."""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple

import os_resource_classes

from nvlink_sched import exceptions
from nvlink_sched.files import text
from nvlink_sched.model import slices


class Rule(NamedTuple):
    pattern: str
    description: str

    def check(self, what: str, value: str) -> str:
        if not re.fullmatch(self.pattern, value):
            raise exceptions.Error(f"{what} {text.quote(value)} must be {self.description}.")
        return value


# No rule admits a quote, a line break or the `$` that oslo.config would substitute. A slug can also
# be turned into a trait and back without loss.
SLUG = Rule("[a-z0-9][a-z0-9-]{0,79}", "up to 80 lower-case letters, digits and hyphens")
NAME = Rule("[A-Za-z0-9][A-Za-z0-9._-]{0,199}", "up to 200 letters, digits, '.', '_' and '-'")
# A flavor asks the host itself for these classes, so no device can have them.
_HOST_CLASSES = {"VCPU", "PCPU", "MEMORY_MB", "DISK_GB"}
CLASS = Rule(
    "|".join(
        ["CUSTOM_[A-Z0-9_]{1,200}", *sorted({*os_resource_classes.STANDARDS} - _HOST_CLASSES)]
    ),
    "a standard class of devices such as PGPU, or CUSTOM_ followed by capitals, digits and '_'",
)
PROFILE = Rule(
    f"(?ai){slices.PROFILE}",
    "a MIG profile such as 1g.10gb, the end of a time-sliced vGPU type's name such as 12q, or "
    "both, such as 1g.24gb+gfx/12q",
)

ADDRESS = r"(?:[0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[01][0-9a-fA-F]\.[0-7]"


def address(written: str) -> str | None:
    """A PCI address as sysfs and Nova spell it, or None if it is not one."""
    if not re.fullmatch(ADDRESS, written):
        return None
    *domain, bus, rest = written.lower().split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{rest}"


def nova_accepts(address: str) -> bool:
    return len(address.partition(":")[0]) == 4


def slug(written: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", written.lower()))[:80]


def ranges(indices: Iterable[int]) -> str:
    """``0-3, 6`` for a message."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][-1] == index - 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
