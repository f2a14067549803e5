"""What ``host drain`` and ``defrag`` share: showing a plan of moves, and carrying it out."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from nvlink_sched import exceptions
from nvlink_sched.cli import arguments, views

if TYPE_CHECKING:
    from openstack.connection import Connection

    from nvlink_sched.reports.fleet import Fleet
    from nvlink_sched.reports.moves import Move


class Row(NamedTuple):
    server: str
    server_id: str
    project: str
    source: str
    destination: str | None
    gpus: Sequence[str]
    status: str
    """``planned``, ``begun``, ``moved``, ``failed`` or ``stays``."""
    note: str = ""


class MovingCommand(views.GpuLister):
    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        add = parser.add_argument
        add("--apply", action="store_true", help="make the moves; without this, only show them")
        add(
            "--timeout",
            metavar="DURATION",
            type=arguments.seconds,
            default=3600.0,
            help="how long each step of one move may take (default: 1h)",
        )
        views.add_options(parser)
        return parser

    def begin(self, args: argparse.Namespace) -> tuple[Connection | None, Fleet, list[Move]]:
        """The cloud, the fleet as it will be after this user's unfinished moves, and those."""
        from nvlink_sched.reports import resume
        from nvlink_sched.reports.fleet import Fleet

        if args.snapshot is not None:
            if args.apply:
                raise exceptions.Error("--apply plans from the cloud as it is. Drop --snapshot.")
            return None, Fleet(views.read(self, args)), []
        cloud = self.connect()
        snapshot = views.read(self, args, cloud)
        begun = [move for move in resume.begun(snapshot, cloud.current_user_id) if self.owns(move)]
        return cloud, Fleet(resume.finished(snapshot, begun)), begun

    def owns(self, move: Move) -> bool:
        """Whether an interrupted run of this command could have begun a move."""
        return True

    def carry_out(
        self,
        cloud: Connection | None,
        fleet: Fleet,
        moves: Sequence[Move],
        args: argparse.Namespace,
    ) -> list[Row]:
        """One row for each move. After a surprise the exit code is 1."""
        rows = [self.row(fleet, move, "begun" if move.begun else "planned") for move in moves]
        if moves:
            self.note("A cold migration shuts its guest down and boots it on the new host.")
        if not (args.apply and cloud):
            if moves:
                self.note("This is the plan. Add --apply to carry it out.")
            return rows

        from nvlink_sched.cloud import mover

        for number, move in enumerate(moves):
            where = move.destination.name if move.destination else "a host that Nova chooses"
            self.note(
                f"[{number + 1}/{len(moves)}] {move.server.name}: {move.source.name} to {where}"
            )
            worker = mover.Mover(cloud, fleet, args.timeout, lambda step: self.note(f"  {step}"))
            try:
                rows[number] = self.row(fleet, worker.carry_out(move), "moved")
            except mover.Surprise as surprise:
                rows[number] = self.row(fleet, move, "failed", str(surprise))
                self.note(f"Stopped. {surprise} Run this again to plan from here.")
                self.exit_code = 1
                break
        return rows

    def row(self, fleet: Fleet, move: Move, status: str, note: str = "") -> Row:
        server = move.server
        return Row(
            server=server.name,
            server_id=server.id,
            project=fleet.snapshot.projects.get(server.project_id, server.project_id),
            source=move.source.name,
            destination=move.destination.name if move.destination else None,
            gpus=list(move.gpus),
            status=status,
            note=note,
        )
