"""Requests as real clouds have them. The middleware is on, so a wrong 409 fails a test too."""

import json
import types

import fixtures
import nova.conf
from nova.scheduler import filters
from nova.tests.fixtures import libvirt as fakelibvirt

from nvlink_sched.operations import jobs
from tests import machines
from tests.functional import base, extras
from tests.functional.middleware import MiddlewareCase
from tests.unit.operations.publish.clouds import on_nodes

CONF = nova.conf.CONF

PREFERRED = {**base.PINNED, "hw:pci_numa_affinity_policy": "preferred"}
WITH_NVME = {f"resources:{extras.NVME}": "1"}


class ReservationFilter(filters.BaseHostFilter):
    """As Blazar's: a host that it has enrolled takes only a request with a reservation."""

    def host_passes(self, host_state, spec_obj):
        return not host_state.aggregates or "reservation" in spec_obj.scheduler_hints


class Case(extras.Extras, MiddlewareCase):
    def with_devices(self, plug, device_spec):
        """The next host has more PCI devices."""
        start = self.start_compute

        def start_with_more(name, pci_info=None, *args, **kwargs):
            plug(pci_info)
            self.flags(device_spec=[*CONF.pci.device_spec, json.dumps(device_spec)], group="pci")
            return start(name, *args, pci_info=pci_info, **kwargs)

        return fixtures.MockPatchObject(self, "start_compute", start_with_more)


class Providers(Case):
    def test_units_of_child_providers(self):
        host = self.add_host()
        for _ in range(4):
            self.add_provider(host, {extras.NVME: 1})
        for server in self.boot_many(5, 1, WITH_NVME):
            self.assertRefused(server, "Only 4 of 5 servers")
        servers = self.boot_many(4, 2, WITH_NVME)
        self.assertEachOnOneGroup(servers)
        self.delete(*servers)

        self.flags(race_attempts=1, group="nvlink")
        raced = self.race(*[{"gpus": 2, "extra": WITH_NVME}] * 4)
        self.assertEachOnOneGroup([server for (server,) in raced])

    def test_everything_in_numbered_groups(self):
        outside, inside = self.add_host(), self.add_host()
        self.add_aggregate("east", [inside], zone="east")
        sizes = {"VCPU": "1", "MEMORY_MB": "512", "DISK_GB": "1"}
        extra = {f"resources1:{name}": amount for name, amount in sizes.items()}
        for host, how in ((inside, {"availability_zone": "east"}), (outside, {"host": outside})):
            server = self.boot(4, extra, **how)
            self.assertOnOneGroup(server)
            self.assertEqual(host, self.host(server))
        self.assertRefused(self.boot(8, extra, host=inside), "The largest free group has 4.")
        self.assertRefused(self.boot(1, {**extra, "trait:HW_CPU_X86_AVX512F": "required"}))

    def test_a_race_on_hosts_whose_only_disk_is_shared(self):
        self.flags(reserved_host_disk_mb=128 << 10)
        shared = self.share_a_disk([self.add_host(), self.add_host()], 100)
        self.flags(race_attempts=1, group="nvlink")
        servers = [server for (server,) in self.race(*[{"gpus": 2}] * 4)]
        self.assertEachOnOneGroup(servers)
        self.assertEqual(1, len(set(map(self.host, servers))))
        self.assertEqual({"DISK_GB": 4}, self._get_provider_usages(shared))

    def test_too_many_for_a_local_and_a_shared_disk(self):
        hosts = [self.add_host(), self.add_host()]
        self.share_a_disk(hosts, 300)
        large = {"resources:DISK_GB": "100"}
        for server in self.boot_many(6, 1, large):
            self.assertRefused(server, "Only 5 of 6 servers")
        self.assertNothingLeaked([])
        self.assertEachOnOneGroup(self.boot_many(5, 1, large))

    def test_a_name_that_placement_does_not_know_is_not_its_failure(self):
        self.add_host()
        for extra in ({"resources:CUSTOM_UNKNOWN": "1"}, {"trait:CUSTOM_UNKNOWN": "required"}):
            self.assertRefused(self.boot(1, extra), "meets the rest of the request")


