"""``gpu convert``."""

from __future__ import annotations

import argparse
from typing import Any

from nvlink_sched.cli import base
from nvlink_sched.cli.common import move_commands, snapshots
from nvlink_sched.fleet.fleet import find_host
from nvlink_sched.fleet.moves import MovePermissions
from nvlink_sched.operations.maintenance import convert_plan
from nvlink_sched.topology import file, lookup


class Convert(move_commands.MovingCommand):
    """Change a host's GPUs between whole and sliced, to what the topology file says.

    With --apply it cordons them and moves their servers away, which reboots those. Once
    they are empty, it prints the steps to take on the host. Run it again after those: it
    checks what the host reports, and returns the GPUs. Exits 1 while steps are left.
    """

    example = """
        gpu convert topology.yaml gpu-01
        gpu convert topology.yaml gpu-01 --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add = parser.add_argument
        add("topology", metavar="TOPOLOGY", help="the file, after `topology slice`")
        add("host", metavar="HOST")
        add("--move-locked", action="store_true", help="move locked servers too; they stay locked")

    def take_action(self, args: argparse.Namespace) -> base.Table:
        from nvlink_sched.operations.maintenance import convert

        name = args.host
        kind = lookup.kind_of(file.load_to_deploy(args.topology), name)
        cloud = self.cloud_of(args)

        def read() -> Any:
            return snapshots.read(self, args, cloud)

        snapshot = read()
        host = find_host(snapshot, name, snapshot.hosts)
        rows = convert_plan.plan(snapshot, kind, name, host)
        if rows and args.apply and cloud:
            permissions = MovePermissions(locked=args.move_locked)
            rows = convert.advance(cloud, read, kind, name, args.timeout, self.note, permissions)

        left = {row.next for row in rows} - {"done"}
        if not rows:
            self.note(f"{name} is as the topology file says.")
        elif left == {"host"}:
            changes = convert_plan.changes(kind, name, host)
            steps = convert_plan.host_steps(changes, name, args.topology)
            for line in (f"These GPUs are empty. On {name}:", *steps, "Then run this again."):
                self.note(line)
        elif left and args.apply:
            self.note("Leave the host as it is: some servers still have these GPUs.")
        elif left:
            self.note(base.ONLY_A_PLAN)
        self.exit_code = int(bool(left))
        return convert_plan.ConversionRow._fields, rows
