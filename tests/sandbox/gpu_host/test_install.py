"""The README's install steps, on a GPU host with real sysfs, VFIO, libvirt and systemd.

The controllers are a sandbox. The host's guests are emulated within emulation, and only start.
"""

import json
import pathlib
import subprocess

import fixtures
from testtools import content

from nvlink_sched.files import domainxml
from nvlink_sched.sandbox import cloud, configs, fmpm, options
from tests.sandbox import base
from tests.sandbox.gpu_host import machine

TOPOLOGY = """
version: 1
kinds:
  - name: emulated
    hosts: [gpu-01]
    defaults: {model: virtio, vendor_id: "1af4", product_id: "1050"}
    gpus:
      - index: 0
        address: "0000:41:00.0"
        numa_node: 0
        module_id: 1
        companions: [{address: "0000:41:00.1", vendor_id: "8086", product_id: "293e"}]
      - {index: 1, address: "0000:42:00.0", numa_node: 0, module_id: 2}
      - {index: 2, address: "0000:81:00.0", numa_node: 1, module_id: 3}
      - {index: 3, address: "0000:82:00.0", numa_node: 1, module_id: 4}
    sets: [[0, 1], [2, 3]]
"""
PAIRS = [{*machine.GPUS[:2], machine.AUDIO}, set(machine.GPUS[2:])]
PARTITIONS = [[1, 2], [3, 4], [1], [2], [3], [4]]

STOCK_NOVA = """
[DEFAULT]
transport_url = {transport_url}
my_ip = 127.0.0.1
state_path = /var/lib/nova
compute_driver = libvirt.LibvirtDriver
[libvirt]
virt_type = qemu
[oslo_concurrency]
lock_path = /var/lib/nova/locks
[vnc]
enabled = false
[placement]
{service}
[neutron]
{service}
"""
QUEUE_IN_KEYSTONE = (
    "user create --domain default --password secret nvlink-queue",
    "role add --project service --user nvlink-queue admin",
    "service create --name nvlink-queue nvlink-queue",
    "endpoint create --region RegionOne nvlink-queue public http://127.0.0.1:9780",
)
FMPM = '#!/bin/sh\nexec python3 -m nvlink_sched.sandbox.fmpm /var/lib/fmpm.json "$@"\n'


