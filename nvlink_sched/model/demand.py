"""What one server asks of a host."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import AbstractSet, Iterable, Mapping, NamedTuple


class AliasRequest(NamedTuple):
    """One mention of a PCI alias. The flavor spec ``h100:1,h100:1`` makes two."""

    amount: int
    required: frozenset[str] = frozenset()
    """The traits that each of its devices must have."""


class DeviceNeed(NamedTuple):
    """All of a server's PCI devices of one resource class."""

    resource_class: str
    is_gpu: bool
    """If so, the devices must be one NVLink group."""
    alias: str
    requests: tuple[AliasRequest, ...]

    @property
    def amount(self) -> int:
        return sum(request.amount for request in self.requests)

    def accepts(self, traits: AbstractSet[str]) -> tuple[bool, ...]:
        """For each request, whether a device with these traits can serve it."""
        return tuple(request.required <= traits for request in self.requests)


@dataclasses.dataclass(frozen=True, eq=False)
class Demand:
    """Build one with ``Demand.of``, which keeps the totals and ``devices`` in step."""

    gpus: Mapping[str, int]
    """By resource class."""
    resources: Mapping[str, int]
    """Everything else that Placement counts, other PCI devices too."""
    required: frozenset[str] = frozenset()
    forbidden: frozenset[str] = frozenset()
    aggregate_specs: Mapping[str, str] = dataclasses.field(default_factory=dict)
    one_clique: bool = False
    unforeseen: tuple[str, ...] = ()
    """What else the flavor asks for, which the fit engine cannot check."""
    devices: tuple[DeviceNeed, ...] = ()
    """The PCI devices in detail, GPUs first."""
    unpinned: Mapping[str, int] | None = None
    """What Nova asks for in place of pinned CPUs, on a host without a dedicated CPU set."""
    isolate: bool = False
    """Under ``group_policy=isolate``, no provider may give a server two devices."""
    queue_only: bool = False
    """Only the queue starts such a server."""

    def __post_init__(self) -> None:
        if not self.devices:
            plain = (
                DeviceNeed(name, True, name, (AliasRequest(n),)) for name, n in self.gpus.items()
            )
            object.__setattr__(self, "devices", tuple(plain))

    @classmethod
    def of(
        cls, devices: Iterable[DeviceNeed], host_resources: Mapping[str, int] | None = None
    ) -> Demand:
        ordered = tuple(sorted(devices, key=lambda need: not need.is_gpu))
        gpus = {need.resource_class: need.amount for need in ordered if need.is_gpu}
        others = {need.resource_class: need.amount for need in ordered if not need.is_gpu}
        return cls(
            dict(sorted(gpus.items())), {**(host_resources or {}), **others}, devices=ordered
        )

    @cached_property
    def size(self) -> int:
        return sum(self.gpus.values())

    @cached_property
    def gpu_needs(self) -> tuple[DeviceNeed, ...]:
        return tuple(need for need in self.devices if need.is_gpu)

    @cached_property
    def alias_traits(self) -> frozenset[str]:
        requests = (request for need in self.devices for request in need.requests)
        return frozenset(trait for request in requests for trait in request.required)

    @cached_property
    def host_resources(self) -> Mapping[str, int]:
        """CPUs, memory, disk and whatever else is not a PCI device."""
        devices = {need.resource_class for need in self.devices}
        return {name: amount for name, amount in self.resources.items() if name not in devices}
