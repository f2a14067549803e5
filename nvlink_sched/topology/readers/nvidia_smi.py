"""What ``nvidia-smi`` says of each GPU, as CSV, text or XML. ``matrix`` reads its link table."""

from __future__ import annotations

import csv
import re
from typing import Iterator, Mapping, NamedTuple, Sequence

from defusedxml import DefusedXmlException, ElementTree

from nvlink_sched.files import text
from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.readers.capture import Capture, Values, number

_CSV_COLUMNS = {
    "index": "index",
    "pci-bus-id": "address",
    "gpu-bus-id": "address",
    "pci-device-id": "device_id",
    "name": "name",
    "gpu-name": "name",
    "uuid": "uuid",
    "gpu-uuid": "uuid",
    "memory-total": "memory",
    "driver-version": "driver",
    "mig-mode-current": "mig",
    "module-id": "module_id",
    "platform-module-id": "module_id",
    "platform-peer-type": "peer_type",
    "fabric-state": "fabric_state",
    "fabric-status": "fabric_status",
    "fabric-cliqueid": "clique",
    "fabric-clusteruuid": "cluster",
}
# Without a header, a column is recognised by its values. Memory could be total, used or free.
_CELL_PATTERNS = {
    "address": names.ADDRESS,
    "device_id": "(?i)0x[0-9a-f]{8}",
    "uuid": "(?i)GPU-[0-9a-f-]+",
    "name": "(?i)(NVIDIA|Tesla|Quadro|GeForce) .*",
}

_Rows = Sequence["tuple[surveys.Place, list[str]]"]
_TEXT_KEYS = {
    "product name": "name",
    "product architecture": "architecture",
    "gpu uuid": "uuid",
    "module id": "module_id",
    "device id": "device_id",
    "bus id": "address",
    "cliqueid": "clique",
    "clusteruuid": "cluster",
    "peer type": "peer_type",
}
# Keys that occur in many sections count only right below the line that gives them their meaning.
_TEXT_KEYS_BELOW = {
    ("mig mode", "current"): "mig",
    ("fb memory usage", "total"): "memory",
    ("fabric", "state"): "fabric_state",
    ("state", "status"): "fabric_status",
}
_XML_PATHS = {
    "product_name": "name",
    "product_architecture": "architecture",
    "uuid": "uuid",
    "gpu_module_id": "module_id",
    "platformInfo/module_id": "module_id",
    "platformInfo/peer_type": "peer_type",
    "pci/pci_device_id": "device_id",
    "pci/pci_bus_id": "address",
    "mig_mode/current_mig": "mig",
    "fb_memory_usage/total": "memory",
    "fabric/state": "fabric_state",
    "fabric/status": "fabric_status",
    "fabric/cliqueId": "clique",
    "fabric/clusterUuid": "cluster",
}
_TITLE = "title"


def read_csv(capture: Capture, survey: surveys.Survey) -> bool:
    """Read ``--query-gpu=... --format=csv``, with or without its header and units."""
    rows = [(place, _cells(line)) for place, line in capture.lines]
    rows = [row for row in rows if any(row[1])]
    found = False
    position = 0
    while position < len(rows):
        columns = _header(rows[position][1])
        start = position + 1 if columns else position
        columns = columns or _guess_columns(rows[position][1])
        end = start
        while columns and end < len(rows) and _is_row(columns, rows[end][1]):
            end += 1
        if end > start:
            _add_rows(columns, rows[start:end], survey, has_header=start > position)
            found = True
        position = max(end, position + 1)
    return found


def _cells(line: str) -> list[str]:
    # A spreadsheet saves with semicolons or tabs.
    delimiter = max(",;\t", key=line.count)
    if delimiter not in line:
        return [line.strip('"')]
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    while stripped and not stripped[0]:
        stripped.pop(0)
    return stripped


def _header(cells: list[str]) -> list[str]:
    columns = [_CSV_COLUMNS.get(names.slug(cell.partition("[")[0]), "") for cell in cells]
    return columns if "address" in columns or ("index" in columns and cells[1:]) else []


def _guess_columns(cells: list[str]) -> list[str]:
    columns = [
        next((key for key, pattern in _CELL_PATTERNS.items() if re.fullmatch(pattern, cell)), "")
        for cell in cells
    ]
    # amd-smi's tables and lspci's lines also start with an address, and may hold tabs.
    if columns.count("address") != 1 or len(cells) < 2 or "SELF" in cells:
        return []
    if cells[0].isdecimal():
        columns[0] = "index"
    columns = [column if columns.count(column) == 1 else "" for column in columns]
    return columns if sum(map(bool, columns)) > 1 else []


def _is_row(columns: list[str], cells: list[str]) -> bool:
    """Whether a line is meant as a row, valid or not. A shell prompt or a code fence is no row."""
    if _header(cells):
        return False
    return any(map(names.address, cells)) or (columns[0] == "index" and cells[0].isdecimal())


def _add_rows(columns: list[str], rows: _Rows, survey: surveys.Survey, has_header: bool) -> None:
    needed = max(position for position, column in enumerate(columns) if column) + 1
    sightings = []
    for place, cells in rows:
        if not needed <= len(cells) <= len(columns):
            raise place.error(
                f"this row has {len(cells)} fields, and the first line {len(columns)}. "
                "Save the whole output again."
            )
        fields = {column: cell for column, cell in zip(columns, cells) if column}
        sightings.append(_sighting(place, fields, survey))
    if not has_header and columns[0] == "index":
        for position, sighting in enumerate(sightings):
            if sighting.index != position:
                raise sighting.place.error(
                    "without a header, the first column is read as the index only when it counts "
                    "from 0. Save the output again with --format=csv."
                )
    survey.listings.append(surveys.Listing(sightings))


