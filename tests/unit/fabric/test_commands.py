import dataclasses
import os
import shlex
from unittest import mock

import fixtures

from nvlink_sched import exceptions
from nvlink_sched.fabric import fmpm, script, wiring
from tests.unit.fabric import base


class InstallTest(base.HostTestCase):
    def setUp(self):
        super().setUp()
        self.hook = self.tmp / "it's a $folder" / "qemu.d" / "50-nvlink-sched"
        self.useFixture(fixtures.MockPatch("nvlink_sched.fabric.fmpm.run", self.runner))

    def install(self, *words, topology=base.HGX, host="hgx-1"):
        return self.cli(
            *("install", topology, "--host", host, "--fmpm", shlex.join(self.fm.command)),
            *("--state-dir", self.home, "--libvirt-run-dir", self.home / "guests", *words),
        )

    def assertNotInstalled(self, reason, result):
        self.assertEqual(2, result[0])
        self.assertIn(reason, result[2])
        self.assertFalse(self.hook.exists())

    def test_install_twice_and_uninstall_beside_another_hook(self):
        self.hook.parent.mkdir(parents=True)
        (self.hook.parent / "10-other").write_text("#!/bin/sh\n")
        self.assertEqual(0, self.install()[0])
        self.assertEqual(0, self.install("--no-check", "--timeout", "1m")[0])
        self.assertTrue(os.access(self.hook, os.X_OK))
        stored = script.read(self.hook)
        self.assertEqual((2, 60), (stored.modules["0000:18:00.0"], stored.timeout))
        for _ in range(2):
            self.assertEqual(0, self.cli("uninstall")[0])
            self.assertEqual(["10-other"], os.listdir(self.hook.parent))

    def test_foreign_file_is_left_alone(self):
        self.hook.parent.mkdir(parents=True)
        self.hook.write_text("#!/bin/sh\n")
        for code, _, err in (self.install("--no-check"), self.cli("uninstall")):
            self.assertEqual(2, code)
            self.assertIn("is not the hook of nvlink-sched", err)
        self.assertEqual("#!/bin/sh\n", self.hook.read_text())

    def test_a_short_host_name_finds_its_fqdn_as_in_topology_check(self):
        topology = self.tmp / "topology.yaml"
        topology.write_text(base.HGX.read_text().replace("hgx-2", "hgx-2.example.org"))
        self.useFixture(fixtures.MockPatch("socket.gethostname", return_value="hgx-2"))
        self.assertEqual(0, self.cli("install", topology, "--no-check")[0])
        self.assertEqual(8, len(script.read(self.hook).modules))
        self.assertEqual(0, self.install(topology=topology, host="hgx-2")[0])

    def test_a_persistence_daemon_is_named(self):
        socket = self.tmp / "socket"
        self.useFixture(
            fixtures.MockPatch("nvlink_sched.cli.setup.fabric.PERSISTENCED_SOCKET", socket)
        )
        self.assertNotIn("nvidia-persistenced", self.install()[2])
        socket.touch()
        self.assertIn("nvidia-persistenced is running", self.install()[2])

    def test_fabric_manager_in_a_service_vm(self):
        self.set_fm(hostname="fm.invalid")
        self.assertNotInstalled("cannot be reached", self.install())
        self.assertEqual(0, self.install("--fm-host", "fm.invalid", "--service-vm", "f'm")[0])
        self.settings = script.read(self.hook)
        self.assertEqual("f'm", self.settings.service_vm)
        self.start("a", 1, 3)
        self.assertEqual([[1, 3]], self.active())

    def test_hosts_without_a_switch_get_no_hook(self):
        for name in ("amd", "dgx-1", "nvl72", "pcie-bridged", "sxm-4gpu"):
            path = base.TOPOLOGIES / f"{name}.yaml"
            host = base.file.load(path).kinds[0].hosts[0]
            code, _, err = self.install(topology=path, host=host)
            self.assertEqual((0, False), (code, self.hook.exists()))
            self.assertIn("has no NVSwitch", err)

    def test_what_could_not_work_is_not_installed(self):
        self.assertNotInstalled("no host 'other'", self.install(host="other"))
        self.assertNotInstalled("not installed", self.install("--fmpm", self.tmp / "fmpm"))
        self.assertNotInstalled("not a command", self.install("--fmpm", ""))
        self.assertNotInstalled("cannot import", self.install("--python", "/bin/false"))
        self.assertNotInstalled("--timeout", self.install("--timeout", "0"))
        self.assertNotInstalled("which guests run", self.install("--libvirt-run-dir", self.hook))

    def test_set_that_is_no_partition_is_a_finding(self):
        table = [[1, 2] if each == [1, 3] else each for each in self.fm.read().partitions]
        self.set_fm(partitions=table)
        code, _, err = self.install()
        self.assertEqual((1, True), (code, self.hook.exists()))
        self.assertIn("0000:2a:00.0, 0000:5d:00.0 are a set in the topology but no partition", err)

    def test_module_ids_must_be_there_and_distinct(self):
        for module in (None, 1):
            gpus = tuple(dataclasses.replace(gpu, module_id=module) for gpu in base.KIND.gpus)
            kind = dataclasses.replace(base.KIND, gpus=gpus)
            self.assertIn(
                "module_id", str(self.assertRaises(exceptions.Error, wiring.modules, kind))
            )

    def test_module_ids_are_compared_where_addresses_are_reported(self):
        bus_ids = {module: "0000" + address.upper() for module, address in base.ADDRESS.items()}
        table = [fmpm.Partition(0, frozenset(bus_ids), False, bus_ids)]
        self.assertEqual(14, len(wiring.missing(base.KIND, table)))
        bus_ids[1], bus_ids[2] = bus_ids[2], bus_ids[1]
        error = self.assertRaises(exceptions.Error, wiring.missing, base.KIND, table)
        self.assertIn("0000:18:00.0 is module 2 in the topology, but 1", str(error))


