"""The flavor catalog: what an operator asks ``flavor publish`` for, in a file or in flags."""

from __future__ import annotations

import dataclasses
import os
from fractions import Fraction
from typing import Any, Callable, Mapping

import yaml

from nvlink_sched import exceptions
from nvlink_sched.files import yamlfile

VERSION = 1
DEFAULT_NAME = "gpu.{model}.x{gpus}"
DEFAULT_SLICE_NAME = "gpu.{model}"
DEFAULT_COUNTS = (1, 2, 4, 8)

SIZES = {"vcpus": 1, "ram_mib": 1, "disk_gib": 0}
"""The sizes of a flavor, each with the least that Nova allows."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """One family of flavors: each of its models in each of its GPU counts."""

    models: tuple[str, ...] = ()
    """Empty: every model of the cloud."""
    gpus: tuple[int, ...] = ()
    """Empty: the counts in ``DEFAULT_COUNTS`` that a host can serve."""
    name: str = DEFAULT_NAME
    description: str | None = None
    alias: str | None = None
    """Nova's PCI alias for the GPUs, where it is not the model's name."""
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """By a key of ``SIZES``, or by that key and ``_per_gpu``."""
    extra_specs: Mapping[str, str] = dataclasses.field(default_factory=dict)
    projects: tuple[str, ...] = ()
    """Empty: the flavors are public."""
    clique_flavors: bool = True
    origin: tuple[str, int] | None = None
    """File and line; None for flags."""
    rail_nics: bool = False
    """Whether each GPU comes with the RDMA NICs of its rail."""

    def size(self, size: str, gpus: Fraction | int) -> int | None:
        """The entry's value for one of ``SIZES``; None means the GPUs' share of a host."""
        per_gpu = self.sizes.get(f"{size}_per_gpu")
        if size in self.sizes or per_gpu is None:
            return self.sizes.get(size)
        return max(SIZES[size], int(per_gpu * gpus))

    def error(self, problem: str) -> exceptions.Error:
        if self.origin is None:
            return exceptions.Error(problem[0].upper() + problem[1:])
        return exceptions.InputError(*self.origin, problem)


@dataclasses.dataclass(frozen=True)
class Catalog:
    entries: tuple[Entry, ...] = (Entry(),)
    isolate: bool | None = None
    """None leaves the cloud's isolation as it is."""
    dedicated: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """Hosts by project. An empty tuple releases the hosts; a project left out keeps its hosts."""

    def with_project_ids(self, id_of: Callable[[str], str]) -> Catalog:
        entries = tuple(
            dataclasses.replace(entry, projects=tuple(sorted(set(map(id_of, entry.projects)))))
            for entry in self.entries
        )
        dedicated = {id_of(project): hosts for project, hosts in self.dedicated.items()}
        return dataclasses.replace(self, entries=entries, dedicated=dedicated)


def load(path: str | os.PathLike[str]) -> Catalog:
    root = yamlfile.load(path)
    # Check the version first, so that a newer file is not refused for its unknown keys.
    version = root.mapping().get("version")
    if version is not None and version.integer() != VERSION:
        raise version.error(
            f"this is a version {version.integer()} catalog, and only version {VERSION} can be "
            "read. Upgrade nvlink-sched."
        )
    fields = root.fields(required=["version", "flavors"], optional=["isolate", "dedicated"])
    dedicated = fields["dedicated"].mapping() if "dedicated" in fields else {}
    return Catalog(
        entries=tuple(map(_entry, fields["flavors"].items())),
        isolate=fields["isolate"].boolean() if "isolate" in fields else None,
        dedicated={project: _hosts(hosts) for project, hosts in dedicated.items()},
    )


def dump(catalog: Catalog) -> str:
    """The text that ``load`` reads back, without the keys that have their defaults."""
    document: dict[str, object] = {"version": VERSION, "flavors": list(map(_keys, catalog.entries))}
    if catalog.isolate is not None:
        document["isolate"] = catalog.isolate
    if catalog.dedicated:
        document["dedicated"] = {key: list(hosts) for key, hosts in catalog.dedicated.items()}
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)


def _keys(entry: Entry) -> dict[str, object]:
    given = {key: getattr(entry, key) for key in _READERS}
    differ = {key: value for key, value in given.items() if value != getattr(Entry(), key)}
    plain = {k: list(value) if isinstance(value, tuple) else value for k, value in differ.items()}
    return {**plain, **entry.sizes}


def _hosts(node: yamlfile.Node) -> tuple[str, ...]:
    if node.is_null:
        raise node.error(f"{node.label} has no hosts. List them, or write [] to release them.")
    return tuple(host.text() for host in node.items())


def _several(node: yamlfile.Node) -> list[yamlfile.Node]:
    found = [node] if isinstance(node.value, str) else node.items()
    if not found:
        raise node.error(f"{node.label} is an empty list. Fill it, or leave the key out.")
    return found


_READERS: dict[str, Callable[[yamlfile.Node], Any]] = {
    "models": lambda node: tuple(each.text().lower() for each in _several(node)),
    "gpus": lambda node: tuple(each.integer(1, 999) for each in _several(node)),
    "name": yamlfile.Node.text,
    "description": yamlfile.Node.text,
    "alias": lambda node: node.matching(r"[^\s,:]+", "the name of one PCI alias"),
    "extra_specs": lambda node: {key: each.text() for key, each in node.mapping().items()},
    "projects": lambda node: tuple(each.text() for each in _several(node)),
    "clique_flavors": yamlfile.Node.boolean,
    "rail_nics": yamlfile.Node.boolean,
}


def _entry(node: yamlfile.Node) -> Entry:
    least = {size + suffix: low for size, low in SIZES.items() for suffix in ("", "_per_gpu")}
    fields = node.fields(optional=[*_READERS, *least])
    if "projects" in node.mapping() and "projects" not in fields:
        raise node.mapping()["projects"].error(
            "projects is empty, which would make these flavors public. Fill it, or leave it out."
        )
    for size in SIZES:
        if size in fields and f"{size}_per_gpu" in fields:
            raise fields[size].error(f"{size} and {size}_per_gpu contradict. Keep one.")
    return Entry(
        sizes={key: fields[key].integer(low) for key, low in least.items() if key in fields},
        origin=(node.source, node.line),
        **{key: read(fields[key]) for key, read in _READERS.items() if key in fields},
    )
