"""MIG and vGPU slices on real Nova, as virtual functions and as mediated devices."""

import dataclasses

import fixtures
from nova.api.openstack import api_version_request

from nvlink_sched.cloud import processors, read_placement
from nvlink_sched.fleet import slice_units, snapshot
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.model import cordons, holds, slices, specs, traits, versions
from nvlink_sched.operations.publish import catalog, design
from nvlink_sched.reports import capacity
from nvlink_sched.sandbox.services import libvirt
from tests import machines
from tests.functional import extras, sliced
from tests.functional.middleware import MiddlewareCase
from tests.functional.reads import InProcess
from tests.slices import sliced as cut_up

SLICE, CLASS = "gpu.h100.2g.20gb", "CUSTOM_GPU_H100_2G_20GB"
NO_SLICE = "No host has a free h100-2g-20gb slice."
QUAD = machines.machine("h100", 4, "2330", [(0, 2), (1, 3), range(4)], device_type="type-PF")


class BothForms(sliced.SlicedHosts):
    def cut(self, *indices):
        return cut_up(QUAD, indices, self.form)

    def fleet(self, flavors=()):
        reads = InProcess(self)
        ids = [each["id"] for each in self.api.get_servers(False)]
        consumers = read_placement.consumers(reads, ids).values()
        seen = snapshot.Snapshot(
            hosts=tuple(read_placement.hosts(reads)), flavors=flavors, consumers=tuple(consumers)
        )
        return Fleet(slice_units.assign_slices(seen))

    def asks(self):
        """The first arguments of ``boot``, for one slice."""
        if self.form == slices.VF:
            return "h100-2g-20gb:1", {}
        return 0, {specs.MEDIATED + CLASS: "1", specs.INTERLOCK: "required"}

    def test_published_flavors_launch_as_often_as_capacity_says(self):
        self.flags(cpu_allocation_ratio=1.0, ram_allocation_ratio=1.0)
        host = self.add_sliced_host(self.cut(0, 2))
        known = processors.read(InProcess(self))
        made = design.make(
            self.fleet().snapshot, [catalog.Entry(sizes={"ram_mib": 512})], {}, known
        )
        flavors = {each.name: each for each in made.flavors}
        self.assertEqual(["gpu.h100.x1", "gpu.h100.x2", SLICE], list(flavors))
        self.assertEqual([4, 8, 1], [each.vcpus for each in flavors.values()])

        def asks(name):
            return 0, flavors[name].extra_specs, flavors[name].vcpus

        def launchable():
            rows = capacity.by_flavor(self.fleet(tuple(made.flavors)))
            return {row.flavor: row.launchable for row in rows}

        self.assertEqual({"gpu.h100.x1": 2, "gpu.h100.x2": 1, SLICE: 6}, launchable())
        first = self.boot(*asks(SLICE))
        self.assertEqual((5, 5), (launchable()[SLICE], self.available(*asks(SLICE))["servers"]))
        self.assertRefusedAtOnce("Only 5 of 6 servers", *asks(SLICE), count=6)
        servers = [first, self.boot(*asks(SLICE)), *self.boot_many(4, *asks(SLICE))]
        got = [self.slice_of(each) for each in servers]
        self.assertEqual(6, len(set(got)))
        self.assertEqual(got[0][:2], got[1][:2])
        self.assertEqual([0, 0, 0, 2, 2, 2], sorted(gpu for _, gpu, _ in got))
        self.assertRefusedAtOnce(NO_SLICE, *asks(SLICE))

        # The slices have left the whole GPUs their share of the host.
        self.assertEqual({"gpu.h100.x1": 2, "gpu.h100.x2": 1, SLICE: 0}, launchable())
        self.assertEqual({1, 3}, self.gpus(self.boot(*asks("gpu.h100.x2"))))
        (shown,) = self.api.api_get(f"/nvlink/servers/{first['id']}").body["server"]["devices"]
        where = QUAD.gpus[got[0][1]]
        self.assertEqual(
            ("slice0", "h100-2g-20gb", where.address, where.index, host),
            (shown["name"], shown["model"], shown["address"], shown["host_gpu"], got[0][0]),
        )

    def test_one_gpu_of_the_fleet_fills_before_the_next_begins(self):
        self.add_sliced_host(self.cut(0, 2))
        self.add_sliced_host(self.cut(0, 2))
        servers = [self.boot(*self.asks()) for _ in range(4)]
        first, second, third, fourth = (self.slice_of(each)[:2] for each in servers)
        self.assertEqual([first, first], [second, third])
        self.assertNotEqual(first, fourth)
        self.delete(servers[0])
        self.assertEqual(first, self.slice_of(self.boot(*self.asks()))[:2])

        was_on = self.host(servers[1])
        self.act(servers[1], "migrate", {"host": min({"host0", "host1"} - {was_on})})
        self.assertNotEqual(was_on, self.slice_of(self.act(servers[1], "confirmResize"))[0])
        self.slice_of(self.act(self.shelve(servers[2]), "unshelve"))
        self.assertNotEqual(was_on, self.slice_of(self.evacuate(servers[3]))[0])

    def test_cordons_and_holds_count_slices(self):
        host = self.add_sliced_host(self.cut(0, 2))
        self.add_traits(host, traits.cordon_trait(QUAD.gpus[0].address))
        on_gpu_2 = [g.id for g in self.fleet().hosts[0].gpus if g.address == QUAD.gpus[2].address]
        key = holds.key_for_hint(self.api.project_id, "secret")
        self.add_traits(host, *holds.Hold(holds.Kind.STARTING, key).traits(on_gpu_2[:2]))
        (row,) = capacity.by_model(self.fleet(), [CLASS])
        self.assertEqual((6, 1, 3, 2), (row.gpus, row.free, row.cordoned, row.held))

        self.assertEqual(2, self.slice_of(self.boot(*self.asks()))[1])
        self.assertRefusedAtOnce(NO_SLICE, *self.asks())
        held = self.boot_many(2, *self.asks(), hints={specs.HOLD_HINT: "secret"})
        self.assertEqual([2, 2], [self.slice_of(each)[1] for each in held])

    def test_a_slice_that_a_reservations_server_frees_is_held_at_once(self):
        host = self.add_sliced_host(self.cut(2))
        own = self.boot(*self.asks())
        (unit,) = (gpu.id for _, gpu in self.fleet().snapshot.held(own["id"]))
        key, occupant = holds.closed_key("booking"), holds.tag(own["id"])
        fence = holds.Hold(holds.Kind.RESERVATION, key, occupant=occupant)
        self.add_traits(host, *fence.traits([unit]))
        (row,) = capacity.by_model(self.fleet(), [CLASS])
        self.assertEqual((2, 0), (row.free, row.held))

        self.assertEqual([2, 2], [self.slice_of(s)[1] for s in self.boot_many(2, *self.asks())])
        self.delete(own)
        self.assertRefusedAtOnce("are reserved.", *self.asks())
        self.assertRefused(self.boot(*self.asks(), hints={specs.HOLD_HINT: "x"}), "are reserved.")

    def test_a_slice_comes_alone(self):
        self.add_sliced_host(self.cut(0, 2))
        if self.form == slices.VF:
            mixed, two = ("h100:1,h100-2g-20gb:1",), ("h100-2g-20gb:2",)
        else:
            mixed, two = (1, self.asks()[1]), (0, {specs.MEDIATED + CLASS: "2"})
        for asks in (mixed, two):
            self.assertRefusedAtOnce("can have no other slice or GPU", *asks)

    def test_nova_compute_starts_at_each_stage_of_a_change(self):
        # As sysfs says of a GPU with SR-IOV. Nova then matches its virtual functions too.
        is_gpu = fixtures.MonkeyPatch(
            "nova.pci.utils.is_physical_function", lambda _d, _b, *rest: rest == ("00", "0")
        )
        self.useFixture(is_gpu)
        host = self.add_sliced_host(QUAD)
        bystander = self.boot(2)
        spare = min(set(range(4)) - self.gpus(bystander))

        def offered():
            return sorted(gpu.model for gpu in self.fleet().hosts[0].gpus)

        self.change_host(host, self.cut(spare), configured=QUAD)
        self.assertEqual(["h100"] * 4, offered())
        self.change_host(host, self.cut(spare))
        self.assertEqual(["h100"] * 3 + ["h100-2g-20gb"] * 3, offered())
        server = self.boot(*self.asks())
        self.assertEqual(spare, self.slice_of(server)[1])
        self.delete(server)

        self.change_host(host, self.cut(spare), configured=QUAD)
        self.change_host(host, QUAD)
        self.assertEqual(["h100"] * 4, offered())
        self.assertEachOnOneGroup([bystander, self.boot(2)])


