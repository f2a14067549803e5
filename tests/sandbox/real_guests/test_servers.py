"""Servers on real libvirt and QEMU, judged from inside their guests."""

import json
import os
import subprocess

import psutil
from openstack import exceptions as sdk

from nvlink_sched.sandbox import cloud, control, fmpm, fmpm_host, options
from nvlink_sched.sandbox.real import namespaces, network
from tests.sandbox import base
from tests.sandbox.real_guests import steps

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
GPUS_ON_THE_BUS = "grep -lx 0x10de /sys/bus/pci/devices/*/vendor | wc -l"


class TestServers(steps.RealGuestsTestCase):
    options = options.Options(real_guests=True)

    def fabric_manager(self, host):
        return fmpm.Simulator(fmpm_host.folder(self.sandbox.layout.root, host) / "fmpm.json")

    def active_partitions(self):
        states = {host: self.fabric_manager(host).read() for host in self.options.hosts}
        return [
            (host, state.partitions[number])
            for host, state in states.items()
            for number in state.active
        ]

    def assertRunsWith(self, server, gpus, file):
        """The guest has the GPUs of one group, their partition is active, and it has its file."""
        self.wait(server)
        self.assertEqual(
            f"{gpus}\n{file}", self.shell(server, f"{GPUS_ON_THE_BUS}; cat /root/file")
        )
        self.assertOnOneGroup(server, gpus)
        guest = self.guest(server)
        kind = self.options.topology.kind_of(guest.host)
        modules = sorted(gpu.module_id for gpu in kind.gpus if gpu.address in guest.addresses)
        self.assertEqual([(guest.host, modules)], self.active_partitions())

    def test_guests_reach_each_other_and_their_metadata_and_nothing_else(self):
        one = self.create("gpu.h100.x1", "--property", "role=first")
        other = self.create("gpu.h100.x1", "--use-config-drive")
        url = f"http://{network.METADATA[0]}/openstack/latest/meta_data.json"
        metadata = json.loads(self.shell(one, f"curl --silent {url}"))
        self.assertEqual((one.id, {"role": "first"}), (metadata["uuid"], metadata["meta"]))
        boot = self.shell(other, BOOT_ID)
        self.assertRegex(self.console(other), "Cloud-init .* finished .* DataSourceConfigDrive")

        peer = f"curl --silent telnet://{self.address(other)}:{steps.SHELL_PORT}"
        self.assertEqual(boot, self.shell(one, f"echo '{BOOT_ID}; exit' | {peer}"))

        with namespaces.in_network(self.sandbox.layout.guest_network):
            links = json.loads(subprocess.check_output(["ip", "-json", "-details", "link"]))
            listeners = subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()
        kinds = [
            link.get("linkinfo", {}).get("info_kind") for link in links if "UP" in link["flags"]
        ]
        self.assertEqual([None, "bridge", "tun", "tun"], kinds)
        self.assertEqual(
            ["{}:{}".format(*network.METADATA)], [each.split()[3] for each in listeners]
        )
        error = self.assertRaises(sdk.BadRequestException, self.admin.network.create_network)
        self.assertIn("only the network `sandbox`", str(error))

    def test_a_file_and_a_group_last_through_a_servers_life(self):
        compute = self.connections[base.ALICE].compute
        server = self.create("gpu.h100.x2")
        boots = [self.shell(server, f"echo 1 > /root/file; {BOOT_ID}")]

        def next_boot(gpus=2):
            """The file is written without a sync, so only a clean shutdown keeps it."""
            self.assertRunsWith(server, gpus, len(boots))
            boots.append(self.shell(server, f"echo {len(boots) + 1} > /root/file; {BOOT_ID}"))
            self.assertEqual(len(boots), len(set(boots)))

        compute.reboot_server(server, "SOFT")
        next_boot()

        compute.stop_server(server)
        self.wait(server, "SHUTOFF")
        self.assertEqual(([], []), (self.sandbox.guests(), self.active_partitions()))
        compute.rescue_server(server)
        self.wait(server, "RESCUE")
        rescued = self.shell(server, "mount /dev/vdb1 /mnt; cat /mnt/root/file; umount /mnt")
        self.assertEqual(str(len(boots)), rescued)
        compute.unrescue_server(server)
        next_boot()

        first_host = self.guest(server).host
        self.admin.compute.migrate_server(server)
        compute.confirm_server_resize(self.wait(server, "VERIFY_RESIZE"))
        next_boot()
        self.assertNotEqual(first_host, self.guest(server).host)

        compute.resize_server(server, compute.find_flavor("gpu.h100.x4"))
        compute.confirm_server_resize(self.wait(server, "VERIFY_RESIZE"))
        next_boot(4)

        compute.shelve_server(server)
        self.wait(server, "SHELVED_OFFLOADED")
        self.assertEqual([], list(self.sandbox.layout.root.glob(f"hosts/*/instances/{server.id}")))
        compute.unshelve_server(server)
        next_boot(4)

    def test_a_refusal_of_the_fabric_hook_stops_the_start(self):
        server = self.boot("gpu.h100.x2")
        host = self.guest(server).host
        self.assertEqual(1, len(self.active_partitions()))
        with self.fabric_manager(host).edit() as state:
            state.faults = {"-a": "error"}
        self.addCleanup(self.fabric_manager(host).create, state.partitions)

        self.admin.compute.reboot_server(server, "HARD")
        self.assertIn("Hook script execution failed", self.wait(server, "ERROR").fault["details"])
        self.assertEqual(([], []), (self.sandbox.guests(), self.active_partitions()))
        self.assertEqual([], self.cordoned(host))

    def cordoned(self, host):
        return [
            row["address"]
            for row in self.nvlink_json("host", "show", host)
            if row["state"] == "cordoned"
        ]

    def test_a_broken_gpu_is_cordoned_and_the_server_goes_elsewhere(self):
        host, *_ = self.options.hosts
        kind = self.options.topology.kind_of(host)
        # The scheduler fills the host that is in use.
        self.boot("gpu.h100.x4", host=host)
        (guest,) = self.sandbox.guests()
        broken = next(gpu.address for gpu in kind.gpus if gpu.address not in guest.addresses)
        self.sandbox.layout.broken_gpu(host, broken).touch()
        self.addCleanup(self.sandbox.layout.broken_gpu(host, broken).unlink)

        self.assertNotEqual(host, self.guest(self.boot("gpu.h100.x4")).host)
        self.assertEqual([broken], self.cordoned(host))
        self.nvlink("gpu", "uncordon", host, broken)