class PortsAndVolumes(Case):
    def test_bandwidth_ports(self):
        narrow, wide = self.add_host(), self.add_host()
        self.occupy(narrow, 0)
        self.add_link(narrow, ports=1)
        links = {self.add_link(wide, ports=1) for _ in range(2)}
        server = self.boot(2, networks=[self.port(), self.port()])
        self.assertOnOneGroup(server)
        self.assertLessEqual(links, set(self.allocation(server["id"])))

        server = self.boot(2, networks=[self.port()])
        self.assertEqual(narrow, self.host(server))
        self.assertRefused(self.boot(2, networks=[self.port()]), "meets the rest")
        self.add_link(wide, ports=1)
        self.assertOnOneGroup(self.act(server, "migrate"), "VERIFY_RESIZE")

    def test_an_sriov_port(self):
        def plug(devices):
            devices.add_device("PF", 0x81, 0, 0, 0x81, 0, vf_ratio=1)
            devices.add_device("VF", 0x81, 0, 1, 0x82, 0, vf_ratio=1, parent=(0x81, 0, 0))

        self.neutron._networks[self.neutron.network_2["id"]] = self.neutron.network_2
        self.neutron._subnets[self.neutron.subnet_2["id"]] = self.neutron.subnet_2
        self.occupy(self.add_host(), 0)
        ids = {"vendor_id": fakelibvirt.PCI_VEND_ID, "product_id": fakelibvirt.VF_PROD_ID}
        with self.with_devices(plug, {**ids, "physical_network": "physnet2"}):
            host = self.add_host()
        server = self.boot(2, networks=[self.port(self.neutron.sriov_port)])
        self.assertEqual(("ACTIVE", host), (server["status"], self.host(server)))
        self.assertIn(tuple(sorted(self.gpus(server))), machines.PAIRS)
        self.assertRefused(self.boot(2, networks=[self.port(self.neutron.sriov_port)]), "devices")

    def test_launch_from_a_volume(self):
        self.flags(reserved_host_disk_mb=128 << 10)
        self.add_host()
        image = types.SimpleNamespace(find_image=lambda name, **_: types.SimpleNamespace(id=name))
        job = jobs.Job("job", 2, base.IMAGE, networks=None, volume_gib=20)
        body = jobs.request(types.SimpleNamespace(image=image), job)
        body["server"]["flavorRef"] = self.flavor(4)
        self.api.api_post("/servers", body)
        servers = [self.settle(server) for server in self.api.get_servers(False)]
        self.assertEachOnOneGroup(servers)
        for server in servers:
            (volume,) = server["os-extended-volumes:volumes_attached"]
            self.assertEqual(("", True), (server["image"], volume["delete_on_termination"]))


class Numa(Case):
    def setUp(self):
        super().setUp()
        self.flags(cpu_dedicated_set="0-11", group="compute")

    def test_pairs_that_span_nodes(self):
        kind = on_nodes(machines.HGX, 0, 0, 1, 1, 0, 0, 1, 1)
        self.add_host(kind), self.add_host(kind)
        self.assertRefused(self.boot(2, base.PINNED), "NUMA")
        server = self.boot(2, PREFERRED)
        self.assertEachOnOneGroup([server, *self.boot_many(2, 2, PREFERRED)])
        self.assertOnOneGroup(self.act(server, "migrate"), "VERIFY_RESIZE")

    def test_cpus_stay_beside_their_gpus_where_they_can(self):
        self.occupy(self.add_host(), 0, 1, 2, 3)
        self.assertIn('nodeset="1"', self.defined_as(self.boot(2, PREFERRED)))

    def test_beside_infiniband_functions(self):
        def plug(devices):
            for at in range(8):
                self._plug(devices, 0xA0 + at, at // 4, "15b3", "101b", "type-PF")

        self.flags(cpu_dedicated_set="1-11", cpu_shared_set="0", group="compute")
        for _ in range(2):
            with self.with_devices(plug, {"vendor_id": "15b3", "product_id": "101b"}):
                self.add_host(pinned=False)
        server = self.boot(8, PREFERRED)
        self.assertOnOneGroup(server)
        self.delete(server)
        self.assertOnOneGroup(self.act(self.boot(8), "migrate"), "VERIFY_RESIZE")


class Rules(Case):
    def test_hosts_isolated_by_a_trait_of_the_image_or_the_alias(self):
        self.flags(enable_isolated_aggregate_filtering=True, group="scheduler")
        host = self.add_host()
        self.add_traits(host, "CUSTOM_LICENSED")
        action = f"/os-aggregates/{self.add_aggregate('licensed', [host])['id']}/action"
        for trait in ("CUSTOM_NVLINK", "CUSTOM_LICENSED"):
            self.assertOnOneGroup(self.boot(1))
            self.api.api_post(
                action, {"set_metadata": {"metadata": {f"trait:{trait}": "required"}}}
            )
        self.assertRefusedAtOnce("No host has a free h100 GPU.", 1)
        self.glance.images[base.IMAGE]["properties"]["trait:CUSTOM_LICENSED"] = "required"
        self.assertOnOneGroup(self.boot(1))

    def test_placement_cuts_its_answers_off(self):
        for _ in range(3):
            self.add_host()
        config = self.placement_config
        if "max_allocation_candidates" not in config.placement:
            self.skipTest("This Placement has no max_allocation_candidates.")
        for cap in (2, 8):
            config.set_override("max_allocation_candidates", cap, "placement")
            self.assertEqual(3, self.available(8)["servers"])
        self.assertEachOnOneGroup(self.boot_many(2, 8))
        self.assertRefusedAtOnce("Only 1 of 2 servers", 8, count=2)

    def test_a_reservation_filter_is_not_taken_for_a_lack_of_cpus(self):
        self.restart_scheduler(
            available_filters=[
                *CONF.filter_scheduler.available_filters,
                f"{__name__}.ReservationFilter",
            ],
            enabled_filters=[*CONF.filter_scheduler.enabled_filters, "ReservationFilter"],
        )
        self.add_aggregate("freepool", [self.add_host()])
        refused = self.boot(2)
        self.assertRefused(refused, "scheduling rules", "reservation")
        self.assertNotRegex(refused["fault"]["message"], "CPU|NUMA")
        self.assertIn("ReservationFilter keeps the request off", self.refusals())
        self.assertOnOneGroup(self.boot(2, hints={"reservation": "mine"}))