class VirtualFunctions(BothForms, extras.Extras, MiddlewareCase):
    form = slices.VF

    def setUp(self):
        if not versions.takes_unmanaged_devices(api_version_request._MAX_API_VERSION):
            self.skipTest("Nova takes slices as virtual functions from release 31")
        super().setUp()

    def test_a_slice_that_fails_a_start_cordons_its_gpu(self):
        kind = self.cut(0)
        host = self.add_sliced_host(kind)
        server = self.boot(*self.asks())
        self.assertIn('managed="no"', self.defined_as(server))
        self.delete(server)
        for address in kind.sliced[0].functions:
            self.useFixture(extras.BrokenDevices(host, address))
        self.assertEqual("ERROR", self.boot(*self.asks())["status"])
        root_traits = self._get_provider_traits(self.compute_rp_uuids[host])
        self.assertEqual([QUAD.gpus[0].address], list(cordons.notes(root_traits)))


class MediatedDevices(BothForms, MiddlewareCase):
    form = slices.MDEV

    def test_a_gpu_without_virtual_functions_is_shared(self):
        (gpu,) = machines.machine("p4", 1, "1bb3").gpus
        gpu = dataclasses.replace(gpu, slicing=slices.Slicing("4c", 2, 288, slices.MDEV))
        self.add_sliced_host(dataclasses.replace(QUAD, gpus=(gpu,), sets=()))
        asks = 0, {f"{specs.MEDIATED}CUSTOM_GPU_P4_SHARED_4C": "1"}
        self.assertEqual(2, len({self.slice_of(each) for each in self.boot_many(2, *asks)}))
        self.assertRefusedAtOnce("No host has a free p4-shared-4c slice.", *asks)

    def test_the_slices_of_a_vanished_gpu_are_out_of_service_until_it_returns(self):
        kind = self.cut(0)
        host = self.add_sliced_host(kind)
        bystander = self.boot(*self.asks())
        connection = self.computes[host].driver._host.get_connection()

        def states_with(missing):
            connection.pci_info.devices.clear()
            connection.mdev_info.devices.clear()
            libvirt.plug(connection.pci_info, connection.mdev_info, kind, missing)
            self.run_periodic_update(host)
            (seen,) = self.fleet().hosts
            return sorted(seen.inventory.device_state(g.id) for g in seen.gpus if g.is_slice)

        self.assertEqual(["missing"] * 3, states_with([kind.gpus[0].address]))
        self.assertRefusedAtOnce("h100-2g-20gb", *self.asks())
        self.assertEqual(["free", "free", "used"], states_with([]))
        self.assertNotEqual(self.slice_of(bystander), self.slice_of(self.boot(*self.asks())))
