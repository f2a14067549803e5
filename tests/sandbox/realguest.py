"""Boots the XML that Nova wrote under real libvirt and QEMU, and reads the guest's sysfs.

``emulated`` makes every change that the XML needs for that; docs/passthrough.md lists them. The
guest is Debian's kernel with a busybox initramfs, which prints its PCI devices when they change.
"""

import collections
import pathlib
import re
import shutil
import subprocess
from xml.etree import ElementTree

import fixtures

from tests import guest_pci
from tests.sandbox import libvirtd

KERNEL = pathlib.Path(__file__).resolve().parents[2] / ".guest-kernel" / "vmlinuz"
OVMF = pathlib.Path("/usr/share/OVMF")
BAR_BYTES = 128 << 30
"""An H100's."""
ADDRESS_BITS = 46
"""What `passthrough` gives on the Xeons of HGX A100 and H100 hosts. Newer CPUs have more."""

Device = collections.namedtuple("Device", "address ids numa_node path bar_bytes identity")
"""``path`` runs from the root bus to the device. ``identity`` is the host address that the guest
read through a stand-in's BAR, or None."""

_INIT = r"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t sysfs none /sys
mount -t devtmpfs none /dev
cd /sys/bus/pci/devices

report() {
    read vendor < $1/vendor; read product < $1/device; read node < $1/numa_node
    { read _; read _; read start end _; } < $1/resource
    word=0
    if [ $vendor:$product = 0x1af4:0x1110 ] && [ $((start)) != 0 ]; then
        echo 1 > $1/enable
        word=$(devmem $((end - 4095)) 64)
    fi
    echo "device $1 $vendor:$product $node $(readlink $1) $start $end ${word:-0}"
}

pause=0
while true; do
    now=$(echo *)
    if [ "$now" != "$before" ]; then
        before=$now
        sleep $pause
        echo "report begins"
        for device in $now; do report $device; done
        echo "report ends"
    fi
    # A device that was just plugged in is listed a moment before it has its addresses.
    pause=1
    sleep 0.2
done 2> /dev/null
"""


def obstacle():
    """Why a guest cannot boot here, if it cannot."""
    if not KERNEL.exists():
        return "there is no kernel for the guest: run tools/guest-kernel"
    if not (shutil.which("busybox") and shutil.which("cpio") and OVMF.is_dir()):
        return "needs the packages busybox-static, cpio and ovmf"
    return libvirtd.obstacle()


def _number(address):
    return int("1" + re.sub("[:.]", "", address), 16)


class Hypervisor(libvirtd.Libvirtd):
    def __init__(self):
        super().__init__(pci_addresses=())

    def _setUp(self):
        super()._setUp()
        folder = self.write("initramfs/init", _INIT, 0o755).parent
        for name in ("bin", "dev", "sys"):
            (folder / name).mkdir()
        shutil.copy(shutil.which("busybox"), folder / "bin")
        names = "\n".join(str(path.relative_to(folder)) for path in sorted(folder.rglob("*")))
        self.initrd = self.home / "initrd"
        command = ["cpio", "--create", "--quiet", "--format=newc", f"--file={self.initrd}"]
        subprocess.run(command, input=names, text=True, cwd=folder, check=True)

    def sparse_file(self, name, size, last_bytes=b""):
        path = self.home / name
        with open(path, "wb") as stream:
            stream.truncate(size)
            stream.seek(size - len(last_bytes))
            stream.write(last_bytes)
        return path

    def stand_in(self, hostdev):
        """An ivshmem device in a host device's place. Its last page has the host address."""
        address = guest_pci.host_address(hostdev)
        name = f"bar-{_number(address):x}"
        self.sparse_file(f"dev/shm/{name}", BAR_BYTES, _number(address).to_bytes(4096, "little"))
        shmem = ElementTree.Element("shmem", name=name)
        ElementTree.SubElement(shmem, "model", type="ivshmem-plain")
        ElementTree.SubElement(shmem, "size", unit="b").text = str(BAR_BYTES)
        shmem.extend([*hostdev.findall("address"), *hostdev.findall("alias")])
        return shmem

    def emulated(self, xml, console):
        domain = ElementTree.fromstring(xml)
        devices = domain.find("devices")

        # Without KVM there is no host CPU to take address bits from, and QEMU would keep its 40.
        domain.set("type", "qemu")
        for bits in domain.iterfind("cpu/maxphysaddr[@mode='passthrough']"):
            bits.attrib.update(mode="emulate", bits=str(ADDRESS_BITS))

        # This machine has neither the simulated host's CPUs and NUMA nodes nor its RAM.
        for pinning in (*domain.findall("cputune"), *domain.findall("numatune")):
            domain.remove(pinning)
        backing = "<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>"
        domain.append(ElementTree.fromstring(backing))

        # Emulating dozens of vCPUs would take minutes. One is left on each NUMA node.
        cells = domain.findall("cpu/numa/cell")
        for cell in cells:
            cell.set("cpus", cell.get("id"))
        domain.find("vcpu").text = str(len(cells) or 1)
        domain.find("cpu").remove(domain.find("cpu/topology"))

        # The guest has all its RAM, which decides where the BARs go. Its kernel touches 1 GiB.
        for tag, text in {
            "kernel": KERNEL,
            "initrd": self.initrd,
            "cmdline": "console=ttyS0 quiet mem=1G",
        }.items():
            ElementTree.SubElement(domain.find("os"), tag).text = str(text)

        # Nova says "no secure boot" in two ways, and Debian 12's libvirt 9.0 rejects the older.
        for loader in domain.iterfind("os[@firmware='efi']/loader"):
            loader.attrib.pop("secure", None)

        # The sandbox's guests have no disk files, and the test reads the console from a file.
        for disk in devices.iterfind("disk"):
            empty = self.sparse_file(disk.find("target").get("dev"), 1 << 20)
            disk.find("source").set("file", str(empty))
            del disk.find("driver").attrib["cache"]
        devices.remove(devices.find("serial"))
        serial = ElementTree.SubElement(devices, "serial", type="file")
        ElementTree.SubElement(serial, "source", path=str(console))

        for hostdev in devices.findall("hostdev"):
            devices.remove(hostdev)
            devices.append(self.stand_in(hostdev))
        return ElementTree.tostring(domain, encoding="unicode")


