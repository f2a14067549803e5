"""The PCIe tree that mirrors a host's inside a guest. Pure: it knows neither Nova nor XML.

Each host NUMA node becomes an expander bus. Under it, each rail becomes a root port and a switch,
with one downstream port for each of the rail's devices. A device without a rail gets a root port
of its own.

A guest's firmware numbers the buses: it counts up from 1 for the machine's own root ports, and up
from each expander's first number for the ports behind that expander. The expanders take the
highest numbers, with none to spare. So a device's address in the guest depends only on the devices
passed through, and does not change when the server gains a port or a volume.
"""

from __future__ import annotations

from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from nvlink_sched import exceptions

EXPANDER = "pcie-expander-bus"
ROOT_PORT = "pcie-root-port"
UPSTREAM_PORT = "pcie-switch-upstream-port"
DOWNSTREAM_PORT = "pcie-switch-downstream-port"

BUSES = 256
SLOTS = 32
"""The slots on one bus."""


class GuestDevice(NamedTuple):
    """A host's PCI device that goes to the guest."""

    address: str
    numa_node: int | None = None
    rail: int | None = None
    companions: tuple[str, ...] = ()
    """The addresses of the card's other functions, which share its slot in the guest."""


class Position(NamedTuple):
    """Where something is plugged in."""

    controller: int
    """The index of the controller that provides the bus."""
    slot: int = 0
    function: int = 0
    multifunction: bool = False


class Controller(NamedTuple):
    number: int
    """What libvirt calls its index."""
    model: str
    position: Position | None = None
    """None for an expander, which libvirt puts on the root bus."""
    first_bus: int | None = None
    """The first bus number of an expander."""
    cell: int | None = None
    """The guest NUMA node of an expander."""


class GuestLayout(NamedTuple):
    controllers: list[Controller]
    positions: dict[str, Position]
    """By the host address of each device and companion."""


def mirror(
    devices: Iterable[GuestDevice], cells: Mapping[int, int], first_index: int
) -> GuestLayout:
    """Lay devices out as their host has them.

    :param cells: the guest NUMA node that each host node backs. An expander for any other host
        node belongs to no guest node, which is the truth about its distance from the guest's RAM.
    :param first_index: the number of PCI controllers that the guest has besides these.
    :raises nvlink_sched.exceptions.Error: if PCI has too few buses or slots for the layout.
    """
    nodes = [_branches(on_node) for on_node in _grouped(devices, lambda each: each.numa_node)]
    # Every controller provides one bus.
    needed = sum(1 + sum(map(_buses, branches)) for branches in nodes)
    widest = max(
        (max(len(branches), *(len(branch) for branch in branches)) for branches in nodes), default=0
    )
    if first_index + needed > BUSES or widest > SLOTS:
        raise exceptions.Error(
            f"The mirrored layout needs {first_index + needed} PCI buses and {widest} slots on "
            f"one bus, and a guest has {BUSES} and {SLOTS}. Use a flavor with fewer devices, or "
            "one that does not ask for the layout."
        )

    layout = GuestLayout([], {})

    def add(model: str, position: Position | None = None, **expander: int | None) -> int:
        number = first_index + len(layout.controllers)
        layout.controllers.append(Controller(number, model, position, **expander))
        return number

    def plug(device: GuestDevice, port: int) -> None:
        layout.positions[device.address] = Position(port, multifunction=bool(device.companions))
        for function, address in enumerate(device.companions, start=1):
            layout.positions[address] = Position(port, function=function)

    for branches in nodes:
        node = branches[0][0].numa_node
        expander = add(
            EXPANDER,
            first_bus=BUSES - needed + len(layout.controllers),
            cell=None if node is None else cells.get(node),
        )
        for slot, branch in enumerate(branches):
            root_port = add(ROOT_PORT, Position(expander, slot))
            if branch[0].rail is None:
                plug(branch[0], root_port)
                continue
            switch = add(UPSTREAM_PORT, Position(root_port))
            for port, device in enumerate(branch):
                plug(device, add(DOWNSTREAM_PORT, Position(switch, port)))
    return layout


def _grouped(
    devices: Iterable[GuestDevice], key: Callable[[GuestDevice], object]
) -> list[list[GuestDevice]]:
    """Devices with equal keys together, all in the order of their host addresses."""
    groups: dict[object, list[GuestDevice]] = {}
    for device in sorted(devices, key=lambda each: each.address):
        groups.setdefault(key(device), []).append(device)
    return list(groups.values())


def _branches(devices: Iterable[GuestDevice]) -> list[list[GuestDevice]]:
    """What goes under each root port: the devices of a rail, or one device that has none."""
    return _grouped(devices, lambda each: each.address if each.rail is None else each.rail)


def _buses(branch: Sequence[GuestDevice]) -> int:
    return 1 if branch[0].rail is None else 2 + len(branch)
