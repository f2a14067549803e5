"""The steps from what a cloud has to what a catalog asks for.

The steps are ordered so that stopping after any of them is safe: the next plan has the rest.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import AbstractSet, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence, Union

from nvlink_sched.files.lists import listed
from nvlink_sched.fleet import processors
from nvlink_sched.fleet.snapshot import Aggregate, Flavor, Host, Server, Snapshot
from nvlink_sched.model import specs, traits
from nvlink_sched.operations.publish import design, isolation
from nvlink_sched.operations.publish.catalog import Catalog

BLOCKED = "blocked"
IDLE = ("keep", "leave", BLOCKED)
"""The actions that change nothing."""


class HostTrait(NamedTuple):
    host: Host
    trait: str


Subject = Union[Flavor, Aggregate, HostTrait, str]


@dataclasses.dataclass(frozen=True)
class Step:
    action: str
    """``create``, ``update``, ``replace``, ``delete``, or one of ``IDLE``."""
    kind: str
    """``trait``, ``host trait``, ``aggregate`` or ``flavor``."""
    name: str
    detail: str = ""
    have: Subject | None = None
    want: Subject | None = None


class PublishPlan(NamedTuple):
    steps: list[Step]
    notes: list[str]


def make(
    snapshot: Snapshot,
    known_traits: frozenset[str],
    catalog: Catalog,
    prune: bool,
    host_processors: processors.ByHost | None = None,
    in_scope: Callable[[Step], bool] = lambda _step: True,
) -> PublishPlan:
    """``catalog`` names its projects by id. Only the flavors ``in_scope`` are planned for.

    Without ``host_processors``, a host is taken to have just the NUMA nodes that its GPUs are on.
    """
    set_aside = isolation.dedicated(snapshot, catalog)
    designed = design.make(snapshot, catalog.entries, set_aside, host_processors or {})
    aggregates = isolation.aggregates(snapshot, catalog.isolate, set_aside)
    flavors = [step for step in _flavors(snapshot, designed, prune) if in_scope(step)]
    wanted = (step.want for step in flavors if isinstance(step.want, Flavor))
    needed = {traits.INTERLOCK}.union(*map(_custom_traits, wanted))
    needed.update(map(isolation.project_trait, set_aside))
    marks = list(_host_traits(snapshot, set_aside))
    steps = [
        *(Step("create", "trait", name, want=name) for name in sorted(needed - known_traits)),
        *(step for step in marks if step.action == "delete"),
        *_aggregates(snapshot, aggregates),
        *(step for step in marks if step.action == "create"),
        *flavors,
    ]
    notes = [*designed.notes, *isolation.notes(snapshot, aggregates)]
    changed = [step for step in flavors if step.action not in IDLE]
    if changed:
        gone = {step.name for step in changed if step.have}
        kept = (flavor for flavor in snapshot.flavors if flavor.name not in gone)
        made = [step.want for step in changed if isinstance(step.want, Flavor)]
        notes += _resize_notes(snapshot.servers, gone, made, [*kept, *made])
    return PublishPlan(steps, notes)


def is_ours(flavor: Flavor) -> bool:
    return flavor.extra_specs.get(specs.OWNER) == "true" or flavor.is_half_made


def _custom_traits(flavor: Flavor) -> set[str]:
    """Placement refuses a query that names a trait which does not exist."""
    parts = (key.partition(":") for key in flavor.extra_specs)
    return {t for kind, _, t in parts if kind.startswith("trait") and t.startswith("CUSTOM_")}


def _host_traits(snapshot: Snapshot, set_aside: Mapping[str, Sequence[str]]) -> Iterator[Step]:
    for host in snapshot.gpu_hosts:
        have = {trait for trait in host.traits if trait.startswith(traits.PROJECT)}
        want = {isolation.project_trait(p) for p, names in set_aside.items() if host.name in names}
        for trait in sorted(have - want):
            yield Step("delete", "host trait", host.name, trait, have=HostTrait(host, trait))
        for trait in sorted(want - have):
            yield Step("create", "host trait", host.name, trait, want=HostTrait(host, trait))


def _aggregates(snapshot: Snapshot, wanted: Sequence[Aggregate]) -> Iterator[Step]:
    existing = {each.name: each for each in snapshot.aggregates if isolation.is_ours(each)}
    for name in sorted(set(existing) - {each.name for each in wanted}):
        yield Step("delete", "aggregate", name, have=existing[name])
    for want in wanted:
        have = existing.get(want.name)
        now = have or Aggregate(want.name)
        changes = [f"{k}={v}" for k, v in want.metadata.items() if now.metadata.get(k) != v]
        changes += [f"+{host}" for host in want.hosts if host not in now.hosts]
        changes += [f"-{host}" for host in now.hosts if host not in want.hosts]
        action = "create" if have is None else "update" if changes else "keep"
        shown = changes if len(changes) <= 8 else [*changes[:7], f"{len(changes) - 7} more hosts"]
        yield Step(action, "aggregate", want.name, ", ".join(shown), have=have, want=want)


def _flavors(snapshot: Snapshot, wanted: design.Design, prune: bool) -> Iterator[Step]:
    existing = {flavor.name.lower(): flavor for flavor in snapshot.flavors}
    for want in wanted.flavors:
        have = existing.pop(want.name.lower(), None)
        action, detail = _compare(have, want, snapshot.projects)
        if want.name in wanted.unservable and action not in IDLE:
            action, detail = BLOCKED, wanted.unservable[want.name]
        yield Step(action, "flavor", want.name, detail, have=have, want=want)
    for have in filter(is_ours, existing.values()):
        if prune:
            yield Step("delete", "flavor", have.name, "not asked for", have=have)
        else:
            yield Step("leave", "flavor", have.name, "not asked for; --prune deletes it", have=have)


def _compare(have: Flavor | None, want: Flavor, names: Mapping[str, str]) -> tuple[str, str]:
    def access(flavor: Flavor) -> str:
        listed = " ".join(sorted(names.get(project, project) for project in flavor.projects))
        return "public" if flavor.public else f"for {listed or 'no project'}"

    summary = f"{want.vcpus} vCPUs, {want.ram_mib} MiB, {want.disk_gib} GiB, {access(want)}"
    if have is None:
        return "create", summary
    if not is_ours(have):
        return BLOCKED, "a flavor that was not published here has this name; choose another"

    # Nova cannot change these on an existing flavor.
    fixed = ("name", "vcpus", "ram_mib", "disk_gib", "ephemeral_gib", "swap_mib")
    pairs = [(field, getattr(have, field), getattr(want, field)) for field in fixed]
    changes = [f"{field} {old} -> {new}" for field, old, new in pairs if old != new]
    action = "replace" if changes or have.public != want.public else "update"
    if (have.public, set(have.projects)) != (want.public, set(want.projects)):
        changes.append(f"{access(have)} -> {access(want)}")
    if have.is_half_made:
        return action, ", ".join([*changes, "finish it"])
    changes += [f"{k}={v}" for k, v in want.extra_specs.items() if have.extra_specs.get(k) != v]
    changes += [f"unset {key}" for key in have.extra_specs if key not in want.extra_specs]
    if have.description != want.description:
        changes.append("description")
    return (action, ", ".join(changes)) if changes else ("keep", summary)


def _resize_notes(
    servers: Sequence[Server],
    changed: AbstractSet[str],
    made: Sequence[Flavor],
    afterwards: Sequence[Flavor],
) -> Iterator[str]:
    """Say what a change of flavors means for running servers, and for resizes.

    :param changed: the names of the flavors that a run changes or deletes.
    :param made: the new form of each flavor that the run makes or changes.
    :param afterwards: every flavor that the cloud will have.
    """
    using = [server for server in servers if server.flavor.name in changed]
    if using:
        yield (
            f"Servers of {listed(sorted({server.flavor.name for server in using}))}: {len(using)}. "
            "They keep their own copy of the flavor as it was, and run and move as before."
        )
    for model, disks in _disks(made).items():
        if len(disks) > 1:
            yield (
                f"The {model} flavors differ in disk, and Nova refuses a resize to a smaller one. "
                "To resize both ways, give them all one disk_gib."
            )
    for model, disks in _disks(afterwards).items():
        of_model = (s for s in using if s.flavor.extra_specs.get(specs.MODEL) == model)
        larger = [s.flavor.disk_gib for s in of_model if not s.volume_backed]
        if larger := [disk for disk in larger if disk > max(disks)]:
            yield (
                f"Servers with a larger disk than any {model} flavor will have: {len(larger)}. "
                "Nova resizes them only to a disk as large. To offer them one, run: nvlink-sched "
                f"flavor publish --model {model} --name 'gpu.{{model}}.x{{gpus}}.disk' "
                f"--disk-gib {max(larger)} --apply"
            )


def _disks(flavors: Iterable[Flavor]) -> dict[str, set[int]]:
    """The flavors' disk sizes, by model."""
    found = collections.defaultdict(set)
    for flavor in flavors:
        if specs.MODEL in flavor.extra_specs:
            found[flavor.extra_specs[specs.MODEL]].add(flavor.disk_gib)
    return found
