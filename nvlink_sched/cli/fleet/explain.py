"""``explain``."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, snapshots
from nvlink_sched.fleet.fleet import Fleet, matching, only
from nvlink_sched.reports import explain

if TYPE_CHECKING:
    from openstack.connection import Connection


class Explain(snapshots.GpuLister):
    """Show, host by host, where a flavor or a server would land or why it cannot.

    For a full host it names the fewest servers that would have to leave. A server
    that has a host is explained as a cold migration. Exits 1 if the request does
    not fit, or if the server's GPUs are not one group.

    A member sees no hosts. They get the reason that their server was refused for,
    whether its flavor fits now, and what their quota allows.
    """

    audience = base.Audience.TENANTS
    example = """
        explain gpu.h100.x8
        explain gpu.gb200.x4.clique --count 8 --project research
        explain train-7
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("subject", metavar="FLAVOR|SERVER", help="a name or an id; flavors are tried first")
        add("--count", type=arguments.count, help="servers of the flavor in one request")
        arguments.add_zone(parser, "zone", "the availability zone that the request names")
        add("--project", help="also check this project's flavor access and GPU limits")
        add(
            "--anti-affinity",
            action="store_true",
            help="the request is for a new server group with one server a host",
        )
        snapshots.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        cloud = self.connect() if args.snapshot is None else None
        if cloud and not snapshots.is_administrator(cloud):
            return self._for_member(cloud, args)
        snapshot = snapshots.read(self, args, cloud)
        fleet = Fleet(snapshot)
        if matching(snapshot.flavors, args.subject):
            fleet.check_zone(args.zone)
            found = explain.flavor(
                fleet,
                fleet.flavor(args.subject),
                args.count or 1,
                args.zone,
                snapshots.project_id(snapshot, args.project),
                args.anti_affinity,
            )
        else:
            names = [flavor.name for flavor in fleet.flavors] + [s.name for s in snapshot.servers]
            servers = matching(snapshot.servers, args.subject)
            server = only("GPU flavor or server", args.subject, servers, names)
            if args.count or args.zone or args.project or args.anti_affinity:
                raise exceptions.Error(
                    "--count, --zone, --project and --anti-affinity go with a flavor, not a server."
                )
            found = explain.server(fleet, server)
        self._summary = found.summary
        self.exit_code = 0 if found.fits else 1
        return explain.Row._fields, found.rows

    def _for_member(self, cloud: Connection, args: argparse.Namespace) -> base.Table:
        from nvlink_sched.operations import member_explain

        if args.project or args.anti_affinity:
            raise exceptions.Error("--project and --anti-affinity need an administrator's login.")
        rows = member_explain.explain(cloud, args.subject, args.count or 1, args.zone)
        self._summary = [row.reason for row in rows if row.ok is False]
        self.exit_code = 1 if self._summary else 0
        return member_explain.CheckRow._fields, rows

    def produce_output(self, *args: Any) -> int:
        # The summary comes last, so that it is still on the screen after a thousand rows.
        result = super().produce_output(*args)
        self.app.stdout.flush()
        for line in self._summary:
            self.note(line)
        return result
