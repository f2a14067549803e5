"""``reporter``."""

from __future__ import annotations

import argparse
import json

from nvlink_sched.cli import base


class Reporter(base.Command):
    """Print user data with which a server reports its GPUs' activity to the queue.

    Jobs with a command report by themselves. As Nova's static vendor data, it reaches
    every server.
    """

    audience = base.Audience.TENANTS
    example = """
        reporter
        reporter --vendor-data
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--vendor-data", action="store_true", help="as JSON, for [api] vendordata_jsonfile_path"
        )

    def take_action(self, args: argparse.Namespace) -> None:
        from nvlink_sched.queue import user_data

        hook = user_data.boothook("reporter")
        print(json.dumps({"cloud-init": hook}) if args.vendor_data else hook, file=self.app.stdout)
