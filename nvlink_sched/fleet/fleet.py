"""A snapshot arranged for questions about what fits where."""

from __future__ import annotations

import collections
import dataclasses
import difflib
from functools import cached_property
from typing import Iterable, Mapping, Sequence, TypeVar

from nvlink_sched import exceptions
from nvlink_sched.files.text import quote
from nvlink_sched.fleet import slots
from nvlink_sched.fleet.demand import Demands
from nvlink_sched.fleet.snapshot import (
    Aggregate,
    Device,
    Flavor,
    Host,
    Server,
    Snapshot,
    limits_in_force,
)
from nvlink_sched.model import fit, traits
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory, Occupant

Named = TypeVar("Named", Flavor, Host, Server)


def matching(items: Iterable[Named], key: str) -> list[Named]:
    listed = list(items)
    return [item for item in listed if item.id == key] or [i for i in listed if i.name == key]


def only(what: str, key: str, found: Sequence[Named], names: Iterable[str]) -> Named:
    """The one item found, or an error that helps to name it."""
    if len(found) == 1:
        return found[0]
    if found:
        ids = ", ".join(item.id for item in found[:5])
        raise exceptions.Error(f"{quote(key)} names more than one {what}. Give an id: {ids}.")
    raise exceptions.Error(f"There is no {what} {quote(key)}.{_hint(key, names)}")


