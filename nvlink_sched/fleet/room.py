"""One host of a snapshot, adapted to the fit engine, with the servers that occupy it."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Iterable, Mapping, NamedTuple

from nvlink_sched.fleet.snapshot import Aggregate, Host, Server
from nvlink_sched.model import fit, providers
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.holds import Hold
from nvlink_sched.model.hosts import HostGpus
from nvlink_sched.model.stock import Bounds, Stock, in_order


class Occupant(NamedTuple):
    """What one server, migration or leaked allocation takes of a host."""

    id: str
    gpus: frozenset[str]
    resources: Mapping[str, int]
    """Everything but the GPUs, by resource class."""
    server: Server | None = None
    other_devices: tuple[str, ...] = ()
    """The provider of each PCI device that is not a GPU."""

    @property
    def is_running(self) -> bool:
        return self.server is None or self.server.status != "SHUTOFF"

    @property
    def label(self) -> str:
        return self.server.name or self.id if self.server else self.id


def stock_of(host: Host, aggregates: Iterable[Aggregate]) -> Stock:
    by_class: dict[str, list[providers.Device]] = {}
    for each in host.devices:
        device = providers.Device(each.id, each.traits, each.capacity, each.spare)
        by_class.setdefault(each.resource_class, []).append(device)
    cordoned = {each.id for each in host.devices if each.address in host.cordoned}
    inventories = host.inventories.items()
    return Stock(
        id=host.id,
        devices={name: in_order(members, cordoned) for name, members in by_class.items()},
        spare={name: each.capacity - each.used for name, each in inventories},
        traits=host.traits,
        state=host.state,
        bounds={
            name: Bounds(each.min_unit, min(each.max_unit, each.capacity), each.step_size)
            for name, each in inventories
        },
        aggregates={aggregate.name: aggregate.metadata for aggregate in aggregates},
    ).closed(_holds_on_devices(host))


def _holds_on_devices(host: Host) -> dict[str, list[Hold]]:
    return {device: [hold] for device, hold in host.holds.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class HostRoom:
    """Ask ``fit`` about its ``stock``. The methods here only keep the occupants in step."""

    host: Host
    stock: Stock
    occupants: tuple[Occupant, ...] = ()

    @cached_property
    def pools(self) -> Mapping[str, HostGpus]:
        """Its GPUs by resource class."""
        return {name: self.stock.pool(name) for name in self.host.pools}

    def stock_for(self, server: Server | None) -> Stock:
        """As the move of a server sees it, to which a reservation can be open."""
        if server is None or not self.stock.held:
            return self.stock
        return self.stock.opened_for_move(server.tags)

    def place(self, demand: Demand, consumer: str = "", server: Server | None = None) -> HostRoom:
        """The host after the scheduler's choice for a server that fits, which is listed last."""
        stock = self.stock_for(server)
        chosen = fit.best(demand, stock)
        assert chosen is not None
        models = len(demand.gpu_needs)
        others = demand.devices[models:]
        new = Occupant(
            consumer,
            frozenset().union(*chosen.providers[:models]),
            {**fit.charged(demand, self.stock), **{n.resource_class: n.amount for n in others}},
            server,
            tuple(provider for of_need in chosen.providers[models:] for provider in of_need),
        )
        left = fit.take(demand, stock, chosen)
        if stock is not self.stock:
            left = left.opened(left.held).closed(_holds_on_devices(self.host))
        return HostRoom(self.host, left, (*self.occupants, new))

    def without(self, *leaving: Occupant) -> HostRoom:
        gone = {each.id for each in leaving}
        stock = self.stock
        for each in leaving:
            usable = self.usable(each.gpus.union(each.other_devices))
            units = [unit for unit in (*each.gpus, *each.other_devices) if unit in usable]
            stock = stock.released(units, each.resources)
        staying = tuple(each for each in self.occupants if each.id not in gone)
        return HostRoom(self.host, stock, staying)

    def usable(self, gpus: frozenset[str]) -> list[str]:
        """Of these devices, those that serve anyone again once released."""
        unfenced = gpus.difference(self.host.holds)
        return [
            device.id
            for device in self.host.devices
            if device.id in unfenced
            if device.capacity >= max(device.used, 1) and device.address not in self.host.cordoned
        ]

    def addresses(self, gpus: Iterable[str]) -> list[str]:
        wanted = set(gpus)
        return [device.address for device in self.host.devices if device.id in wanted]
