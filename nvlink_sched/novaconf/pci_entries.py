"""What Nova makes of ``[pci] alias`` and ``device_spec`` entries, worked out without Nova."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from functools import cached_property
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Union

import os_resource_classes
import os_traits

from nvlink_sched import exceptions
from nvlink_sched.model import topology as model
from nvlink_sched.novaconf import parsing

Fields = Mapping[str, Any]
Device = Union[model.GpuSpec, model.NicSpec, model.Companion]

STANDARD_TRAITS = frozenset(os_traits.get_traits())
IDS = ("vendor_id", "product_id")
ADDRESS_PARTS = ("domain", "bus", "slot", "function")

_ALIAS_VALUES = {
    "name": "(?s).{1,256}",
    "capability_type": "pci",
    "vendor_id": "[0-9a-fA-F]{4}",
    "product_id": "[0-9a-fA-F]{4}",
    "device_type": "|".join(model.DEVICE_TYPES),
    "numa_policy": "required|legacy|preferred|socket",
    "resource_class": "(?s).*",
    "traits": "(?s).*",
    "live_migratable": "(?i)t|true|on|y|yes|1|f|false|off|n|no|0",
}
_PROBE = model.Companion("0000:00:00.0", vendor_id="0000", product_id="0000")
"""Any device will do to find out whether an entry can be read."""


def json_objects(setting: parsing.Setting) -> list[Fields]:
    """A setting's JSON objects: ``device_spec`` takes one or a list."""
    value = setting.as_json()
    found = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, dict) for entry in found):
        raise setting.error(f"{setting.key} must be a JSON object. Nova rejects it too.")
    return found


def refuse_devname(setting: parsing.Setting, entry: Fields) -> None:
    if entry.get("devname"):
        raise setting.error(
            "this names a NIC by devname, and nova-compute does not start with that once "
            "report_in_placement is on. Give its PCI address instead, which `ethtool -i NAME` "
            "shows. Under Kolla, set nova_pci_passthrough_whitelist."
        )


def noun(device: model.GpuSpec | model.NicSpec) -> str:
    return "GPU" if isinstance(device, model.GpuSpec) else "NIC"


@contextlib.contextmanager
def reading(setting: parsing.Setting) -> Iterator[None]:
    """Report an entry that cannot be matched at its file and line."""
    try:
        yield
    except ValueError as error:
        raise setting.error(f"Nova cannot read this {setting.key}: {error}.") from error


def matches(entry: Fields, gpu: Device) -> bool:
    """Whether a ``device_spec`` entry covers a device. Keys that Nova does not know are only tags.

    :raises ValueError: where Nova could not read the entry either.
    """
    return _matches(entry, gpu, re.split("[:.]", gpu.address))


def matches_bus(entry: Fields, device: Device) -> bool:
    """As ``matches``, for any slot and function on the device's bus."""
    return _matches(entry, device, device.address.split(":")[:2])


def _matches(entry: Fields, device: Device, actual: list[str]) -> bool:
    """Compares as many parts of the address as ``actual`` has."""
    if entry.get("devname"):
        return False
    ids = [(entry.get(key, "*"), getattr(device, key)) for key in IDS]
    address = entry.get("address") or "*"
    try:
        if isinstance(address, dict):
            patterns = [re.compile(address.get(part, ".*")) for part in ADDRESS_PARTS]
            return _agree(ids) and all(p.match(part) for p, part in zip(patterns, actual))
        slot, _, function = address.partition(".")
        fields = slot.split(":")
        if len(fields) > 3:
            raise ValueError("its address has too many parts")
        wanted = [*["*"] * (3 - len(fields)), *fields, function]
        return _agree([*ids, *zip((field.strip() or "*" for field in wanted), actual)])
    except (re.error, AttributeError, TypeError) as error:
        raise ValueError("its address or ids are malformed") from error


def is_for_one_device(entry: Fields) -> bool:
    """Whether an entry gives a whole address, with no wildcard."""
    address = entry.get("address")
    return isinstance(address, str) and bool(re.fullmatch(r"(\w+:){2}\w+\.\w+", address))


