"""The flavors that a catalog asks for, on the GPUs that a cloud has."""

from __future__ import annotations

import collections
import dataclasses
import re
from typing import Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched.files.lists import listed
from nvlink_sched.fleet import fleet, processors
from nvlink_sched.fleet.snapshot import Flavor, Host, Snapshot
from nvlink_sched.model import facts, slices, specs
from nvlink_sched.model.published import flavor_id
from nvlink_sched.operations.publish import catalog, guest, isolation, numa, rails, sizing
from nvlink_sched.operations.publish.catalog import Entry
from nvlink_sched.operations.publish.draft import FlavorDraft

CLIQUE_SUFFIX = ".clique"
_CHOICES = {specs.LAYOUT: "mirror", specs.QUEUE: "required"}
"""The ``nvlink:`` extra specs that an operator may give, each with its only allowed value."""

_NO_RAILS = (
    "has an RDMA NIC on the rail of each {} GPU. List the NICs and rails in the topology file, run "
    "'nvlink-sched config render' again, and restart nova-compute."
)
_OLD_LIBVIRT = (
    "libvirt before 8.7 cannot give a guest the address bits that its GPUs need. Upgrade it and "
    "restart nova-compute. Or set [libvirt] cpu_mode = host-passthrough on every GPU host, and "
    f"publish with the extra spec {guest.ADDRESS_MODE}= (no value)."
)


class Design(NamedTuple):
    flavors: list[Flavor]
    unservable: dict[str, str]
    """Why a flavor could start on no host, by the flavor's name."""
    notes: list[str]


def make(
    snapshot: Snapshot,
    entries: Sequence[Entry],
    set_aside: Mapping[str, Sequence[str]],
    known: processors.ByHost,
) -> Design:
    classes = fleet.model_classes(snapshot)
    owners = {name: project for project, names in set_aside.items() for name in names}
    suffixes = snapshot.unique_project_names

    notes = [
        f"The {model} GPUs of {listed([host.name for host in pooled])} are pools of virtual "
        "functions, and get no flavor. Declare them under `slices` in the topology file."
        for model, name in classes.items()
        if (pooled := [host for host in snapshot.gpu_hosts if _has_pools(host, name)])
    ]
    drafts: list[FlavorDraft] = []
    for entry in entries:
        _check_specs(entry, classes)
        plain = list(_drafts(entry, classes, snapshot.gpu_hosts, owners))
        whole = [draft for draft in plain if not draft.slices_per_gpu]
        drafts += _with_nics(entry, whole, notes) if entry.rail_nics else whole
        drafts += (draft for draft in plain if draft.slices_per_gpu)
    modes = [_address_specs(draft).get(guest.ADDRESS_MODE) for draft in drafts]
    drafts = [_on_hosts_that_take(mode, draft, notes) for mode, draft in zip(modes, drafts)]

    found: dict[str, Flavor] = {}
    unservable = {}
    floating: dict[str, list[str]] = collections.defaultdict(list)
    layouts = numa.layouts(drafts, known, snapshot.servers)
    disks = sizing.root_disks(snapshot.gpu_hosts)
    for draft, mode in zip(drafts, modes):
        flavor = _flavor(draft, layouts[draft], disks[draft.resource_class], suffixes)
        # MySQL, and so Nova, does not tell names apart by case.
        if found.setdefault(flavor.name.lower(), flavor) is not flavor:
            raise draft.entry.error(
                f"two flavors would be named {flavor.name}. Put {{model}} and {{gpus}} in the "
                "name, or give each entry its own name or GPU counts."
            )
        if mode and not any(guest.takes_address_mode(host, mode) for host in draft.hosts):
            unservable[flavor.name] = f"none of its hosts supports {guest.ADDRESS_MODE}={mode}"
        if layouts[draft].why_not:
            floating[layouts[draft].why_not].append(flavor.name)
    notes += [f"No NUMA nodes for {listed(names)}: {why}" for why, names in floating.items()]
    return Design(list(found.values()), unservable, list(dict.fromkeys(notes)))


def _has_pools(host: Host, resource_class: str) -> bool:
    """Whether its GPUs of a class are all virtual functions that nobody has declared as slices."""
    own = [gpu for gpu in host.gpus if gpu.resource_class == resource_class]
    return bool(own) and all(gpu.capacity > 1 for gpu in own)


