import contextlib
import itertools
import json
import random
import time
from unittest import mock

from nvlink_sched import exceptions
from nvlink_sched.fabric import state
from nvlink_sched.files import atomic
from tests.unit.fabric import base


class StartTest(base.HostTestCase):
    def test_partitions_have_the_ids_of_nvidias_guide(self):
        table = [[1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4], [5, 6, 7, 8], [1, 3], [2, 4], [5, 7]]
        table += [[6, 8], *([module] for module in range(1, 9))]
        for number, modules in enumerate(table):
            self.start("a", *modules)
            self.assertEqual([number], self.fm.read().active)
            self.stop("a", *modules)
            self.assertEqual(([], {}), (self.active(), self.owners()))

    def test_other_devices_do_not_count(self):
        self.start("a", 1, base.NIC, 3, "0001:18:00.0", "0000:18:00.1")
        self.assertEqual([[1, 3]], self.active())

    def test_split_set_is_refused(self):
        for modules in ((1, 2), (1, 2, 3), (1, 3, 5, 7)):
            self.assertIn("no Fabric Manager partition", self.refusal("a", *modules))
        self.assertIn("0000:18:00.0, 0000:2a:00.0 (modules 1, 2)", self.refusal("a", 1, 2))
        self.assertEqual([], self.active())

    def test_failed_activation_is_refused_and_leaves_nothing(self):
        for fault, reason in {
            "error": "an NVLink failed (exit 246",
            "error-after": "an NVLink failed (exit 246",
            "hang": "timed out",
            "hang-after": "timed out",
            "ignore": "though fmpm reported success",
        }.items():
            self.set_fm(faults={"-a": fault})
            self.assertIn(reason, self.refusal("a", 1, 3))
            self.assertEqual(([], {}), (self.active(), self.owners()))

    def test_unusable_fabric_manager_is_refused(self):
        self.set_fm(faults={"-l": "ignore"})
        self.assertIn("no partition list", self.refusal("a", 1))
        self.set_fm(mode="down")
        self.assertIn("cannot be reached", self.refusal("a", 1))
        self.set_fm(mode="initialising", faults={})
        self.settings = self.settings._replace(timeout=1)
        self.assertIn("still initialising", self.refusal("a", 1))

    def test_start_waits_for_initialisation(self):
        self.set_fm(mode="initialising")
        with mock.patch("time.sleep", lambda seconds: seconds and self.set_fm(mode="up")):
            self.start("a", 1)
        self.assertEqual([[1]], self.active())

    def test_start_restores_a_restarted_fabric_manager(self):
        self.start("a", 1, 3)
        self.set_fm(mode="restarted", active=[])
        self.start("b", 2, 4)
        self.assertEqual([[1, 3], [2, 4]], self.active())

    def test_guest_without_these_gpus_is_untouched(self):
        self.runner = mock.Mock(side_effect=AssertionError)
        self.state_file.write_text("{")
        self.settings = self.settings._replace(service_vm="fm")
        with state.lock(self.home, 0):
            self.start("a", base.NIC)
            self.start("fm", *range(1, 9))
            self.stop("a", base.NIC)
        self.assertEqual("{", self.state_file.read_text())

    def test_service_vm_holding_gpus_blocks_nobody(self):
        self.settings = self.settings._replace(service_vm="fm")
        self.appear("fm", *range(1, 9))
        self.start("a", 1, 3)
        self.assertEqual([[1, 3]], self.active())

    def test_busy_lock_times_out(self):
        self.settings = self.settings._replace(timeout=0.1)
        with state.lock(self.home, 0):
            self.assertIn("timed out waiting", self.refusal("a", 1))

    def test_wrong_run_dir_stops_the_first_guest(self):
        self.call("prepare", "a", 1)
        error = self.assertRaises(exceptions.Error, self.call, "started", "a", 1)
        self.assertIn("--libvirt-run-dir", str(error))

    def test_damaged_state_refuses_until_synced(self):
        self.start("a", 1, 3)
        good = json.loads(self.state_file.read_text())
        claim = {**good["partitions"]["3"], "phase": "what"}
        for groups_lost in (
            "",
            "[]",
            "\0\0",
            '{"version": 1}',
            {**good, "partitions": {"3": claim}},
        ):
            self.state_file.write_text(
                groups_lost if isinstance(groups_lost, str) else json.dumps(groups_lost)
            )
            self.assertIn("is damaged", self.refusal("b", 2))
            self.sync()
            self.assertEqual(([[1, 3]], {3: "a"}), (self.active(), self.owners()))

    def test_newer_state_is_not_overwritten(self):
        self.state_file.write_text('{"version": 2}')
        self.assertIn("version 2", self.refusal("a", 1))
        self.assertRaises(exceptions.InputError, self.sync)
        self.assertEqual('{"version": 2}', self.state_file.read_text())


