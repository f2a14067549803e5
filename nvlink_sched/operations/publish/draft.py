"""A flavor that is being designed, before it has its sizes."""

from __future__ import annotations

import dataclasses
from fractions import Fraction
from typing import Mapping, Sequence

from nvlink_sched.fleet.snapshot import Host
from nvlink_sched.model import slices, traits
from nvlink_sched.operations.publish.catalog import Entry


@dataclasses.dataclass(frozen=True, eq=False)
class FlavorDraft:
    entry: Entry
    model: str
    resource_class: str
    gpus: int
    hosts: Sequence[Host]
    """The hosts that could serve the flavor if they were empty."""
    project: str | None = None
    """The project that the hosts are set aside for."""
    clique: bool = False
    nics: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Rail NICs by PCI alias."""
    avoids_arm: bool = False
    """Whether Arm hosts have such GPUs too, but could not start the flavor."""

    @property
    def slices_per_gpu(self) -> int:
        """The most slices that a GPU has on any of the hosts; 0 for whole GPUs."""
        return max(host.slices_per_gpu.get(self.resource_class, 0) for host in self.hosts)

    @property
    def slice_name(self) -> slices.Name | None:
        return slices.name_of(self.model) if self.slices_per_gpu else None

    @property
    def share(self) -> Fraction:
        """The flavor's share of a host, in whole GPUs. A slice is a fraction."""
        return Fraction(self.gpus, self.slices_per_gpu or 1)

    @property
    def is_mediated(self) -> bool:
        groups = self.hosts[0].inventory.managed_groups[self.resource_class]
        return traits.MEDIATED in groups.gpus[0].traits

    def fill(self, text: str) -> str:
        model = ".".join(self.slice_name) if self.slice_name else self.model
        return text.replace("{model}", model).replace("{gpus}", str(self.gpus))

    @property
    def given(self) -> dict[str, str]:
        """The operator's own extra specs."""
        return {key: self.fill(value) for key, value in self.entry.extra_specs.items()}
