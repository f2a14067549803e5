"""What a guest gets: its machine type, the mirrored PCIe layout and its GPUs' companions."""

import os
from unittest import mock
from xml.etree import ElementTree

import fixtures
import nova.conf
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.virt.libvirt import config as libvirt_config
from nova.virt.libvirt import driver
from nova.virt.libvirt import host as libvirt_host

from nvlink_sched import compute, exceptions
from nvlink_sched.compute import libvirt_seam, machine_type
from nvlink_sched.model import specs
from nvlink_sched.sandbox.services import domains
from tests import guest_pci, machines
from tests.functional import base
from tests.functional.guests import CARDS, RAILS, GuestCase

CONF = nova.conf.CONF

MIRROR = {specs.LAYOUT: "mirror"}
TWO_NODES = {**MIRROR, "hw:numa_nodes": "2"}


class Layout(GuestCase):
    def test_it_lasts_through_a_servers_life(self):
        self.add_host(RAILS)
        self.add_host(RAILS)
        server = self.boot("h100:8,nic:8", TWO_NODES, vcpus=2)
        self.assertMirrored(server)
        places = self.places(server)
        self.assertEqual({0, 1}, {place.cell for place in places.values()})

        # A rescue keeps the guest's XML there, and Nova's fixtures create no such folder.
        os.makedirs(os.path.join(CONF.instances_path, server["id"]), exist_ok=True)
        self.assertEqual("SUSPENDED", self.act(server, "suspend")["status"])
        for action, body, status in (
            ("resume", None, "ACTIVE"),
            ("reboot", {"type": "HARD"}, "ACTIVE"),
            ("rescue", {}, "RESCUE"),
            ("unrescue", None, "ACTIVE"),
            ("rebuild", {"imageRef": base.IMAGE}, "ACTIVE"),
            ("migrate", None, "VERIFY_RESIZE"),
            ("revertResize", None, "ACTIVE"),
        ):
            server = self.act(server, action, body)
            self.assertMirrored(server, status)
            self.assertEqual(places, self.places(server), action)
        self.assertMirrored(self.act(self.shelve(server), "unshelve"))
        self.assertMirrored(self.evacuate(self.settle(server)))

    def test_guest_nodes_in_any_order_or_none(self):
        self.add_host(RAILS)
        self.add_host(machines.HGX)
        unpinned = self.boot("h100:8,nic:8", MIRROR)
        self.assertMirrored(unpinned)
        self.assertEqual({None}, {place.cell for place in self.places(unpinned).values()})

        # On the host without rails, one half is on host node 1, which is its guest's node 0.
        halves = self.boot_many(2, 4, {**MIRROR, "hw:numa_nodes": "1"})
        for server in halves:
            self.assertMirrored(server)
        self.assertCountEqual([{0: 0}, {1: 0}], [guest_pci.cells(self.xml(s)) for s in halves])

        self.delete(*halves)
        crossed = self.boot(8, TWO_NODES, vcpus=2)
        instance = self.instance(crossed)
        topology = instance.numa_topology
        topology.cells[0].id, topology.cells[1].id = 1, 0
        instance.numa_topology = topology
        instance.save()
        self.assertMirrored(self.reboot(crossed))
        self.assertEqual({1: 0, 0: 1}, guest_pci.cells(self.xml(crossed)))

    def test_a_later_port_has_room_and_moves_no_gpu(self):
        def root_ports_and_expanders():
            pci = ElementTree.fromstring(self.xml(server)).findall(
                "devices/controller[@type='pci']"
            )
            on_root = [c for c in pci if c.get("model") == "pcie-root-port" and not len(c)]
            self.assertEqual([str(n) for n in range(len(pci))], [c.get("index") for c in pci])
            self.assertEqual(1, sum(c.get("model") == "pcie-root" for c in pci))
            return len(on_root), [t.get("busNr") for c in pci for t in c.iterfind("target")]

        self.add_host(RAILS)
        server = self.boot("h100:8,nic:8", MIRROR)
        ports, expanders = root_ports_and_expanders()
        self.assertGreater(ports, 16)
        attachment = {"interfaceAttachment": {"port_id": self.neutron.port_1["id"]}}
        self.api.attach_interface(server["id"], attachment)
        self.assertMirrored(self.reboot(server))
        self.assertEqual((ports + 1, expanders), root_ports_and_expanders())

        self.flags(num_pcie_ports=28, group="libvirt")
        self.assertMirrored(self.reboot(server))
        self.assertEqual((28, expanders), root_ports_and_expanders())

    def test_a_uefi_guest_is_not_suspended(self):
        self.add_host(RAILS)
        self.image_has(hw_firmware_type="uefi")
        server = self.boot("h100:2,nic:2", MIRROR)
        self.assertMirrored(self.act(server, "suspend"))
        self.assertIn("This server cannot be suspended", self.stdlog.logger.output)

    def test_a_device_that_stays_plugged_in_fails_the_suspend(self):
        self.add_host()
        server = self.boot(2, MIRROR)
        self.flags(device_detach_timeout=1, device_detach_attempts=1, group="libvirt")
        self.useFixture(fixtures.MockPatchObject(domains.Domain, "detachDeviceFlags"))
        self.assertIn(
            "Failed to detach PCI device", self.act(server, "suspend")["fault"]["message"]
        )

    def test_another_driver_stops_the_start(self):
        for owner, name in (
            (driver.LibvirtDriver, "_get_guest_xml"),
            (libvirt_host.Host, "list_pci_devices"),
        ):
            with mock.patch.object(owner, name, None):
                self.assertIn(name, str(self.assertRaises(exceptions.Error, compute.install)))


