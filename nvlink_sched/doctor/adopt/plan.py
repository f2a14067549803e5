"""The steps of an adoption that are left, in an order that disturbs no server."""

from __future__ import annotations

import collections
import dataclasses
import shlex
from typing import Iterable, Iterator, NamedTuple, Sequence

from nvlink_sched.doctor import Evidence, Service, aliases, devices, flavors, options
from nvlink_sched.doctor.adopt import classes, obstacles
from nvlink_sched.doctor.evidence import CONTROLLERS
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet.snapshot import Flavor, Host, Snapshot
from nvlink_sched.model import specs
from nvlink_sched.model.topology import Topology
from nvlink_sched.novaconf.pci_entries import Entry
from nvlink_sched.reports import audit

NEEDS_A_PERSON = ("mend", "wait", "split")
"""The actions that make ``adopt`` exit 1."""

_IN_PLACE = "Put these lines in place of the same options in"
_FILTER_CHECKS = ("filters-unavailable", "filter-missing", "filter-order", "weigher-missing")
_UNCONFIGURED = (*_FILTER_CHECKS, "placement-off", "alias-missing", "alias-unmanaged")


class Step(NamedTuple):
    action: str
    where: str
    detail: str
    command: str = ""


class AdoptPlan(NamedTuple):
    topology: Topology
    steps: list[Step]


def make(given: Evidence, topology_path: str) -> AdoptPlan:
    """``topology_path`` is where the plan's topology will be, for the commands to name."""
    assert given.snapshot
    if given.topology and given.topology.slice_models:
        detail = "Take its slices out. Adopt the GPUs whole, and slice them afterwards."
        return AdoptPlan(given.topology, [Step("mend", topology_path, detail)])
    for kind in given.kinds:
        if not kind.hosts:
            detail = "List its hosts in the topology file, so that each can be planned."
            return AdoptPlan(Topology(given.kinds), [Step("mend", f"kind {kind.name}", detail)])
    topology = classes.kept(given)
    evidence = dataclasses.replace(given, topology=topology)
    members = classes.members(evidence)
    after = classes.afterwards(given.snapshot, members)
    blocked = [
        Step("mend", each.where, f"{each.problem} {each.remedy}".strip())
        for each in obstacles.find(evidence, members)
    ]
    planner = _Planner(
        evidence, now=given.snapshot, after=after, members=members, topology_path=topology_path
    )
    return AdoptPlan(topology, [*(blocked or planner.steps()), *planner.splits()])


