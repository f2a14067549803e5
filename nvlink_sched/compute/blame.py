"""Tell from libvirt's error whether one device kept a guest from starting. Pure.

libvirt and QEMU name the device that they were working on when they failed. That is not always the
cause: QEMU maps all of a guest's RAM as it opens the first device, so a host that is out of memory
is reported under that GPU's address. Such causes blame no device.
"""

from __future__ import annotations

import re
from typing import Collection, NamedTuple

from nvlink_sched.compute import companions

_OTHER_CAUSES = re.compile(
    "|".join(
        [
            # The host, or the flavor's size.
            "cannot allocate memory|out of memory|no space left|disk quota|too many open files",
            "memory listener|dma_map|map_dma|locked memory|memlock|phys-bits",
            "failed to set iommu|/dev/vfio/vfio|/dev/iommu|permission denied|not permitted",
            # An IOMMU in the guest, which a tenant's image can ask for.
            "multiple address spaces|caching-mode|viommu",
            # Fabric Manager.
            "hook script",
        ]
    ),
    re.IGNORECASE,
)


class Blamed(NamedTuple):
    address: str
    said: str
    """The line of the error that names the device."""


def device(error: str, addresses: Collection[str], guest_xml: str) -> Blamed | None:
    """The device that the error blames, if any. A companion's error counts as its GPU's.

    :param addresses: the host addresses of the guest's GPUs and NICs.
    """
    if _OTHER_CAUSES.search(error):
        return None
    # libvirt's XML splits each address into parts. A whole address in the XML is free text, such as
    # a server's name, which the error may quote. Such an address is not blamed.
    by_card = {
        companions.card(address): address
        for address in sorted(addresses, reverse=True)
        if companions.card(address) not in guest_xml.lower()
    }
    # QEMU starts each message with the option that it was handling, and warns of harmless things.
    option = r"-device (\{.*?\}|\S+): "
    for whole_line in error.splitlines():
        line = re.sub(f".*{option}", "", whole_line)
        if "warning:" in line:
            continue
        for match in re.finditer(r"([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})\.[0-7]", line):
            if match[1] in by_card:
                said = re.sub("^(internal error|Requested operation is not valid): ", "", line)
                return Blamed(match[0] if match[0] in addresses else by_card[match[1]], said)
    return None
