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

    @property
    def absent(self) -> int:
        """How many of its slices have no provider in Placement; for a whole GPU, 0 or 1."""
        return max(0, self.cut_into - len(self.slices)) if self.cut_into else int(self.gpu is None)

    def state(self, host: Host) -> str:
        """A sliced GPU is ``sliced`` while it is in service."""
        if self.gpu is None:
            return MISSING
        states = {host.inventory.device_state(each.id) for each in self.slices or [self.gpu]}
        if not self.slices or states == {MISSING}:
            return states.pop()
        return next((each for each in ("cordoned", "offline") if each in states), SLICED)

    def slices_left(self, host: Host) -> int:
        return sum(host.inventory.device_state(each.id) != MISSING for each in self.slices)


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


def incomplete(host: Host) -> list[Slot]:
    """The GPUs that have vanished, or that have lost some of their slices."""
    if not (host.inventory.missing_gpus or host.slices_per_gpu):
        return []
    return [slot for slot in of(host) if slot.absent or slot.slices_left(host) < slot.cut_into]
