"""The JSON entries of ``[pci] alias`` and ``device_spec``, and why Nova would reject one."""

from __future__ import annotations

import dataclasses
import json
import re
from functools import cached_property
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from nvlink_sched import exceptions
from nvlink_sched.model.topology import DEVICE_TYPES, GpuSpec
from nvlink_sched.novaconf import devicespec, parsing

IDS = ("vendor_id", "product_id")
ADDRESS_PARTS = ("domain", "bus", "slot", "function")

_ALIAS_VALUES = {
    "name": "(?s).{1,256}",
    "capability_type": "pci",
    "vendor_id": "[0-9a-fA-F]{4}",
    "product_id": "[0-9a-fA-F]{4}",
    "device_type": "|".join(DEVICE_TYPES),
    "numa_policy": "required|legacy|preferred|socket",
    "resource_class": "(?s).*",
    "traits": "(?s).*",
    "live_migratable": "(?i)t|true|on|y|yes|1|f|false|off|n|no|0",
}
_PROBE = GpuSpec(0, "0000:00:00.0", "", "0000", "0000")


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    setting: parsing.Setting
    fields: Mapping[str, Any]
    fault: str = ""
    """Why Nova rejects it. The other members mean nothing then."""

    @property
    def where(self) -> str:
        return self.setting.where

    @property
    def name(self) -> str:
        return str(self.fields.get("name", "")).strip()

    @cached_property
    def traits(self) -> frozenset[str]:
        return frozenset(devicespec.traits(self.fields))

    @cached_property
    def alias_class(self) -> str:
        """The class that an alias asks for; empty where it has neither a class nor both ids."""
        ids = [self.fields.get(key, "") for key in IDS]
        complete = self.fields.get("resource_class") or all(ids)
        return devicespec.resource_class(self.fields, *ids) if complete else ""

    def class_of(self, gpu: GpuSpec) -> str:
        return devicespec.resource_class(self.fields, gpu.vendor_id, gpu.product_id)

    def matches(self, gpu: GpuSpec) -> bool:
        return not self.fault and devicespec.matches(self.fields, gpu)

    def say(self, value: str) -> str:
        """A value for a message. One that came through ``$`` may be a password."""
        return value[:200] if self.setting.raw == self.setting.value else "(a $ value)"

    def line(self, **changes: str | None) -> str:
        """The remedy that rewrites this entry. A change to None takes the key out."""
        if self.setting.raw != self.setting.value:
            return f"Change its {' and '.join(changes)}."
        fields = {k: v for k, v in {**self.fields, **changes}.items() if v is not None}
        if self.setting.value.lstrip().startswith("["):
            return f"In that list, write: {json.dumps(fields)}"
        return f"Write: {self.setting.key} = {json.dumps(fields)}"


def _unreadable(setting: parsing.Setting) -> list[Entry]:
    fault = "it is not a JSON object"
    if "\n" in setting.value:
        fault += "; an indented line below it counts as part of its value"
    elif re.search("[\u00a0\u2018\u2019\u201c\u201d]", setting.value):
        fault += "; it has a no-break space or a curly quote, as pasted text often does"
    elif re.search(r"[]}]\s*[#;]", setting.value):
        fault += "; a comment needs a line of its own"
    return [Entry(setting, {}, fault)]


def alias(setting: parsing.Setting) -> list[Entry]:
    try:
        found = devicespec.entries(setting)
    except exceptions.InputError:
        return _unreadable(setting)
    if setting.value.lstrip().startswith("["):
        return [Entry(setting, {}, "it is a list, and each alias needs a line of its own")]
    return [checked_alias(setting, found[0])]


def checked_alias(setting: parsing.Setting, fields: Mapping[str, Any]) -> Entry:
    return Entry(setting, fields, _alias_fault(Entry(setting, fields)))


class Rejection(NamedTuple):
    code: str
    """The name under which ``doctor`` reports it."""
    alias: Entry
    problem: str
    remedy: str


def rejected_aliases(aliases: Iterable[Entry]) -> Iterator[Rejection]:
    """One such alias makes Nova refuse every flavor that has any alias."""
    first_by_name: dict[str, Entry] = {}
    for entry in aliases:
        if entry.fault:
            problem = f"Nova rejects this alias, and with it all others: {entry.fault}."
            yield Rejection("alias-invalid", entry, problem, "Correct the line.")
            continue
        first, name = first_by_name.setdefault(entry.name, entry), entry.say(entry.name)
        if first is not entry:
            yield Rejection(
                "alias-duplicate",
                entry,
                f"The alias {name} is also at {first.where}. With PCI in Placement, Nova rejects "
                "two aliases of one name.",
                "Keep one. To cover several products, give their devices one resource_class.",
            )
        if not entry.alias_class:
            yield Rejection(
                "alias-no-class",
                entry,
                f"The alias {name} has neither resource_class nor both vendor_id and product_id. "
                "With PCI in Placement, Nova rejects it.",
                "Add the resource_class of its devices, or both ids.",
            )


def _alias_fault(entry: Entry) -> str:
    for key, value in entry.fields.items():
        if key not in _ALIAS_VALUES:
            return f"an alias has no key {entry.say(key)}"
        if not isinstance(value, str):
            return f"its {key} must be a string"
        if not re.fullmatch(_ALIAS_VALUES[key], value):
            forms = {"name": "1 to 256 characters", "live_migratable": "true or false"}
            form = "four hex digits" if key in IDS else forms.get(key, _ALIAS_VALUES[key])
            return f"its {key} must be {form.replace('|', ' or ')}"
    return "" if "name" in entry.fields else "it has no name"


def device_spec(setting: parsing.Setting) -> list[Entry]:
    try:
        found = devicespec.entries(setting)
    except exceptions.InputError:
        return _unreadable(setting)
    return [Entry(setting, fields, _spec_fault(fields)) for fields in found]


def _spec_fault(fields: Mapping[str, Any]) -> str:
    if fields.get("devname"):
        return "devname cannot be used with report_in_placement; give the address"
    for key in (*IDS, "traits", "resource_class"):
        if not isinstance(fields.get(key, ""), str):
            return f"its {key} must be a string"
    try:
        devicespec.matches(fields, _PROBE)
    except ValueError:
        return "its address, vendor_id or product_id is malformed"

    numbers = [(fields.get(key, "*"), 0xFFFF) for key in IDS]
    if isinstance(fields.get("address"), str):
        device, _, function = fields["address"].partition(".")
        numbers += [(function, 7), *zip(reversed(device.split(":")), (0x1F, 0xFF, 0xFFFF))]
    if any(text.strip() not in ("", "*") and int(text, 16) > most for text, most in numbers):
        return "a number in its address or ids is out of range"
    return ""
