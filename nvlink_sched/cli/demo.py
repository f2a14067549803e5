"""``demo``."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from nvlink_sched.cli import base, flavor
from nvlink_sched.cli import sandbox as sandbox_cli

if TYPE_CHECKING:
    from openstack.connection import Connection

    from nvlink_sched.sandbox.cloud import Sandbox


class Demo(base.Command):
    """Boot GPU servers in a throwaway OpenStack, and draw which GPUs each got.

    Exits 1 if a server was split although the plugin was on.
    """

    example = """
        demo
        demo --stock
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--stock", action="store_true", help="make the same requests of plain Nova"
        )
        return parser

    def take_action(self, args: argparse.Namespace) -> None:
        sandbox = sandbox_cli.open_sandbox(None)
        from nvlink_sched.sandbox import demo, options

        # A failed start leaves its directory, for the log that the error names.
        sandbox_cli.start(sandbox, options.Options(options.hgx(1), stock=args.stock), self.note)
        try:
            if args.stock:
                demo.create_plain_flavors(sandbox)
            else:
                self._publish(sandbox)
            split = demo.Story(sandbox, self._say).tell()
        finally:
            sandbox.down()
        who = "Plain Nova" if args.stock else "With nvlink-sched, Nova"
        self._say(f"\n{who} split {', '.join(split) or 'no server'}.")
        self.exit_code = int(bool(split) and not args.stock)

    def _say(self, line: str) -> None:
        print(line, file=self.app.stdout, flush=True)

    def _publish(self, sandbox: Sandbox) -> None:
        class Publish(flavor.Publish):
            def connect(self, cloud: str | None = None, region: str | None = None) -> Connection:
                # Whatever cloud the environment names, the demo must not touch it.
                return sandbox.connect()

        self._say("\n$ nvlink-sched flavor publish --apply")
        command = Publish(self.app, self.app_args)
        arguments = command.get_parser("flavor publish").parse_args(["--apply"])
        for action, kind, name, detail in command.take_action(arguments)[1]:
            self._say(f"  {action} {kind} {name}  {detail}".rstrip())