def _drafts(
    entry: Entry, classes: Mapping[str, str], hosts: Sequence[Host], owners: Mapping[str, str]
) -> Iterator[FlavorDraft]:
    families = [facts.models_named(name, classes) for name in entry.models] or [list(classes)]
    if unknown := [name for name, family in zip(entry.models, families) if not family]:
        raise entry.error(f"no host has {unknown[0]} GPUs. The models are {', '.join(classes)}.")
    chosen = {model: classes[model] for family in families for model in family}
    served = {
        model: [
            (host, host.inventory.managed_groups[name].sizes())
            for host in hosts
            if name in host.inventory.managed_groups and not _has_pools(host, name)
        ]
        for model, name in chosen.items()
    }
    # For each name in the entry, one of the models that it matches must serve each given count.
    for group in families:
        possible = {size for model in group for _, sizes in served[model] for size in sizes}
        if missing := set(entry.gpus) - possible:
            raise entry.error(
                f"no host has {min(missing)} {' or '.join(group)} GPUs in one NVLink group. "
                f"Groups have {', '.join(map(str, sorted(possible)))}."
            )

    for project in [None, *sorted(set(owners.values()))]:
        if project and entry.projects and project not in entry.projects:
            continue
        for model, name in chosen.items():
            for count in sorted(set(entry.gpus or catalog.DEFAULT_COUNTS)):
                able = [h for h, n in served[model] if count in n and owners.get(h.name) == project]
                linked = [host for host in able if host.inventory.managed_groups[name].clique]
                draft = FlavorDraft(entry, model, name, gpus=count, hosts=able, project=project)
                if able:
                    yield draft
                if linked and entry.clique_flavors:
                    yield dataclasses.replace(draft, hosts=linked, clique=True)


def _with_nics(
    entry: Entry, drafts: Sequence[FlavorDraft], notes: list[str]
) -> Iterator[FlavorDraft]:
    """The drafts with their rails' NICs, limited to the hosts that have those NICs."""
    by_model = {}
    for model, name in {draft.model: draft.resource_class for draft in drafts}.items():
        hosts = {host.id: host for draft in drafts if draft.model == model for host in draft.hosts}
        by_model[model] = rails.of_model(entry, model, name, list(hosts.values()))
    bare = [model for model, found in by_model.items() if found is None]
    if bare and (entry.models or len(bare) == len(by_model)):
        raise entry.error("no host " + _NO_RAILS.format(" or ".join(bare)))

    for draft in drafts:
        found = by_model[draft.model]
        served = [host for host in draft.hosts if found and host.id in found.hosts]
        if found is None or not served:
            notes.append(f"Some {draft.model} flavors get no NICs: none of their hosts has rails.")
            yield draft
        elif not found.nics(draft.gpus):
            notes.append(
                f"The {draft.model} flavors of {draft.gpus} GPU{'s' if draft.gpus > 1 else ''} "
                f"get no NIC, because {found.per_gpu.denominator} GPUs share one."
            )
            yield draft
        else:
            if others := [host.name for host in draft.hosts if host.id not in found.hosts]:
                notes.append(
                    f"The {draft.model} flavors with NICs cannot land on {listed(others)}, where "
                    f"some GPU has no {found.alias} on its rail."
                )
            yield dataclasses.replace(draft, hosts=served, nics=found.nics(draft.gpus))


def _address_specs(draft: FlavorDraft) -> dict[str, str]:
    """QEMU's default of 40 address bits is too few for the RAM and the BARs of a GPU guest."""
    arm = [guest.is_arm(host) for host in draft.hosts]
    mode = draft.given.get(guest.ADDRESS_MODE, "" if all(arm) else "passthrough")
    return {guest.ADDRESS_MODE: mode} if mode else {}


