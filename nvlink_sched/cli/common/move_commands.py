"""What ``host drain`` and ``defrag`` share: showing a plan of moves, and carrying it out."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Sequence

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import snapshots
from nvlink_sched.cli.common.arguments import DURATION
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import Move
from nvlink_sched.operations.maintenance import outcomes, resume
from nvlink_sched.operations.maintenance.outcomes import MoveRow

if TYPE_CHECKING:
    from openstack.connection import Connection


class MovingCommand(snapshots.GpuLister):
    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--apply", action="store_true", help="make the moves; without this, only show them")
        add(
            "--timeout",
            default=3600.0,
            help="how long each step of one move may take (default: 1h)",
            **DURATION,
        )
        snapshots.add_options(parser)

    def begin(self, args: argparse.Namespace) -> tuple[Connection | None, Fleet, list[Move]]:
        """The connection, the fleet after this user's unfinished moves, and those moves."""
        cloud = self.cloud_of(args)
        snapshot = snapshots.read(self, args, cloud)
        if cloud is None:
            return None, Fleet(snapshot), []
        return (cloud, *resume.take_up(snapshot, cloud.current_user_id, self.owns))

    def cloud_of(self, args: argparse.Namespace) -> Connection | None:
        """The connection; None where the plan is made from a saved snapshot."""
        if args.snapshot is not None and args.apply:
            raise exceptions.Error("--apply plans from the cloud as it is. Drop --snapshot.")
        return self.connect() if args.snapshot is None else None

    def owns(self, move: Move) -> bool:
        """Whether an interrupted run of this command could have begun a move."""
        return True

    def carry_out(
        self,
        cloud: Connection | None,
        fleet: Fleet,
        moves: Sequence[Move],
        args: argparse.Namespace,
    ) -> list[MoveRow]:
        """One row for each move. If a move fails, the exit code is 1."""
        if not (args.apply and cloud):
            return self.show_plan(fleet, moves)
        from nvlink_sched.operations.maintenance import mover

        rows = mover.carry_out(cloud, fleet, moves, args.timeout, self.note)
        if any(row.status == "failed" for row in rows):
            self.exit_code = 1
        return rows

    def show_plan(self, fleet: Fleet, moves: Sequence[Move]) -> list[MoveRow]:
        if moves:
            self.note(outcomes.REBOOTS)
            self.note(base.ONLY_A_PLAN)
        return outcomes.planned(fleet, moves)
