"""Flavors that ask for our GPUs, and the flavors of Blazar's leases on GPU hosts."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
import shlex
from typing import Iterator, Mapping

from nvlink_sched.doctor.evidence import CONTROLLERS, Evidence, Finding
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet.demand import Demands
from nvlink_sched.fleet.snapshot import Flavor, Snapshot
from nvlink_sched.model import specs, traits
from nvlink_sched.model.topology import HostKind
from nvlink_sched.operations.publish import guest

_RESOURCES = re.compile("resources[a-zA-Z0-9_-]{0,64}:(.+)")
_POLICY = guest.PCI_NUMA_POLICY
_Found = Iterator["tuple[str, str, str]"]
"""The check, the problem and the remedy of each finding about one flavor."""
_BLAZAR_RESOURCE = "resources:CUSTOM_RESERVATION_"
_BLAZAR_KEY = "reservation"
"""The metadata key that gives an aggregate's reservation id, which is also the flavor's id."""
_LEASE_REMEDY = "Delete the lease. Use a physical:host lease, or 'nvlink-sched reservation create'."


def gpu_counts(evidence: Evidence) -> list[tuple[Flavor, Mapping[str, int]]]:
    """Each flavor, with its GPUs by resource class."""
    if evidence.snapshot is None:
        return []
    known = {
        name: alias.alias_class
        for service in reversed(evidence.running(*CONTROLLERS))
        for name, alias in service.alias_by_name.items()
    }
    snapshot = evidence.snapshot
    demands = Demands(dataclasses.replace(snapshot, aliases={**known, **snapshot.aliases}))
    return [(flavor, demands.of(flavor).gpus) for flavor in snapshot.flavors]


def check(evidence: Evidence) -> Iterator[Finding]:
    for flavor, gpus in gpu_counts(evidence):
        found = list(_resources(flavor, bool(gpus), evidence))
        if gpus or specs.INTERLOCK in flavor.extra_specs:
            found += _aliases(flavor, evidence)
        if gpus and evidence.snapshot:
            found += _interlock(flavor)
            found += _servable(flavor, gpus, evidence.snapshot)
            found += _numa(flavor, gpus, evidence)
        for name, problem, remedy in found:
            yield Finding(name, f"flavor {flavor.name}", problem, remedy)


def command(verb: str, flavor: Flavor, spec: str) -> str:
    return f"openstack flavor {verb} --property {shlex.quote(spec)} -- {shlex.quote(flavor.id)}"


def _interlock(flavor: Flavor) -> _Found:
    if flavor.extra_specs.get(specs.INTERLOCK) != "required":
        problem = "It lacks the interlock, so a scheduler that lost the plugin would split it."
        yield "flavor-interlock", problem, command("set", flavor, f"{specs.INTERLOCK}=required")


def _resources(flavor: Flavor, is_ours: bool, evidence: Evidence) -> _Found:
    for key, value in flavor.extra_specs.items():
        match = _RESOURCES.fullmatch(key)
        if not match or value == "0" or key.startswith(specs.MEDIATED):
            continue
        if is_ours and "VGPU" in match[1]:
            problem = f"It has {key} and whole NVLink GPUs, which must not be mixed."
            yield "flavor-vgpu", problem, command("unset", flavor, key)
        elif match[1] in evidence.gpu_classes:
            problem = f"{key} allocates GPUs in any mix, and attaches none. Only an alias does."
            yield "flavor-resources", problem, command("unset", flavor, key)


def _aliases(flavor: Flavor, evidence: Evidence) -> _Found:
    if not flavor.aliases:
        problem = f"It has the interlock but no readable {specs.ALIAS}, so it can never launch."
        yield "flavor-alias", problem, f"Set {specs.ALIAS} to NAME:COUNT."
    mediated = map(traits.model_name, specs.mediated_counts(flavor.extra_specs))
    by_alias = set(flavor.aliases).difference(mediated)
    for service in evidence.running("api"):
        undefined = sorted(by_alias - {alias.name for alias in service.aliases})
        if undefined and not any(alias.fault for alias in service.aliases):
            problem = f"It asks for the alias {listed(undefined)}, which nova-api does not have."
            yield "flavor-alias", problem, f"Add the alias to {service.source}."


def _servable(flavor: Flavor, gpus: Mapping[str, int], snapshot: Snapshot) -> _Found:
    clique = flavor.extra_specs.get(specs.CLIQUE)
    if clique not in (None, "same"):
        problem = f"{specs.CLIQUE} has no effect unless it is 'same'."
        yield "flavor-clique", problem, command("set", flavor, f"{specs.CLIQUE}=same")
    has_slice = any(name in host.slices_per_gpu for name in gpus for host in snapshot.gpu_hosts)
    if has_slice and sum(gpus.values()) > 1:
        problem = "It asks for a slice and for another slice or GPU, so it can never land."
        yield "flavor-slice", problem, "Give it one slice, or only whole GPUs."
        return
    for name, count in gpus.items():
        groups_by_host = [
            host.inventory.managed_groups[name]
            for host in snapshot.gpu_hosts
            if name in host.inventory.managed_groups
        ]
        if not any(count in groups.sizes() for groups in groups_by_host):
            sizes = sorted({size for groups in groups_by_host for size in groups.sizes()})
            problem = f"No host has an NVLink group of {count} {name}, so it can never land."
            yield "flavor-size", problem, f"Groups have {listed(map(str, sizes), 16)} GPUs."
        elif clique == "same" and not any(groups.clique for groups in groups_by_host):
            problem = f"It asks for one clique, and no host with {name} is in any."
            yield "flavor-clique", problem, command("unset", flavor, specs.CLIQUE)


def numa_nodes(flavor: Flavor) -> int:
    """How many NUMA nodes Nova confines the guest to; 0 where it floats."""
    return guest.numa_nodes(flavor.extra_specs)


def _numa(flavor: Flavor, gpus: Mapping[str, int], evidence: Evidence) -> _Found:
    nodes = numa_nodes(flavor)
    aliases = [
        s.alias_by_name.get(name) for s in evidence.running("api") for name in flavor.aliases
    ]
    policies = [alias.fields.get("numa_policy", "legacy") for alias in aliases if alias]
    # The topology does not say which nodes share a socket, so `socket` is assumed to fit.
    strict = {"legacy", "required"}.intersection(
        [flavor.extra_specs[_POLICY]] if _POLICY in flavor.extra_specs else policies or ["legacy"]
    )
    if not (nodes and strict):
        return
    for name, count in gpus.items():
        spans = [span for kind in evidence.kinds for span in _spans(kind, name, count)]
        if spans and min(spans) > nodes:
            problem = (
                f"Its guest is confined to {nodes} NUMA node{'s' * (nodes > 1)}, and every group "
                f"of {count} GPUs spans {min(spans)} or more. Under this PCI NUMA policy it can "
                "never land."
            )
            fix = command("set", flavor, f"{_POLICY}=preferred")
            yield "flavor-numa", problem, f"Set hw:numa_nodes={min(spans)}, or run: {fix}"


def _spans(kind: HostKind, resource_class: str, count: int) -> Iterator[int]:
    """For each group, the fewest NUMA nodes that ``count`` of its GPUs are on."""
    node = {gpu.index: gpu.numa_node for gpu in kind.gpus if gpu.placement_class == resource_class}
    for members in [*(each for each in kind.sets if len(each) == count), *kind.meshes]:
        sizes = collections.Counter(node[index] for index in members if index in node)
        if sum(sizes.values()) >= count:
            # A GPU whose node is unknown may be on any.
            left = count - sizes.pop(None, 0)
            taken = itertools.accumulate(sorted(sizes.values(), reverse=True), initial=0)
            yield next(span for span, total in enumerate(taken) if total >= left)


def check_blazar(evidence: Evidence) -> Iterator[Finding]:
    """Blazar's instance reservations do not count GPUs. Its host reservations work."""
    if evidence.snapshot is None:
        return
    gpu_hosts = {host.name for host in evidence.snapshot.gpu_hosts}
    enrolled = (each for each in evidence.snapshot.aggregates if gpu_hosts.intersection(each.hosts))
    on_gpu_hosts = {each.metadata.get(_BLAZAR_KEY) for each in enrolled}
    for flavor, gpus in gpu_counts(evidence):
        if not any(key.startswith(_BLAZAR_RESOURCE) for key in flavor.extra_specs):
            continue
        if gpus:
            problem = "It is a Blazar flavor:instance lease, which can book the same GPUs twice."
        elif flavor.id in on_gpu_hosts:
            problem = "It is a Blazar virtual:instance lease on GPU hosts. Its servers get no GPUs."
        else:
            continue
        yield Finding("blazar-instance-lease", f"flavor {flavor.name}", problem, _LEASE_REMEDY)
