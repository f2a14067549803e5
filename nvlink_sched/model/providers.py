"""The resource providers of a host's PCI devices."""

from __future__ import annotations

import functools
from typing import Any, Hashable, Mapping, NamedTuple, Sequence

from nvlink_sched.model import slices, traits

Summaries = Mapping[str, Mapping[str, Any]]
"""The ``provider_summaries`` of a Placement answer."""

ROOT_CLASSES = ("VCPU", "PCPU", "MEMORY_MB")
"""Only a host's root provider has these. A disk may be another provider's."""


class Provider(NamedTuple):
    """One provider's inventory of one resource class.

    A GPU or a NIC is one unit. A sliced GPU or a pool of virtual functions has several.
    """

    id: str
    traits: frozenset[str]
    capacity: int = 1
    used: int = 0
    held: int = 0
    """How many units are held, whether idle or still in use. ``HostInventory`` sets this."""
    is_cordoned: bool = False
    kind: Hashable = None
    """All that Nova's filters judge the device by. Only the scheduler knows it."""
    tracked_node: int | None = None
    """The NUMA node according to Nova's PCI tracker."""

    @property
    def spare(self) -> int:
        """How many units a new server could get."""
        return 0 if self.is_cordoned else max(0, self.capacity - self.used - self.held)

    @property
    def free_gpus(self) -> int:
        """How many servers can get a GPU or a slice of this provider.

        Several units that are not our slices are virtual functions of unknown size, and count as 0.
        """
        return self.spare if self.capacity == 1 or slices.on_its_gpu(self.traits) else 0

    @property
    def node(self) -> int | None:
        """The NUMA node, where that is known."""
        if self.tracked_node is not None:
            return self.tracked_node
        return traits.numbered(traits.NUMA, self.traits)


def are_slices(members: Sequence[Provider]) -> bool:
    """:param members: a host's providers of one class."""
    return bool(members) and slices.on_its_gpu(members[0].traits) > 0


@functools.lru_cache(maxsize=16384)
def shared_traits(names: frozenset[str]) -> frozenset[str]:
    """Equal providers share one set, which saves memory, and time wherever they are compared."""
    return names


def pci_address(provider_name: str, own_traits: frozenset[str]) -> str:
    """The address by which a device is shown and cordoned. A slice has its GPU's."""
    return slices.gpu_address(own_traits) or traits.provider_address(provider_name)


def is_known_class(resource_class: str, listing: Mapping[str, Any]) -> bool:
    """Placement rejects a query for a class that no host has ever reported.

    :param listing: the answer to ``GET /resource_classes``.
    """
    return any(each["name"] == resource_class for each in listing["resource_classes"])
