"""The topology file: versioned YAML that a person can write and review."""

from __future__ import annotations

import json
import os
import re
import textwrap
from typing import Callable, Iterable, Iterator, Mapping, Sequence

from nvlink_sched import exceptions
from nvlink_sched.files import atomic, yamlfile
from nvlink_sched.model import topology as model
from nvlink_sched.topology import kind_entry

VERSION = 3
"""The newest format. Version 2 added rails, NICs and whole groups, and version 3 slices."""


def load(*paths: str | os.PathLike[str]) -> model.Topology:
    """One topology from several files. Equal kinds of one name pool their hosts."""
    return of_documents(yamlfile.load(path) for path in paths)


def load_to_deploy(*paths: str | os.PathLike[str]) -> model.Topology:
    """As ``load``, for a command that changes hosts: it also refuses slices that cannot be made."""
    documents = [yamlfile.load(path) for path in paths]
    topology = of_documents(documents)
    kinds = {kind.name: kind for kind in topology.kinds}
    for document in documents:
        for node in document.mapping()["kinds"].items():
            fields = node.mapping()
            if "slices" in fields:
                kind_entry.require_possible_slices(fields["slices"], kinds[fields["name"].text()])
    return topology


def of_documents(documents: Iterable[yamlfile.Node]) -> model.Topology:
    collector = _KindCollector()
    for document in documents:
        # Check the version before the keys: a later version has keys that this release lacks.
        version = document.mapping().get("version")
        if version is not None and not 1 <= version.integer() <= VERSION:
            raise version.error(
                f"this is format version {version.integer()}, and this nvlink-sched reads "
                f"versions 1 to {VERSION}. Upgrade nvlink-sched, or correct the number."
            )
        fields = document.fields(("version", "kinds"))
        kinds = fields["kinds"]
        if not kinds.items():
            raise kinds.error("kinds is empty. Describe at least one kind of host.")
        for node in kinds.items():
            kind = kind_entry.read(node)
            if kind_entry.version(kind) > fields["version"].integer():
                newer = "slices" if kind.sliced else "rails or whole groups"
                raise fields["version"].error(
                    f"kind {kind.name} has {newer}, which this version lacks. "
                    f"Write `version: {kind_entry.version(kind)}`."
                )
            collector.add(kind, node)
    return model.Topology(tuple(collector.kinds.values()))


class _KindCollector:
    """Collects kinds, and checks the rules that hold across kinds and files."""

    def __init__(self) -> None:
        self.kinds: dict[str, model.HostKind] = {}
        self._places: dict[tuple[str, str], str] = {}
        self._models = Models()

    def add(self, kind: model.HostKind, node: yamlfile.Node) -> None:
        fields = node.mapping()
        for host in fields["hosts"].items() if "hosts" in fields else []:
            if ("host", host.text()) in self._places:
                first = self._places["host", host.text()]
                raise host.error(f"host {host.text()} is also at {first}. List it once.")
            self._places["host", host.text()] = f"{host.source}:{host.line}"
        try:
            self._models.add(kind)
        except exceptions.Error as error:
            raise node.error(str(error)) from error
        first = self._places.setdefault(("kind", kind.name), f"{node.source}:{node.line}")
        known = self.kinds.get(kind.name)
        if known and known.hardware != kind.hardware:
            raise node.error(
                f"kind {kind.name} has other GPUs or groups, or other NICs, at {first}. Rename one."
            )
        self.kinds[kind.name] = known.joined(kind) if known else kind


