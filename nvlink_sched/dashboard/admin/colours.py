"""Paint the map's GPUs that are in use, by project or by what they are doing."""

from __future__ import annotations

import collections
import statistics
from typing import Callable, Iterable, NamedTuple, Sequence

from django.utils.translation import gettext_lazy as _

from nvlink_sched.fleet import owners
from nvlink_sched.fleet.snapshot import Server, Snapshot
from nvlink_sched.queue import schema
from nvlink_sched.reports.overview import Box, Tile

_PROJECT_COLOURS = 8


class Paint(NamedTuple):
    kind: str
    """A class of the style sheet."""
    mark: str
    label: str


class Palette(NamedTuple):
    key: Sequence[Paint]
    of_server: Callable[[Server], Paint]


_OTHERS = Paint("others", "*", _("other projects"))
_ACTIVE = Paint("active", "A", _("active"))
_PARTLY = Paint("partly-active", "P", _("active less than half the time"))
_IDLE = Paint("idle", "I", _("idle"))
_STOPPED = Paint("stopped", "S", _("stopped"))
_UNKNOWN = Paint("unknown", "U", _("reports nothing"))


def by_project(snapshot: Snapshot) -> Palette:
    """The projects with the most GPUs each get a colour."""
    holders = (snapshot.server_of(gpu.consumer) for _, gpu in snapshot.gpus.values())
    counts = collections.Counter(server.project_id for server in holders if server)
    # In the order of their names, so that the colours stay when the counts change a little.
    largest = sorted(
        (owners.project(snapshot, key), key) for key, _ in counts.most_common(_PROJECT_COLOURS)
    )
    paints = {
        key: Paint(f"project-{number}", str(number), name)
        for number, (name, key) in enumerate(largest, start=1)
    }
    listed = [*paints.values(), *[_OTHERS] * (len(counts) > len(paints))]
    return Palette(listed, lambda server: paints.get(server.project_id, _OTHERS))


def by_activity(reports: Iterable[schema.ServerActivity]) -> Palette:
    """A guest numbers its GPUs in its own way, so all GPUs of a server get one colour."""
    shares = {
        each.server_id: [gpu.active for gpu in each.gpus if gpu.active is not None]
        for each in reports
    }

    def of_server(server: Server) -> Paint:
        if server.status in schema.STOPPED_STATUSES:
            return _STOPPED
        if not (known := shares.get(server.id)):
            return _UNKNOWN
        return _ACTIVE if statistics.mean(known) >= 0.5 else _PARTLY if any(known) else _IDLE

    return Palette([_ACTIVE, _PARTLY, _IDLE, _STOPPED, _UNKNOWN], of_server)


def painted(snapshot: Snapshot, tile: Tile, palette: Palette) -> Tile:
    """A GPU that is out of service, or that has a finding, keeps the look that says so."""

    def paint(box: Box) -> Box:
        server = snapshot.server_of(box.holder)
        if server is None or box.kind not in ("used", "used fenced"):
            return box
        own = palette.of_server(server)
        return box._replace(kind=f"{box.kind} {own.kind}", mark=own.mark)

    return tile._replace(boxes=list(map(paint, tile.boxes)))
