"""Logs and activity on MariaDB."""

import unittest

from nvlink_sched.topology import examples
from tests.sandbox import base
from tests.sandbox.queueing import activity, commands, local_guests, steps


@unittest.skipUnless(base.has_neutron(), "Neutron is not installed: it is in the `neutron` extra")
class TestOnMariaDB(local_guests.WithCommands, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(1), commands.SETTINGS, neutron=True, production=True)

    def test_a_log_and_a_report_are_kept(self):
        key = self.submit_command("both", "--gpus 1", r"printf '\360\237\230\200 \377\n'")
        self.say("job", "wait", "both")
        self.assertEqual("\U0001f600 \ufffd\n", self.logs("both"))
        self.assertIn("unknown", self.tidied(key, "ended").gpu_hours)

        server = self.boot("gpu.h100.x1", base.ALICE).id
        activity.Activity.report(self, server, {**activity.BUSY, "errors": 1})
        self.until(lambda: self.cli("usage", base.ALICE).rows[0]["active_gpu_hours"], "its hours")
        self.assertEqual([server], [each.server_id for each in self.queue.activity().errors])
