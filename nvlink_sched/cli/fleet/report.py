"""``report``."""

from __future__ import annotations

import argparse

from nvlink_sched.cli import base
from nvlink_sched.cli.common import snapshots
from nvlink_sched.files import atomic


class Report(base.Command):
    """Write the fleet's GPU map, capacity, fragmentation and findings as one page.

    The page loads nothing from anywhere. It names hosts and every project's servers.
    """

    example = "report --html fleet.html"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--html",
            metavar="FILE",
            nargs="?",
            const="-",
            required=True,
            help="where to write the page (default: standard output)",
        )
        snapshots.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> None:
        from nvlink_sched.reports.page import render

        snapshot = snapshots.read(self, args)
        snapshots.note_if_empty(self, snapshot)
        if args.html == "-":
            self.app.stdout.write(render.page(snapshot))
        else:
            atomic.write(args.html, render.page(snapshot))
            self.note(f"Wrote {args.html}.")
