"""``host evacuate``."""

from __future__ import annotations

import argparse

from nvlink_sched.cli import base
from nvlink_sched.cli.common import move_commands, snapshots
from nvlink_sched.cli.common.arguments import NAME_LIST
from nvlink_sched.fleet import fleet
from nvlink_sched.fleet.moves import MovePermissions
from nvlink_sched.operations.maintenance import outcomes


class Evacuate(move_commands.MovingCommand):
    """Rebuild a dead host's servers elsewhere, each on one NVLink group.

    Their local disks are lost, and the plan says whose. --apply needs the host to
    be powered off and forced down. The largest servers go first, and a job keeps
    to one clique. The queue's jobs are left to their own restarts. Exits 1 if
    another server stays.
    """

    example = """
        host evacuate gpu-01
        host evacuate gpu-01 --exclude-server notebook --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add = parser.add_argument
        add("host", metavar="HOST")
        add(
            "--exclude-server",
            metavar="NAME,...",
            help="leave these where they are, so that their disks return with the host",
            **NAME_LIST,
        )
        add("--move-locked", action="store_true", help="evacuate locked servers too")
        add("--include-jobs", action="store_true", help="evacuate the servers of jobs too")

    def take_action(self, args: argparse.Namespace) -> base.Table:
        from nvlink_sched.operations.maintenance.evacuate import Evacuation

        cloud = self.cloud_of(args)
        snapshot = snapshots.read(self, args, cloud)
        host = fleet.find_host(snapshot, args.host)
        servers = snapshot.servers_on(host)
        names = [each.name for each in servers]
        spared = (
            fleet.only("server on that host", key, fleet.matching(servers, key), names).id
            for key in args.exclude_server
        )
        permissions = MovePermissions(locked=args.move_locked, spared_servers=frozenset(spared))
        evacuation = Evacuation(host, permissions, args.include_jobs)
        if cloud and args.apply:
            rows = evacuation.run(
                cloud, snapshot, lambda: snapshots.read(self, args, cloud), args.timeout, self.note
            )
        else:
            rows = evacuation.plan(snapshot, self.note)
            if any(row.status == "planned" for row in rows):
                self.note(base.ONLY_A_PLAN)
        if not rows:
            self.note(f"{host.name} has no server.")
        self.exit_code = int(any(row.status in ("stays", "failed") for row in rows))
        return outcomes.MoveRow._fields, rows