class Models:
    """A model has one PCI alias in the whole cloud, so its devices must all match that alias."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str, model.GpuSpec | model.NicSpec]] = {}
        self._classes: dict[str, str] = {}
        self._forms: dict[str, str] = {}

    def add(self, kind: model.HostKind) -> None:
        for gpu in kind.gpus:
            self._add(gpu, f"GPU {gpu.index} of {kind.name}")
        for sliced in kind.sliced:
            name, form = sliced.each.model, sliced.slicing.form
            self._add(sliced.each, f"the slices of GPU {sliced.gpu.index} of {kind.name}")
            if self._forms.setdefault(name, form) != form:
                raise exceptions.Error(
                    f"{name} slices have form {form} on {kind.name}, and {self._forms[name]} "
                    "elsewhere. One flavor cannot ask for both: give them one form, or give "
                    "some of the GPUs another model name."
                )
        for nic in kind.nics:
            self._add(nic, f"NIC {nic.address} of {kind.name}")

    def _add(self, device: model.GpuSpec | model.NicSpec, here: str) -> None:
        there, first = self._first.setdefault(device.model, (here, device))
        if type(device) is not type(first):
            raise exceptions.Error(
                f"{here} and {there} are both of model {device.model}. Rename one."
            )
        for label, ours, theirs in (
            ("vendor_id", device.vendor_id, first.vendor_id),
            ("device_type", device.device_type, first.device_type),
            ("resource_class", device.placement_class, first.placement_class),
        ):
            if ours != theirs:
                raise exceptions.Error(
                    f"model {device.model} has {label} {ours} on {here}, but {theirs} on {there}. "
                    "One alias cannot match both: correct one, or give it another model name."
                )
        owner = self._classes.setdefault(device.placement_class, device.model)
        if owner != device.model:
            raise exceptions.Error(
                f"models {owner} and {device.model} share resource class "
                f"{device.placement_class}, so one server could get both. Give each its own class."
            )


def dump(topology: model.Topology) -> str:
    """Text that ``load`` reads back, in the oldest version that can hold it."""
    version = max(map(kind_entry.version, topology.kinds), default=1)
    lines = [f"  {line}" for kind in topology.kinds for line in entry(kind)]
    return "\n".join([f"version: {version}", "kinds:", *lines]) + "\n"


def entry(kind: model.HostKind) -> list[str]:
    """The lines of one entry of ``kinds``."""
    return [f"- name: {flow(kind.name)}", *(f"  {line}" for line in _kind(kind))]


def dump_checked(topology: model.Topology) -> str:
    """As ``dump``, but refuses what ``load`` would, such as a fleet past the limits."""
    text = dump(topology)
    source = "the topology to write"
    if len(text) > yamlfile.MAX_BYTES:
        raise exceptions.InputError(source, None, "too large for one file. Import it in parts.")
    of_documents([yamlfile.parse(text, source)])
    return text


def save(topology: model.Topology, path: str, merge: Callable[[], str] | None = None) -> None:
    """Write a topology file. An existing file is replaced only if none of its hosts is lost.

    Once vfio-pci holds a host's GPUs, they cannot be discovered again.

    :param merge: returns the text to write instead, if the file exists already.
    """
    text = dump_checked(topology)
    if os.path.isfile(path) and os.path.getsize(path):
        remedy = "Write elsewhere, or see `topology add`."
        try:
            earlier = load(path)
        except exceptions.InputError as error:
            raise exceptions.Error(f"{path} exists and is not a topology file. {remedy}") from error
        if lost := set(earlier.hosts) - set(topology.hosts):
            raise exceptions.Error(f"{path} describes {min(lost)}, which would be lost. {remedy}")
        text = merge() if merge else text
    atomic.write(path, text)


def by_clique(hosts: Iterable[str], cliques: Mapping[str, str]) -> dict[str, list[str]]:
    """The hosts of each clique, in the order of ``hosts``."""
    members: dict[str, list[str]] = {}
    for host in hosts:
        if host in cliques:
            members.setdefault(cliques[host], []).append(host)
    return members


def _kind(kind: model.HostKind) -> Iterator[str]:
    yield from _wrapped("hosts", kind.hosts)
    if kind.cliques:
        yield "cliques:"
        for clique, members in sorted(by_clique(kind.hosts, kind.cliques).items()):
            yield from (f"  {line}" for line in _wrapped(flow(clique), members))
    if kind.driver:
        yield f"driver: {flow(kind.driver)}"
    yield from _devices("gpus", kind.gpus, "defaults", kind_entry.SHAREABLE)
    if kind.nics:
        yield from _devices("nics", kind.nics, "nic_defaults", kind_entry.NIC_SHAREABLE)
    for note in kind.notes:
        printable = re.sub("[^ -~]", " ", note)
        yield from (f"# {line}" for line in textwrap.wrap(printable, 90, break_on_hyphens=False))
    sets = tuple(group for group in kind.sets if group not in kind.whole_sets)
    for key, groups in (("sets", sets), ("meshes", kind.meshes), ("whole", kind.whole_sets)):
        if groups:
            yield f"{key}:"
            yield from (f"  - {flow(group)}" for group in groups)
    yield from slice_lines(kind)


def slice_lines(kind: model.HostKind) -> list[str]:
    rows = [f"  - {flow(row)}" for row in kind_entry.slice_rows(kind)]
    return ["slices:", *rows] if rows else []


def _devices(
    title: str,
    devices: Sequence[model.GpuSpec | model.NicSpec],
    defaults_title: str,
    shareable: Sequence[str],
) -> Iterator[str]:
    """One line for each device, after the fields that all the devices share."""
    rows = [
        {
            key: value
            for key, value in vars(device).items()
            if key not in ("whole", "slicing") and value not in (None, ())
        }
        for device in devices
    ]
    shared = {
        key: rows[0][key]
        for key in shareable
        if key in rows[0] and all(row.get(key) == rows[0][key] for row in rows)
    }
    if shared:
        yield f"{defaults_title}:"
        yield from (f"  {key}: {flow(value)}" for key, value in shared.items())
    yield f"{title}:"
    for row in rows:
        yield f"  - {flow({key: value for key, value in row.items() if key not in shared})}"


def _wrapped(key: str, values: Iterable[str]) -> list[str]:
    return textwrap.wrap(
        f"{key}: {flow(tuple(values))}",
        92,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def flow(value: object) -> str:
    """As YAML on one line."""
    if isinstance(value, model.Companion):
        value = value._asdict()
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, str) and re.fullmatch(
        r"(?ai)(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][\w.-]*", value
    ):
        return value
    return json.dumps(value)
