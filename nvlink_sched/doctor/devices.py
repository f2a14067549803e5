"""``[pci] device_spec``: each GPU gets the class and the traits that the topology gives it."""

from __future__ import annotations

import difflib
import re
import shlex
from typing import AbstractSet, Iterator, Mapping

from nvlink_sched.doctor.evidence import Evidence, Finding, Service
from nvlink_sched.files.lists import listed
from nvlink_sched.model import slices, traits
from nvlink_sched.model.topology import GpuSpec, HostKind
from nvlink_sched.novaconf import pci_entries
from nvlink_sched.novaconf.pci_entries import ADDRESS_PARTS, IDS, Entry

_SELECTORS = ("address", *IDS)
_KEYS = (
    *(*_SELECTORS, "devname", "resource_class", "traits", "physical_network", "trusted"),
    *("remote_managed", "managed", "live_migratable", "one_time_use"),
)
_VALID_NAME = re.compile("CUSTOM_[A-Z0-9_]{1,248}")
ByAddress = Mapping[str, AbstractSet[str]]

_POSITIONS = (traits.CLIQUE, traits.NUMA)
_FACTS = (traits.MODEL, traits.VENDOR, traits.ARCHITECTURE, traits.MEMORY_MIB, traits.ROSTER)


def render(host: str) -> str:
    command = f"nvlink-sched config render TOPOLOGY --host {shlex.quote(host)}"
    return f"Use the lines of `{command}`, and restart nova-compute."


def check(evidence: Evidence) -> Iterator[Finding]:
    for service in evidence.running("compute"):
        yield from rejected(service)
        found = evidence.kind(service.host)
        ours = [entry for entry in service.device_specs if traits.MANAGED in entry.traits]
        if (found or ours) and not service.is_on("pci", "report_in_placement"):
            yield Finding(
                "placement-off",
                service.where("pci", "report_in_placement"),
                f"{service.label} does not report its GPUs to Placement.",
                "In [pci]: report_in_placement = true",
            )
        if found:
            yield from _against_kind(service, *found)
            yield from _in_use(service, found[0], evidence)
        elif ours and evidence.topology:
            problem = f"This file offers NVLink GPUs, but the topology has no host {service.host}."
            remedy = "Add the host to the topology, or give the file under the host's real name."
            yield Finding("host-unlisted", ours[0].where, problem, remedy)


def rejected(service: Service) -> Iterator[Finding]:
    """What is wrong with entries whatever the hardware is."""
    for entry in service.device_specs:
        if entry.fault:
            problem = f"nova-compute rejects this {entry.setting.key}: {entry.fault}."
            yield Finding("spec-invalid", entry.where, problem, "Correct the line.")
        else:
            yield from misspelt_names(entry)
            yield from _keys(entry)


def _keys(entry: Entry) -> Iterator[Finding]:
    selects = any(entry.fields.get(key) for key in _SELECTORS)
    effect = "ignores it" if selects else "the entry matches every device"
    unknown = [key for key in entry.fields if key not in _KEYS]
    # An operator may make up tags, so only a near miss is a mistake.
    near = {key: difflib.get_close_matches(key[:50].lower(), _KEYS, 1, 0.75) for key in unknown}
    for key, meant in near.items():
        if meant:
            problem = f"Nova takes the key {entry.say(key)!r} for a tag, and {effect}."
            yield Finding("spec-unknown-key", entry.where, problem, f"Spell it {meant[0]}.")
    if not selects and not any(set(meant) & set(_SELECTORS) for meant in near.values()):
        problem = "This entry has no address, vendor_id or product_id: it matches every device."
        yield Finding("spec-matches-all", entry.where, problem, "Give it an address.")

    address = entry.fields.get("address")
    if not isinstance(address, dict):
        return
    for key in address:
        if key not in ADDRESS_PARTS:
            problem = f"Nova ignores {entry.say(key)!r} in an address, which then matches more."
            remedy = f"An address has the keys {listed(ADDRESS_PARTS)}."
            yield Finding("spec-unknown-key", entry.where, problem, remedy)


def _against_kind(service: Service, kind: HostKind, host: str) -> Iterator[Finding]:
    if any(entry.fault for entry in service.device_specs):
        return
    matching = {gpu: [e for e in service.device_specs if e.matches(gpu)] for gpu in kind.gpus}
    absent = [gpu.address for gpu, found in matching.items() if not found]
    if absent:
        problem = f"No device_spec of {host} matches the GPU {listed(absent)}."
        yield Finding("spec-missing", service.source, problem, render(host))

    shadows: dict[Entry, list[Entry]] = {}
    winners: dict[GpuSpec, Entry] = {}
    for gpu, found in matching.items():
        ours = [entry for entry in found if traits.MANAGED in entry.traits]
        needed = {each for each in kind.gpu_traits(gpu, host) if traits.ROSTER not in each}
        exact = [entry for entry in ours if entry.traits >= needed]
        meant = next(iter(exact or ours or found), None)
        if meant and meant is not found[0]:
            shadows.setdefault(found[0], []).append(meant)
        if meant:
            winners[gpu] = meant
    for first, hidden in shadows.items():
        yield _shadowed(first, hidden)

    for gpu, entry in winners.items():
        if entry.fields.get("physical_network"):
            problem = "A device with a physical_network is not reported to Placement."
            yield Finding("spec-traits", entry.where, problem, entry.line(physical_network=None))
        if entry.class_of(gpu) != gpu.placement_class:
            problem = (
                f"This gives {gpu.model} GPUs the class {entry.say(entry.class_of(gpu))}, and the "
                f"topology has {gpu.placement_class}."
            )
            remedy = "Make them agree. If servers use these GPUs, keep Placement's class."
            yield Finding("spec-class", entry.where, problem, remedy)
    wrong = trait_differences(kind, host, {gpu.address: e.traits for gpu, e in winners.items()})
    if wrong:
        problem = f"The traits of {host} differ from the topology: {'; '.join(wrong[:4])}."
        yield Finding("spec-traits", service.source, problem, render(host))

    used = {entry for found in matching.values() for entry in found}
    for entry in service.device_specs:
        is_whole = traits.MANAGED in entry.traits and not slices.on_its_gpu(entry.traits)
        if is_whole and entry not in used:
            problem = f"This entry has NVLink traits, but matches no GPU of {host}'s topology."
            yield Finding("spec-stray", entry.where, problem, render(host))


