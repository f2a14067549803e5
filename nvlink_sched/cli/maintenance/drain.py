"""``host drain``."""

from __future__ import annotations

import argparse

from nvlink_sched.cli import base
from nvlink_sched.cli.common import move_commands, snapshots
from nvlink_sched.cli.common.arguments import NAME_LIST
from nvlink_sched.fleet.fleet import find_host
from nvlink_sched.fleet.moves import Move, MovePermissions
from nvlink_sched.operations.maintenance import cordon, drain_plan, outcomes


class Drain(move_commands.MovingCommand):
    """Empty a host by cold migrations that keep every server on one NVLink group.

    A cold migration reboots the guest. Servers stay in their zone, cell and clique.
    With --apply it disables the host's compute service, moves one server at a time,
    and stops at the first surprise; run it again to go on. Exits 1 if a server stays.
    """

    example = """
        host drain gpu-01
        host drain gpu-01 --apply
        host drain gpu-01 --gpu 3 --move-locked --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add = parser.add_argument
        add("host", metavar="HOST")
        add(
            "--gpu",
            metavar="GPU,...",
            help="cordon and empty only these, by number or address; the host stays enabled",
            **NAME_LIST,
        )
        add("--move-locked", action="store_true", help="move locked servers too; they stay locked")

    def owns(self, move: Move) -> bool:
        return self._host in (move.source.name, move.source.node, move.source.id)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        self._host = args.host
        act = self._apply if args.apply else self._plan
        rows = act(args, MovePermissions(locked=args.move_locked))
        return outcomes.MoveRow._fields, rows

    def _apply(
        self, args: argparse.Namespace, permissions: MovePermissions
    ) -> list[outcomes.MoveRow]:
        from nvlink_sched.operations.maintenance import drain

        cloud = self.cloud_of(args)
        assert cloud is not None
        rows, empty = drain.run(
            cloud,
            lambda: snapshots.read(self, args, cloud),
            args.host,
            args.timeout,
            self.note,
            args.gpu,
            permissions,
        )
        self.exit_code = 0 if empty else 1
        return rows

    def _plan(
        self, args: argparse.Namespace, permissions: MovePermissions
    ) -> list[outcomes.MoveRow]:
        _, fleet, begun = self.begin(args)
        host = find_host(fleet.snapshot, args.host)
        addresses = [step.address for step in cordon.plan(fleet.snapshot, host, args.gpu, True)]
        if addresses:
            self.note(f"--apply first cordons {', '.join(addresses)}.")
        elif host.enabled:
            self.note(f"--apply first disables {host.name}, so that no new server lands on it.")
        plan = drain_plan.plan(fleet, host, addresses, permissions)
        rows = self.show_plan(fleet, [*begun, *plan.moves])
        rows += drain_plan.report_staying(fleet, host, plan, self.note)
        if not rows:
            self.note(f"{' and '.join(addresses) or host.name} has no server.")
        self.exit_code = 1 if plan.staying else 0
        return rows
