"""Link matrices: ``nvidia-smi topo -m``, ``rocm-smi --showtopo`` and ``amd-smi topology``."""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import Iterator

from nvlink_sched.files import text
from nvlink_sched.model import topology as model
from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.readers.capture import Capture, Values
from nvlink_sched.topology.survey import Place

_LABEL = rf"GPU[0-9]{{1,3}}(?![0-9])|{names.ADDRESS}"
_HEADER = re.compile(rf"(?:(?:{_LABEL})\s*)+")
_LINK = re.compile("NV([1-9][0-9]?)|XGMI")
_CELL = {
    surveys.NVIDIA: re.compile("X|NV[1-9][0-9]?|SYS|SOC|NODE|PHB|PXB|PIX|C2C"),
    surveys.AMD: re.compile("0|SELF|XGMI|PCIE"),
}
_SELF = ("X", "0", "SELF")
_SAME_SWITCH = ("PIX", "PXB")
_NIC_LEGEND = re.compile(r"(?i)\W*(NIC[0-9]{1,3}):\s*([\w.-]+)\W*")
# The tools' other tables have the same shape: weights, hops, bandwidth, peer-to-peer status.
_OTHER = re.compile("[0-9-]+|N/A|OK|[CGT]?NS|U|ENABLED|DISABLED|TRUE|FALSE|C|NC|T|F")
_AGAIN = "Save the whole output again."


@dataclasses.dataclass
class _Row:
    place: Place
    label: str
    cells: list[str]


@dataclasses.dataclass
class _Table:
    place: Place
    header: str = ""
    rows: list[_Row] = dataclasses.field(default_factory=list)

    @property
    def vendor_id(self) -> str | None:
        cells = {cell for row in self.rows for cell in row.cells}
        if cells & {"XGMI", "PCIE"}:
            return surveys.AMD
        is_status = cells & {"OK", "NS", "CNS", "GNS", "TNS"}
        if not is_status and any(map(_CELL[surveys.NVIDIA].fullmatch, cells)):
            return surveys.NVIDIA
        return None


def read(capture: Capture, survey: surveys.Survey) -> bool:
    tables = list(_tables(capture))
    legend = {
        match[1].lower(): match[2].lower()
        for _, line in capture.lines
        if (match := _NIC_LEGEND.fullmatch(line))
    }
    found = False
    for table in tables:
        if table.vendor_id:
            _add(table, table.vendor_id, survey, legend)
            found = True
    if tables and tables[-1].header and not found:
        raise tables[-1].place.error(
            "this table has no link types: it is cut off, or of another kind. Save the whole of "
            "`nvidia-smi topo -m`, `rocm-smi --showtopo` or `amd-smi topology`."
        )
    return found


def _tables(capture: Capture) -> Iterator[_Table]:
    table = None
    for place, line in capture.lines:
        # Bars come from a Markdown table, and quotes and semicolons from a spreadsheet.
        label, *cells = re.sub('[|;"]', " ", line).upper().split() or [""]
        joined = " ".join([label, *cells])
        if not _HEADER.match(joined):
            continue
        is_cell = cells and any(p.fullmatch(cells[0]) for p in (*_CELL.values(), _OTHER))
        if is_cell and re.fullmatch(_LABEL, label) and not re.fullmatch("[0-9]{4}", cells[0]):
            table = table or _Table(place)
            table.rows.append(_Row(place, label, cells))
        elif len(_labels(joined)) > 1 or re.match(r"GPU0 ?(CPU |NIC0|MLX)", joined):
            if table:
                yield table
            table = _Table(place, joined)
    if table:
        yield table


def _labels(header: str) -> list[str]:
    # Not split on spaces: some terminals run the names together.
    match = _HEADER.match(header)
    return re.findall(_LABEL, match[0]) if match else []