def _agree(pairs: list[tuple[str, str]]) -> bool:
    """Every pair is converted, even after a mismatch, so that a malformed number raises."""
    numbers = [(int(wanted, 16), int(actual, 16)) for wanted, actual in pairs if wanted != "*"]
    return all(wanted == actual for wanted, actual in numbers)


def resource_class(entry: Fields, vendor_id: str, product_id: str) -> str:
    """The class that an entry gives to, or an alias asks of, a device with these ids."""
    name = str(entry.get("resource_class") or f"PCI_{vendor_id}_{product_id}").upper()
    if name in os_resource_classes.STANDARDS or os_resource_classes.is_custom(name):
        return name
    return str(os_resource_classes.normalize_name(name))


def written_traits(entry: Fields) -> list[str]:
    return [name for name in str(entry.get("traits") or "").split(",") if name]


def traits(entry: Fields) -> list[str]:
    """An entry's traits, as Nova spells them in Placement."""
    return [name if name in STANDARD_TRAITS else custom(name) for name in written_traits(entry)]


def custom(name: str) -> str:
    """A name that is not a standard one, as Nova spells it in Placement."""
    name = name.upper()
    return name if os_traits.is_custom(name) else str(os_traits.normalize_name(name))


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    setting: parsing.Setting
    fields: Fields
    fault: str = ""
    """Why Nova rejects the entry. If this is set, the other attributes mean nothing."""

    @property
    def where(self) -> str:
        return self.setting.where

    @property
    def name(self) -> str:
        return str(self.fields.get("name", "")).strip()

    @cached_property
    def traits(self) -> frozenset[str]:
        return frozenset(traits(self.fields))

    @cached_property
    def alias_class(self) -> str:
        """The class that an alias asks for; empty where it has neither a class nor both ids."""
        ids = [self.fields.get(key, "") for key in IDS]
        complete = self.fields.get("resource_class") or all(ids)
        return resource_class(self.fields, *ids) if complete else ""

    def class_of(self, gpu: model.GpuSpec) -> str:
        return resource_class(self.fields, gpu.vendor_id, gpu.product_id)

    def matches(self, gpu: model.GpuSpec) -> bool:
        return not self.fault and matches(self.fields, gpu)

    def say(self, value: str) -> str:
        """A value for a message. A value that came through ``$`` may be a password."""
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
        found = json_objects(setting)
    except exceptions.InputError:
        return _unreadable(setting)
    if setting.value.lstrip().startswith("["):
        return [Entry(setting, {}, "it is a list, and each alias needs a line of its own")]
    return [checked_alias(setting, found[0])]


def checked_alias(setting: parsing.Setting, fields: Fields) -> Entry:
    return Entry(setting, fields, _alias_fault(Entry(setting, fields)))


class Rejection(NamedTuple):
    code: str
    """The name of ``doctor``'s check."""
    alias: Entry
    problem: str
    remedy: str


def rejected_aliases(aliases: Iterable[Entry]) -> Iterator[Rejection]:
    """The aliases that Nova rejects. One of them makes Nova refuse every flavor with any alias."""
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
        found = json_objects(setting)
    except exceptions.InputError:
        return _unreadable(setting)
    return [Entry(setting, fields, _spec_fault(fields)) for fields in found]


def _spec_fault(fields: Fields) -> str:
    if fields.get("devname"):
        return "devname cannot be used with report_in_placement; give the address"
    for key in (*IDS, "traits", "resource_class"):
        if not isinstance(fields.get(key, ""), str):
            return f"its {key} must be a string"
    try:
        matches(fields, _PROBE)
    except ValueError:
        return "its address, vendor_id or product_id is malformed"

    numbers = [(fields.get(key, "*"), 0xFFFF) for key in IDS]
    if isinstance(fields.get("address"), str):
        device, _, function = fields["address"].partition(".")
        numbers += [(function, 7), *zip(reversed(device.split(":")), (0x1F, 0xFF, 0xFFFF))]
    if any(text.strip() not in ("", "*") and int(text, 16) > most for text, most in numbers):
        return "a number in its address or ids is out of range"
    return ""
