"""The installed hook, and fmpm, as real processes."""

import json
import os
import signal
import subprocess
import sys
import time

from nvlink_sched import exceptions
from nvlink_sched.fabric import fmpm, script, state
from tests.unit.fabric import base


class ScriptTest(base.HostTestCase):
    def spawn(self, operation, name, *devices, **options):
        xml = self.tmp / f"{name}.stdin"
        xml.write_text(base.domain(name, *devices))
        with xml.open() as stdin:
            return subprocess.Popen(
                [self.hook, name, operation, "begin", "-"],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env={"PATH": os.defpath},
                **options,
            )

    def finish(self, process):
        out, err = process.communicate(timeout=120)
        self.assertEqual("", out)
        return process.returncode, err

    def run_hook(self, *args):
        return self.finish(self.spawn(*args))

    def test_refusal_is_one_line_on_standard_error(self):
        code, err = self.run_hook("prepare", "a", 1, 2)
        self.assertEqual((1, 1), (code, err.count("\n")))
        self.assertIn("nvlink-sched: GPUs 0000:18:00.0, 0000:2a:00.0", err)

    def test_concurrent_starts_have_one_winner_for_each_gpu(self):
        wanted = {"a": (1, 3), "b": (1, 3), "c": (1, 2, 3, 4), "d": (5, 7)}
        processes = {name: self.spawn("prepare", name, *each) for name, each in wanted.items()}
        winners = [name for name, process in processes.items() if self.finish(process)[0] == 0]
        self.assertIn(winners, (["a", "d"], ["b", "d"], ["c", "d"]))
        for name in wanted.keys() - winners:
            self.stop(name, *wanted[name])
        self.assertEqual([list(wanted[name]) for name in winners], self.active())

    def test_resume_takes_the_gpus_from_the_definition(self):
        (self.home / "definitions").mkdir()
        (self.home / "definitions" / "a.xml").write_text(base.domain("a", 1, 3))
        self.assertEqual((0, ""), self.run_hook("restore", "a"))
        self.assertEqual((0, ""), self.run_hook("restore", "transient"))
        self.assertEqual([[1, 3]], self.active())
        self.assertEqual((0, ""), self.run_hook("release", "a"))
        self.assertEqual([], self.active())

    def test_broken_python_stops_only_starts_with_passthrough_devices(self):
        script.write(self.hook, self.settings, str(self.tmp / "gone"))
        for operation in ("prepare", "start", "started", "restore", "stopped", "release"):
            self.assertEqual(0, self.run_hook(operation, "plain")[0])
        for operation in ("reconnect", "attach", "migrate", "stopped", "release", "new"):
            self.assertEqual(0, self.run_hook(operation, "a", 1, 2)[0])
        self.assertNotEqual(0, self.run_hook("prepare", "a", 1, 3)[0])

    def test_hook_needs_only_the_standard_library(self):
        code = "import nvlink_sched.fabric.hook, nvlink_sched.files.atomic"
        result = subprocess.run([sys.executable, "-ES", "-c", code], cwd=base.ROOT, check=False)
        self.assertEqual(0, result.returncode)

    def test_fmpm_of_a_killed_hook_keeps_the_lock_for_its_time_only(self):
        begun = self.tmp / "begun"
        command = ("sh", "-c", 'touch "$0"; exec sleep 60', str(begun))
        script.write(self.hook, self.settings._replace(fmpm=command, timeout=2), sys.executable)
        process = self.spawn("prepare", "a", 1, start_new_session=True)
        while not begun.exists() and process.poll() is None:
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
        self.finish(process)
        self.assertRaises(exceptions.Error, state.lock(self.home, 0).__enter__)
        with state.lock(self.home, time.monotonic() + 30):
            pass


class ClientTest(base.HostTestCase):
    def failure(self, *command, seconds=60):
        with state.lock(self.home, 0) as lock:
            client = fmpm.Client(command, time.monotonic() + seconds, lock, fmpm.run)
            return str(self.assertRaises(fmpm.Failed, client.partitions))

    def test_hang_is_cut_short(self):
        self.set_fm(faults={"-l": "hang"})
        self.assertIn("timed out", self.failure(*self.fm.command, seconds=0.3))

    def test_missing_program(self):
        self.assertIn("No such file", self.failure(str(self.tmp / "fmpm")))

    def test_wrappers_exit_code_is_not_taken_for_fabric_managers(self):
        reason = self.failure("sh", "-c", r"printf 'no\033 route\n' >&2; exit 255")
        self.assertIn("fmpm failed (exit 255: no route)", reason)

    def test_listing(self):
        gpus = [{"physicalId": 8, "pciBusId": ""}, {"physicalId": 6, "pciBusId": ""}]
        text = json.dumps({"partitionInfo": [{"partitionId": 6, "isActive": 1, "gpuInfo": gpus}]})
        (partition,) = fmpm.parse(f"Welcome\r\n{text}\nConnection closed.")
        self.assertEqual((6, {6, 8}, True), partition[:3])
        for broken in ("", "{}", text[:-9], '{"partitionInfo": [1]}'):
            self.assertRaises(fmpm.Failed, fmpm.parse, broken)

    def test_nvidias_own_fixture(self):
        sample = base.ROOT.parent / "shared" / "samples" / "fm" / "handwritten-fixture.json"
        if not sample.exists():
            self.skipTest(f"{sample} is not there")
        found = [partition[:3] for partition in fmpm.parse(sample.read_text())]
        self.assertEqual([(0, {3}, True), (7, {0, 1}, False)], found)

    def test_simulator_has_the_documented_exit_codes(self):
        def status(*words):
            return self.fm.run([*self.fm.command, *words])[0]

        calls = [("-a", "3"), ("-a", "1"), ("-a", "3"), ("-d", "4"), ("-a", "15")]
        self.assertEqual([0, 232, 239, 238, 255], [status(*call) for call in calls])
        self.set_fm(old_codes=True)
        self.assertEqual([249, 252], [status("-a", "3"), status("-d", "4")])
        for mode, code in (("down", 247), ("initialising", 248), ("restarted", 248)):
            self.set_fm(mode=mode)
            self.assertEqual(code, status("-l"))