class DidNotStart(Exception):
    """With what libvirt said."""


class Guest(fixtures.Fixture):
    def __init__(self, hypervisor, xml):
        self._hypervisor, self._xml = hypervisor, xml
        self._name = ElementTree.fromstring(xml).findtext("name")
        self._console = hypervisor.home / f"{self._name}.console"

    def _setUp(self):
        self.addCleanup(self._hypervisor.virsh, "destroy", self._name)

    def start(self):
        """Boot, and return the guest's PCI devices."""
        xml = self._hypervisor.emulated(self._xml, self._console)
        done = self._hypervisor.virsh("create", self._hypervisor.write("domain.xml", xml))
        if done.returncode:
            raise DidNotStart(done.stderr)
        return self.wait_for(bool)

    def virsh(self, command, xml):
        """Run `attach-device` or `detach-device`."""
        return self._hypervisor.virsh(
            command, self._name, self._hypervisor.write("device.xml", xml)
        )

    def xml(self):
        return self._hypervisor.virsh("dumpxml", self._name).stdout

    def wait_for(self, condition):
        """The guest's PCI devices, once its latest report meets a condition."""
        try:
            self._hypervisor.wait_for(lambda: (now := self._devices()) and condition(now), 600)
        except AssertionError:
            raise AssertionError(f"The guest printed:\n{self._printed()[-4000:]}") from None
        return self._devices()

    def _printed(self):
        return self._console.read_text(errors="replace")

    def _devices(self):
        reports = re.findall(r"(?s)report begins(.*?)report ends", self._printed())
        return [
            _device(*line.split()) for line in re.findall(r"device (.*)", "".join(reports[-1:]))
        ]


def _device(address, ids, node, link, start, end, word):
    digits = f"{int(word, 0):x}"
    identity = re.sub(r"1(....)(..)(..)(.)$", r"\1:\2:\3.\4", digits) if int(word, 0) else None
    size = int(end, 0) - int(start, 0) + 1 if int(start, 0) else 0
    return Device(address, ids, int(node), link.partition("devices/")[2].split("/"), size, identity)
