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
"""Those of our extra specs that an operator may give, each with its one value."""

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
    """By the name of a flavor that could start on no host, the reason."""
    notes: list[str]


def flavors(
    snapshot: Snapshot, entries: Sequence[Entry], set_aside: Mapping[str, Sequence[str]]
) -> list[Flavor]:
    return make(snapshot, entries, set_aside, {}).flavors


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
    offers: list[FlavorDraft] = []
    for entry in entries:
        _check_specs(entry, classes)
        plain = list(_offers(entry, classes, snapshot.gpu_hosts, owners))
        whole = [offer for offer in plain if not offer.slices_per_gpu]
        offers += _with_nics(entry, whole, notes) if entry.rail_nics else whole
        offers += (offer for offer in plain if offer.slices_per_gpu)
    modes = [_address_specs(offer).get(guest.ADDRESS_MODE) for offer in offers]
    offers = [_on_hosts_that_take(mode, offer, notes) for mode, offer in zip(modes, offers)]

    found: dict[str, Flavor] = {}
    unservable = {}
    floating: dict[str, list[str]] = collections.defaultdict(list)
    layouts = numa.layouts(offers, known, snapshot.servers)
    disks = sizing.root_disks(snapshot.gpu_hosts)
    for offer, mode in zip(offers, modes):
        flavor = _flavor(offer, layouts[offer], disks[offer.resource_class], suffixes)
        # MySQL, and so Nova, does not tell names apart by case.
        if found.setdefault(flavor.name.lower(), flavor) is not flavor:
            raise offer.entry.error(
                f"two flavors would be named {flavor.name}. Put {{model}} and {{gpus}} in the "
                "name, or give each entry its own name or GPU counts."
            )
        if mode and not any(guest.takes_address_mode(host, mode) for host in offer.hosts):
            unservable[flavor.name] = f"none of its hosts supports {guest.ADDRESS_MODE}={mode}"
        if layouts[offer].why_not:
            floating[layouts[offer].why_not].append(flavor.name)
    notes += [f"No NUMA nodes for {listed(names)}: {why}" for why, names in floating.items()]
    return Design(list(found.values()), unservable, list(dict.fromkeys(notes)))


def _has_pools(host: Host, resource_class: str) -> bool:
    """Whether its GPUs of a class are all virtual functions that nobody has declared as slices."""
    own = [gpu for gpu in host.gpus if gpu.resource_class == resource_class]
    return bool(own) and all(gpu.capacity > 1 for gpu in own)


def _offers(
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
    # Each model that is named must serve each count that is. Of several under one name, one must.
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
                offer = FlavorDraft(entry, model, name, gpus=count, hosts=able, project=project)
                if able:
                    yield offer
                if linked and entry.clique_flavors:
                    yield dataclasses.replace(offer, hosts=linked, clique=True)


def _with_nics(
    entry: Entry, offers: Sequence[FlavorDraft], notes: list[str]
) -> Iterator[FlavorDraft]:
    """The offers with their rails' NICs, on the hosts that have those."""
    by_model = {}
    for model, name in {offer.model: offer.resource_class for offer in offers}.items():
        hosts = {host.id: host for offer in offers if offer.model == model for host in offer.hosts}
        by_model[model] = rails.of_model(entry, model, name, list(hosts.values()))
    bare = [model for model, found in by_model.items() if found is None]
    if bare and (entry.models or len(bare) == len(by_model)):
        raise entry.error("no host " + _NO_RAILS.format(" or ".join(bare)))

    for offer in offers:
        found = by_model[offer.model]
        served = [host for host in offer.hosts if found and host.id in found.hosts]
        if found is None or not served:
            notes.append(f"Some {offer.model} flavors get no NICs: none of their hosts has rails.")
            yield offer
        elif not found.nics(offer.gpus):
            notes.append(
                f"The {offer.model} flavors of {offer.gpus} GPU{'s' if offer.gpus > 1 else ''} "
                f"get no NIC, because {found.per_gpu.denominator} GPUs share one."
            )
            yield offer
        else:
            if others := [host.name for host in offer.hosts if host.id not in found.hosts]:
                notes.append(
                    f"The {offer.model} flavors with NICs cannot land on {listed(others)}, where "
                    f"some GPU has no {found.alias} on its rail."
                )
            yield dataclasses.replace(offer, hosts=served, nics=found.nics(offer.gpus))


def _address_specs(offer: FlavorDraft) -> dict[str, str]:
    """QEMU's default of 40 address bits is too few for the RAM and the BARs of a GPU guest."""
    arm = [guest.is_arm(host) for host in offer.hosts]
    mode = offer.given.get(guest.ADDRESS_MODE, "" if all(arm) else "passthrough")
    return {guest.ADDRESS_MODE: mode} if mode else {}


def _on_hosts_that_take(mode: str | None, offer: FlavorDraft, notes: list[str]) -> FlavorDraft:
    """The offer without the hosts that refuse its address mode, unless all of them do."""
    if not mode:
        return offer
    able = [host for host in offer.hosts if guest.takes_address_mode(host, mode)]
    arm = [host.name for host in offer.hosts if guest.is_arm(host)]
    old = [h.name for h in offer.hosts if not (guest.is_arm(h) or guest.takes_address_mode(h))]
    if old:
        notes.append(f"The {offer.model} flavors cannot land on {listed(old)}: {_OLD_LIBVIRT}")
    if arm:
        notes.append(
            f"The {offer.model} flavors cannot land on {listed(arm)}: libvirt refuses "
            f"{guest.ADDRESS_MODE} on Arm. Give the Arm hosts' GPUs a model name of their own, "
            "and do not set that spec for it."
        )
    return dataclasses.replace(offer, hosts=able or offer.hosts, avoids_arm=bool(arm and able))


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
    offer: FlavorDraft, layout: numa.NumaLayout, disk_gib: int, project_names: Mapping[str, str]
) -> Flavor:
    entry, fill = offer.entry, offer.fill
    is_plain_slice = offer.slice_name and entry.name == catalog.DEFAULT_NAME
    name = fill(catalog.DEFAULT_SLICE_NAME if is_plain_slice else entry.name).strip()
    if re.search("[{}]", name):
        raise entry.error(f"the name {name} has braces other than {{model}} and {{gpus}}.")
    if offer.clique:
        name += CLIQUE_SUFFIX
    if offer.project:
        name += "." + project_names.get(offer.project, offer.project)
    if not (0 < len(name) <= 255 and name.isprintable()):
        raise entry.error("a flavor's name must be 1 to 255 printable characters.")

    extra_specs = _specs(offer, layout)
    description = " ".join(fill(entry.description or _describe(offer, extra_specs)).split())
    if len(description) > 65535 or not description.isprintable():
        raise entry.error("a description must be at most 65535 printable characters.")
    sizes = sizing.sizes(entry, name, offer.share, layout.hosts, extra_specs, disk_gib)
    projects = (offer.project,) if offer.project else entry.projects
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


