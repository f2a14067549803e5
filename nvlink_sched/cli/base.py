"""What every command shares, under ``nvlink-sched`` and under ``openstack nvlink``."""

from __future__ import annotations

import argparse
import enum
import inspect
import io
import logging
import sys
import warnings
from typing import TYPE_CHECKING, Any, Iterable, List, Sequence, Tuple

from cliff import command, lister, show

from nvlink_sched import exceptions
from nvlink_sched.cli.common import escaping
from nvlink_sched.fleet import collector

if TYPE_CHECKING:
    from openstack.connection import Connection

Table = Tuple[Sequence[str], List[Any]]
"""The names of the columns, and the rows."""

ONLY_A_PLAN = "This is the plan. Add --apply to carry it out."

_SDK_LOGGERS = ("keystoneauth", "openstack", "urllib3")


class Audience(enum.Enum):
    TENANTS = "for tenants and administrators"
    ADMINISTRATORS = "for administrators"
    NO_CLOUD = "for operators, without a cloud's credentials"


class Command(command.Command):
    """Turns errors into one line and an exit code, which ``openstack`` would not do for us."""

    example = ""
    """Shown by ``--help``: one call a line, without the program's name."""

    audience = Audience.ADMINISTRATORS

    exit_code = 0
    """Set to 1 in ``take_action`` for a finding or a "does not fit"."""

    # `openstack` would otherwise log in first, even for commands that need no cloud.
    auth_required = False

    @property
    def _in_openstack(self) -> bool:
        return hasattr(self.app, "cloud_config")

    def get_epilog(self) -> str:
        program = "openstack nvlink" if self._in_openstack else "nvlink-sched"
        calls = inspect.cleandoc(self.example).splitlines()
        examples = "\n".join(f"  {program} {call}" for call in calls)
        return f"This command is {self.audience.value}.\n\nexample:\n{examples}"

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        self.add_options(parser)
        return parser

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        """Add the command's own arguments to the parser."""

    def connect(self, cloud: str | None = None, region: str | None = None) -> Connection:
        """The cloud given, or else the one that the global options and the environment name."""
        from nvlink_sched.cloud import connection

        app: Any = self.app
        self._quieten()
        if cloud and cloud != app.options.cloud:
            # One cloud's password must not be sent to the others.
            return connection.connect(cloud, region, os_password=False)
        cloud, region = app.options.cloud or None, region or app.options.region_name or None
        if not self._in_openstack:
            return connection.connect(cloud, region)
        # `openstack` has many more global options, such as --os-token and --insecure.
        options = argparse.Namespace(**{**vars(app.options), "region_name": region})
        return connection.connect_with(
            lambda validate: app.cloud_config.get_one(cloud, validate=validate, argparse=options)
        )

    def _quieten(self) -> None:
        """The SDK logs each failure on its way to raising it, which would bury our one line."""
        options: Any = self.app.options
        if not options.debug and options.verbose_level < 2:
            warnings.filterwarnings("ignore", module="openstack|keystoneauth1")
            for name in _SDK_LOGGERS:
                logging.getLogger(name).setLevel(logging.CRITICAL)
            # But only this logger says that the SDK has skipped an unreadable clouds.yaml.
            logging.getLogger("openstack.config").setLevel(logging.WARNING)

    def note(self, message: str) -> None:
        """Print a message to standard error, where it does not disturb ``-f json``."""
        print(escaping.printable(message), file=self.app.stderr)

    def run(self, args: argparse.Namespace) -> int:
        if isinstance(self.app.stdout, io.TextIOWrapper):
            # A name that the locale cannot spell must not make the whole table fail.
            self.app.stdout.reconfigure(errors="backslashreplace")
        collector.collect_rarely()
        try:
            return super().run(args) or self.exit_code
        except BrokenPipeError:
            raise
        except Exception as error:
            # Left to cliff, any error would exit 1, which scripts read as a finding.
            if self.app.options.debug:
                logging.getLogger(__name__).exception("The command failed.")
            self.note(describe(error))
            return (error if isinstance(error, exceptions.Error) else exceptions.Error).exit_code


def describe(error: Exception) -> str:
    """The one line that a person is shown for an error."""
    # An error of osc_lib is how `openstack` says that it has no password.
    if isinstance(error, exceptions.Error) or type(error).__module__ == "osc_lib.exceptions":
        return str(error)
    if isinstance(error, MemoryError):
        return "Ran out of memory. Run this on a machine, or under a limit, that gives it more."
    # The SDK is slow to import, and without it the error cannot be one of its own.
    if "openstack" in sys.modules:
        from nvlink_sched.cloud import connection

        line = connection.describe(error)
        if line is not None:
            return line
    said = " ".join(str(error).split()).rstrip(".")
    return f"{said or 'Failed'} ({type(error).__name__}; --debug shows where)."


class Lister(Command, lister.Lister):
    """A command that prints rows. Give it plain values: it escapes them for each format."""

    def produce_output(
        self, args: argparse.Namespace, column_names: Sequence[str], data: Iterable[Any]
    ) -> int:
        rows = [[escaping.show(value, args.formatter) for value in row] for row in data]
        return super().produce_output(args, column_names, rows)


class ShowOne(Command, show.ShowOne):
    """A command that prints one record."""

    def produce_output(
        self, args: argparse.Namespace, column_names: Sequence[str], data: Iterable[Any]
    ) -> int:
        values = [escaping.show(value, args.formatter) for value in data]
        return super().produce_output(args, column_names, values)
