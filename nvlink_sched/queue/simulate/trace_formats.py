"""Read one row of each format of trace. A bad row raises ``ValueError``, with the remedy."""

from __future__ import annotations

import contextlib
import datetime
import math
import re
from typing import Callable, Mapping, NamedTuple, Sequence, TypeVar

from nvlink_sched.files.text import quote
from nvlink_sched.queue.policy.order import CLASSES
from nvlink_sched.queue.simulate.entries import Entry

T = TypeVar("T")

FIELDS = (
    *("arrival_s", "interval_s", "duration_s", "start_s", "end_s", "gpus"),
    *("team", "user", "limit_s", "priority", "preemptible"),
)
FORM = (
    "A trace has the columns arrival_s, duration_s and gpus. --map names others, and the "
    "output of `sacct -P` and SWF are read as they are."
)
_SACCT_COMMAND = (
    "sacct -aXP -S START -o JobID,Account,User,Submit,Start,Elapsed,Timelimit,AllocTRES"
)
_LARGEST = 10**11
_CLOCK = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,6}):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?)")
_UNSET = ("", "unknown", "none")
_NO_LIMIT = ("0", "-1", "unlimited", "infinite", "partition_limit")
_GPUS = re.compile(r"(?:^|,)(?:gres/)?gpu(:[^=,]*?)?[=:]([0-9]{1,9})(?=$|[,(])")


class Skipped(Exception):
    """The row is sound, but is no job that ran on GPUs. The text ends the words "Skipped, as"."""


class Column(NamedTuple):
    name: str
    """In lower case."""
    factor: float = 1


def _number(name: str, written: str, form: str = "a number") -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(written) <= _LARGEST:
            return float(written)
    raise ValueError(
        f"{name} is {quote(written)}. Write {form}. A number is from 0 to {_LARGEST:,}, with a "
        "point for decimals and no other separator."
    )


def _length(name: str, written: str, factor: float = 1) -> float:
    if clock := _CLOCK.fullmatch(written):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return _number(name, written, "seconds, or a length such as 1-12:00:00") * factor


def _time(name: str, written: str, factor: float = 1) -> float:
    if re.match("[0-9]{4}-", written):
        with contextlib.suppress(ValueError):
            found = datetime.datetime.fromisoformat(re.sub("Z$", "+00:00", written))
            return found.replace(tzinfo=found.tzinfo or datetime.timezone.utc).timestamp()
    return _number(name, written, "seconds, or a time such as 2026-03-01T08:00:00") * factor


def _between(start: float, end: float) -> float:
    if end < start:
        raise Skipped("the job ends before it starts")
    return end - start


def _limit(name: str, written: str, factor: float = 1) -> float | None:
    if not written:
        return None
    is_none = re.sub(r"\.0*$", "", written.lower()) in _NO_LIMIT
    return math.inf if is_none else _length(name, written, factor) or math.inf


def _some(gpus: float) -> int:
    if not gpus:
        raise Skipped("the job has no GPUs")
    if not float(gpus).is_integer():
        raise ValueError(f"gpus is {gpus:g}. Write a whole number.")
    return int(gpus)


class CsvReader:
    """Rows must be read in order, since ``interval_s`` counts from the row before."""

    def __init__(self, header: Sequence[str], mapping: Mapping[str, Column]) -> None:
        own = {field: Column(field) for field in FIELDS if field in header}
        self._columns, self._last_arrival = {**own, **mapping}, 0.0
        for column in self._columns.values():
            if column.name not in header:
                raise ValueError(f"has no column {quote(column.name)}, which --map names.")
            if header.count(column.name) > 1:
                raise ValueError(f"has the column {column.name} twice. Remove one.")
        for field, instead in (("arrival_s", "interval_s"), ("duration_s", "end_s"), ("gpus", "")):
            if not self._columns.keys() & {field, instead}:
                raise ValueError(f"has no column {field}. {FORM}")

    def __call__(self, row: Mapping[str, str]) -> Entry:
        cells = {field: row.get(column.name, "") for field, column in self._columns.items()}

        def read(field: str, parse: Callable[[str, str, float], T]) -> T:
            column = self._columns[field]
            return parse(column.name, cells[field], column.factor)

        if "arrival_s" in cells:
            arrival = read("arrival_s", _time)
        else:
            arrival = self._last_arrival = self._last_arrival + read("interval_s", _length)
        gpus = _some(read("gpus", lambda name, written, factor: _number(name, written) * factor))
        if "duration_s" in cells:
            duration = read("duration_s", _length)
        elif any(cells[field].lower() in _UNSET for field in cells.keys() & {"start_s", "end_s"}):
            raise Skipped("the job has not started or not ended")
        else:
            start = read("start_s", _time) if "start_s" in cells else arrival
            duration = _between(start, read("end_s", _time))
        priority = cells.get("priority", "").lower() or "normal"
        if priority not in CLASSES:
            raise ValueError(f"priority is {quote(priority)}. Write one of: {', '.join(CLASSES)}.")
        return Entry(
            arrival=arrival,
            duration=duration,
            gpus=gpus,
            team=cells.get("team") or cells.get("user", ""),
            limit=read("limit_s", _limit) if "limit_s" in cells else None,
            user=cells.get("user", ""),
            priority=priority,
            preemptible=_truth(cells.get("preemptible", "")),
        )


