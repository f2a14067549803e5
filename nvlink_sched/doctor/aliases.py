"""``[pci] alias``: valid, able to match, placed by us, and the same everywhere."""

from __future__ import annotations

import json
from typing import Iterator, Sequence

from nvlink_sched.doctor import devices
from nvlink_sched.doctor.evidence import CONTROLLERS, Evidence, Finding, Service
from nvlink_sched.files.lists import listed
from nvlink_sched.model import traits
from nvlink_sched.model.topology import GpuSpec
from nvlink_sched.novaconf import pcialiases
from nvlink_sched.novaconf.pci_entries import IDS, Entry, rejected_aliases


def check(evidence: Evidence) -> Iterator[Finding]:
    for service in evidence.services:
        yield from rejected(service)
        for alias in service.alias_by_name.values():
            yield from devices.misspelt_names(alias)
            if alias.alias_class in evidence.gpu_classes:
                yield from _unmatched(alias, evidence)
        yield from _missing(service, evidence)
    for service in evidence.running("compute"):
        yield from _without_placement(service)
    for service in evidence.running("api", "scheduler"):
        yield from _unmanaged(service, evidence)
    # A request is made from nova-api's aliases, so the other services are compared with nova-api.
    if controllers := evidence.running(*CONTROLLERS):
        reference = min(controllers, key=lambda each: each.role)
        for service in evidence.services:
            yield from _differing(reference, service, evidence)


def rejected(service: Service) -> Iterator[Finding]:
    for each in rejected_aliases(service.aliases):
        yield Finding(each.code, each.alias.where, each.problem, each.remedy)


def _without_placement(service: Service) -> Iterator[Finding]:
    aliases = service.alias_by_name.values()
    by_class = [a for a in aliases if a.alias_class and not all(key in a.fields for key in IDS)]
    if by_class and not service.is_on("filter_scheduler", "pci_in_placement"):
        yield Finding(
            "placement-off",
            by_class[0].where,
            "From Nova 31, nova-compute does not start with an alias that has no vendor_id and "
            "product_id, unless pci_in_placement is on in its own file.",
            "In [filter_scheduler]: pci_in_placement = true",
        )


def _unmatched(alias: Entry, evidence: Evidence) -> Iterator[Finding]:
    never = f"The alias {alias.say(alias.name)} can never match"
    if traits.INTERLOCK in alias.traits:
        kept = ",".join(sorted(alias.traits - {traits.INTERLOCK})) or None
        problem = f"{never}: {traits.INTERLOCK} belongs on flavors, and no GPU has it."
        yield Finding("alias-unmatched", alias.where, problem, alias.line(traits=kept))

    gpus = [gpu for gpu in evidence.gpu_specs if gpu.placement_class == alias.alias_class]
    if gpus:
        asked, actual = alias.fields.get("device_type"), gpus[0].device_type
        # Nova hands out a physical function only to an alias that asks for one.
        if asked != actual and (asked or actual == "type-PF"):
            problem = f"{never}: {gpus[0].model} GPUs are {actual}, and the alias must say so."
            yield Finding("alias-device-type", alias.where, problem, alias.line(device_type=actual))
        if not any(_has_ids(alias, gpu) for gpu in gpus):
            problem = f"{never}: no {gpus[0].model} GPU has its vendor_id and product_id."
            remedy = alias.line(**{key: getattr(gpus[0], key) for key in IDS})
            yield Finding("alias-unmatched", alias.where, problem, remedy)

    if evidence.snapshot:
        offered = evidence.offered.get(alias.alias_class, frozenset())
        # A snapshot has only custom traits, and a name without the prefix may be a standard trait.
        written = alias.fields.get("traits", "").upper().split(",")
        lacking = sorted(alias.traits.intersection(written) - offered - {traits.INTERLOCK})
        if offered and lacking:
            problem = f"{never}: no GPU of its class has {alias.say(listed(lacking))}."
            remedy = "Put the trait in the GPUs' device_spec, or take it out of the alias."
            yield Finding("alias-unmatched", alias.where, problem, remedy)


def _has_ids(alias: Entry, gpu: GpuSpec) -> bool:
    return all(alias.fields.get(key, getattr(gpu, key)).lower() == getattr(gpu, key) for key in IDS)


def _needed(service: Service, evidence: Evidence) -> Sequence[GpuSpec]:
    if service.role != "compute":
        return evidence.gpu_specs
    found = evidence.kind(service.host)
    return found[0].gpus if found else ()


def _missing(service: Service, evidence: Evidence) -> Iterator[Finding]:
    if evidence.topology is None or any(alias.fault for alias in service.aliases):
        return
    have = {alias.alias_class for alias in service.aliases}
    for name, gpu in {gpu.placement_class: gpu for gpu in _needed(service, evidence)}.items():
        if name not in have:
            line = json.dumps(pcialiases.new_alias(evidence.topology, gpu))
            problem = f"No alias asks for {name}, the class of the {gpu.model} GPUs."
            yield Finding("alias-missing", service.source, problem, f"In [pci]: alias = {line}")


def _unmanaged(service: Service, evidence: Evidence) -> Iterator[Finding]:
    for alias in service.alias_by_name.values():
        name = alias.alias_class
        ours = traits.MANAGED in alias.traits or name in service.adopted_classes
        if name in evidence.gpu_classes and not ours:
            yield Finding(
                "alias-unmanaged",
                alias.where,
                f"The alias {alias.say(alias.name)} takes NVLink GPUs without requiring "
                f"{traits.MANAGED}, so its servers get any mix of them.",
                f"Add {alias.say(name)} to [nvlink] resource_classes on the controllers.",
            )


def _meaning(alias: Entry) -> dict[str, object]:
    return {
        "resource_class": alias.alias_class,
        "traits": alias.traits,
        "device_type": alias.fields.get("device_type"),
        "numa_policy": alias.fields.get("numa_policy", "legacy"),
        **{key: alias.fields.get(key, "").lower() for key in IDS},
    }


def _differing(reference: Service, service: Service, evidence: Evidence) -> Iterator[Finding]:
    needed = {gpu.placement_class for gpu in _needed(service, evidence)}
    have = {alias.alias_class for alias in service.aliases}
    readable = not any(alias.fault for alias in service.aliases)
    for name, theirs in reference.alias_by_name.items():
        own = service.alias_by_name.get(name)
        remedy = f"Copy the line from {theirs.where}: a move rebuilds its request from this file."
        if own is None:
            # Where the class has no alias at all, alias-missing says so.
            if readable and theirs.alias_class in needed & have:
                problem = f"The alias {theirs.say(name)} of {theirs.where} is missing here."
                yield Finding("alias-differs", service.source, problem, remedy)
            continue
        keys = [key for key, value in _meaning(own).items() if value != _meaning(theirs)[key]]
        if keys:
            problem = (
                f"The alias {own.say(name)} differs from {reference.label}'s at {theirs.where}, "
                f"in {listed(keys)}."
            )
            yield Finding("alias-differs", own.where, problem, remedy)
