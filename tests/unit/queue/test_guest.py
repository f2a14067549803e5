"""The programs that run in guests, as real processes, and what the queue reads of them."""

import ast
import email
import gzip
import os
import pathlib
import random
import shutil
import subprocess
import sys

import fixtures
import testtools

from nvlink_sched import exceptions
from nvlink_sched.operations import polling
from nvlink_sched.queue import console, guest, sweeps, user_data
from nvlink_sched.queue.guest import frames, reporter, runner
from nvlink_sched.queue.store import logs
from tests import local_guest
from tests.unit.queue import test_store

METADATA = {
    **{"nvlink_job": "j", "nvlink_run": "1", "nvlink_rank": "0", "nvlink_size": "1"},
    **{"nvlink_gpus": "1", "nvlink_notice_seconds": "4", "nvlink_hosts_0": "192.0.2.7"},
}


def wait_for(probe, what, timeout_s):
    found = polling.until(probe, timeout_s)
    assert found, f"Waited for {what}."
    return found


class Runner(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.disk = pathlib.Path(self.useFixture(fixtures.TempDir()).path)

    def boot(self, command, metadata=METADATA, **work):
        data = user_data.combined(
            None, {"command": command, "script": None, "env": {}, "volumes": [], **work}
        )
        python = os.environ.get("NVLINK_GUEST_PYTHON", sys.executable)
        booted = local_guest.LocalGuest(self.disk, self.disk / "console", data, python)
        self.addCleanup(booted.power_off)
        if metadata is not None:
            booted.set_metadata(metadata)
        return booted

    def reports(self, state):
        def read():
            found = console.reports((self.disk / "console").read_text(), 0)
            return found.state and found.state.state == state and found

        return wait_for(read, state, 60)

    def test_it_waits_for_its_rank_and_says_why(self):
        booted = self.boot("touch ran", metadata=None)
        self.reports("unreachable")
        booted.set_metadata({})
        self.reports("ready")
        self.assertFalse((self.disk / "root/ran").exists())

    def test_a_reboot_runs_no_command_again(self):
        booted = self.boot("echo x >> runs; sleep 600")
        wait_for((self.disk / "root/runs").exists, "the command", 60)
        booted.power_off()
        self.boot("echo x >> runs; sleep 600")
        self.assertEqual(143, self.reports("exited").state.status)
        self.assertEqual("x\n", (self.disk / "root/runs").read_text())

    def test_a_shutdown_is_no_success(self):
        booted = self.boot("trap 'exit 0' TERM; touch ran; sleep 600 & wait")
        wait_for((self.disk / "root/ran").exists, "the command", 60)
        booted.process.terminate()
        self.assertEqual(143, self.reports("exited").state.status)

    def test_a_flood_of_output_fits_the_console_and_ends_with_its_last_line(self):
        flood = "/usr/bin/head -c 9000000 /dev/urandom"
        self.boot(f"{flood}; /bin/sleep 1; {flood}; echo $PATH; kill -9 $$", env={"PATH": "/mine"})
        found = self.reports("exited")
        self.assertEqual(137, found.state.status)
        self.assertTrue(b"".join(each.data for each in found.output).endswith(b"/mine\n"))
        self.assertLess((self.disk / "console").stat().st_size, 100 << 10)

    def test_a_volume_that_is_not_there_keeps_the_command_from_running(self):
        self.boot(
            "touch ran", volumes=[{"id": "v", "path": str(self.disk / "data"), "read_only": False}]
        )
        found = self.reports("exited")
        self.assertEqual(runner.COULD_NOT_START, found.state.status)
        self.assertIn(b"No disk is the volume v", found.output[0].data)
        self.assertFalse((self.disk / "root/ran").exists())

    def test_all_ranks_have_read_a_notice_before_the_signal(self):
        """They poll four times within a notice, and Nova's answer may be 15 s old."""
        self.assertEqual(120 - 30 - 15, runner.seconds_to_save(120))


class Programs(testtools.TestCase):
    folder = pathlib.Path(guest.__file__).parent

    def test_they_have_the_syntax_of_python_3_6(self):
        for path in self.folder.glob("*.py"):
            tree = ast.parse(path.read_text(), feature_version=(3, 6))
            self.assertNotIn("__future__", ast.dump(tree))

    def test_shellcheck(self):
        if not shutil.which("shellcheck"):
            self.skipTest("shellcheck is not installed")
        script = user_data.boothook("runner").partition("\n")[2]
        done = subprocess.run(["shellcheck", "-"], input=script, capture_output=True, text=True)
        self.assertEqual(0, done.returncode, done.stdout)

    def test_what_a_gpu_does_not_tell_is_unknown_and_not_idle(self):
        idle, mig, lost = (
            "0, 4, 71.5, 31, 0",
            "[N/A], 40, 90.1, 35, [N/A]",
            "Unable to determine the device handle",
        )
        self.assertEqual(
            [True, False, False],
            [reporter.is_idle(reporter.parse(each)) for each in (idle, f"{idle}\n{mig}", lost)],
        )
        samples = [
            reporter.parse(f"{percent}, 9, 300, 60, 2\n{mig}") for percent in (0, 100, 80, 0)
        ]
        first, second = reporter.summary(samples)
        self.assertEqual((45, 0.5, 2), (first["utilization"], first["active"], first["errors"]))
        self.assertEqual((None, None), (second.get("active"), second["errors"]))


class UserData(testtools.TestCase):
    def parts(self, own):
        whole = email.message_from_bytes(gzip.decompress(user_data.combined(own, {"command": "x"})))
        return [
            (p.get_content_type(), p.get_payload(decode=True))
            for p in whole.walk()
            if not p.is_multipart()
        ]

    def test_the_tenants_own_comes_first_and_unchanged(self):
        script = "#!/bin/sh\necho grüß\n".encode()
        multipart = b"MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=b\n\n"
        multipart += b"--b\nContent-Type: text/x-shellscript\n\n"
        for own in (script, gzip.compress(script), multipart + script + b"\n--b--\n"):
            (_, first), *ours = self.parts(own)
            self.assertEqual(
                (script, ["text/cloud-boothook"] * 2), (first, [kind for kind, _ in ours])
            )

    def test_what_nova_or_cloud_init_would_not_take_is_refused(self):
        noise = random.Random(1).getrandbits(8 * 40_000).to_bytes(40_000, "big")
        for own, why in (
            (noise, "too large"),
            (b"\x1f\x8b\x08x", "damaged"),
            (gzip.compress(bytes(9 << 20)), "unpacks to"),
        ):
            self.assertIn(why, str(self.assertRaises(exceptions.Error, self.parts, own)))


class Frames(testtools.TestCase):
    def test_damage_loses_lines_and_makes_none_up(self):
        lines = [
            frames.frame(kind="output", run=1, offset=n, text=f"nvlink-1< {n}") for n in range(20)
        ]
        whole = console.reports("".join(lines).replace("\n", "\r\n"), 0).output
        self.assertEqual(20, len(whole))
        chance = random.Random(7)
        for _ in range(300):
            text = "".join(lines)
            at = chance.randrange(len(text))
            noise = chance.choice(["[ 1.5] eth0: up\n", "login: ", "7", "", "\ufffd"])
            found = console.reports(text[:at] + noise + text[at + chance.randrange(3) :], 0).output
            self.assertGreaterEqual(len(found), 18)
            self.assertEqual([], [each for each in found if each not in whole])


class Logs(test_store.Case):
    def setUp(self):
        super().setUp()
        self.database.upgrade()

    def append(self, pieces, run=1, since=0):
        with self.database.writing() as connection:
            logs.append(connection, "j", 0, run, pieces)
            return logs.read(connection, "j", 0, since)

    def test_a_piece_that_is_read_again_counts_once(self):
        self.append({0: b"abc"})
        self.assertEqual("abcde", self.append({0: b"abc", 2: b"cde"}).text)
        self.assertEqual("abcde\n[run 2]\nx", self.append({0: b"x"}, run=2).text)

    def test_a_follower_gets_whole_characters(self):
        first = self.append({0: b"a\xc3"})
        self.assertEqual(("a", "ü"), (first.text, self.append({2: b"\xbc"}, since=first.next).text))

    def test_only_the_end_is_kept(self):
        log = self.append({0: b"a" * 100_000 + b"end"})
        self.assertEqual(
            (65536, 100_003 - 65536, "end"), (len(log.text), log.dropped, log.text[-3:])
        )


class Sweeps(testtools.TestCase):
    def test_slurms_forms(self):
        self.assertEqual(([0, 1, 5, 10, 12], 4), sweeps.parse("0-1, 5,10-13:2,5%4", 10))
        for text in ("", "a", "3-1", "1-5%", "1-5%0", "1-5:0", "-1", "1,,2", "1-11"):
            self.assertRaises(exceptions.Error, sweeps.parse, text, 10)
