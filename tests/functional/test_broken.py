"""Broken hosts and GPUs do not attract work."""

import time

from nova import objects

from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.reports import faults
from tests import machines
from tests.functional import base, extras, fleet, guests, reads

ADDRESS = [gpu.address for gpu in machines.HGX.gpus]


class Hosts(extras.Extras, base.TestCase):
    def fail_builds(self, host):
        with self.cell_of(host) as in_cell:
            node = objects.ComputeNode.get_by_nodename(in_cell, host)
            node.stats = {**node.stats, "failed_builds": "1"}
            node.save()

    def launch_on_a_slowly_failing_host(self, broken, sizes):
        spawns = self.useFixture(extras.FailingSpawns(self, broken, slowly=True))
        servers = []
        for size in sizes:
            servers.extend(self.submit(size))
            self.until(lambda: servers[-1]["id"] in spawns.begun, "the build to begin")
            # No scheduler worker may need to remember the requests of another.
            self.restart_scheduler()
        spawns.proceed.set()
        self.assertEachOnOneGroup([self.settle(server) for server in servers])
        self.assertEqual({}, self.cordons(broken))

    def test_requests_close_in_time_get_different_alternates(self):
        broken, *_ = (self.add_host() for _ in range(4))
        self.occupy(broken, 0)
        self.launch_on_a_slowly_failing_host(broken, [1] * 7)

    def test_alternates_of_mixed_sizes_on_one_other_host(self):
        broken = min((self.add_host(), self.add_host()), key=self.compute_rp_uuids.get)
        self.launch_on_a_slowly_failing_host(broken, [1, 2, 1, 4])

    def test_hosts_with_failed_builds_do_not_fill_the_shortlist(self):
        failing = self.add_host()
        self.fail_builds(failing)
        fleet.Fleet(self, failing).add([{0}] * 32)
        healthy = self.add_host()
        self.assertEqual(healthy, self.host(self.boot(1)))

    def test_hosts_that_are_down_leave_room_for_alternates(self):
        down = self.add_host()
        self.set_down(down, True)
        self.occupy(down, 0)
        fleet.Fleet(self, down).add([{0}] * 30)
        broken, healthy = self.add_host(), self.add_host()
        self.occupy(broken, 0)
        spawns = self.useFixture(extras.FailingSpawns(self, broken))
        server = self.boot(1)
        self.assertOnOneGroup(server)
        self.assertEqual((healthy, 1), (self.host(server), len(spawns.begun)))

    def test_host_subset_size_does_not_undo_packing(self):
        self.flags(host_subset_size=4, group="filter_scheduler")
        for _ in range(4):
            self.add_host()
        self.assertEqual(1, len({self.host(self.boot(1)) for _ in range(6)}))


class Cells(base.TestCase):
    NUMBER_OF_CELLS = 2

    def test_a_move_stays_in_its_cell(self):
        self.policy.set_rules({"compute:servers:resize:cross_cell": "@"}, overwrite=False)
        self.flags(allow_resize_to_same_host=False)
        source, near = self.add_host(cell_name="cell1"), self.add_host(cell_name="cell1")
        server = self.boot(1, host=source)
        fleet.Fleet(self, self.add_host(cell_name="cell2")).add([{0}] * 32)
        moved = self.act(server, "migrate")
        self.assertOnOneGroup(moved, "VERIFY_RESIZE")
        self.assertEqual(near, self.host(moved))


class Gpus(extras.Extras, base.TestCase):
    def first_choice(self):
        server = self.boot(1)
        (address,) = self.addresses(server)
        self.delete(server)
        return address

    def test_a_gpu_that_fails_a_start_is_cordoned(self):
        host, began = self.add_host(), int(time.time())
        bad = self.first_choice()
        self.useFixture(extras.BrokenDevices(host, bad))
        self.assertEqual("ERROR", self.boot(1)["status"])
        self.assertOnOneGroup(self.boot(1))

        self.run_periodic_update(host)
        self.restart_host(host)
        (note,) = self.cordons(host).values()
        self.assertEqual((bad, True), (note.address, note.failed))
        self.assertEqual(f"Unknown PCI header type '127' for device '{bad}'", note.reason)
        self.assertIn(note.time, range(began, int(time.time()) + 1))
        (seen,) = reads.InProcess(self).hosts()
        (finding,) = faults.of_cloud(Snapshot(hosts=(seen,)))
        self.assertIn(f"{bad} failed a guest's start at", finding.problem)

    def test_a_reboot_and_a_move_cordon_too(self):
        source, other = self.add_host(), self.add_host()
        server = self.boot(8, host=source)
        with extras.BrokenDevices(other, ADDRESS[3]):
            self.assertEqual("ERROR", self.act(server, "migrate")["status"])
        self.assertEqual(([], [ADDRESS[3]]), (list(self.cordons(source)), [*self.cordons(other)]))
        self.delete(server)

        server = self.boot(2, host=other)
        bad = self.addresses(server)[1]
        with extras.BrokenDevices(other, bad):
            self.act(server, "reboot", {"type": "HARD"})
        self.assertEqual({ADDRESS[3], bad}, set(self.cordons(other)))

    def test_other_causes_cordon_nothing(self):
        host = self.add_host()
        out_of_memory = "vfio {address}: failed to setup container: Cannot allocate memory"
        with extras.BrokenDevices(host, *ADDRESS, error=out_of_memory):
            self.assertEqual("ERROR", self.boot(1)["status"])
        with extras.FailingSpawns(self, host):
            self.assertEqual("ERROR", self.boot(1)["status"])
        # A tenant's text reaches the guest's XML, and libvirt quotes it.
        self.glance.images[base.IMAGE]["properties"]["hw_machine_type"] = " ".join(ADDRESS)
        with extras.BrokenDevices(host, *ADDRESS, error="unsupported machine type '{address}'"):
            self.assertEqual("ERROR", self.boot(1)["status"])
        self.assertEqual({}, self.cordons(host))

    def test_only_so_many_go_at_once(self):
        self.flags(max_failed_in_cloud=3, group="nvlink")
        first, second = self.add_host(), self.add_host()
        for host, expected in ((first, 2), (second, 1)):
            with extras.BrokenDevices(host, *ADDRESS):
                for _ in range(3):
                    self.assertEqual("ERROR", self.boot(1, host=host)["status"])
            self.assertEqual(expected, len(self.cordons(host)))
        for option in ("max_failed_per_host", "max_failed_in_cloud"):
            self.assertIn(f"{option} is reached", self.stdlog.logger.output)


class Nics(extras.Extras, guests.GuestCase):
    def test_a_nic_that_fails_a_start_is_cordoned(self):
        host = self.add_host(guests.RAILS)
        server = self.boot("h100:1,nic:1")
        (bad,) = set(self.addresses(server)) - set(ADDRESS)
        self.delete(server)
        self.useFixture(extras.BrokenDevices(host, bad))
        self.assertEqual("ERROR", self.boot("h100:1,nic:1")["status"])
        self.assertEqual([bad], list(self.cordons(host)))
        self.assertOnOneGroup(self.boot("h100:1,nic:1"))