class _Field(NamedTuple):
    place: surveys.Place
    key: str
    value: str


def read_text(capture: Capture, survey: surveys.Survey) -> bool:
    """Read ``nvidia-smi -q``, whole or through ``grep``."""
    host: dict[str, str] = {}
    fields = list(_text_fields(capture, host))
    if not any(field.key in (_TITLE, "address", "module_id", "clique") for field in fields):
        return False

    # Each GPU's lines come in the same order, so the first key marks the start of every GPU. That
    # holds after `grep`, where the address may follow the module id, and after `tac`.
    records: list[list[_Field]] = []
    for field in fields:
        if field.key == fields[0].key:
            records.append([])
        records[-1].append(field)

    sightings = []
    for record in records:
        values = {field.key: field.value for field in record}
        addresses = {names.address(f.value) for f in record if f.key in (_TITLE, "address")}
        modules = {number(field.value) for field in record if field.key == "module_id"} - {None}
        same_shape = [field.key for field in record] == [field.key for field in records[0]]
        if len(addresses) != 1 or len(modules) > 1 or not (same_shape or record[0].key == _TITLE):
            raise record[0].place.error(
                "cannot tell which GPU these lines are about. Save the whole of `nvidia-smi -q`."
            )
        values["address"] = values.get(_TITLE) or values["address"]
        if modules:
            values["module_id"] = str(modules.pop())
        sightings.append(_sighting(record[0].place, {**host, **values}, survey))
    survey.listings.append(_listing(sightings, host.get("count", "")))
    return True


def _text_fields(capture: Capture, host: dict[str, str]) -> Iterator[_Field]:
    above = ""
    for place, line in capture.lines:
        before, _, value = line.partition(":")
        key, value = " ".join(before.lower().split()), value.strip()
        if title := re.fullmatch(rf"(?i)GPU\s+({names.ADDRESS})", line):
            yield _Field(place, _TITLE, title[1])
        elif key in ("driver version", "kmd version", "attached gpus"):
            host["count" if key == "attached gpus" else "driver"] = value
        elif ours := _TEXT_KEYS.get(key) or _TEXT_KEYS_BELOW.get((above, key)):
            yield _Field(place, ours, value)
        above = key


def read_xml(capture: Capture, survey: surveys.Survey) -> bool:
    start = re.search("<!DOCTYPE nvidia_smi_log|<nvidia_smi_log", capture.text)
    if not start:
        return False
    place = capture.place(start.start())
    body, end, rest = capture.text[start.start() :].partition("</nvidia_smi_log>")
    if "<nvidia_smi_log" in rest:
        raise place.error("several XML documents are in this file. Give each its own file.")
    try:
        root = ElementTree.fromstring(body + end)
    except DefusedXmlException as error:
        raise place.error(
            "XML entities are not read, and nvidia-smi writes none. Save `nvidia-smi -q -x` again."
        ) from error
    except ElementTree.ParseError as error:
        raise place._replace(line=(place.line or 1) + error.position[0] - 1).error(
            "the XML is cut off or damaged. Save the whole of `nvidia-smi -q -x`."
        ) from error

    sightings = []
    for gpu in root.findall("gpu"):
        values = {"address": gpu.get("id", ""), "driver": root.findtext("driver_version", "")}
        for path, key in _XML_PATHS.items():
            value = gpu.findtext(path, "N/A").strip()
            if value != "N/A":
                values[key] = value
        sightings.append(_sighting(surveys.Place(capture.source), values, survey))
    survey.listings.append(_listing(sightings, root.findtext("attached_gpus", "").strip()))
    return True


def _listing(sightings: list[surveys.Sighting], attached: str) -> surveys.Listing:
    return surveys.Listing(sightings, number(attached) in (None, len(sightings)))


def _sighting(
    place: surveys.Place, fields: Mapping[str, str], survey: surveys.Survey
) -> surveys.Sighting:
    """One GPU, from its fields under this project's names. Also notes the driver's version."""
    values = Values(place, fields, survey.warn)
    mig = values.matching("mig", "(enabled|disabled)")
    found = surveys.Sighting(
        place,
        vendor_id=surveys.NVIDIA,
        uuid=values.matching("uuid", "(.+)"),
        name=values.text("name"),
        architecture=names.slug(values.text("architecture") or "").replace("-lovelace", "") or None,
        module_id=values.number("module_id"),
        memory_mib=values.number("memory", "([1-9][0-9]{2,7})(?: ?MiB)?"),
        mig=None if mig is None else mig == "enabled",
        switched=values.matching("peer_type", "(switch|direct) connected") == "switch" or None,
    )
    if "index" in fields:
        found.index = number(values.text("index") or "")
        if found.index is None:
            raise place.error(f"index {text.quote(fields['index'])} is not a GPU's number.")
    if "address" in fields:
        found.address = names.address(values.text("address") or "")
        if found.address is None:
            raise place.error(
                f"{text.quote(fields['address'])} is not a PCI address. Save the output again."
            )
    # The XML leaves the 0x out.
    if ids := values.matching("device_id", "(?:0x)?([0-9a-f]{8})"):
        found.product_id, found.vendor_id = ids[:4], ids[4:]
    survey.driver = values.matching("driver", "([0-9][0-9.]{0,30})") or survey.driver

    state = (values.text("fabric_state") or "completed").lower()
    if state == "completed" and (values.text("fabric_status") or "success").lower() == "success":
        cluster = values.matching("cluster", f"({surveys.CLUSTER_UUID})")
        clique = values.matching("clique", f"({surveys.CLIQUE_NUMBER})")
        found.clique = surveys.clique_id(cluster or "", clique or "")
    else:
        survey.warn(surveys.not_registered(found.address or str(place)))
    return found
