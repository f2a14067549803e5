"""Plan a cordon or its removal."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

from nvlink_sched import exceptions
from nvlink_sched.files.text import quote
from nvlink_sched.fleet import slots
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import traits
from nvlink_sched.reports import hosts, picture

_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


class CordonStep(NamedTuple):
    host: str
    address: str
    action: str
    """``cordon``, ``uncordon``, or ``none`` where that is so already."""
    groups: list[str]
    """The groups that contain the GPU. A mesh stays in service without the GPU; a set does not."""
    server: str | None
    """The server that has the GPU, and keeps it until it is moved or deleted."""
    gpu: int | None = None
    """The GPU's number on its host."""


def address_of(host: Host, given: str) -> str:
    """The GPU meant by its number, or by an address as lspci or nvidia-smi spells it."""
    if match := _ADDRESS.fullmatch(given.strip().lower()):
        return f"{int(match[1] or '0', 16):04x}:{match[2]}"
    known = slots.of(host)
    numbered = [slot for slot in known if slot.number is not None and str(slot.number) == given]
    if len(numbered) == 1 and numbered[0].address:
        return numbered[0].address
    raise exceptions.Error(
        f"{quote(given)} is not a PCI address or a GPU's number. {host.name} has "
        f"{', '.join(slot.name for slot in known if slot.address) or 'no GPU'}."
    )


def plan(
    snapshot: Snapshot,
    host: Host,
    given: Sequence[str],
    cordon: bool,
    absent: bool = False,
    reason: str = "",
) -> list[CordonStep]:
    """One step for each GPU that is ``given`` by number or address.

    :param absent: accept an address that Placement does not have, as that of a vanished GPU.
    :param reason: replaces the reason of an existing cordon, if the two differ.
    """
    if len(reason.encode(errors="replace")) > traits.MAX_TEXT_BYTES or not reason.isprintable():
        raise exceptions.Error(
            f"A reason is one line of at most {traits.MAX_TEXT_BYTES} bytes. Shorten it."
        )
    listed = hosts.gpus(snapshot, host)
    rows = {row.address: row for row in listed if row.address}
    links = sorted(picture.links(host), key=lambda link: len(link.gpus))
    steps = []
    for address in dict.fromkeys(address_of(host, each) for each in given):
        row = rows.get(address)
        if row is None and address not in host.cordoned and not absent:
            remedy = " If it has vanished, add --absent." if cordon else ""
            raise exceptions.Error(
                f"{host.name} has no GPU at {address}. It has {', '.join(rows) or 'none'}.{remedy}"
            )
        position = list(rows).index(address) if row else None
        groups = [f"{kind} of {len(gpus)}" for kind, gpus in links if position in gpus]
        note = host.cordon_notes.get(address)
        is_done = (address in host.cordoned) == cordon and reason in ("", note and note.reason)
        action = "none" if is_done else "cordon" if cordon else "uncordon"
        holders = (each.server or each.consumer for each in listed if each.address == address)
        server, number = ", ".join(filter(None, holders)) or None, row.gpu if row else None
        steps.append(
            CordonStep(host.name, address, action, groups=groups, server=server, gpu=number)
        )
    return steps