class TestInstall(base.SandboxTestCase):
    # A cloud without this project, to which the GPU host is added.
    options = options.Options(base.topology("sxm-4gpu"), stock=True, production=True, neutron=True)

    @classmethod
    def setUpClass(cls):
        if reason := machine.obstacle():
            raise cls.skipException(reason)
        super().setUpClass()

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.state = self.sandbox.state
        services = ("keystone", "glance", "placement", "neutron", "nova-api", "rabbitmq")
        self.host = self.useFixture(machine.GpuHost([self.state.ports[each] for each in services]))
        self.addOnException(self._attach_journal)
        settings = {"transport_url": self.state.transport_url, "service": self.login("service")}
        self.host.write("/etc/nova/nova.conf", STOCK_NOVA.format(**settings))
        self.host.write("/etc/openstack/clouds.yaml", self.sandbox.layout.clouds_yaml.read_text())
        # Nova is in the system's Python, and the machine has no index to ask.
        self.host.write("/etc/pip.conf", "[install]\nbreak-system-packages = 1\nno-index = 1\n")

    def _attach_journal(self, _):
        journal = self.host.run(
            "journalctl -o cat | grep -iE 'error|fail' | tail -n 40", exits=None
        )
        self.addDetail("gpu-01.log", content.text_content(journal))

    def login(self, user, **changed):
        options = {"auth_type": "password", **configs.login(self.state, user), **changed}
        return "\n".join(f"{name} = {value}" for name, value in options.items())

    def on_host(self, words, exits=0):
        """The rows that nvlink-sched prints on the GPU host."""
        line = f"OS_CLOUD={base.ADMIN} nvlink-sched {words} -f json"
        return json.loads(self.host.run(line, exits=exits))

    def drivers(self):
        links = (f"/sys/bus/pci/devices/{address}/driver" for address in machine.GPUS)
        return [
            line.rpartition("/")[2] for line in self.host.run(f"readlink {' '.join(links)}").split()
        ]

    def groups_open(self):
        """The devices of the IOMMU groups that some process has open through VFIO."""
        groups = self.host.run(
            "find /proc/[0-9]*/fd -lname '/dev/vfio/[0-9]*' -printf '%l\\n'",
            exits=None,
        )
        folders = (
            f"/sys/kernel/iommu_groups/{each.rpartition('/')[2]}/devices" for each in groups.split()
        )
        return {address for folder in folders for address in self.host.run(f"ls {folder}").split()}

    def active_partitions(self):
        active = json.loads(self.host.run("cat /var/lib/fmpm.json"))["active"]
        return [PARTITIONS[number] for number in active]

    def assertHasOnePair(self, server_id):
        xml = self.host.run(f"virsh dumpxml {server_id}")
        addresses = set(domainxml.parse(xml, "virsh").addresses)
        self.assertIn(addresses, PAIRS)
        self.assertIn("pcie-expander-bus", xml)
        self.assertEqual("running", self.host.run(f"virsh domstate {server_id}").strip())
        self.assertEqual(addresses, self.groups_open())
        self.assertEqual([PARTITIONS[PAIRS.index(addresses)]], self.active_partitions())
        return addresses

    def assertAllFree(self):
        self.assertEqual((set(), []), (self.groups_open(), self.active_partitions()))

    def start_units(self, *names):
        for name in names:
            unit = (base.ROOT / "etc/systemd" / name).read_text()
            self.host.write(f"/etc/systemd/system/{name}", unit)
        self.host.run(f"systemctl enable --now {' '.join(names)}")

    def test_from_install_to_first_server(self):
        self.install_the_wheel()
        self.describe_the_host()
        self.configure_nova_and_bind()
        self.install_the_fabric_hook()
        self.restart_nova_and_publish()
        self.boot_the_first_server()
        self.run_a_job_on_gpus_that_libvirt_binds()
        self.take_a_gpu_away()
        self.assertEqual("", self.host.run("systemctl --failed --plain --no-legend"))

    def install_the_wheel(self):
        subprocess.run(["uv", "build", "--quiet", "--out-dir", self.folder, base.ROOT], check=True)
        (wheel,) = self.folder.glob("*.whl")
        self.host.write(wheel.name, wheel.read_bytes())
        self.host.run(f"pip install './{wheel.name}[queue]'")

    def describe_the_host(self):
        """Discovery knows only NVIDIA's and AMD's GPUs, so the topology is written by hand."""
        self.assertIn(
            "no NVIDIA or AMD GPU", self.host.run("nvlink-sched topology discover 2>&1", exits=2)
        )
        self.host.write("topology.yaml", TOPOLOGY)
        (self.folder / "topology.yaml").write_text(TOPOLOGY)
        rows = self.on_host("topology check topology.yaml")
        self.assertEqual(
            [("virtio-pci", "ok")] * 4, [(row["driver"], row["status"]) for row in rows]
        )

        self.host.write(
            "wrong.yaml", TOPOLOGY.replace("numa_node: 1, module_id: 4", "numa_node: 0")
        )
        rows = self.on_host("topology check wrong.yaml", exits=1)
        self.assertEqual([3], [row["gpu"] for row in rows if "NUMA" in row["problem"]])

    def configure_nova_and_bind(self):
        self.sandbox.write_nova_conf(None, "")
        render = ("config", "render", self.folder / "topology.yaml", "--nova-conf")
        self.sandbox.write_nova_conf(
            None, self.nvlink(*render, self.sandbox.layout.nova_conf()).stdout
        )
        self.host.run("""
            render='nvlink-sched config render topology.yaml --host gpu-01'
            $render --nova-conf /etc/nova/nova.conf > lines
            cat lines >> /etc/nova/nova.conf
            $render --format bind -o bind.sh
            sh bind.sh
            $render --format slices -o slices.sh
            install -D slices.sh /etc/nvlink-sched/slices.sh
        """)
        self.assertEqual(["vfio-pci"] * 4, self.drivers())
        self.start_units("nvlink-sched-slices.service")

    def install_the_fabric_hook(self):
        """The hook is for NVIDIA's GPUs, but it knows them by their addresses alone."""
        simulator = fmpm.Simulator(self.folder / "fmpm.json")
        simulator.create(PARTITIONS)
        with simulator.edit() as state:
            state.active = [0]
        self.host.write("/var/lib/fmpm.json", (self.folder / "fmpm.json").read_text())
        self.host.write("/usr/local/bin/fmpm", FMPM)
        self.host.write("switched.yaml", TOPOLOGY.replace("1af4", "10de"))
        self.host.run("""
            chmod +x /usr/local/bin/fmpm
            nvlink-sched fabric install switched.yaml
            systemctl try-reload-or-restart libvirtd
        """)
        self.start_units("nvlink-sched-fabric-sync.service", "nvlink-sched-fabric-sync.timer")
        # The unit has found the partition that no guest uses.
        self.assertEqual([], self.active_partitions())

    def restart_nova_and_publish(self):
        self.host.run("systemctl restart nova-compute")
        self.sandbox.restart(*cloud.CONTROLLERS)
        wanted = {f"{machine.NAME}_{address}" for address in machine.GPUS}
        base.wait_for(
            lambda: (
                wanted
                <= {rp.name for rp in self.admin.placement.resource_providers() if rp.generation}
            ),
            "nova-compute to report its GPUs",
        )
        manage = ("--config-file", "etc/nova.conf", "cell_v2", "discover_hosts")
        self.run_program("nova-manage", *manage, cwd=self.sandbox.layout.root)
        self.nvlink("flavor", "publish", "--apply", "--vcpus-per-gpu", 1)
        self.host.write("controller.conf", self.sandbox.layout.nova_conf().read_text())
        files = "--controller controller.conf --compute /etc/nova/nova.conf"
        self.assertEqual([], self.on_host(f"doctor topology.yaml {files}"))

    def boot_the_first_server(self):
        create = "server create --flavor gpu.virtio.x2 --image sandbox --nic none --wait first"
        printed = self.openstack(*create.split(), "-f", "value", "-c", "id", cloud=base.ALICE)
        server_id = printed.stdout.strip()
        self.assertHasOnePair(server_id)
        self.delete(server_id)
        self.assertAllFree()

    def run_a_job_on_gpus_that_libvirt_binds(self):
        """As on a host with NVSwitches, the GPUs are on the host's driver between guests."""
        for address in machine.GPUS:
            self.host.run(f"driverctl unset-override {address}")
        self.assertEqual(["virtio-pci"] * 4, self.drivers())

        for line in QUEUE_IN_KEYSTONE:
            self.openstack(*line.split())
        own_login = self.login("service", username=cloud.QUEUE, password="secret")
        lines = ["[keystone_authtoken]", self.login("service"), "[service_auth]", own_login]
        self.host.write("/etc/nvlink-queue/nvlink-queue.conf", "\n".join(lines))
        self.host.run("useradd --system nvlink-queue")
        self.start_units("nvlink-queue.service")
        base.wait_for(lambda: self.host.run("ss -Hltn sport = 9780"), "the queue's API")

        self.on_host("job submit job --flavor gpu.virtio.x2 --image sandbox --no-network --wait")
        (server,) = self.admin.compute.servers()
        addresses = self.assertHasOnePair(server.id)
        expected = ["vfio-pci" if each in addresses else "virtio-pci" for each in machine.GPUS]
        self.assertEqual(expected, self.drivers())
        self.delete(server)
        self.assertAllFree()
        self.assertEqual(["virtio-pci"] * 4, self.drivers())

    def take_a_gpu_away(self):
        server = self.boot("gpu.virtio.x2")
        gone = max(self.assertHasOnePair(server.id) - {machine.AUDIO})
        # The guest has no system to answer the power button.
        self.host.run(f"virsh destroy {server.id}; echo 1 > /sys/bus/pci/devices/{gone}/remove")
        self.admin.compute.reboot_server(server, "HARD")

        self.wait(server, "ERROR")
        (row,) = (each for each in self.on_host(f"host show {machine.NAME}") if each["cordoned"])
        self.assertEqual(gone, row["address"])
        self.assertIn(f"Device {gone} not found", row["cordon_reason"])
        self.delete(server)
        self.assertNotIn(gone, self.assertHasOnePair(self.boot("gpu.virtio.x2").id))
        rows = self.on_host("topology check topology.yaml", exits=1)
        self.assertEqual([gone], [row["address"] for row in rows if row["status"] != "ok"])
