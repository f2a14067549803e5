"""``hold list``."""

from __future__ import annotations

import argparse

from nvlink_sched.cli import base
from nvlink_sched.cli.common import snapshots
from nvlink_sched.reports import closures


class List(snapshots.GpuLister):
    """List every cordon, hold, maintenance window and disabled GPU host, with its reason.

    A row without GPUs is about the whole host.
    """

    example = "hold list"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        snapshots.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        return closures.Closure._fields, closures.of_cloud(snapshots.read(self, args))
