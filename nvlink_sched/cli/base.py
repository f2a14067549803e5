"""What every command shares, under ``nvlink-sched`` and under ``openstack nvlink``."""

from __future__ import annotations

import argparse
import inspect
import sys
from typing import TYPE_CHECKING, Any

from cliff import command, lister, show

from nvlink_sched import exceptions

if TYPE_CHECKING:
    from openstack.connection import Connection


class Command(command.Command):
    """Turns errors into one line and an exit code, which ``openstack`` would not do for us."""

    example = ""
    """Shown by ``--help``: one call a line, without the program's name."""

    exit_code = 0
    """Set to 1 in ``take_action`` for a finding or a "does not fit"."""

    # `openstack` would otherwise log in first, even for commands that need no cloud.
    auth_required = False

    def get_epilog(self) -> str:
        program = "openstack nvlink" if hasattr(self.app, "client_manager") else "nvlink-sched"
        calls = inspect.cleandoc(self.example).splitlines()
        return "example:\n" + "\n".join(f"  {program} {call}" for call in calls)

    def connect(self) -> Connection:
        """The cloud that the global options and the environment name."""
        from nvlink_sched.cloud import connection

        options: Any = self.app.options
        return connection.connect(options.cloud or None, options.region_name or None)

    def note(self, message: str) -> None:
        """Tell the person something without disturbing ``-f json``."""
        print(message, file=self.app.stderr)

    def run(self, parsed_args: argparse.Namespace) -> int:
        try:
            return super().run(parsed_args) or self.exit_code
        except exceptions.Error as error:
            self.note(str(error))
            return error.exit_code
        except Exception as error:
            # The SDK is slow to import, and without it the error cannot be one of its own.
            if "openstack" not in sys.modules:
                raise
            from nvlink_sched.cloud import connection

            line = connection.describe(error)
            if line is None:
                raise
            self.note(line)
            return exceptions.Error.exit_code


class Lister(Command, lister.Lister):
    """A command that prints rows."""


class ShowOne(Command, show.ShowOne):
    """A command that prints one record."""
