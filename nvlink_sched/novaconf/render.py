"""The nova.conf options that a topology needs, laid over the existing options, and their text."""

from __future__ import annotations

import itertools
import json
from typing import Iterable, NamedTuple, Sequence

from nvlink_sched.model import topology as model
from nvlink_sched.novaconf import hostdevices, mediated, pci_entries, pcialiases
from nvlink_sched.novaconf.parsing import NovaConf
from nvlink_sched.topology import lookup
from nvlink_sched.topology.survey import Warn

_NOTHING = NovaConf()
NOVA_FILTERS = (
    "ComputeFilter",
    "ComputeCapabilitiesFilter",
    "ImagePropertiesFilter",
    "ServerGroupAntiAffinityFilter",
    "ServerGroupAffinityFilter",
)
"""Nova's default ``enabled_filters``."""

_SCHEDULER = "filter_scheduler"


def _ignore(message: str) -> None:
    pass


def controller(
    topology: model.Topology, existing: NovaConf = _NOTHING, warn: Warn = _ignore
) -> str:
    """For nova-api, nova-conductor and nova-scheduler."""
    return ini(controller_options(topology, existing, warn))


def compute(
    topology: model.Topology, host: str, existing: NovaConf = _NOTHING, warn: Warn = _ignore
) -> str:
    """For one host's nova-compute."""
    return ini(compute_options(topology, host, existing, warn))


def ini(found: Iterable[Option]) -> str:
    sections = []
    for section, members in itertools.groupby(found, lambda option: option.section):
        lines = [f"[{section}]\n"]
        for _, key, value in members:
            for each in (value,) if isinstance(value, str) else value:
                # An indented line continues a value. Any other would be an option of its own.
                lines.append(f"{key} = " + "\n  ".join(each.splitlines()) + "\n")
        sections.append("".join(lines))
    return "\n".join(sections)


class Option(NamedTuple):
    section: str
    key: str
    value: str | tuple[str, ...]
    """As written in the file. A tuple is an option that is repeated."""


def controller_options(
    topology: model.Topology,
    existing: NovaConf,
    warn: Warn,
    default_filters: Sequence[str] = NOVA_FILTERS,
) -> list[Option]:
    def listed(section: str, key: str, default: Sequence[str] = ()) -> list[str]:
        setting = existing.last(section, key)
        return [_escape(item) for item in setting.as_list()] if setting else list(default)

    available = (
        "nova.scheduler.filters.all_filters",
        *(_escape(setting.value) for setting in existing.all(_SCHEDULER, "available_filters")),
        "nvlink_sched.scheduler.all_filters",
    )
    # NVLinkFilter goes first: it writes the candidates that the PCI and NUMA filters then test.
    enabled = (
        "NVLinkFilter",
        *listed(_SCHEDULER, "enabled_filters", default_filters),
        "PciPassthroughFilter",
        "NUMATopologyFilter",
    )
    weighers = (
        *listed(_SCHEDULER, "weight_classes", ["nova.scheduler.weights.all_weighers"]),
        "nvlink_sched.scheduler.all_weighers",
    )
    aliases, unmarked = pcialiases.entries(topology, existing, warn)
    found = [
        Option(_SCHEDULER, "pci_in_placement", "true"),
        Option(_SCHEDULER, "available_filters", _once(available)),
        Option(_SCHEDULER, "enabled_filters", ",".join(_once(enabled))),
        Option(_SCHEDULER, "weight_classes", ",".join(_once(weighers))),
        Option("pci", "alias", _json_lines(aliases)),
    ]
    if classes := _once([*listed("nvlink", "resource_classes"), *unmarked]):
        found.append(Option("nvlink", "resource_classes", ",".join(classes)))
    return found


def compute_options(
    topology: model.Topology, host: str, existing: NovaConf, warn: Warn
) -> list[Option]:
    kind = lookup.kind_of(topology, host)
    devices = hostdevices.entries(kind, host, existing, warn)
    aliases, _ = pcialiases.entries(topology, existing, warn)
    found = [
        # nova-compute validates aliases at start, and needs this to accept an alias without ids.
        Option(_SCHEDULER, "pci_in_placement", "true"),
        Option("pci", "report_in_placement", "true"),
        Option("pci", "alias", _json_lines(aliases)),
        Option("pci", "device_spec", _json_lines(devices)),
    ]
    for section, key, value in mediated.nova_options(kind, existing):
        found.append(Option(section, key, _escape(value)))
    found.append(Option("nvlink", "compute_plugin", "true"))
    if mediated_slices := mediated.entries(kind):
        found.append(Option("nvlink", "mediated_slices", _json_lines(mediated_slices)))
    return found


def _once(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, values)))


def _escape(value: str) -> str:
    """oslo.config substitutes ``$name`` in every value, JSON too."""
    return value.replace("$", "$$")


def _json_lines(entries: Iterable[pci_entries.Fields]) -> tuple[str, ...]:
    # oslo.config also turns `\$` into `$`, so a backslash before a `$` has to be spelt out.
    return _once([_escape(json.dumps(entry).replace("\\\\$", "\\u005c$")) for entry in entries])