def _shadowed(first: Entry, hidden: list[Entry]) -> Finding:
    key = first.setting.key
    remedy = "Narrow or remove it, or move it below those lines."
    if key != "device_spec":
        remedy = f"Narrow or remove it: in a file, {key} comes first wherever it stands."
    places = listed(dict.fromkeys(entry.where for entry in hidden), 3)
    problem = (
        f"Nova takes the first entry that matches, so this one shadows our traits at {places}."
    )
    return Finding("spec-shadowed", first.where, problem, remedy)


def _in_use(service: Service, kind: HostKind, evidence: Evidence) -> Iterator[Finding]:
    host = evidence.host(service.host)
    used = {device.address: device for device in host.devices if device.used} if host else {}
    for gpu in kind.gpus:
        entry, device = service.spec_for(gpu), used.get(gpu.address)
        if entry and device and device.resource_class not in (entry.class_of(gpu), "VGPU"):
            yield Finding(
                "class-in-use",
                entry.where,
                f"A server holds {gpu.address} as {device.resource_class}, and this makes it "
                f"{entry.say(entry.class_of(gpu))}. nova-compute would not start.",
                f"Keep {device.resource_class}, here and as resource_class in the topology, "
                "until the GPU is free. `nvlink-sched adopt` plans that.",
            )


def misspelt_names(entry: Entry) -> Iterator[Finding]:
    """Find names that Nova rewrites, or passes on for Placement to reject."""
    for key in ("traits", "resource_class"):
        written = entry.fields.get(key, "")
        names = written.split(",") if written and key == "traits" else filter(None, [written])
        mended, problems = [], []
        for name in names:
            becomes = next(iter(pci_entries.traits({"traits": name.replace(",", "_")})), "CUSTOM_")
            shown = f"{entry.say(name)!r} in {key}"
            if not (becomes in pci_entries.STANDARD_TRAITS or _VALID_NAME.fullmatch(becomes)):
                problems.append(f"Placement rejects the name {shown}.")
            elif name != name.strip():
                problems.append(f"The space makes {shown} into {entry.say(becomes)}.")
            mended.append(re.sub("[^A-Za-z0-9_]+", "_", name.strip()))
        if problems:
            remedy = entry.line(**{key: ",".join(filter(None, mended))})
            yield Finding("name-spelling", entry.where, problems[0], remedy)


def trait_differences(kind: HostKind, host: str, actual: ByAddress) -> list[str]:
    """How the traits in ``actual`` differ from the kind's. Other devices are not compared.

    Groups and rails may be numbered otherwise, and facts about the model may be left out.
    """
    gpus = {gpu.address: kind.gpu_traits(gpu, host) for gpu in kind.gpus}
    nics = {nic.address: nic.placement_traits for nic in kind.nics}
    wanted = {
        address: frozenset(own) for address, own in {**gpus, **nics}.items() if address in actual
    }
    if wanted == actual:
        return []
    bare = [each for each in gpus if each in actual and traits.MANAGED not in actual[each]]
    if bare:
        return [f"{traits.MANAGED} is not on {listed(bare)}"]
    have, want = _groups(actual), _groups(wanted)
    return [
        *(f"the {what} on {listed(members)} is missing" for what, members in sorted(want - have)),
        *(f"there is no {what} on {listed(members)}" for what, members in sorted(have - want)),
        *dict.fromkeys(_wrong_facts(wanted, actual)),
    ]


def _groups(by_address: ByAddress) -> set[tuple[str, tuple[str, ...]]]:
    """Each set, mesh and rail, with the addresses of its members."""
    members: dict[str, list[str]] = {}
    for address in sorted(by_address):
        for trait in by_address[address]:
            if traits.claims_a_group(trait) or trait.startswith(traits.RAIL):
                members.setdefault(trait, []).append(address)
    return {(_what(trait), tuple(addresses)) for trait, addresses in members.items()}


def _what(trait: str) -> str:
    if trait.startswith(traits.RAIL):
        return "rail"
    size = traits.set_size(trait)
    return f"set of {size}" if size else "mesh" if traits.is_mesh(trait) else "malformed group"


def _wrong_facts(wanted: ByAddress, actual: ByAddress) -> Iterator[str]:
    for address, expected in wanted.items():
        if (traits.WHOLE in expected) != (traits.WHOLE in actual[address]):
            yield f"{traits.WHOLE} should be {'present' if traits.WHOLE in expected else 'absent'}"
        for prefix in (*_POSITIONS, *_FACTS):
            have, want = (traits.facts(prefix, each) for each in (actual[address], expected))
            if have != want and (prefix in _POSITIONS or (have and want)):
                yield f"{prefix}* should be {listed(want) or 'absent'}"