class AddressBits(GuestCase):
    def test_nova_can_read_a_guest_that_has_its_hosts_bits(self):
        """Nova reads a guest's XML as it spawns it. Unaided, 29 and 30 need a bit count there."""
        self.add_host()
        server = self.boot(2, {"hw:maxphysaddr_mode": "passthrough"})
        self.assertEqual("ACTIVE", server["status"])

        def read(xml):
            guest = libvirt_config.LibvirtConfigGuest()
            guest.parse_str(xml)
            return guest.cpu.maxphysaddr.mode, guest.cpu.maxphysaddr.bits

        xml = self.xml(server)
        self.assertEqual(("passthrough", None), read(xml))
        emulated = xml.replace('mode="passthrough"', 'mode="emulate" bits="46"')
        self.assertEqual(("emulate", 46), read(emulated))


class MachineType(GuestCase):
    def test_an_image_decides_first(self):
        self.add_host(RAILS)
        self.image_has(hw_cdrom_bus="ide")
        self.assertFlat("pc", self.boot(2, MIRROR))
        self.image_has(hw_cdrom_bus="scsi", hw_machine_type="pc")
        self.assertFlat("pc", self.boot(2, MIRROR))
        self.assertIn("needs the q35 machine type", self.stdlog.logger.output)

    def test_the_hosts_own_q35_is_kept(self):
        self.flags(hw_machine_type=["x86_64=pc-q35-2.10"], group="libvirt")
        self.add_host(RAILS)
        server = self.boot(2, MIRROR)
        self.assertMachine("pc-q35-2.10", server)
        self.assertNotIn(None, self.places(server).values())

    def test_arm_keeps_novas_layout(self):
        self.libvirt.mock_uname.return_value = fakelibvirt.os_uname(
            "Linux", "", "6.8", "", "aarch64"
        )
        self.useFixture(fixtures.MockPatchObject(libvirt_host.Host, "supports_uefi", True))
        self.useFixture(
            fixtures.MockPatchObject(libvirt_host.Host, "get_loader", create=True)
        ).mock.return_value = ("code.fd", "vars.fd", False)
        self.add_host(RAILS)
        self.image_has(architecture="aarch64")
        self.assertFlat("virt", self.boot(2, MIRROR))

    def test_cdroms_are_on_a_bus_that_q35_has(self):
        self.add_host()
        self.glance.images[base.IMAGE]["disk_format"] = "iso"
        server = self.boot(2, MIRROR)
        self.assertMirrored(server)
        self.assertCdrom("sata", server)

    def assertCdrom(self, bus, server):
        devices = ElementTree.fromstring(self.xml(server)).find("devices")
        target = devices.find("disk[@device='cdrom']/target")
        self.assertEqual({"dev": "sda", "bus": bus}, target.attrib)
        controller = devices.find("controller[@model='virtio-scsi']")
        self.assertEqual(bus == "scsi", controller is not None)

    def with_config_drives(self):
        self.flags(force_config_drive=True)
        self.useFixture(fixtures.MockPatchObject(driver.LibvirtDriver, "_create_configdrive"))
        self.add_host(RAILS)
        self.add_host(RAILS)

    def test_a_config_drive_is_on_virtio_for_life(self):
        """Debian's cloud kernel has no driver for q35's SATA."""
        self.with_config_drives()
        server = self.boot(2, MIRROR)
        self.assertCdrom("scsi", server)
        os.makedirs(os.path.join(CONF.instances_path, server["id"]), exist_ok=True)
        for action, body in (
            ("reboot", {"type": "HARD"}),
            ("rescue", {}),
            ("unrescue", None),
            ("rebuild", {"imageRef": base.IMAGE}),
            ("migrate", None),
            ("confirmResize", None),
        ):
            server = self.act(server, action, body)
            self.assertCdrom("scsi", server)
        self.assertCdrom("scsi", self.act(self.shelve(server), "unshelve"))
        self.assertCdrom("scsi", self.evacuate(self.settle(server)))

    def test_a_config_drive_stays_on_sata_if_the_image_may_need_that(self):
        self.with_config_drives()
        for name, value in (
            ("os_type", "windows"),
            ("hw_cdrom_bus", "sata"),
            ("hw_machine_type", "q35"),
        ):
            self.image_has(**{name: value})
            self.assertCdrom("sata", self.boot(2, MIRROR))
            del self.glance.images[base.IMAGE]["properties"][name]

    def test_an_older_server_keeps_its_sata_drive(self):
        self.with_config_drives()
        with mock.patch.object(machine_type, "keep_cdroms_readable"):
            server = self.boot(2, MIRROR)
        self.assertCdrom("sata", self.reboot(server))
        self.assertCdrom("sata", self.evacuate(self.settle(server)))

    def test_a_resize_keeps_it_and_a_rebuild_chooses_again(self):
        self.add_host(RAILS)
        self.add_host(RAILS)
        server = self.act(self.resize(self.boot(2), 2, MIRROR), "confirmResize")
        self.assertFlat("pc", server)
        server = self.act(server, "rebuild", {"imageRef": base.IMAGE})
        self.assertMirrored(server)
        server = self.act(self.resize(server, 2), "confirmResize")
        self.assertFlat("q35", server)
        self.assertFlat("q35", self.act(self.act(server, "migrate"), "confirmResize"))


