"""``host list`` and ``host show``."""

from __future__ import annotations

import argparse

from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, escaping, snapshots
from nvlink_sched.fleet import fleet
from nvlink_sched.reports import audit, hosts, picture


class List(base.Lister):
    """List the GPU hosts, with a map of each one's GPUs.

    The map has one character for each GPU, in PCI order: a letter for each server,
    . for free, # for cordoned, - for reserved, + for held, _ for offline,
    ? for missing and / for sliced.
    """

    example = """
        host list
        host list --zone az1 --sort-column largest_free_group
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        arguments.add_zone(parser, "zone", "only the hosts of this availability zone")
        snapshots.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        snapshot = snapshots.read(self, args)
        snapshots.note_if_empty(self, snapshot)
        fleet.Fleet(snapshot).check_zone(args.zone)
        wanted = (host for host in snapshot.gpu_hosts if args.zone in (None, host.zone))
        return hosts.HostRow._fields, [hosts.summary(snapshot, host) for host in wanted]


class Show(base.Lister):
    """Draw one host's GPUs, groups and servers, and list its GPUs."""

    example = "host show gpu-01"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("host", metavar="HOST", help="its name or its provider's UUID")
        snapshots.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        cloud = self.connect() if args.snapshot is None else None
        snapshot = snapshots.read(self, args, cloud)
        host = fleet.find_host(snapshot, args.host)
        if args.formatter == "table":
            drawing = f"{hosts.drawing(snapshot, host)}\n\n{picture.KEY}\n"
            print(escaping.printable(drawing), file=self.app.stdout)
        for finding in audit.findings(snapshot):
            if finding.host == host.name:
                self.note(str(finding))
        if cloud:
            from nvlink_sched.queue import client

            for sentence in client.gpu_errors(cloud, host.id):
                self.note(f"{host.name}: {sentence}")
        return hosts.GpuRow._fields, hosts.gpus(snapshot, host)
