"""Work out the catalog that describes a cloud's published flavors as they are.

Each flavor starts as the plainest entry that has its name, GPUs and access. The entries are then
designed, and whatever comes out unlike the real flavor is written into its entry. So a value that
follows from the hosts stays out of the catalog, and goes on following them.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched import exceptions
from nvlink_sched.fleet import processors
from nvlink_sched.fleet.snapshot import Flavor, Snapshot
from nvlink_sched.model import specs, traits
from nvlink_sched.operations.publish import design, guest, isolation, plan
from nvlink_sched.operations.publish.catalog import SIZES, Catalog, Entry

_DERIVED = (
    *("nvlink:", specs.ALIAS, specs.MEDIATED, specs.INTERLOCK),
    *(f"trait:{traits.PROJECT}", guest.NOT_ON_ARM),
)
"""The prefixes of the extra specs that an entry cannot give as they are."""


_Designer = Callable[[Sequence[Entry]], Mapping[str, Flavor]]


class ExportedCatalog(NamedTuple):
    catalog: Catalog
    """Its projects are given by id."""
    gaps: list[str]
    """What publishing the catalog would change, as sentences."""


class _Described(NamedTuple):
    flavor: Flavor
    entry: Entry


def describe(snapshot: Snapshot, known: processors.ByHost) -> ExportedCatalog:
    set_aside = isolation.dedicated_now(snapshot)

    def designed(entries: Sequence[Entry]) -> dict[str, Flavor]:
        made = design.make(snapshot, entries, set_aside, known).flavors
        return {flavor.name: flavor for flavor in made}

    described, gaps = [], []
    for flavor, entry in _plain_entries(snapshot):
        try:
            entry = _with_devices(flavor, _servable(flavor, entry, designed), designed)
            described.append(_Described(flavor, entry))
        except exceptions.Error as error:
            gaps.append(f"{flavor.name} is left out. {error}")
    # Sizes and specs depend on each other, through the NUMA nodes.
    for amend in (_with_sizes, _with_specs, _with_sizes, _with_specs, _with_description):
        made = designed([each.entry for each in described])
        described = [
            _Described(flavor, amend(entry, flavor, made.get(flavor.name, flavor)))
            for flavor, entry in described
        ]

    isolate = any(each.name == isolation.GPU_HOSTS for each in snapshot.aggregates)
    catalog = Catalog(_merged([each.entry for each in described]), isolate, set_aside)
    steps = plan.make(snapshot, frozenset(), catalog, True, known).steps
    gaps += [
        f"With --prune, publishing this would {step.action} {step.name}: {step.detail}"
        for step in steps
        if step.kind != "trait" and step.action not in plan.IDLE
    ]
    return ExportedCatalog(catalog, gaps)


def _plain_entries(snapshot: Snapshot) -> Iterator[_Described]:
    """One entry for each flavor. Its variants for cliques and for projects share that entry."""
    variants = collections.defaultdict(list)
    for flavor in filter(plan.is_ours, snapshot.flavors):
        gpus = flavor.extra_specs.get(specs.GPUS, "")
        if specs.MODEL in flavor.extra_specs and gpus.isdecimal() and flavor.aliases:
            variants[_stem(flavor, snapshot.projects)].append(flavor)
    for name, flavors in sorted(variants.items()):
        flavor = min(flavors, key=lambda each: (bool(isolation.owner(each)), len(each.name)))
        model, gpus = flavor.extra_specs[specs.MODEL], flavor.extra_specs[specs.GPUS]
        alias = next(iter(flavor.aliases))
        given = (k for k in flavor.extra_specs if k == specs.QUEUE or not k.startswith(_DERIVED))
        gpu_class = flavor.extra_specs.get(specs.RESOURCE_CLASS, "")
        by_host = (host.inventory.managed_groups for host in snapshot.gpu_hosts)
        has_cliques = any(groups[gpu_class].clique for groups in by_host if gpu_class in groups)
        yield _Described(
            flavor,
            Entry(
                models=(model,),
                gpus=(int(gpus),),
                name=name if specs.SLICES in flavor.extra_specs else _template(name, model, gpus),
                alias=None if alias == model else alias,
                extra_specs={k: flavor.extra_specs[k] for k in given if k not in guest.DEFAULTS},
                projects=() if flavor.public or isolation.owner(flavor) else flavor.projects,
                clique_flavors=not has_cliques
                or any(specs.wants_one_clique(each.extra_specs) for each in flavors),
            ),
        )


def _stem(flavor: Flavor, project_names: Mapping[str, str]) -> str:
    """The flavor's name without the suffixes for a clique and for a project."""
    name = flavor.name
    if owner := isolation.owner(flavor):
        own = (f".{each}" for each in (project_names.get(owner), owner))
        # A project may have been renamed or deleted since.
        name = name[: -len(next(filter(name.endswith, own), "." + name.rpartition(".")[2]))]
    if specs.wants_one_clique(flavor.extra_specs) and name.endswith(design.CLIQUE_SUFFIX):
        name = name[: -len(design.CLIQUE_SUFFIX)]
    return name


