"""``report``."""

from __future__ import annotations

import argparse
from typing import Any

from nvlink_sched.cli import base
from nvlink_sched.cli.common import snapshots
from nvlink_sched.files import atomic


class Report(base.Command):
    """Write the fleet's GPU map, capacity, fragmentation and findings as one page.

    The page loads nothing from anywhere. It names hosts and every project's servers.
    """

    example = "report --html fleet.html"

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--html",
            metavar="FILE",
            nargs="?",
            const="-",
            required=True,
            help="where to write the page (default: standard output)",
        )
        snapshots.add_options(parser)
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from nvlink_sched.reports.page import render

        snapshot = snapshots.read(self, parsed_args)
        snapshots.note_if_empty(self, snapshot)
        if parsed_args.html == "-":
            self.app.stdout.write(render.page(snapshot))
        else:
            atomic.write(parsed_args.html, render.page(snapshot))
            self.note(f"Wrote {parsed_args.html}.")
