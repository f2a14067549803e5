"""The mirrored layout, judged by numbering its buses as a guest's firmware does."""

import itertools
import random

import testtools

from nvlink_sched import exceptions
from nvlink_sched.compute import layout


def paths(made):
    """For each host address, the controllers from its expander down to its port."""
    by_number = {controller.number: controller for controller in made.controllers}

    def path(position):
        controller = by_number[position.controller]
        return [*(path(controller.position) if controller.position else ()), controller]

    return {address: path(position) for address, position in made.positions.items()}


def buses(made):
    """Each controller's bus number: depth first, by slot, from its expander's first bus."""
    found = {}

    def visit(controller, numbers):
        found[controller.number] = next(numbers)
        below = (c for c in made.controllers if c.position)
        for child in sorted(below, key=lambda each: each.position):
            if child.position.controller == controller.number:
                visit(child, numbers)

    for controller in made.controllers:
        if controller.model == layout.EXPANDER:
            visit(controller, itertools.count(controller.first_bus))
    return found


def guest_addresses(made):
    bus = buses(made)
    return {host: (bus[p.controller], p.slot, p.function) for host, p in made.positions.items()}


def random_devices(rng):
    return [
        layout.GuestDevice(
            f"0000:{bus:02x}:00.0",
            rng.choice([None, 0, 1, 3]),
            rng.choice([None, 0, 1, 2, 7]),
            tuple(f"0000:{bus:02x}:00.{n + 1}" for n in range(rng.choice([0, 0, 1, 3]))),
        )
        for bus in rng.sample(range(256), rng.randint(0, 20))
    ]


class TestLayout(testtools.TestCase):
    def test_random_hosts_are_mirrored(self):
        rng = random.Random(11)
        for _ in range(200):
            devices, first = random_devices(rng), rng.randint(1, 40)
            cells = {
                node: cell for cell, node in enumerate(rng.sample(range(4), rng.randint(0, 3)))
            }
            made = layout.mirror(devices, cells, first)
            path, address = paths(made), guest_addresses(made)

            numbers = [controller.number for controller in made.controllers]
            self.assertEqual(list(range(first, first + len(numbers))), numbers)
            self.assertEqual(len(numbers), len(set(buses(made).values()) & set(range(first, 256))))
            self.assertEqual(len(address), len(set(address.values())))
            for device in devices:
                switch = [layout.UPSTREAM_PORT, layout.DOWNSTREAM_PORT] * (device.rail is not None)
                models = [controller.model for controller in path[device.address]]
                self.assertEqual([layout.EXPANDER, layout.ROOT_PORT, *switch], models)
                self.assertEqual(cells.get(device.numa_node), path[device.address][0].cell)
                slot = address[device.address][:2]
                functions = [address[each] for each in (device.address, *device.companions)]
                self.assertEqual([(*slot, n) for n in range(len(functions))], functions)
                self.assertEqual(len(functions) > 1, made.positions[device.address].multifunction)
            for one, other in itertools.combinations(devices, 2):
                same_node = one.numa_node == other.numa_node
                same_rail = same_node and one.rail is not None and one.rail == other.rail
                shared = [a == b for a, b in zip(path[one.address], path[other.address])]
                self.assertEqual([same_node, same_rail], shared[:2])

    def test_guest_addresses_depend_on_neither_order_nor_other_ports(self):
        rng = random.Random(12)
        for _ in range(50):
            devices = random_devices(rng)
            self.assertEqual(
                guest_addresses(layout.mirror(devices, {}, 5)),
                guest_addresses(layout.mirror(rng.sample(devices, len(devices)), {}, 30)),
            )

    def test_what_pci_cannot_hold_is_refused(self):
        def on_one_node(count, rail=None):
            return [layout.GuestDevice(f"0000:{bus:02x}:00.0", 0, rail) for bus in range(count)]

        layout.mirror(on_one_node(32), {}, 223)
        for devices, first in (
            (on_one_node(32), 224),
            (on_one_node(33), 1),
            (on_one_node(33, 0), 1),
        ):
            error = self.assertRaises(exceptions.Error, layout.mirror, devices, {}, first)
            self.assertIn("Use a flavor with fewer devices", str(error))
