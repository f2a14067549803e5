"""One host's part of Placement's answer, and the candidates that are built from it.

A *base* is one of Placement's allocation requests, which covers everything but the PCI devices. A
candidate is a base with the devices that the fit engine chose.
"""

from __future__ import annotations

import copy
from typing import Any, Mapping, NamedTuple, Sequence

from nvlink_sched.model import fit
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.providers import Provider
from nvlink_sched.nova_common.types import AllocationRequest
from nvlink_sched.scheduler import demand, pci_tracker
from nvlink_sched.scheduler.placement import queries


class Candidate(NamedTuple):
    """A candidate that Nova's filters are shown."""

    candidate: AllocationRequest
    choice: fit.Choice
    bases: Sequence[AllocationRequest]
    """The host's bases that the filters cannot tell from the one in the candidate."""


class HostCandidates:
    def __init__(self, root: str, needs: Sequence[demand.PciNeed], isolate: bool) -> None:
        self.root = root
        self.needs = needs
        self.demand = demand.of_needs(needs, isolate)
        self.bases: list[AllocationRequest] = []
        self.summaries: dict[str, Any] = {}
        """Placement's summaries of the providers. All hosts have the same, as some share a disk."""
        self.max_servers = 0
        """How many such servers the host's other resources hold."""
        self.inventory = HostInventory(root, {})
        self.tracked: Mapping[str, pci_tracker.Tracked] | None = None
        """The devices that Nova's PCI tracker has free; None until the host's state is read."""

    @property
    def available(self) -> HostInventory:
        """What both Placement and the PCI tracker have free."""
        tracked = self.tracked
        if tracked is None:
            return self.inventory

        def as_tracked(device: Provider) -> Provider:
            if device.id not in tracked:
                return device._replace(used=device.capacity)
            return device._replace(
                kind=tracked[device.id].kind, tracked_node=tracked[device.id].node
            )

        untracked = {need.resource_class for need in self.needs if need.is_mediated}
        devices = {
            name: each if name in untracked else tuple(map(as_tracked, each))
            for name, each in self.inventory.devices.items()
        }
        return HostInventory(self.root, devices)

    @property
    def clique(self) -> str | None:
        return fit.clique(self.demand, self.inventory)

    def choices(self) -> list[fit.Choice]:
        return fit.choices(self.demand, self.available) if self._has_room() else []

    def _has_room(self) -> bool:
        return self.max_servers > 0 and any(map(self.holds, self.bases))

    def holds(self, base: AllocationRequest) -> bool:
        """Whether Placement had room for a base, or for a whole candidate, when it was read."""
        return base["allocations"].keys() <= self.summaries.keys() and self._times(base) > 0

    def _times(self, base: AllocationRequest) -> int:
        counts = []
        for uuid, allocation in base["allocations"].items():
            inventories = self.summaries[uuid]["resources"].items()
            spare = {name: each["capacity"] - each["used"] for name, each in inventories}
            counts.append(fit.times(allocation["resources"], spare))
        return min(counts)

    def _charge(self, base: AllocationRequest, servers: int) -> None:
        for uuid, allocation in base["allocations"].items():
            for name, amount in allocation["resources"].items():
                self.summaries[uuid]["resources"][name]["used"] += servers * amount

    def count_servers(self) -> None:
        """Set ``max_servers``. Bases overlap, as a local and a shared disk do in the CPUs."""
        if len(self.bases) == 1:
            self.max_servers = self._times(self.bases[0])
            return
        scratch = self.scratch_copy()
        self.max_servers = 0
        for base in self.bases:
            servers = scratch._times(base)
            scratch._charge(base, servers)
            self.max_servers += servers

    def scratch_copy(self) -> HostCandidates:
        """A copy on which servers can be placed without changing the original."""
        scratch = copy.copy(self)
        scratch.summaries = {
            uuid: {"resources": copy.deepcopy(self.summaries[uuid]["resources"])}
            for uuid in self.base_providers
        }
        return scratch

    def copy_for(
        self, needs: Sequence[demand.PciNeed], summaries: dict[str, Any]
    ) -> HostCandidates:
        """A copy of this host for another request with the same query.

        :param summaries: those of that request's other hosts, to which this host's are added.
        """
        own = HostCandidates(self.root, needs, self.demand.isolate)
        own.bases, own.inventory = self.bases, self.inventory
        own.max_servers = self.max_servers
        own.summaries = summaries
        for uuid, summary in self.scratch_copy().summaries.items():
            summaries.setdefault(uuid, summary)
        return own

    def sharing(self) -> dict[queries.Shared, bool]:
        """The ways in which its bases use sharing providers. For each, whether a query for this
        host alone can name those providers, which it cannot for a numbered request group."""
        found = {}
        for base in self.bases:
            allocations = base["allocations"]
            foreign = {
                u for u in allocations if self.summaries[u]["root_provider_uuid"] != self.root
            }
            shared = frozenset((u, name) for u in foreign for name in allocations[u]["resources"])
            numbered = (uuids for suffix, uuids in base["mappings"].items() if suffix)
            found[shared] = all(map(foreign.isdisjoint, numbered))
        return found

    @property
    def base_providers(self) -> set[str]:
        return {uuid for base in self.bases for uuid in base["allocations"]}

    def write(self, choice: fit.Choice, bases: Sequence[AllocationRequest]) -> Candidate | None:
        """Build the candidate for a choice, on the first of some bases that has room."""
        base = next(filter(self.holds, bases), None)
        return Candidate(self.candidate(base, choice), choice, bases) if base else None

    def place_of(self, choice: fit.Choice) -> int:
        """The position of a choice among the host's groups of its size. See ``alternates``."""
        gpus = self.inventory.devices[self.needs[0].resource_class]
        at = min(at for at, gpu in enumerate(gpus) if gpu.id in choice.providers[0])
        if gpus[at].capacity > 1:  # Slices, which Placement tells apart only by how many are left.
            return sum(gpu.capacity for gpu in gpus[: at + 1]) - gpus[at].spare
        return at // self.needs[0].amount

    def obstacle(self) -> fit.Obstacle:
        """Why there is no choice."""
        if not self._has_room():
            return fit.Obstacle(fit.Cause.SHORT, "has no resources left for another server")
        lagging = fit.Obstacle(
            fit.Cause.TRACKER_LAGS, "has devices free in Placement, but not yet in its PCI tracker"
        )
        return fit.device_shortage(self.demand, self.inventory) or lagging

    def how_many(self) -> int:
        """How many such servers fit, as far as Placement and the PCI tracker can tell."""
        return min(self.max_servers, fit.count(self.demand, self.available))

    def rank(self, choice: fit.Choice) -> fit.Rank:
        return fit.rank(self.demand, self.inventory, choice)

    def take(self, choice: fit.Choice, bases: Sequence[AllocationRequest] = ()) -> None:
        """Record that a server takes the candidate which ``write`` gives."""
        if base := next(filter(self.holds, bases), None):
            self._charge(base, 1)
        self.max_servers -= 1
        self.inventory = fit.take(self.demand, self.inventory, choice)

    def candidate(self, base: AllocationRequest, choice: fit.Choice) -> AllocationRequest:
        """One of Placement's candidates, completed with the chosen devices."""
        allocations = dict(base["allocations"])
        mappings = dict(base["mappings"])
        for need, ids in zip(self.needs, choice.providers):
            for group, uuid in zip(need.groups, ids):
                mappings[group] = [uuid]
                allocations[uuid] = {"resources": {need.resource_class: ids.count(uuid)}}
        return {"allocations": allocations, "mappings": mappings}

    def describe(self, choice: fit.Choice) -> str:
        """The chosen devices, for the log."""
        parts = []
        for need, ids in zip(self.needs, choice.providers):
            known = self.tracked or {}
            names = sorted(known[uuid].address or uuid if uuid in known else uuid for uuid in ids)
            part = f"{need.alias} {' '.join(names)}"
            if need.is_gpu and len(ids) > 1:
                group = self.inventory.groups(need.resource_class).group_of(ids)
                part += f" ({group and group.trait})"
            parts.append(part)
        return ", ".join(parts)
