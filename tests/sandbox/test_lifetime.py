"""Nothing of a sandbox is left after `down`, Ctrl-C, a kill or a failed start."""

import contextlib
import json
import os
import pathlib
import signal
import socket
import stat
import subprocess

import fixtures
import psutil
import testtools

from nvlink_sched.sandbox.cloud import Sandbox
from tests.sandbox import base, real_guests


class TestLifetime(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.scratch = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        # Too long for a socket's address, and awkward in INI files, URLs and shells.
        self.dir = self.scratch / ("a b$c%d?e'é" + "x" * 110)
        self.sandbox = Sandbox(self.dir)
        self.addCleanup(self.sandbox.down)

    def spawn(self, *args):
        return subprocess.Popen(
            [base.program("nvlink-sched"), *args],
            env=base.environment(TMPDIR=str(self.scratch), OS_DATABASE__CONNECTION="nonsense"),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=base.heed_ctrl_c,
        )

    def call(self, *args, exits=0):
        process = self.spawn("sandbox", *args, "--dir", str(self.dir))
        out, err = process.communicate()
        self.assertEqual(exits, process.returncode, err)
        self.assertNotIn("Traceback", err)
        return out + err

    def processes(self):
        """Found by their working directory, which is not how the sandbox finds them."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cwd().startswith(str(self.scratch)):
                    found.append(process)
        return found

    def interrupt_up(self, number):
        up = self.spawn("sandbox", "up", "--dir", str(self.dir))
        base.wait_for(lambda: len(self.processes()) > 2, "services to start")
        os.killpg(up.pid, number)
        self.assertNotIn("Traceback", up.communicate()[1])
        self.assertNotEqual(0, up.returncode)

    def test_up_status_down(self):
        self.assertIn("OS_CLOUD=sandbox", self.call("up"))
        self.assertIn("already running", self.call("up", exits=2))
        services = json.loads(self.call("status", "-f", "json"))
        self.assertEqual(["up"] * 9, [service["state"] for service in services])

        ports = set(self.sandbox.state.ports.values())
        sockets = [each for process in self.processes() for each in process.net_connections()]
        listening = {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}
        self.assertEqual({("127.0.0.1", port) for port in ports}, listening)
        self.assertEqual(0o700, stat.S_IMODE(self.dir.stat().st_mode))
        secrets = [secret.encode() for secret in self.sandbox.state.passwords.values()]
        for path in filter(pathlib.Path.is_file, self.dir.rglob("*")):
            if any(secret in path.read_bytes() for secret in secrets):
                self.assertEqual(0o600, stat.S_IMODE(path.stat().st_mode), path)

        self.sandbox.stop("nova-scheduler")
        self.assertIn("nova-scheduler down", self.call("status", "-f", "value", exits=1))
        self.assertIn("No service is named", self.call("restart", "nova-schedular", exits=2))
        self.call("restart", "nova-scheduler")
        self.call("status")

        self.call("down")
        self.assertEqual([], self.processes())
        self.assertFalse(self.dir.exists())
        for port in ports:
            self.assertRaises(ConnectionError, socket.create_connection, ("127.0.0.1", port))
        self.assertIn("No sandbox is running", self.call("status", exits=1))

    def test_ctrl_c(self):
        self.interrupt_up(signal.SIGINT)
        self.assertEqual([], self.processes())

    def test_up_is_killed(self):
        self.interrupt_up(signal.SIGKILL)
        base.wait_for(lambda: not self.processes(), "the services to end")

    def test_a_failed_start(self):
        conf = self.scratch / "bad.conf"
        conf.write_text("[filter_scheduler]\nenabled_filters = NoSuchFilter\n")
        said = self.call("up", "--controller-conf", str(conf), exits=2)
        self.assertRegex(said, "nova-scheduler failed to start: .*NoSuchFilter")
        self.assertEqual([], self.processes())
        self.assertIn("NoSuchFilter", self.sandbox.layout.log("nova-scheduler").read_text())

    def test_the_demo(self):
        out = self.demo()
        self.assertRegex(out, r"server-2 +\. # \. # \. \. \. \. +one NVLink group")
        self.assertIn("Refused: No host has 2 free h100 GPUs in one NVLink group.", out)
        self.assertNotIn("SPLIT", out)

    def test_the_demo_of_stock_nova(self):
        self.assertRegex(self.demo("--stock"), "server-7 .* SPLIT")

    def test_the_demo_of_the_queue(self):
        told = self.demo("--queue")
        self.assertRegex(told, "(?s)It lands on hgx-2.*has 8 GPUs of hgx-1")
        self.assertEqual(not real_guests.obstacle(), "GPU 7: NVIDIA H100\n  It has ended." in told)

    def demo(self, *args):
        process = self.spawn("demo", *args)
        out, err = process.communicate()
        self.assertEqual(0, process.returncode, err)
        self.assertEqual([], self.processes())
        self.assertEqual([], list(self.scratch.iterdir()))
        return out
