"""``host list`` and ``host show``."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, escaping, snapshots


class List(base.Lister):
    """List the GPU hosts, with a map of each one's GPUs.

    The map has one character for each GPU, in PCI order: a letter for each server,
    . for free, # for cordoned, - for reserved, + for held, ? for missing
    and / for sliced.
    """

    example = """
        host list
        host list --zone az1 --sort-column largest_free_group
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        arguments.add_zone(parser, "zone", "only the hosts of this availability zone")
        snapshots.add_options(parser)
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[Sequence[str], list[Any]]:
        from nvlink_sched.fleet.fleet import Fleet
        from nvlink_sched.reports import hosts

        snapshot = snapshots.read(self, parsed_args)
        snapshots.note_if_empty(self, snapshot)
        Fleet(snapshot).check_zone(parsed_args.zone)
        wanted = (host for host in snapshot.gpu_hosts if parsed_args.zone in (None, host.zone))
        return hosts.HostRow._fields, [hosts.summary(snapshot, host) for host in wanted]


class Show(base.Lister):
    """Draw one host's GPUs, groups and servers, and list its GPUs."""

    example = "host show gpu-01"

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("host", metavar="HOST", help="its name or its provider's UUID")
        snapshots.add_options(parser)
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[Sequence[str], list[Any]]:
        from nvlink_sched.fleet import fleet
        from nvlink_sched.reports import hosts, picture

        snapshot = snapshots.read(self, parsed_args)
        host = fleet.find_host(snapshot, parsed_args.host)
        if parsed_args.formatter == "table":
            drawing = f"{hosts.drawing(snapshot, host)}\n\n{picture.KEY}\n"
            print(escaping.printable(drawing), file=self.app.stdout)
        for problem in hosts.problems(host):
            self.note(f"{host.name}: {problem}.")
        return hosts.GpuRow._fields, hosts.gpus(snapshot, host)