class StatusTest(base.HostTestCase):
    def summary(self, *words, column="Status"):
        code, rows = self.table(*words)
        return code, [(row["Partition"], row[column]) for row in rows]

    def test_all_is_well(self):
        self.start("a", 1, 3)
        self.start("plain")
        self.call("prepare", "b", 2)
        code, rows = self.table("status")
        row = {
            "Partition": 3,
            "Active": True,
            "GPUs": ["0000:2a:00.0", "0000:5d:00.0"],
            "Modules": [1, 3],
            "Server": base.uuid_of("a"),
            "Guest": "a",
            "Status": "ok",
        }
        self.assertEqual((0, row, "starting"), (code, rows[0], rows[1]["Status"]))
        self.assertEqual((0, []), self.table("sync", "--apply"))

    def test_each_difference_is_shown_planned_and_mended(self):
        self.start("gone", 1)
        self.vanish("gone")
        self.start("cut-off", 5, 7)
        self.appear("old", 2, 4)
        self.set_fm(active=[2, 4])  # Partition 2 is in use by cut-off, though it is not its own.
        self.assertIn((2, "mismatched"), self.summary("status")[1])

        self.set_fm(active=[4, 6])
        found = [(4, "unrecorded"), (5, "inactive"), (6, "stranded"), (7, "stale")]
        self.assertEqual((1, found), self.summary("status"))
        plan = [(4, "record"), (5, "activate"), (6, "deactivate"), (7, "forget")]
        self.assertEqual((1, plan), self.summary("sync", column="Action"))
        self.assertEqual([4, 6], self.fm.read().active)

        self.assertEqual((0, plan), self.summary("sync", "--apply", column="Action"))
        self.assertEqual((0, [(4, "ok"), (5, "ok")]), self.summary("status"))

    def test_split_guest_keeps_what_it_has(self):
        self.appear("split", 1, 2)
        self.set_fm(active=[1])
        self.assertEqual((1, [(1, "mismatched"), (None, "split")]), self.summary("sync", "--apply"))
        self.assertEqual([1], self.fm.read().active)

    def test_guest_in_the_middle_of_a_suspend_is_fine(self):
        self.start("a", 1, 3)
        for left in ((3,), ()):
            self.appear("a", *left)
            self.assertEqual((0, [(3, "ok")]), self.summary("status"))

    def test_one_failure_does_not_stop_the_rest(self):
        self.appear("a", 1)
        self.set_fm(active=[2], faults={"-d": "error"})
        code, results = self.summary("sync", "--apply", column="Result")
        self.assertEqual((1, (7, "done")), (code, results[1]))
        self.assertIn("did not deactivate partition 2", results[0][1])

    def test_restart_is_told_the_active_list_even_when_empty(self):
        for expected in ([], [[1, 3]]):
            if expected:
                self.start("a", 1, 3)
            self.start("gone", 2)
            self.vanish("gone")
            self.set_fm(mode="restarted", active=[], faults={"-a": "error"})
            self.sync()
            self.assertEqual(("up", expected), (self.fm.read().mode, self.active()))
            self.set_fm(faults={})

    def test_restart_is_never_told_half_a_list(self):
        self.appear("unrecorded", 1, 3)
        self.set_fm(mode="restarted")
        self.assertIn("not on record", str(self.assertRaises(exceptions.Error, self.sync)))
        self.assertEqual("restarted", self.fm.read().mode)

    def test_nothing_is_deactivated_unless_every_guest_is_known(self):
        self.start("a", 1, 3)
        (self.home / "guests" / "a.xml").write_text("<domstatus>")
        self.assertIn(
            "a.xml:1: not a libvirt domain", str(self.assertRaises(exceptions.Error, self.sync))
        )
        (self.home / "guests").rename(self.home / "elsewhere")
        self.assertIn("which guests run", str(self.assertRaises(exceptions.Error, self.sync)))
        self.assertEqual([[1, 3]], self.active())

    def test_damaged_state_is_a_finding(self):
        self.state_file.write_text("?")
        self.assertEqual((1, []), self.table("status"))
        self.assertEqual((0, []), self.table("sync", "--apply"))
        self.assertEqual((0, []), self.table("status"))

    def test_could_not_run(self):
        self.set_fm(mode="restarted")
        with mock.patch.object(fmpm, "run", self.runner):
            code, _, err = self.cli("status")
        self.assertEqual(2, code)
        self.assertIn("fabric sync --apply", err)
        self.hook.write_text(self.hook.read_text().replace('"modules"', '"mod'))
        self.assertIn("settings are damaged", self.cli("status")[2])
        self.hook.unlink()
        self.assertIn("no hook here", self.cli("status")[2])
