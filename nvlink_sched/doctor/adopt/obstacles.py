"""Problems to fix before adoption, because the steps would make them worse or fail on them."""

from __future__ import annotations

from typing import Iterator

from nvlink_sched import exceptions
from nvlink_sched.doctor import Evidence, Finding, Service, aliases, devices
from nvlink_sched.doctor.adopt.classes import AdoptedHost
from nvlink_sched.doctor.evidence import CONTROLLERS
from nvlink_sched.files.lists import listed
from nvlink_sched.novaconf import parsing, render

# Stock Nova runs despite these findings, and no step makes them worse.
_HARMLESS = ("spec-unknown-key", "spec-matches-all")


def find(evidence: Evidence, members: list[AdoptedHost]) -> list[Finding]:
    """``evidence`` has the topology with the kept classes."""
    found = [
        finding
        for service in evidence.services
        for finding in (*aliases.rejected(service), *devices.rejected(service))
        if finding.check not in _HARMLESS
    ]
    if not found:
        found += _dry_run(evidence, members)
    return list(dict.fromkeys([*found, *_unlisted_hosts(evidence, members)]))


def _dry_run(evidence: Evidence, members: list[AdoptedHost]) -> Iterator[Finding]:
    """Render as the steps will, and see that no GPU loses a trait that an alias requires."""
    assert evidence.topology
    by_name = {member.name: member for member in members}
    named = {t for s in evidence.running("api") for alias in s.aliases for t in alias.traits}
    for service in evidence.services:
        kind = evidence.kind(service.host) if service.host else None
        member = by_name.get(kind[1]) if kind else None
        try:
            if service.role in CONTROLLERS:
                render.controller_options(evidence.topology, service.conf, lambda _: None)
            elif member and not member.reclassed:
                text = render.compute(evidence.topology, member.name, service.conf)
                after = Service("compute", (), parsing.parse(text))
                yield from _lost_traits(service, after, member, named)
        except exceptions.InputError as error:
            where = f"{error.source}:{error.line}"
            yield Finding("render", where, error.problem[0].upper() + error.problem[1:], "")


def _lost_traits(
    before: Service, after: Service, member: AdoptedHost, named: set[str]
) -> Iterator[Finding]:
    for gpu in member.kind.gpus:
        old, new = before.spec_for(gpu), after.spec_for(gpu)
        if old and new and (lost := sorted(named.intersection(old.traits - new.traits))):
            problem = f"An alias requires {old.say(listed(lost))}, a name that this project owns."
            remedy = "Rename the trait here and in the alias, once no server uses that alias."
            yield Finding("trait", old.where, problem, remedy)


def _unlisted_hosts(evidence: Evidence, members: list[AdoptedHost]) -> Iterator[Finding]:
    """A class is adopted on every host at once, and a host without groups serves only singles."""
    assert evidence.snapshot
    classes = {gpu.placement_class for gpu in evidence.gpu_specs}
    ours = {
        name
        for service in evidence.running("api")
        for name, alias in service.alias_by_name.items()
        if alias.alias_class in classes
    }
    busy = {
        server.host for server in evidence.snapshot.servers if ours & set(server.flavor.aliases)
    }
    known = {m.host.id: {gpu.address for gpu in m.kind.gpus} for m in members}
    for host in evidence.snapshot.hosts:
        addresses = known.get(host.id, set())
        others = [d for d in host.devices if d.address not in addresses]
        extra = [device.address for device in others if device.resource_class in classes]
        if extra or (host.name in busy and not addresses):
            gpus = f"its GPUs {listed(extra)}" if extra else "this host, which runs GPU servers"
            problem = f"The topology lacks {gpus}. Those GPUs would serve only one at a time."
            yield Finding("host", host.name, problem, "Add them to the topology file.")
    for name in (name for kind in evidence.kinds for name in kind.hosts):
        if evidence.host(name) is None:
            remedy = "Use the name that `openstack compute service list` shows."
            yield Finding("host", name, "The topology has this host, and Nova does not.", remedy)