class TestPower(steps.RealGuestsTestCase):
    options = options.Options(real_guests=True)

    def test_a_guest_outlives_nova_compute_but_not_its_host(self):
        server = self.create("gpu.h100.x1")
        host = self.guest(server).host
        boot = self.shell(server, f"echo kept > /root/file; sync; {BOOT_ID}")
        self.sandbox.restart(cloud.compute(host), cloud.GUEST_NETWORK, "nova-metadata")
        self.assertEqual(boot, self.shell(server, BOOT_ID))

        self.assertEqual(1, len(self.emulators(server)))
        self.sandbox.stop(cloud.compute(host), cloud.hypervisor(host))
        self.assertEqual([], self.sandbox.guests())
        base.wait_for(lambda: not self.emulators(server), "the guest to lose its power")
        self.sandbox.restart(cloud.compute(host), cloud.hypervisor(host))
        self.admin.compute.reboot_server(server, "HARD")
        self.assertEqual("kept", self.shell(self.wait(server), "cat /root/file"))

    def emulators(self, server):
        return [
            each
            for each in psutil.process_iter(["cmdline"])
            if server.id in (each.info["cmdline"] or ())
        ]

    def test_down_leaves_nothing(self):
        interfaces, mounts = set(psutil.net_if_addrs()), psutil.disk_partitions(all=True)
        sandbox = self.start_sandbox(self.options)
        compute = sandbox.connect().compute
        flavor = compute.create_flavor(name="small", vcpus=1, ram=256, disk=2)
        image = sandbox.connect().image.find_image("sandbox")
        compute.wait_for_server(
            compute.create_server(
                name="left", flavor_id=flavor.id, image_id=image.id, networks="auto"
            )
        )
        namespace = os.stat(sandbox.layout.guest_network).st_ino
        self.assertIn(namespace, _network_namespaces())
        self.assertTrue(control.processes(sandbox.layout))

        sandbox.down()
        self.assertNotIn(namespace, _network_namespaces())
        self.assertEqual([], control.processes(sandbox.layout))
        self.assertEqual(
            (interfaces, mounts), (set(psutil.net_if_addrs()), psutil.disk_partitions(all=True))
        )
        self.assertFalse(sandbox.layout.root.exists())


def _network_namespaces():
    """Those that some process is in. QEMU is in the guests' one, and has no sandbox's tag."""
    listed = subprocess.check_output(["lsns", "--type=net", "--noheadings", "--output=NS"])
    return set(map(int, listed.split()))