@dataclasses.dataclass(frozen=True)
class _Planner:
    evidence: Evidence
    now: Snapshot
    after: Snapshot
    members: list[classes.AdoptedHost]
    topology_path: str

    def steps(self) -> list[Step]:
        # Computes go first: a scheduler that places a class refuses where it sees no groups.
        hosts = [step for member in self.members for step in self._compute(member)]
        waiting = [step for step in hosts if step.action == "wait"]
        restarts = [*(step for step in hosts if step.action != "wait"), *self._controllers()]
        install = "Install nvlink-sched into Nova's Python environment. That changes nothing yet."
        changes = [Step("install", "controllers and GPU hosts", install)] if restarts else []
        changes += [*restarts, *self._flavors({step.where for step in waiting})]
        if changes:
            detail = "Check the result, and run `nvlink-sched audit` on each GPU host."
            changes.append(Step("verify", "cloud", detail, self._doctor()))
        return [*changes, *waiting]

    def _render(self, paths: Iterable[str], *more: str) -> str:
        files = (word for path in paths for word in ("--nova-conf", path))
        return shlex.join(["nvlink-sched", "config", "render", self.topology_path, *more, *files])

    def _doctor(self) -> str:
        words = ["nvlink-sched", "doctor", self.topology_path]
        groups = self._controller_groups()
        for paths, services in groups.items():
            roles = (
                [s.role for s in services] if len(services) < len(CONTROLLERS) else ["controller"]
            )
            words += [word for role in roles for path in paths for word in (f"--{role}", path)]
        return shlex.join(words)

    def _controller_groups(self) -> dict[tuple[str, ...], list[Service]]:
        groups: dict[tuple[str, ...], list[Service]] = {}
        for service in self.evidence.running(*CONTROLLERS):
            groups.setdefault(service.paths, []).append(service)
        return groups

    def _compute(self, member: classes.AdoptedHost) -> Iterator[Step]:
        host, name = member.host, member.name
        held = [device for device in member.reclassed if device.used]
        if held:
            servers = [
                server.name or server.id
                for server in self.now.servers
                if (consumer := self.now.consumer_by_id.get(server.id))
                and any(device.id in consumer.allocations for device in held)
            ]
            yield Step(
                "wait",
                host.name,
                f"Leave it as it is: {listed(servers) or 'a server'} holds GPUs of "
                f"{listed(sorted({device.resource_class for device in held}))}, which cannot "
                "be kept. Resize each server to a new flavor or let it end, then run adopt again.",
            )
            return

        reported = {device.address: device.traits for device in member.reported.values()}
        has_our_classes = reported and not member.reclassed
        if has_our_classes and not devices.trait_differences(member.kind, name, reported):
            return
        service = self.evidence.compute_of.get(host.id)
        paths = service.paths if service else ("/etc/nova/nova.conf",)
        detail = (
            f"{self._copy_aliases(member, service)}{_IN_PLACE} its nova.conf, and restart "
            "nova-compute."
        )
        if member.reclassed:
            detail = (
                "Its free GPUs change class. Disable its compute service, run adopt again to see "
                f"that they are still free, and delete their device_spec lines. {detail} Then "
                "enable it."
            )
        elif not reported:
            detail += " This turns on report_in_placement, which Nova cannot turn off again."
        yield Step("compute", host.name, detail, self._render(paths, "--host", name))

    def _copy_aliases(self, member: classes.AdoptedHost, service: Service | None) -> str:
        """A move needs nova-api's aliases on the host. Rendering would redefine a missing alias."""
        own = {gpu.placement_class for gpu in member.kind.gpus}
        lacking = [
            alias.say(name)
            for name, alias in sorted(self.evidence.running("api")[0].alias_by_name.items())
            if alias.alias_class in own and not (service and name in service.alias_by_name)
        ]
        if not lacking:
            return ""
        return f"First see that it has nova-api's alias lines for {listed(lacking)}. "

    def _controllers(self) -> Iterator[Step]:
        for paths, services in self._controller_groups().items():
            own = dataclasses.replace(self.evidence, services=tuple(services))
            found = {each.check for each in (*options.check(own), *aliases.check(own))}
            if not found.intersection(_UNCONFIGURED):
                continue
            where = ", ".join(service.label for service in services)
            detail = f"{_IN_PLACE} nova.conf on every controller, and restart."
            if "placement-off" in found:
                detail = (
                    "First turn on [pci] report_in_placement on every other compute whose devices "
                    f"an alias asks for: from now on, only reported devices are found. {detail}"
                )
            if kept := sorted(filter(None, {gpu.resource_class for gpu in own.gpu_specs})):
                detail += f" Old aliases of {listed(kept)} then get whole groups too."
            yield Step("controller", where, detail, self._render(paths))
        unseen = [f"nova-{role}" for role in CONTROLLERS if not self.evidence.running(role)]
        if unseen:
            detail = f"Unless that is done: {_IN_PLACE.lower()} nova.conf, and restart."
            yield Step(
                "controller", ", ".join(unseen), detail, self._render(["/etc/nova/nova.conf"])
            )

    def _flavors(self, waiting: set[str]) -> Iterator[Step]:
        ready = [host for host in self.after.gpu_hosts if host.name not in waiting]
        for flavor, change in _flavor_changes(self.evidence, self.members, ready):
            where = f"flavor {flavor.name}"
            if change.alias:
                detail = (
                    f"Its alias would find no NVLink group. Point it at {change.alias}; its "
                    "servers keep the old one."
                )
                spec = f"{specs.ALIAS}={change.alias}"
                yield Step("flavor", where, detail, flavors.command("set", flavor, spec))
            if change.refused:
                detail = "It will be refused: no host has a group of its size. Retire it."
                yield Step("flavor", where, detail)
            elif specs.INTERLOCK not in flavor.extra_specs:
                detail = "Add the interlock, so that a scheduler without the plugin refuses it."
                spec = f"{specs.INTERLOCK}=required"
                yield Step("flavor", where, detail, flavors.command("set", flavor, spec))

    def splits(self) -> Iterator[Step]:
        for each in audit.findings(self.after):
            if each.kind == "split":
                yield Step(
                    "split",
                    f"server {each.server} ({each.consumer})",
                    f"{each.problem} They are {listed(each.gpus)} on {each.host}. It keeps running "
                    "as it is. After the other steps, cold-migrate it, or resize it if its flavor "
                    "had to change; either reboots the guest.",
                )
        unknown = [member.host.name for member in self.members if not member.reported]
        if {server.host for server in self.now.servers if server.flavor.aliases} & set(unknown):
            detail = "Placement does not know their GPUs yet. Run adopt again after their step."
            yield Step("unknown", f"servers on {listed(unknown)}", f"They may be split. {detail}")