def _template(name: str, model: str, gpus: str) -> str:
    parts = name.split(model)
    parts[-1] = re.sub(f"(?<![0-9]){gpus}(?![0-9])", "{gpus}", parts[-1], count=1)
    return "{model}".join(parts)


def _servable(flavor: Flavor, entry: Entry, designed: _Designer) -> Entry:
    """The entry, with sizes only where the hosts have no share to give, as with a shared disk.

    :raises exceptions.Error: where today's hosts could not serve the flavor.
    """
    *plainer, fully_sized = (
        dataclasses.replace(entry, sizes={size: getattr(flavor, size) for size in given})
        for given in ((), ("disk_gib",), SIZES)
    )
    for each in plainer:
        with contextlib.suppress(exceptions.Error):
            designed([each])
            return each
    designed([fully_sized])
    return fully_sized


def _with_devices(flavor: Flavor, entry: Entry, designed: _Designer) -> Entry:
    """The entry with the flavor's other devices: as rail NICs if they match, or else by alias."""
    asked = flavor.extra_specs.get(specs.ALIAS, "")
    others = asked if specs.mediated_counts(flavor.extra_specs) else asked.partition(",")[2]
    if not others:
        return entry
    on_rails = dataclasses.replace(entry, rail_nics=True)
    with contextlib.suppress(exceptions.Error):
        made = designed([on_rails]).get(flavor.name)
        if made and made.extra_specs.get(specs.ALIAS) == asked:
            return on_rails
    return dataclasses.replace(entry, extra_specs={**entry.extra_specs, specs.ALIAS: others})


def _with_sizes(entry: Entry, real: Flavor, made: Flavor) -> Entry:
    own = {s: getattr(real, s) for s in SIZES if getattr(real, s) != getattr(made, s)}
    return dataclasses.replace(entry, sizes={**entry.sizes, **own})


def _with_specs(entry: Entry, real: Flavor, made: Flavor) -> Entry:
    have = {key: real.extra_specs.get(key, "") for key in guest.DEFAULTS}
    own = {key: value for key, value in have.items() if value != made.extra_specs.get(key, "")}
    return dataclasses.replace(entry, extra_specs={**entry.extra_specs, **own})


def _with_description(entry: Entry, real: Flavor, made: Flavor) -> Entry:
    if real.description == made.description:
        return entry
    return dataclasses.replace(entry, description=real.description or None)


def _merged(entries: Sequence[Entry]) -> tuple[Entry, ...]:
    """Join the entries that differ only in their GPU counts, and in sizes that follow those."""
    alike = collections.defaultdict(list)
    for entry in sorted(entries, key=lambda each: (each.models, each.gpus)):
        alike[repr(dataclasses.replace(entry, gpus=(), sizes={}))].append(entry)
    return tuple(entry for group in alike.values() for entry in _joined(group))


def _joined(group: Sequence[Entry]) -> Sequence[Entry]:
    sizes = {}
    for size in (size for size in SIZES if any(size in entry.sizes for entry in group)):
        amounts = {entry.sizes.get(size) for entry in group}
        per_gpu = {divmod(entry.sizes.get(size, -1), entry.gpus[0]) for entry in group}
        if len(amounts) == 1:
            sizes[size] = group[0].sizes[size]
        elif len(per_gpu) == 1 and not min(per_gpu)[1]:
            sizes[f"{size}_per_gpu"] = min(per_gpu)[0]
        else:
            return group
    counts = tuple(entry.gpus[0] for entry in group)
    return [dataclasses.replace(group[0], gpus=counts, sizes=sizes)]