class OwnershipTest(base.HostTestCase):
    def test_refused_guest_leaves_the_owner_alone(self):
        self.start("a", 1, 3)
        for modules in ((1, 3), (1,), (1, 2, 3, 4)):
            reason = self.refusal("b", *modules)
            self.assertIn("another guest", reason)
            self.assertNotIn(base.uuid_of("a"), reason)
            self.assertEqual(([[1, 3]], {3: "a"}), (self.active(), self.owners()))

    def test_starting_guest_owns_its_partition_for_a_while(self):
        self.call("prepare", "a", 1, 3)
        self.assertIn("another guest", self.refusal("b", 1))
        self.sync()
        self.assertEqual([[1, 3]], self.active())
        with self.let_starts_expire():
            self.start("b", 1)
        self.assertEqual([[1]], self.active())
        self.appear("a", 1, 3)
        self.assertRaises(exceptions.Error, self.call, "started", "a", 1, 3)

    def test_guest_from_before_the_hook_is_respected(self):
        self.appear("old", 2)
        self.set_fm(active=[0])
        self.assertIn("another guest", self.refusal("a", 1))
        self.assertEqual([0], self.fm.read().active)

    def test_abandoned_partition_is_cleared(self):
        self.set_fm(active=[0])
        self.start("a", 1)
        self.assertEqual([[1]], self.active())

    def test_missed_release_before_a_reboot_or_resize(self):
        for modules in ((1, 3), (1, 3), (5, 6, 7, 8)):
            self.vanish("a")
            self.start("a", *modules)
            self.assertEqual([list(modules)], self.active())
        self.assertEqual({2: "a"}, self.owners())

    def test_late_release_spares_the_next_owner(self):
        self.start("a", 1, 3)
        self.vanish("a")
        self.start("b", 1, 3)
        self.stop("a", 1, 3)
        self.assertEqual(([[1, 3]], {3: "b"}), (self.active(), self.owners()))

    def test_release_of_a_suspended_guest_has_no_gpus_in_its_xml(self):
        self.start("a", 1, 3)
        self.stop("a")
        self.assertEqual([], self.active())

    def test_failed_release_is_made_up_for(self):
        self.start("a", 1, 3)
        self.set_fm(mode="down")
        self.stop("a", 1, 3)
        self.set_fm(mode="up")
        self.start("b", 1, 2, 3, 4)
        self.assertEqual(([[1, 2, 3, 4]], {1: "b"}), (self.active(), self.owners()))

    def test_deactivation_is_judged_by_the_list(self):
        self.start("a", 1)
        self.set_fm(faults={"-d": "error-after"})
        self.stop("a", 1)
        self.assertEqual({}, self.owners())

    def test_host_reboot_forgets_even_a_starting_guest(self):
        self.call("prepare", "a", 1, 3)
        self.set_fm(mode="restarted", active=[])
        with mock.patch.object(state, "boot_id", return_value="next"):
            self.start("b", 1)
        self.assertEqual([[1]], self.active())


class Killed(BaseException):
    pass


class InterruptionTest(base.HostTestCase):
    @contextlib.contextmanager
    def killed_at(self, step):
        """Die just before or just after the nth call to fmpm or write of the state."""
        steps = itertools.count()
        self.was_killed = False

        def fatal(function):
            def call(*args):
                if str(args[0]) == self.fm.path:
                    return function(*args)
                if next(steps) == step:
                    raise Killed
                result = function(*args)
                if next(steps) == step:
                    raise Killed
                return result

            return call

        self.runner = fatal(self.fm.run)
        try:
            with mock.patch.object(atomic, "write", fatal(atomic.write)):
                yield
        except Killed:
            self.was_killed = True
        self.runner = self.fm.run

    def test_kill_at_every_step(self):
        for mend in ("sync", "start"):
            for step in itertools.count():
                self.reset()
                self.set_fm(active=[3])
                self.start("other", 5, 7)
                with self.killed_at(step):
                    self.start("a", 1, 2, 3, 4)
                    self.stop("a", 1, 2, 3, 4)
                if not self.was_killed:
                    break
                self.vanish("a")
                with self.let_starts_expire():
                    self.sync() if mend == "sync" else self.start("b", 1)
                expected = [[5, 7]] if mend == "sync" else [[1], [5, 7]]
                self.assertEqual(expected, self.active(), f"{mend} after step {step}")
            self.assertGreater(step, 20)

    def test_random_stories(self):
        for seed in range(12):
            self.reset()
            self._story(random.Random(seed))

    def _story(self, rng):
        self.set_fm(old_codes=rng.random() < 0.5)
        table = self.fm.read().partitions
        running = {}
        for _ in range(40):
            name, modules = rng.choice("abcde"), rng.choice(table)
            fault = rng.choice(["error", "error-after", "hang", "hang-after", "ignore"])
            self.set_fm(
                faults={rng.choice(["-a", "-d", "-l"]): fault} if rng.random() < 0.2 else {}
            )
            taken = {module for held in running.values() for module in held}
            may_refuse = self.fm.read().faults or taken & set(modules)
            with self.let_starts_expire(), self.killed_at(rng.randrange(60)):
                if rng.random() < 0.1:
                    self.set_fm(faults={}, mode="restarted", active=[])
                    self.runner = self.fm.run
                    self.sync()
                elif name in running:
                    self.stop(name, *running.pop(name))
                else:
                    try:
                        self.call("prepare", name, *modules)
                    except exceptions.Error:
                        self.assertTrue(may_refuse)
                        self.stop(name, *modules)
                    else:
                        self.appear(name, *modules)
                        running[name] = modules
                        self.call("started", name, *modules)
            for held in running.values():
                self.assertIn(held, self.active())
            self.assertEqual(len(running), len({tuple(held) for held in running.values()}))
        self.set_fm(faults={})
        with mock.patch("time.monotonic", return_value=time.monotonic() + state.START_SECONDS):
            self.sync()
        self.assertEqual(sorted(running.values()), self.active())
        self.assertEqual(sorted(running), sorted(self.owners().values()))
