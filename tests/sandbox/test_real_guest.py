"""Published flavors, booted on a real kernel from the XML that Nova wrote for them."""

import dataclasses
import io
import itertools
import unittest

import ddt

from nvlink_sched.model import specs
from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import options
from tests import samples
from tests.sandbox import base, realguest

STAND_IN = "0x1af4:0x1110"
VIRTIO_NET, VIRTIO_DISK = "0x1af4:0x1041", "0x1af4:0x1042"


def one_hgx_with_rails():
    """Imported from real output where that is beside the checkout, and else the example."""
    if samples.FOLDER.is_dir():
        return samples.hgx_h100("hgx-1")
    (kind,) = base.topology("hgx-h100-rails").kinds
    return Topology((dataclasses.replace(kind, hosts=("hgx-1",)),))


def stand_ins(devices):
    return [device for device in devices if device.ids == STAND_IN]


def switch(device):
    """The path to a switch's upstream port: root bus, root port, upstream port."""
    return tuple(device.path[:3]) if len(device.path) == 5 else None


@ddt.ddt
class TestRealGuest(base.SandboxTestCase):
    options = options.Options(one_hgx_with_rails())

    @classmethod
    def setUpClass(cls):
        if reason := realguest.obstacle():
            raise unittest.SkipTest(reason)
        super().setUpClass()
        (cls.kind,) = cls.options.topology.kinds
        uefi = cls.admin.image.create_image(
            "uefi",
            data=io.BytesIO(bytes(1024)),
            disk_format="raw",
            container_format="bare",
            hw_firmware_type="uefi",
        )
        cls.images = {"seabios": cls.image, "ovmf": uefi.id}

    def setUp(self):
        super().setUp()
        self.addCleanup(self.delete)
        self.hypervisor = self.useFixture(realguest.Hypervisor())
        if not self.admin.compute.find_flavor("gpu.h100.x1"):
            self.nvlink("flavor", "publish", "--rail-nics", "--apply")

    def real_guest(self, flavor, firmware="seabios"):
        self.image = self.images[firmware]
        self.server = self.boot(flavor)
        self.written = self.guest(self.server)
        self.assertEqual(
            firmware == "ovmf", "OVMF" in self.written.xml or "efi" in self.written.xml
        )
        return self.useFixture(realguest.Guest(self.hypervisor, self.written.xml))

    def assertInPlace(self, seen, gpus):
        """Every device is mapped, on its node, and under a switch with just its rail's devices."""
        of_host = {each.address: each for each in (*self.kind.gpus, *self.kind.nics)}
        found = {each.identity: each for each in stand_ins(seen)}
        self.assertOnOneGroup(self.server, gpus)
        self.assertEqual(2 * gpus, len(self.written.addresses))
        # Each stand-in's BAR holds its host address, so the guest has read through all of them.
        self.assertEqual(set(self.written.addresses), set(found))
        self.assertEqual({realguest.BAR_BYTES}, {each.bar_bytes for each in found.values()})

        rails = [of_host[address].rail for address in found]
        self.assertEqual([2] * len(rails), list(map(rails.count, rails)))
        self.assertNotIn(None, map(switch, found.values()))
        for one, other in itertools.combinations(found, 2):
            here, there = found[one], found[other]
            self.assertEqual(
                of_host[one].rail == of_host[other].rail, switch(here) == switch(there)
            )
            same_node = of_host[one].numa_node == of_host[other].numa_node
            self.assertEqual(same_node, here.path[0] == there.path[0])
        for address, device in found.items():
            # Only the flavor that spans the host's nodes has any.
            self.assertEqual(of_host[address].numa_node if gpus == 8 else -1, device.numa_node)

    @ddt.data(*itertools.product((1, 2, 4, 8), ("seabios", "ovmf")))
    @ddt.unpack
    def test_a_published_flavor(self, gpus, firmware):
        self.assertInPlace(self.real_guest(f"gpu.h100.x{gpus}", firmware).start(), gpus)

    @ddt.data("seabios", "ovmf")
    def test_a_later_port_and_volume_move_nothing(self, firmware):
        guest = self.real_guest("gpu.h100.x8", firmware)
        before = guest.start()
        volume = self.hypervisor.sparse_file("volume", 1 << 20)
        for xml, ids in (
            ("<interface type='ethernet'><model type='virtio'/></interface>", VIRTIO_NET),
            (
                f"<disk type='file'><source file='{volume}'/>"
                "<target dev='vdb' bus='virtio'/></disk>",
                VIRTIO_DISK,
            ),
        ):
            had = sum(each.ids == ids for each in before)
            self.assertEqual("", guest.virsh("attach-device", xml).stderr)
            after = guest.wait_for(lambda now, i=ids, n=had: sum(d.ids == i for d in now) > n)
        self.assertEqual(stand_ins(before), stand_ins(after))
        self.assertInPlace(after, 8)

    def released_flavor(self, gpus):
        """As release fbd0a9e published it for this host."""
        interlock = {specs.INTERLOCK: "required"}
        ram = (1024 * 1024 - 512) * gpus // 8
        return self.create_flavor(f"released.x{gpus}", f"h100:{gpus}", interlock, 8 * gpus, ram)

    def test_the_released_x8_does_not_start(self):
        guest = self.real_guest(self.released_flavor(8))
        self.assertIn(
            "phys-bits too low", str(self.assertRaises(realguest.DidNotStart, guest.start))
        )

    def test_the_released_x4_loses_a_gpu(self):
        seen = stand_ins(self.real_guest(self.released_flavor(4)).start())
        self.assertEqual(4, len(seen))
        self.assertLess(sum(each.identity is not None for each in seen), 4)
        self.assertEqual({None}, set(map(switch, seen)))