def _specs(offer: FlavorDraft, layout: numa.NumaLayout) -> dict[str, str]:
    given = offer.given
    others = specs.alias_counts(given)
    # The operator's own count of a rail NIC replaces ours.
    nics = (f"{alias}:{count}" for alias, count in offer.nics.items() if alias not in others)
    gpus = "" if offer.is_mediated else f"{offer.entry.alias or offer.model}:{offer.gpus}"
    devices = (gpus, *nics, given.get(specs.ALIAS))
    found = {
        **_guest_specs(offer, layout),
        **given,
        **_facts(offer),
        specs.ALIAS: ",".join(filter(None, devices)),
        specs.INTERLOCK: "required",
        specs.OWNER: "true",
        specs.MODEL: offer.model,
        specs.GPUS: str(offer.gpus),
        specs.RESOURCE_CLASS: offer.resource_class,
    }
    if offer.slices_per_gpu:
        found[specs.SLICES] = str(offer.slices_per_gpu)
    if offer.is_mediated:
        found[specs.MEDIATED + offer.resource_class] = "1"
    if offer.clique:
        found[specs.CLIQUE] = "same"
    if offer.project:
        found.update(isolation.project_spec(offer.project))
    optional = {*guest.DEFAULTS, *_CHOICES, specs.ALIAS}
    return {key: found[key] for key in sorted(found) if found[key] or key not in optional}


def _guest_specs(offer: FlavorDraft, layout: numa.NumaLayout) -> dict[str, str]:
    """What a guest needs to work, unless the operator says otherwise."""
    given = offer.given
    found = {specs.LAYOUT: "mirror", **_address_specs(offer), **sizing.cpu_policy(offer.hosts)}
    if offer.avoids_arm:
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


def _facts(offer: FlavorDraft) -> dict[str, str]:
    """Only what holds for every GPU that the flavor could get."""
    groups = (host.inventory.managed_groups[offer.resource_class] for host in offer.hosts)
    known = facts.of_traits(offer.model, {gpu.traits for each in groups for gpu in each.gpus})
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


def _describe(offer: FlavorDraft, extra_specs: Mapping[str, str]) -> str:
    vendor = extra_specs.get(specs.VENDOR, "").upper()
    memory = int(extra_specs.get(specs.MEMORY_MIB, 0))
    text = f"{offer.gpus} {vendor} {offer.model.upper()} GPU{'s' if offer.gpus > 1 else ''}"
    if memory:
        text += f" with {facts.nominal_gib(memory)} GiB{' each' if offer.gpus > 1 else ''}"
    if part := offer.slice_name:
        text = _describe_slice(part, vendor, memory, offer.slices_per_gpu)
    if offer.gpus > 1:
        text += f", in one {'xGMI' if vendor == 'AMD' else 'NVLink'} group"
    for alias, count in offer.nics.items():
        text += f", and {count} {alias.upper()} RDMA NIC{'s' if count > 1 else ''}"
    if offer.clique:
        text += ". The servers of a job share one NVLink clique"
    return text + (". On your project's own hosts." if offer.project else ".")