class Companions(GuestCase):
    def assertOwnCompanions(self, server):
        gpus = [gpu for gpu in CARDS.gpus if gpu.address in self.places(server)]
        own = {each.address for gpu in gpus for each in (gpu, *gpu.companions)}
        self.assertEqual((2, own), (len(gpus), set(self.places(server))))

    def test_each_card_goes_whole(self):
        self.add_host(CARDS)
        flat, mirrored = self.boot("a6000:2"), self.boot("a6000:2", MIRROR)
        self.assertFlat("pc", flat)
        self.assertOwnCompanions(flat)
        self.act(flat, "suspend")
        self.assertOwnCompanions(self.act(flat, "resume"))
        self.assertOwnCompanions(self.reboot(flat))

        self.assertMirrored(mirrored)
        self.assertOwnCompanions(mirrored)
        places = self.places(mirrored)
        for address, place in places.items():
            gpu = places[address[:-1] + "0"]
            self.assertEqual(gpu._replace(function=int(address[-1])), place)

        self.assertMirrored(self.act(mirrored, "suspend"))
        self.assertEqual(places, self.places(mirrored))
        self.assertIn("This server cannot be suspended", self.stdlog.logger.output)

    def test_asked_for_or_held_by_another_server(self):
        self.offer_audio = True
        self.add_host(CARDS)
        everything = self.boot("a6000:1,audio:6", MIRROR)
        places = self.places(everything)
        self.assertEqual((7, 6), (len(places), len({place.bus for place in places.values()})))
        self.assertEqual(2, len(self.places(self.boot("a6000:2", MIRROR))))
        self.assertIn(f"which server {everything['id']} holds", self.stdlog.logger.output)

    def test_not_beside_a_guests_own_iommu(self):
        self.add_host(CARDS)
        server = self.boot("a6000:2", {**MIRROR, "hw:viommu_model": "intel"})
        self.assertMirrored(server)
        self.assertEqual(2, len(self.places(server)))

    def test_an_older_server_keeps_its_xml(self):
        def without_creation_time(xml):
            return [line for line in xml.splitlines() if "creationTime" not in line]

        host = self.add_host(CARDS, pinned=False)
        server = self.reboot(self.boot("a6000:2"))
        before = without_creation_time(self.xml(server))
        self.pinned.add(host)
        self.restart_host(host)
        self.assertEqual(before, without_creation_time(self.xml(self.reboot(server))))
        self.assertEqual(2, len(self.places(self.act(self.shelve(server), "unshelve"))))
        self.assertNotIn(libvirt_seam.GETS_COMPANIONS, self.instance(server).system_metadata)
        self.assertOwnCompanions(self.boot("a6000:2"))


class Logs(base.TestCase):
    def test_a_pinned_move_is_one_line(self):
        self.add_host()
        self.add_host()
        server = self.act(self.boot(2), "migrate")
        (line,) = (line for line in self.stdlog.logger.output.splitlines() if "Pinned" in line)
        self.assertIn(f"{', '.join(self.addresses(server))} on {self.host(server)}", line)