def _on_hosts_that_take(mode: str | None, draft: FlavorDraft, notes: list[str]) -> FlavorDraft:
    """The draft without the hosts that refuse its address mode, unless all of them do."""
    if not mode:
        return draft
    able = [host for host in draft.hosts if guest.takes_address_mode(host, mode)]
    arm = [host.name for host in draft.hosts if guest.is_arm(host)]
    old = [h.name for h in draft.hosts if not (guest.is_arm(h) or guest.takes_address_mode(h))]
    if old:
        notes.append(f"The {draft.model} flavors cannot land on {listed(old)}: {_OLD_LIBVIRT}")
    if arm:
        notes.append(
            f"The {draft.model} flavors cannot land on {listed(arm)}: libvirt refuses "
            f"{guest.ADDRESS_MODE} on Arm. Give the Arm hosts' GPUs a model name of their own, "
            "and do not set that spec for it."
        )
    return dataclasses.replace(draft, hosts=able or draft.hosts, avoids_arm=bool(arm and able))


def _check_specs(entry: Entry, classes: Mapping[str, str]) -> None:
    for key, value in entry.extra_specs.items():
        if key in _CHOICES:
            if value not in (_CHOICES[key], ""):
                raise entry.error(
                    f"give {key} as {_CHOICES[key]}, or with no value to leave it out."
                )
            continue
        resource = re.fullmatch(r"resources[\w-]*:(.+)", key)
        if resource and "VGPU" in resource[1].upper():
            raise entry.error(
                f"{key} asks for a vGPU, which cannot share a flavor with whole GPUs. Remove it."
            )
        ours = key.startswith("nvlink:") or key == specs.INTERLOCK
        if ours or (resource and resource[1] in classes.values()):
            raise entry.error(f"the extra spec {key} follows from the model and GPUs. Remove it.")
    if not guest.address_specs_are_valid(entry.extra_specs):
        raise entry.error(
            f"give {guest.ADDRESS_MODE} as passthrough, or as emulate with {guest.ADDRESS_BITS}, "
            "such as 46. Nova would take anything else, and then fail to start the guest."
        )
    devices = entry.extra_specs.get(specs.ALIAS, "").replace("{gpus}", "1")
    try:
        named = set(specs.alias_counts({specs.ALIAS: devices}))
    except ValueError:
        raise entry.error(f"{specs.ALIAS} must be NAME:COUNT pairs, such as nic:2.") from None
    if gpus := named & {*classes, entry.alias, "{model}"}:
        raise entry.error(
            f"{specs.ALIAS} names the GPUs {min(gpus)}. Name only other devices there: the GPUs "
            "are added, and are all of one model."
        )


def _flavor(
    draft: FlavorDraft, layout: numa.NumaLayout, disk_gib: int, project_names: Mapping[str, str]
) -> Flavor:
    entry, fill = draft.entry, draft.fill
    is_plain_slice = draft.slice_name and entry.name == catalog.DEFAULT_NAME
    name = fill(catalog.DEFAULT_SLICE_NAME if is_plain_slice else entry.name).strip()
    if re.search("[{}]", name):
        raise entry.error(f"the name {name} has braces other than {{model}} and {{gpus}}.")
    if draft.clique:
        name += CLIQUE_SUFFIX
    if draft.project:
        name += "." + project_names.get(draft.project, draft.project)
    if not (0 < len(name) <= 255 and name.isprintable()):
        raise entry.error("a flavor's name must be 1 to 255 printable characters.")

    extra_specs = _specs(draft, layout)
    description = " ".join(fill(entry.description or _describe(draft, extra_specs)).split())
    if len(description) > 65535 or not description.isprintable():
        raise entry.error("a description must be at most 65535 printable characters.")
    sizes = sizing.sizes(entry, name, draft.share, layout.hosts, extra_specs, disk_gib)
    projects = (draft.project,) if draft.project else entry.projects
    return Flavor(
        id=flavor_id(name),
        name=name,
        vcpus=sizes["vcpus"],
        ram_mib=sizes["ram_mib"],
        disk_gib=sizes["disk_gib"],
        extra_specs=extra_specs,
        public=not projects,
        projects=projects,
        description=description,
    )


