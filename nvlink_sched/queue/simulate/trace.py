"""Read a trace: CSV with a row for each job, the output of ``sacct -P``, or SWF."""

from __future__ import annotations

import collections
import csv
import functools
import io
import math
import os
import re
import unicodedata
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched import exceptions
from nvlink_sched.files import text
from nvlink_sched.queue.simulate import trace_formats
from nvlink_sched.queue.simulate.entries import Entry
from nvlink_sched.queue.simulate.trace_formats import Column, Skipped

MAX_BYTES = 32 << 20
MAX_JOBS = 200_000
_MOST_TITLE_LINES = 100
_OVERRUN_S = 300
"""A scheduler takes some time to stop a job at its limit."""
_PAST_ITS_LIMIT = "Warning: replayed without a limit, as the job ran longer than its limit"
_SWF_ROW = re.compile(r"\s*[0-9]+(\s+-?[0-9.]+){17}\s*")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")

_Row = Callable[[], Entry]


class Trace(NamedTuple):
    entries: list[Entry]
    """In the order of arrival."""
    notes: list[str]
    """On the rows that were skipped or changed."""


def load(path: str | os.PathLike[str], columns: Mapping[str, Column] | None = None) -> Trace:
    """As with projects, case does not tell two teams or users apart.

    :param columns: where a CSV file has our fields, if not under their own names.
    """
    lines = io.StringIO(text.read(path, MAX_BYTES)).readlines()
    entries = []
    noted: dict[str, list[int]] = collections.defaultdict(list)
    spellings: dict[str, str] = {}

    def first_spelling(name: str) -> str:
        return spellings.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)

    for line, read in _rows(path, lines, columns or {}):
        try:
            entry = read()
        except Skipped as cause:
            noted[f"Skipped, as {cause}"].append(line)
            continue
        except ValueError as error:
            raise exceptions.InputError(path, line, str(error)) from None
        if entry.limit is not None and entry.duration > entry.limit:
            is_wrong = entry.duration > entry.limit + min(_OVERRUN_S, entry.limit)
            entry = entry._replace(limit=math.inf if is_wrong else entry.duration)
            if is_wrong:
                noted[_PAST_ITS_LIMIT].append(line)
        entries.append(
            entry._replace(team=first_spelling(entry.team), user=first_spelling(entry.user))
        )
        if len(entries) > MAX_JOBS:
            problem = f"a trace has at most {MAX_JOBS:,} jobs. Replay it in parts."
            raise exceptions.InputError(path, line, problem)

    notes = [
        f"{what}: line {first}{f' and {len(others):,} more' if others else ''}."
        for what, (first, *others) in noted.items()
    ]
    if _PAST_ITS_LIMIT in noted:
        notes.append("If the limits are in minutes, add --map limit_s=COLUMN*60.")
    if not entries:
        raise exceptions.InputError(
            path, None, f"has no jobs. {' '.join(notes) or trace_formats.FORM}"
        )
    entries.sort(key=lambda each: each.arrival)
    # A spreadsheet counts days from 1900, and these are the years 2010 to 2050.
    if 40_000 < entries[0].arrival < entries[-1].arrival < 55_000:
        notes.append("If the arrivals are a spreadsheet's dates, add --map arrival_s=COLUMN*86400.")
    return Trace(entries, notes)


def _rows(
    path: str | os.PathLike[str], lines: Sequence[str], columns: Mapping[str, Column]
) -> Iterator[tuple[int, _Row]]:
    """Each row's line number, and a function that reads the row."""
    data = [(at + 1, line) for at, line in enumerate(lines) if line.strip()[:1] not in ("", ";")]
    if not data:
        return
    if not columns and _SWF_ROW.fullmatch(data[0][1]):
        for number, line in data:
            yield number, functools.partial(trace_formats.from_swf, line.split())
        return

    # A spreadsheet may have a title above the column names, and pasted output has its command.
    wanted = columns["gpus"].name if "gpus" in columns else "gpus"
    headers = (number for number, line in data[:_MOST_TITLE_LINES] if _is_header(line, wanted))
    title = next(headers, data[0][0]) - 1
    header, delimiter = _names(lines[title]), _delimiter(lines[title])
    is_sacct = trace_formats.is_sacct(header) and not columns
    quoting: Any = csv.QUOTE_NONE if is_sacct and delimiter == "|" else csv.QUOTE_MINIMAL
    rows = csv.reader(lines[title:], delimiter=delimiter, quoting=quoting, strict=True)
    try:
        next(rows)
        read = (
            trace_formats.sacct_reader(header)
            if is_sacct
            else trace_formats.CsvReader(header, columns)
        )
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise ValueError(f"has {len(cells)} cells under {len(header)} column names.")
            if delimiter == ";" and (cell := next(filter(_THOUSANDS.fullmatch, cells), None)):
                raise ValueError(
                    f"the point in {cell} may separate thousands. Save the file with commas "
                    "between the cells, and without separators in numbers."
                )
            # Files joined with `cat` have a header each.
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield title + rows.line_num, functools.partial(read, dict(zip(header, cells)))
    except (ValueError, csv.Error) as error:
        raise exceptions.InputError(path, title + rows.line_num, str(error)) from None


def _is_header(line: str, gpus_column: str) -> bool:
    names = _names(line)
    is_a_command = "sacct " in line
    return gpus_column in names or (trace_formats.is_sacct(names) and not is_a_command)


def _delimiter(line: str) -> str:
    return max(",;\t|", key=line.count)


def _names(line: str) -> list[str]:
    return [cell.strip().strip('"').strip().lower() for cell in line.split(_delimiter(line))]