def _add(table: _Table, vendor_id: str, survey: surveys.Survey, legend: dict[str, str]) -> None:
    labels = _labels(table.header) or _labels_of_rows(table, vendor_id, survey)
    if len(labels) > model.MAX_GPUS:
        raise table.place.error(f"more than the limit of {model.MAX_GPUS} GPUs on one host.")
    rows = _checked_rows(table, labels, vendor_id)
    index = {
        label: int(label[3:]) if label.startswith("GPU") else position
        for position, label in enumerate(labels)
    }
    if len(set(index.values())) < len(labels) or max(index.values()) > model.MAX_INDEX:
        raise table.place.error(f"the columns do not name one GPU each. {_AGAIN}")

    links = {}
    for (i, one), (j, other) in itertools.combinations(enumerate(rows), 2):
        if one.cells[j] != other.cells[i]:
            raise other.place.error(
                f"the matrix is asymmetric: row {other.label}, column {one.label} is "
                f"{other.cells[i]}, but row {one.label}, column {other.label} is {one.cells[j]}. "
                "Unless the text was edited, that is a hardware fault. Check that link."
            )
        if link := _LINK.fullmatch(one.cells[j]):
            low, high = sorted((index[one.label], index[other.label]))
            links[low, high] = int(link[1] or 0)

    nics = [legend.get(label, label) for label in _nic_labels(table.header, rows)]
    columns: list[int | str] = [*index.values(), *nics]
    same_switch = tuple(
        (index[row.label], column)
        for row in rows
        for column, cell in zip(columns, row.cells)
        if cell in _SAME_SWITCH
    )
    places = {index[row.label]: row.place for row in rows}
    survey.matrices.append(surveys.Matrix(vendor_id, places, links, same_switch))
    sightings = [
        surveys.Sighting(
            row.place,
            index[row.label],
            names.address(row.label),
            vendor_id=vendor_id,
            numa_node=_numa_node(row, table.header, survey.warn),
        )
        for row in rows
    ]
    survey.listings.append(surveys.Listing(sightings))


def _nic_labels(header: str, rows: list[_Row]) -> list[str]:
    """The labels of the columns after the GPUs. Older drivers use the RDMA devices' names."""
    is_link = _CELL[surveys.NVIDIA].fullmatch
    counts = {len(list(itertools.takewhile(is_link, row.cells[len(rows) :]))) for row in rows}
    if len(counts) > 1:
        return []  # A row has lost a cell, so its others would be given to the wrong NICs.
    count = counts.pop()
    after_gpus = _HEADER.sub("", header, count=1).partition("CPU AFFINITY")[0]
    labels = re.findall(r"nic[0-9]+|mlx[45]_[0-9]+|\S+", after_gpus.lower())
    return labels if len(labels) == count else [f"nic{column}" for column in range(count)]


def _labels_of_rows(table: _Table, vendor_id: str, survey: surveys.Survey) -> list[str]:
    """The columns of a matrix whose header ``grep`` took away."""
    labels = list(dict.fromkeys(row.label for row in table.rows))
    if any(_CELL[vendor_id].fullmatch(cell) for cell in table.rows[0].cells[len(labels) :][:1]):
        survey.warn(
            f"{table.place}: the matrix has no header, so its columns after the first "
            f"{len(labels)} are taken for NICs. If this host has more GPUs, the matrix is cut off."
        )
    return labels


def _checked_rows(table: _Table, labels: list[str], vendor_id: str) -> list[_Row]:
    """The rows in the order of the columns, each with a sound cell for every column."""
    rows: dict[str, _Row] = {}
    for row in table.rows:
        if row.label in rows:
            raise row.place.error(f"row {row.label} appears twice. {_AGAIN}")
        if row.label not in labels:
            raise row.place.error(f"row {row.label} has no column in the header. {_AGAIN}")
        rows[row.label] = row
        for column, cell in itertools.zip_longest(labels, row.cells[: len(labels)]):
            where = f"row {row.label}, column {column}"
            if cell is None:
                raise row.place.error(f"the matrix is cut off at {where}. {_AGAIN}")
            if not _CELL[vendor_id].fullmatch(cell):
                raise row.place.error(f"{where} is {text.quote(cell)}, not a link type. {_AGAIN}")
            if (cell in _SELF) != (column == row.label):
                raise row.place.error(
                    f"{where} is {cell}, so a cell or a row is missing or extra. {_AGAIN}"
                )
    for label in labels:
        if label not in rows:
            raise table.rows[-1].place.error(f"the matrix is cut off: no row {label}. {_AGAIN}")
    for row in table.rows:
        for position, cell in enumerate(row.cells[len(labels) :], len(labels)):
            if _LINK.fullmatch(cell):
                raise row.place.error(
                    f"the matrix is cut off: row {row.label} has {cell} in column "
                    f"GPU{position}, which has no row. {_AGAIN}"
                )
    return [rows[label] for label in labels]


def _numa_node(row: _Row, header: str, warn: surveys.Warn) -> int | None:
    """After the links come the CPUs and the NUMA nodes. Grace lists the CPU's node first."""
    rest = list(itertools.dropwhile(_CELL[surveys.NVIDIA].fullmatch, row.cells))
    if "NUMA AFFINITY" not in header or not rest:
        return None
    # In a container that has none of a GPU's CPUs, the cell for the CPUs is empty.
    lacks_cpus = len(rest) < 2 + ("GPU NUMA ID" in header) and rest[0].isdecimal()
    cell = rest[0] if lacks_cpus else "".join(rest[1:2])
    return Values(row.place, {"NUMA Affinity": cell}, warn).number(
        "NUMA Affinity", "([0-9]{1,3})(?:,.*)?"
    )
