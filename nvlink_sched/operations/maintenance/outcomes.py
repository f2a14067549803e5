"""What became of each move of a drain, an evacuation or a defrag."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from nvlink_sched.fleet import server_summary
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import Move

REBOOTS = "A cold migration shuts its guest down and boots it on the new host."


class MoveRow(NamedTuple):
    server: str
    server_id: str
    project: str
    source: str
    destination: str | None
    gpus: Sequence[str]
    status: str
    """``planned``, ``begun``, ``moved``, ``failed``, ``stays``, or ``left`` to its job."""
    note: str = ""
    state: str = ""
    """The server's status in Nova, before the move."""
    age: str | None = None


def row(fleet: Fleet, move: Move, status: str, note: str = "") -> MoveRow:
    server = move.server
    project, state, age = server_summary.of(fleet.snapshot, server)
    return MoveRow(
        server=server.name,
        server_id=server.id,
        project=project,
        source=move.source.name,
        destination=move.destination.name if move.destination else None,
        gpus=list(move.gpus),
        status=status,
        note=note,
        state=state,
        age=age,
    )


def planned(fleet: Fleet, moves: Sequence[Move]) -> list[MoveRow]:
    return [row(fleet, move, "begun" if move.begun else "planned") for move in moves]
