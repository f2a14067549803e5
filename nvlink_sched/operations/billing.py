"""Each project's GPU-hours over a period, and what they cost."""

from __future__ import annotations

import contextlib
import datetime
import decimal
from typing import IO, Mapping, NamedTuple

from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import calls, history
from nvlink_sched.fleet.demand import Demands
from nvlink_sched.fleet.server_history import Period, ServerHistory
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.reports import usage

_UTC = datetime.timezone.utc


class Line(NamedTuple):
    project_id: str
    project: str
    model: str
    gpus_now: int
    gpu_hours: float
    price: float | None = None
    cost: float | None = None
    user_id: str = ""
    server_id: str = ""
    server_name: str = ""
    active_gpu_hours: float | None = None
    idle_gpu_hours: float | None = None
    stopped_gpu_hours: float | None = None
    unknown_gpu_hours: float | None = None
    """Only the queue's ledger gives the user, the server and these four."""
    user: str = ""


class Statement(NamedTuple):
    lines: list[Line]
    resized: list[str]
    """The ids of servers that are counted at their last flavor, though they were resized."""


def period(start: datetime.datetime | None, end: datetime.datetime | None) -> Period:
    """The period to bill: by default, from the start of the month until now."""
    now = datetime.datetime.now(_UTC).replace(microsecond=0)
    end = min(end or now, now)
    if start is None:
        # An end at the turn of the month means the month before.
        last = end - datetime.timedelta(seconds=1)
        start = datetime.datetime(last.year, last.month, 1, tzinfo=_UTC)
    if start >= end:
        raise exceptions.Error("--start must be in the past, and before --end.")
    return Period(start, end)


def statement(
    cloud: Connection,
    snapshot: Snapshot,
    during: Period,
    project_id: str | None,
    progress: IO[str],
) -> Statement:
    """A line for each project and model, from Nova's records."""
    if snapshot.unseen:
        raise exceptions.Error(history.CELL_DOWN)
    demands = Demands(snapshot)

    def wanted(server: ServerHistory) -> bool:
        return project_id in (None, server.project_id) and bool(
            usage.gpus_of(server.flavor, demands)
        )

    with contextlib.closing(calls.Calls(cloud, progress)) as reading:
        servers = history.read(reading, during, wanted)
    hours, held = usage.gpu_hours(servers, demands, during), usage.gpus_now(snapshot)

    lines = []
    for project, model in {*hours, *held}:
        if project_id in (None, project):
            name, now = snapshot.projects.get(project, ""), held[project, model]
            rounded = round(hours.get((project, model), 0.0), 4)
            lines.append(Line(project, name, model, gpus_now=now, gpu_hours=rounded))
    return Statement(lines, usage.resized(servers, during))


def priced(line: Line, prices: Mapping[str, decimal.Decimal]) -> Line:
    """The cost is worked out from the hours as shown, so that anyone can check the line.

    :param prices: of one GPU-hour, by model.
    """
    if (price := prices.get(line.model)) is None:
        return line
    cost = decimal.Decimal(str(line.gpu_hours)) * price
    cents = cost.quantize(decimal.Decimal("0.01"), decimal.ROUND_HALF_UP)
    return line._replace(price=float(price), cost=float(cents))
