"""The queue is killed at each step: one copy on SQLite, and two on MariaDB."""

from nvlink_sched.sandbox import cloud as sandbox_cloud
from nvlink_sched.topology import examples
from tests.production import surviving
from tests.sandbox import base
from tests.sandbox.queueing import steps


class TestOneCopy(surviving.Surviving, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), surviving.SETTINGS)


class TestTwoCopies(surviving.Surviving, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), surviving.SETTINGS, production=True)
    copies = ("first", "second")

    def test_the_health_check_follows_the_database(self):
        url = f"{self.sandbox.state.url(sandbox_cloud.QUEUE)}/healthcheck"

        def health():
            reply = self.admin.session.get(url, authenticated=False, raise_exc=False)
            self.assertRegex(reply.headers["X-OpenStack-Request-ID"], "^req-")
            return reply.status_code, reply.text

        self.assertEqual((200, "OK"), health())
        self.sandbox.stop("mariadb")
        try:
            self.assertEqual((503, "The database cannot be read."), health())
        finally:
            self.sandbox.restart("mariadb")
        self.assertEqual((200, "OK"), health())
