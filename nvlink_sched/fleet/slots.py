"""A host's GPUs by number, with those that have vanished from Placement."""

from __future__ import annotations

from typing import NamedTuple

from nvlink_sched.fleet.snapshot import Device, Host
from nvlink_sched.model import roster, slices

MISSING = "missing"
SLICED = "sliced"


class Slot(NamedTuple):
    """One GPU of a host, whether it is present or missing."""

    number: int | None
    """Its index in the topology file. None where that cannot be known."""
    address: str | None
    resource_class: str
    model: str
    gpu: Device | None = None
    """None for a missing GPU. For a sliced GPU, the first slice."""
    slices: tuple[Device, ...] = ()
    cut_into: int = 0
    """How many slices it should have."""

    @property
    def name(self) -> str:
        if self.number is None:
            return f"the GPU at {self.address}" if self.address else f"one {self.model} GPU"
        return f"GPU {self.number} at {self.address}"

    def state(self, host: Host) -> str:
        if self.slices:
            return SLICED
        return host.inventory.device_state(self.gpu.id) if self.gpu else MISSING


def of(host: Host) -> list[Slot]:
    """In PCI order.

    Without a roster, GPUs are numbered in that order. If a broken set then shows that one is
    missing, no number is given, as any after the gap would be wrong.
    """
    inventory = host.inventory
    numbers = {
        name: roster.numbers({gpu.traits for gpu in groups.gpus})
        for name, groups in inventory.managed_groups.items()
    }
    at_address: dict[tuple[str, str], list[Device]] = {}
    for gpu in host.gpus:
        at_address.setdefault((gpu.resource_class, gpu.address), []).append(gpu)

    found = [Slot(**each._asdict()) for each in inventory.missing_gpus]
    for (name, address), (first, *others) in at_address.items():
        cut_into = slices.on_its_gpu(first.traits)
        found.append(
            Slot(
                number=numbers[name].get(address),
                address=address,
                resource_class=name,
                model=first.model,
                gpu=first,
                slices=(first, *others) if cut_into else (),
                cut_into=cut_into,
            )
        )
    found.sort(key=lambda slot: (slot.address is None, (slot.address or "").zfill(16)))
    if all(slot.gpu and slot.number is None for slot in found):
        return [slot._replace(number=number) for number, slot in enumerate(found)]
    return found


def missing(host: Host) -> list[Slot]:
    return [slot for slot in of(host) if slot.gpu is None] if host.inventory.missing_gpus else []
