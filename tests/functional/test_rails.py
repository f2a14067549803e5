"""NICs and companion functions follow their GPUs, and GPUs stay near each other."""

import dataclasses
import json

from nvlink_sched.novaconf import hostdevices, parsing
from nvlink_sched.topology.assembly import direct_links
from tests import machines
from tests.functional import guests

# Host H of the design: a NIC beside each GPU, and pairs that are not neighbours.
OWN_RAILS = guests.changed(
    guests.RAILS,
    lambda gpu: {"rail": gpu.index},
    nics=tuple(dataclasses.replace(nic, rail=at) for at, nic in enumerate(guests.RAILS.nics)),
)
PAIR = "h100:2,nic:2"


class Nics(guests.GuestCase):
    def rails(self, server, devices):
        attached = self.places(server)
        return sorted(device.rail for device in devices if device.address in attached)

    def assertOwnNics(self, server, status="ACTIVE"):
        self.assertOnOneGroup(server, status)
        kind = self.kinds[self.host(server)]
        self.assertEqual(self.rails(server, kind.gpus), self.rails(server, kind.nics))

    def take_nics(self, host, *rails):
        """Reserve them in Placement, as an operator does with broken ones."""
        for nic in (nic for nic in self.kinds[host].nics if nic.rail in rails):
            path = f"/resource_providers/{self.providers(host)[nic.address]}/inventories"
            body = self.placement.get(path).body
            body["inventories"][nic.placement_class]["reserved"] = 1
            self.assertEqual(200, self.placement.put(path, body, version="1.26").status)

    def test_each_server_has_its_own_gpus_nics(self):
        self.add_host(OWN_RAILS)
        one_by_one = [self.boot(PAIR) for _ in range(4)]
        for server in one_by_one:
            self.assertOwnNics(server)
        self.delete(*one_by_one)
        for server in self.boot_many(4, PAIR):
            self.assertOwnNics(server)

    def test_in_a_race(self):
        self.add_host(OWN_RAILS)
        servers = [server for (server,) in self.race(*[{"gpus": PAIR}] * 4)]
        for server in servers:
            self.assertOwnNics(server)
        self.assertNothingLeaked(servers)

    def test_pinned_and_on_a_named_host(self):
        host = self.add_host(OWN_RAILS)
        self.assertOwnNics(self.boot(PAIR, {"hw:numa_nodes": "1"}))
        self.assertOwnNics(self.boot(PAIR, availability_zone=f"nova:{host}"))

    def test_a_group_without_its_nics_is_passed_over_and_then_refused(self):
        host = self.add_host(OWN_RAILS)
        self.take_nics(host, 0, 1, 4)
        server = self.boot(PAIR)
        self.assertOwnNics(server)
        self.assertEqual({5, 7}, self.gpus(server))
        self.assertRefused(self.boot(PAIR), "also has the flavor's NICs")
        self.assertOnOneGroup(self.boot(2))

    def test_fewer_nics_than_gpus_come_from_different_rails(self):
        self.add_host(guests.RAILS)
        server = self.boot("h100:4,nic:2")
        gpu_rails = self.rails(server, guests.RAILS.gpus)
        self.assertEqual(sorted(set(gpu_rails)), self.rails(server, guests.RAILS.nics))

    def test_moves(self):
        for _ in range(2):
            self.occupy(self.add_host(OWN_RAILS), 0)
        server = self.boot(PAIR)
        server = self.act(server, "migrate")
        self.assertOwnNics(server, "VERIFY_RESIZE")
        server = self.resize(self.act(server, "confirmResize"), "h100:4,nic:4")
        self.assertOwnNics(server, "VERIFY_RESIZE")
        server = self.act(self.shelve(self.act(server, "confirmResize")), "unshelve")
        self.assertOwnNics(server)
        self.assertOwnNics(self.evacuate(server))

    def test_a_move_to_plain_nova_compute_must_leave_it_no_other_nic(self):
        self.flags(allow_resize_to_same_host=False)
        source = self.add_host(OWN_RAILS)
        server = self.boot(PAIR)
        plain = self.add_host(OWN_RAILS, pinned=False)
        self.boot("h100:4,nic:4", host=plain)
        without_nics = self.boot(2, host=plain)
        self.assertEqual(source, self.host(self.act(server, "migrate")))
        self.assertIn("be sure to keep", self.refusals())

        self.delete(without_nics)
        self.boot(PAIR, host=plain)
        server = self.act(server, "migrate")
        self.assertEqual(plain, self.host(server))
        self.assertOwnNics(server, "VERIFY_RESIZE")


class Cards(guests.GuestCase):
    def _with_devices(self, name, start):
        """Render as for a cloud whose nova.conf offered the audio functions already."""
        kind = dataclasses.replace(self.kinds[name], hosts=(name,))
        old = parsing.parse(f"[pci]\ndevice_spec = {json.dumps(guests.AUDIO)}")
        entries = hostdevices.entries(kind, name, old, lambda _: None)
        self._specs[name] = list(map(json.dumps, entries))
        super()._with_devices(name, start)

    def test_an_audio_function_that_is_asked_for_is_the_cards_own(self):
        self.add_host(guests.CARDS)
        for server in self.boot_many(2, "a6000:2,audio:2"):
            attached = set(self.places(server))
            cards = {address[:-1] for address in attached}
            self.assertEqual((4, 2), (len(attached), len(cards)))


class Nearness(guests.GuestCase):
    def test_a_pair_of_a_tray_is_on_one_node_while_such_a_pair_is_free(self):
        # Neighbours are on different nodes here, so the first two free GPUs would not do.
        tray = guests.changed(machines.TRAY, lambda gpu: {"numa_node": gpu.index % 2})
        self.add_host(tray)
        pairs = [self.boot("gb200:2") for _ in range(2)]
        self.assertCountEqual([{0, 2}, {1, 3}], map(self.gpus, pairs))
        self.delete(*pairs)
        self.occupy("host0", 0, 3)
        self.assertEqual({1, 2}, self.gpus(self.boot("gb200:2")))

    def test_a_pair_of_a_mesh_is_on_one_rail(self):
        board = guests.changed(machines.BOARD, lambda gpu: {"numa_node": 0, "rail": gpu.index % 2})
        self.add_host(board)
        self.assertIn(self.gpus(self.boot("a100:2")), [{0, 2}, {1, 3}])

    def test_a_pair_takes_the_mesh_with_two_free_and_not_the_one_with_six(self):
        roomy, tight = self.add_host(machines.MESH16), self.add_host(machines.MESH16)
        self.occupy(roomy, *range(10))
        self.occupy(tight, *range(14))
        self.assertEqual(tight, self.host(self.boot("mesh16:2")))

    def test_the_same_within_one_host(self):
        two = dataclasses.replace(machines.MESH16, meshes=(tuple(range(8)), tuple(range(8, 16))))
        self.occupy(self.add_host(two), 0, 1, *range(8, 14))
        self.assertEqual({14, 15}, self.gpus(self.boot("mesh16:2")))

    def test_directly_linked_gpus_that_are_offered_only_whole(self):
        self.add_host(direct_links.keep_whole(machines.BRIDGED))
        self.assertCountEqual([{4}, {5}], map(self.gpus, self.boot_many(2, "a6000:1")))
        self.assertRefused(self.boot("a6000:1"), "Free groups have 2.")
        self.assertIn(self.gpus(self.boot("a6000:2")), [{0, 3}, {1, 2}])
