"""The queue is killed at each step: one copy on SQLite, and two on MariaDB."""

from nvlink_sched.topology import examples
from tests.production import surviving
from tests.sandbox import base
from tests.sandbox.queueing import steps


class TestOneCopy(surviving.Surviving, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), surviving.SETTINGS)


class TestTwoCopies(surviving.Surviving, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), surviving.SETTINGS, production=True)
    copies = ("first", "second")
