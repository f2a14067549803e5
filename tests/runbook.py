"""Types the commands of docs/runbook.md into a sandbox."""

import functools
import pathlib
import re
import shlex

import fixtures

from nvlink_sched.sandbox import cloud
from tests.sandbox import base

PAGE = base.ROOT / "docs" / "runbook.md"


class RunbookTestCase(base.SandboxTestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)

    def entry(self, title, dates=None):
        """For each command block under a heading, a function that runs it.

        :param dates: what to type in place of the page's dates.
        """
        text = re.search(f"(?ms)^#+ {title}\n(.*?)(^#|\\Z)", PAGE.read_text())[1]
        for written, typed in (dates or {}).items():
            text = text.replace(written, typed)
        blocks = re.findall("(?s)```sh\n(.*?)```", text)
        return [functools.partial(self.type, block) for block in blocks]

    def type(self, lines):
        """Each must exit 0. Returns what they have done."""
        return [
            self.run_program(*shlex.split(line), cwd=self.folder) for line in lines.splitlines()
        ]

    def put_in(self, host, rendered):
        """Give a compute, or with None the controllers, a rendered file. Names their services."""
        self.sandbox.write_nova_conf(host, (self.folder / rendered).read_text())
        return [cloud.compute(host)] if host else cloud.CONTROLLERS

    def move(self, server, flavor=None):
        """Resize a server, or else cold-migrate it."""
        compute = self.admin.compute
        if flavor:
            compute.resize_server(server.id, compute.find_flavor(flavor).id)
        else:
            compute.migrate_server(server.id)
        compute.confirm_server_resize(self.wait(server, "VERIFY_RESIZE"))
        return self.wait(server)
