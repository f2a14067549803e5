"""The installed hook under a real libvirtd, with emulated guests and a simulated fmpm."""

import json
import shlex

import testtools

from nvlink_sched.fabric import wiring
from nvlink_sched.sandbox import fmpm
from tests.sandbox import libvirtd
from tests.unit.fabric import base


class TestRealLibvirt(testtools.TestCase):
    def setUp(self):
        super().setUp()
        if reason := libvirtd.obstacle():
            self.skipTest(reason)
        self.host = self.useFixture(libvirtd.Libvirtd(base.ADDRESS.values()))
        self.fm = fmpm.Simulator(self.host.home / "fmpm.json")
        self.fm.create(wiring.groups(base.KIND))
        self.journal = self.host.write("calls", "")

    def ok(self, done):
        self.assertEqual(0, done.returncode, done.stdout + done.stderr)
        return done.stdout

    def virsh(self, *words):
        return self.ok(self.host.virsh(*words)).strip()

    def fabric(self, *words):
        return self.ok(self.host.run("nvlink-sched", "fabric", *words))

    def define(self, name, *modules):
        # Without a hard limit, libvirt asks for more locked memory than a container may grant.
        extra = "<memtune><hard_limit unit='KiB'>64</hard_limit></memtune>"
        extra += f"<devices><emulator>{self.host.emulator}</emulator>"
        xml = base.domain(name, *modules).replace("<devices>", extra)
        self.virsh("define", self.host.write(f"{name}.xml", xml))

    def calls(self):
        """The operations that libvirt has reported since the last look."""
        seen = self.journal.read_text().split()
        self.journal.write_text("")
        return seen

    def set_fm(self, mode="up", **faults):
        with self.fm.edit() as state:
            state.mode, state.faults = mode, {f"-{flag}": kind for flag, kind in faults.items()}

    def assertActive(self, *partitions):
        self.assertEqual(list(partitions), self.fm.read().active)

    def assertRefused(self, name, reason):
        self.calls()
        done = self.host.virsh("start", name)
        self.assertIn("Hook script execution failed", done.stderr)
        self.assertIn(reason, done.stderr)
        self.assertEqual("shut off", self.virsh("domstate", name))
        self.assertEqual(["prepare", "stopped", "release"], self.calls())

    def test_story(self):
        self.fabric("install", base.HGX, "--host=hgx-1", "--fmpm", shlex.join(self.fm.command))
        recorder = f'#!/bin/sh\necho "$2" >> {shlex.quote(str(self.journal))}\n'
        self.host.write("etc/libvirt/hooks/qemu.d/10-other", recorder, 0o755)
        self.host.signal("HUP")
        for name, modules in {"pair": (1, 3), "twin": (1, 3), "split": (5, 6), "one": (8,)}.items():
            self.define(name, *modules)
        self.define("plain")

        self.start_and_refusals()
        self.daemon_restart()
        self.suspend_as_nova_does()
        self.stop_and_uninstall()

    def start_and_refusals(self):
        self.virsh("start", "pair")
        self.assertEqual(["prepare", "start", "started"], self.calls())
        self.assertActive(3)
        (row,) = json.loads(self.fabric("status", "-f", "json"))
        self.assertEqual(("pair", [1, 3], "ok"), (row["Guest"], row["Modules"], row["Status"]))

        self.assertRefused("split", "are no Fabric Manager partition")
        self.assertRefused("twin", "another guest uses")
        self.set_fm(a="error")
        self.assertRefused("one", "an NVLink failed")
        self.set_fm("down")
        self.assertRefused("one", "cannot be reached")
        self.virsh("start", "plain")
        self.assertActive(3)

    def daemon_restart(self):
        self.calls()
        self.host.signal("KILL")
        self.host.wait_for(lambda: self.journal.read_text().count("reconnect") == 2)
        self.assertEqual("running", self.virsh("domstate", "pair"))
        with self.fm.edit() as state:
            state.mode, state.active = "restarted", []
        self.fabric("sync", "--apply")
        self.assertActive(3)

    def suspend_as_nova_does(self):
        for module in (1, 3):
            device = self.host.write("device.xml", base.hostdev(base.ADDRESS[module]))
            self.virsh("detach-device", "pair", device, "--live")
        self.virsh("managedsave", "pair")
        self.assertActive()
        self.set_fm("down")
        self.assertIn("cannot be reached", self.host.virsh("start", "pair").stderr)
        self.set_fm()
        self.calls()
        self.virsh("start", "pair")
        self.assertEqual(["restore", "prepare", "start", "started"], self.calls())
        self.assertNotIn("hostdev", self.virsh("dumpxml", "pair"))
        self.assertActive(3)

    def stop_and_uninstall(self):
        self.virsh("destroy", "pair")
        self.assertEqual(["stopped", "release"], self.calls())
        self.assertActive()
        self.fabric("uninstall")
        self.virsh("start", "split")
        self.assertEqual(["prepare", "start", "started"], self.calls())