def _hint(key: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(key, set(names), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def find_host(snapshot: Snapshot, key: str, among: Sequence[Host] = ()) -> Host:
    hosts = among or snapshot.gpu_hosts
    found = matching(hosts, key) or [host for host in hosts if host.node == key]
    return only("GPU host", key, found, (host.name for host in hosts))


def model_classes(snapshot: Snapshot) -> dict[str, str]:
    """The resource class of each GPU model."""
    found: dict[str, str] = {}
    for host, gpu in snapshot.gpus.values():
        if found.setdefault(gpu.model, gpu.resource_class) != gpu.resource_class:
            raise exceptions.Error(
                f"{gpu.model} GPUs are {gpu.resource_class} on {host.name} and {found[gpu.model]} "
                "elsewhere, so one alias cannot name them. Give each class its own model name."
            )
    if not found:
        raise exceptions.Error(
            f"No GPU in Placement has the trait {traits.MANAGED}. Put the lines of 'nvlink-sched "
            "config render' on the computes, and restart nova-compute."
        )
    forms = {(gpu.model, traits.MEDIATED in gpu.traits) for _, gpu in snapshot.gpus.values()}
    for model in sorted(model for model in found if {(model, True), (model, False)} <= forms):
        raise exceptions.Error(
            f"Some {model} slices are virtual functions and some are mediated devices, so one "
            "flavor cannot ask for them. Give them all one form."
        )
    return dict(sorted(found.items()))


class Fleet:
    """A snapshot with its GPU flavors and hosts, as the reports take it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.demands = Demands(snapshot)
        self._open: dict[Demand, list[HostInventory]] = {}

    @cached_property
    def gpus(self) -> Mapping[str, tuple[Host, Device]]:
        """By provider UUID, every device of a class that is ours, with our trait or without."""
        return {
            device.id: (host, device)
            for host in self.snapshot.hosts
            for device in host.devices
            if device.resource_class in self.demands.models
        }

    @cached_property
    def incomplete(self) -> list[tuple[Host, slots.Slot]]:
        """The GPUs that have vanished, or that have lost some of their slices."""
        return [(host, slot) for host in self.snapshot.gpu_hosts for slot in slots.incomplete(host)]

    @cached_property
    def hosts(self) -> list[Host]:
        """The hosts that have one of ``gpus``."""
        return list({host.id: host for host, _ in self.gpus.values()}.values())

    @cached_property
    def flavors(self) -> list[Flavor]:
        """The flavors that ask for our GPUs, by model and size."""
        ours = [flavor for flavor in self.snapshot.flavors if self.demands.of(flavor).gpus]
        return sorted(ours, key=lambda f: (list(self.demands.of(f).gpus.items()), f.name))

    def flavor(self, key: str) -> Flavor:
        names = (flavor.name for flavor in self.flavors)
        flavor = only("flavor", key, matching(self.snapshot.flavors, key), names)
        self.check_ours(flavor)
        return flavor

    def check_ours(self, flavor: Flavor) -> None:
        if not self.demands.of(flavor).gpus:
            unknown = [alias for alias in flavor.aliases if not self.demands.knows(alias)]
            remedy = "".join(f" If {a} does, add --alias {a}=RESOURCE_CLASS." for a in unknown)
            raise exceptions.Error(
                f"Flavor {flavor.name} asks for no GPU that is placed by NVLink group.{remedy}"
            )

    def demand(self, server: Server) -> Demand:
        return self.demands.of(server.flavor, server.volume_backed)

    def model(self, demand: Demand) -> str:
        return "+".join(self.demands.models[name] for name in demand.gpus)

    @cached_property
    def inventories(self) -> Mapping[str, HostInventory]:
        """The inventory of each GPU host, with its occupants. By host id, in the order of names."""
        occupants = self._occupants()
        return {host.id: self._inventory(host, occupants[host.id]) for host in self.hosts}

    @cached_property
    def _inventories_without_gpus(self) -> list[HostInventory]:
        """The other hosts that have CPUs to spare, without their occupants."""
        others = (host for host in self.snapshot.hosts if host.id not in self.inventories)
        return [self._inventory(host, ()) for host in others if host.inventories]

    def _inventory(self, host: Host, occupants: Iterable[Occupant]) -> HostInventory:
        aggregates = {each.name: each.metadata for each in self._aggregates[host.name]}
        return dataclasses.replace(
            host.inventory, aggregates=aggregates, occupants=tuple(occupants)
        )

    @cached_property
    def _aggregates(self) -> Mapping[str, list[Aggregate]]:
        """By host name."""
        found = collections.defaultdict(list)
        for aggregate in self.snapshot.aggregates:
            for name in aggregate.hosts:
                found[name].append(aggregate)
        return found

    def _occupants(self) -> dict[str, list[Occupant]]:
        snapshot = self.snapshot
        roots = {device.id: host.id for host in self.hosts for device in host.devices}
        roots.update((host.id, host.id) for host in self.hosts)
        found: dict[str, list[Occupant]] = collections.defaultdict(list)
        for consumer in snapshot.consumers:
            for root in {roots[each] for each in consumer.allocations if each in roots}:
                held = {
                    p: amounts
                    for p, amounts in consumer.allocations.items()
                    if roots.get(p) == root
                }
                found[root].append(self._occupant(consumer.id, root, held))
        ids = {host.name: host.id for host in self.hosts}
        for server in snapshot.servers:
            if server.host in ids and server.id not in snapshot.consumer_by_id:
                resources = self.demand(server).resources
                occupant = Occupant(server.id, frozenset(), resources, is_running=server.is_running)
                found[ids[server.host]].append(occupant)
        return found

    def _occupant(
        self, consumer: str, root: str, held: Mapping[str, Mapping[str, int]]
    ) -> Occupant:
        gpus = frozenset(provider for provider in held if provider in self.gpus)
        resources: dict[str, int] = {}
        devices: list[str] = []
        for provider in held.keys() - gpus:
            for name, amount in held[provider].items():
                resources[name] = resources.get(name, 0) + amount
                devices += [provider] * amount if provider != root else []
        server = self.snapshot.server_of(consumer)
        is_running = server is None or server.is_running
        return Occupant(consumer, gpus, resources, tuple(devices), is_running)

    def open_to(self, demand: Demand) -> list[HostInventory]:
        """The hosts that would take such a server, given room."""
        if demand not in self._open:
            others = () if demand.gpus else self._inventories_without_gpus
            hosts = [*self.inventories.values(), *others]
            self._open[demand] = [each for each in hosts if fit.barrier(demand, each) is None]
        return self._open[demand]

    def check_zone(self, zone: str | None) -> None:
        zones = sorted({host.zone for host in self.hosts})
        if zone is not None and zone not in zones:
            raise exceptions.Error(
                f"No GPU host is in zone {quote(zone)}. They are in: {', '.join(zones) or 'none'}."
            )

    @cached_property
    def usage(self) -> Mapping[tuple[str, str], int]:
        """GPUs by project and resource class. As in Placement, a move holds twice."""
        gpus = self.gpus
        return collections.Counter(
            (consumer.project_id, gpus[provider][1].resource_class)
            for consumer in self.snapshot.consumers
            for provider in consumer.allocations
            if provider in gpus
        )

    def gpu_limits(self, project_id: str) -> dict[str, int]:
        """By resource class, for the models of which Nova limits a project's GPUs."""
        counted = self.snapshot.counted_in_quota(self.demands.models)
        limits = limits_in_force(self.snapshot.limits, project_id)
        return {
            name: each.limit for name, each in limits.items() if name in counted and each.limit >= 0
        }

    def allowance(self, project_id: str, demand: Demand) -> int | None:
        """How many more such servers a project's GPU limits allow; None for any number."""
        limits = self.gpu_limits(project_id)
        return min(
            (
                max(0, limits[name] - self.usage.get((project_id, name), 0)) // count
                for name, count in demand.gpus.items()
                if name in limits
            ),
            default=None,
        )