def _specs(draft: FlavorDraft, layout: numa.NumaLayout) -> dict[str, str]:
    given = draft.given
    others = specs.alias_counts(given)
    # The operator's own count of a rail NIC replaces ours.
    nics = (f"{alias}:{count}" for alias, count in draft.nics.items() if alias not in others)
    gpus = "" if draft.is_mediated else f"{draft.entry.alias or draft.model}:{draft.gpus}"
    devices = (gpus, *nics, given.get(specs.ALIAS))
    found = {
        **_guest_specs(draft, layout),
        **given,
        **_facts(draft),
        specs.ALIAS: ",".join(filter(None, devices)),
        specs.INTERLOCK: "required",
        specs.OWNER: "true",
        specs.MODEL: draft.model,
        specs.GPUS: str(draft.gpus),
        specs.RESOURCE_CLASS: draft.resource_class,
    }
    if draft.slices_per_gpu:
        found[specs.SLICES] = str(draft.slices_per_gpu)
    if draft.is_mediated:
        found[specs.MEDIATED + draft.resource_class] = "1"
    if draft.clique:
        found[specs.CLIQUE] = "same"
    if draft.project:
        found.update(isolation.project_spec(draft.project))
    optional = {*guest.DEFAULTS, *_CHOICES, specs.ALIAS}
    return {key: found[key] for key in sorted(found) if found[key] or key not in optional}


def _guest_specs(draft: FlavorDraft, layout: numa.NumaLayout) -> dict[str, str]:
    """What a guest needs to work, unless the operator says otherwise."""
    given = draft.given
    found = {specs.LAYOUT: "mirror", **_address_specs(draft), **sizing.cpu_policy(draft.hosts)}
    if draft.avoids_arm:
        found[guest.NOT_ON_ARM] = "forbidden"
    pinned_or_paged = guest.numa_nodes({**found, **given, guest.NUMA_NODES: ""})
    if layout.nodes:
        found[guest.NUMA_NODES] = str(layout.nodes)
    if pinned_or_paged or (layout.nodes and specs.ALIAS in given):
        # Nova's default policy refuses a device that is on none of the guest's nodes.
        found[guest.PCI_NUMA_POLICY] = "preferred"
    if not guest.has_cpu_shape(given):
        found[guest.SOCKETS] = str(max(1, guest.numa_nodes({**found, **given})))
    return found


def _facts(draft: FlavorDraft) -> dict[str, str]:
    """The extra specs for the facts that hold for every GPU that the flavor could get."""
    groups = (host.inventory.managed_groups[draft.resource_class] for host in draft.hosts)
    known = facts.of_traits(draft.model, {gpu.traits for each in groups for gpu in each.gpus})
    by_spec = {
        specs.VENDOR: known.vendor,
        specs.ARCHITECTURE: known.architecture,
        specs.MEMORY_MIB: known.memory_mib,
    }
    return {spec: str(value) for spec, value in by_spec.items() if value}


def _describe_slice(part: slices.Name, vendor: str, memory_mib: int, per_gpu: int) -> str:
    gpu, memory = f"one {vendor} {part.of.upper()} GPU", f"{memory_mib // 1024} GiB"
    if part.is_shared:
        if part.is_mig:
            return (
                f"Shared use of a MIG slice of {gpu}, with {memory} of its memory. Servers take "
                "turns on the slice's compute, so its speed varies"
            )
        return (
            f"Shared use of {gpu}, with {memory} of its memory. Up to {per_gpu} servers take turns "
            "on its compute, so its speed varies"
        )
    return f"A MIG slice ({part.label}) of {gpu}, with {memory} and compute of its own"


def _describe(draft: FlavorDraft, extra_specs: Mapping[str, str]) -> str:
    vendor = extra_specs.get(specs.VENDOR, "").upper()
    memory = int(extra_specs.get(specs.MEMORY_MIB, 0))
    text = f"{draft.gpus} {vendor} {draft.model.upper()} GPU{'s' if draft.gpus > 1 else ''}"
    if memory:
        text += f" with {facts.nominal_gib(memory)} GiB{' each' if draft.gpus > 1 else ''}"
    if part := draft.slice_name:
        text = _describe_slice(part, vendor, memory, draft.slices_per_gpu)
    if draft.gpus > 1:
        text += f", in one {'xGMI' if vendor == 'AMD' else 'NVLink'} group"
    for alias, count in draft.nics.items():
        text += f", and {count} {alias.upper()} RDMA NIC{'s' if count > 1 else ''}"
    if draft.clique:
        text += ". The servers of a job share one NVLink clique"
    return text + (". On your project's own hosts." if draft.project else ".")