class _FlavorChange(NamedTuple):
    alias: str = ""
    """The alias spec that must replace the flavor's current spec."""
    refused: bool = False


def _flavor_changes(
    evidence: Evidence, members: Sequence[classes.AdoptedHost], ready: Sequence[Host]
) -> Iterator[tuple[Flavor, _FlavorChange]]:
    """:param ready: the hosts that the plan converts, as they will be afterwards."""
    assert evidence.snapshot and evidence.topology
    models = evidence.topology.models
    model_of = {
        device.resource_class: gpu.model for m in members for gpu, device in m.reported.items()
    }
    model_of.update((gpu.placement_class, model) for model, gpu in models.items())
    alias_by_name = evidence.running("api")[0].alias_by_name
    unreported = any(not member.reported for member in members)

    for flavor in evidence.snapshot.flavors:
        counts: dict[str, int] = collections.Counter()
        asked = collections.defaultdict(list)
        others = []
        for name, count in flavor.aliases.items():
            model = model_of.get(alias_by_name[name].alias_class) if name in alias_by_name else None
            if model and count > 0:
                counts[model] += count
                asked[model].append(alias_by_name[name])
            else:
                others.append(f"{name}:{count}")
        hosts = {
            model: [h for h in ready if models[model].placement_class in h.inventory.managed_groups]
            for model in counts
        }
        if counts and unreported:
            yield flavor, _FlavorChange()
        # While all of a model's hosts wait, its flavors must stay as they are.
        elif counts and all(hosts.values()):
            wanted = [(m, models[m].placement_class, count) for m, count in counts.items()]
            if all(_fits(hosts[m], name, count, asked[m]) for m, name, count in wanted):
                yield flavor, _FlavorChange()
            elif all(_fits(hosts[m], name, count, aliases=()) for m, name, count in wanted):
                yield (
                    flavor,
                    _FlavorChange(",".join([*(f"{m}:{n}" for m, n in counts.items()), *others])),
                )
            else:
                yield flavor, _FlavorChange(refused=True)


def _fits(found: Sequence[Host], name: str, count: int, aliases: Sequence[Entry]) -> bool:
    """Whether some empty host has a group of ``count`` that these aliases can take."""
    if any(alias.alias_class != name for alias in aliases):
        return False
    for host in found:
        groups = host.inventory.managed_groups[name]
        usable = [
            gpu.id
            for gpu in groups.gpus
            if not aliases or any(a.traits <= gpu.traits for a in aliases)
        ]
        if count in groups.sizes(usable):
            return True
    return False