def _truth(written: str) -> bool:
    if written.lower() not in ("", "0", "no", "false", "1", "yes", "true"):
        raise ValueError(f"preemptible is {quote(written)}. Write true or false.")
    return written.lower() in ("1", "yes", "true")


def is_sacct(header: Sequence[str]) -> bool:
    return "gpus" not in header and not {"jobid", "jobidraw", "alloctres"}.isdisjoint(header)


def sacct_reader(header: Sequence[str]) -> Callable[[Mapping[str, str]], Entry]:
    has_length = {"elapsed", "elapsedraw"} & set(header) or {"start", "end"} <= set(header)
    has_gpus = {"alloctres", "reqtres", "allocgres", "reqgres"} & set(header)
    if not (has_length and has_gpus and "submit" in header):
        raise ValueError(f"lacks some of sacct's columns. Run: {_SACCT_COMMAND}")
    return _from_sacct


def _from_sacct(row: Mapping[str, str]) -> Entry:
    def first(*names: str) -> str:
        found = next((row[name] for name in names if row.get(name, "").lower() not in _UNSET), "")
        # To Slurm, 30:00 is half an hour. In other files that form is ambiguous.
        return f"0:{found}" if re.fullmatch("[0-9]{2}:[0-9.]+", found) else found

    job_id = first("jobid", "jobidraw")
    if "." in job_id:
        raise Skipped("the row is a step of a job")
    elapsed = first("elapsedraw", "elapsed")
    has_no_start = not first("start") if "start" in row else not _length("Elapsed", elapsed or "0")
    if has_no_start or "[" in job_id or row.get("state") == "PENDING" or row.get("alloctres") == "":
        raise Skipped("the job has not started")
    # Slurm lists the GPUs in all, and may list them again by type.
    listed = _GPUS.findall(first("alloctres", "allocgres", "reqtres", "reqgres"))
    gpus = _some(sum(int(n) for kind, n in listed if not kind) or sum(int(n) for _, n in listed))
    if elapsed:
        duration = _length("Elapsed", elapsed)
    elif first("end"):
        duration = _between(_time("Start", row["start"]), _time("End", row["end"]))
    else:
        raise Skipped("the job has not ended")
    # A job that waited for another, or for its begin time, arrives when it could first have run.
    return Entry(
        arrival=_time("Submit", first("eligible", "submit")),
        duration=duration,
        gpus=gpus,
        team=first("account", "group", "user"),
        limit=_limit("Timelimit", first("timelimit", "timelimitraw"), factor=60),
        user=first("user", "uid"),
    )


def from_swf(fields: Sequence[str]) -> Entry:
    """A row of the Standard Workload Format, where -1 means unknown. Processors count as GPUs."""
    if len(fields) != 18:
        raise ValueError(f"has {len(fields)} fields, and a row of SWF has 18.")
    known = ["" if re.fullmatch(r"-1(\.0*)?", each) else each for each in fields]
    _, submit, _, run, allocated, _, _, requested, limit, _, status, user, group, *_ = known
    if status in ("2", "3", "4"):
        raise Skipped("the row is a part of a job")
    if not (submit and run) or (status == "5" and not _number("the run time", run)):
        raise Skipped("the job has not run")
    return Entry(
        arrival=_number("the submit time", submit),
        duration=_number("the run time", run),
        gpus=_some(_number("the number of processors", allocated or requested or "0")),
        team=group or user,
        limit=_limit("the requested time", limit),
        user=user,
    )
