"""The one list of findings, for ``audit``, ``doctor``, the report, the metrics and Horizon."""

from __future__ import annotations

from typing import AbstractSet, Iterator, Mapping

from nvlink_sched.files.lists import listed
from nvlink_sched.fleet import owners
from nvlink_sched.fleet.findings import Finding, addresses_of, by_host, disagreements
from nvlink_sched.fleet.snapshot import Device, Host, Server, Snapshot
from nvlink_sched.model import slices, specs, traits
from nvlink_sched.reports import faults

ALLOCATION_KINDS = ("shared", "leak", "stuck", "unallocated")
KINDS = (
    *("unseen", "host-down", "split", *ALLOCATION_KINDS, "split-job"),
    *("gpu-vanished", "gpu-failed", "group-broken", "window-failed", "window-late"),
    *("abandoned-hold", "booking-at-risk", "cleanup-failing"),
)
"""What ``findings`` can report. Only ``compare``, which reads guests' XML, finds ``astray``."""

_MOVE = "Cold-migrate it to a host with [nvlink] compute_plugin on; that reboots the guest."


def findings(snapshot: Snapshot) -> list[Finding]:
    """All that is wrong with a cloud's servers, allocations, hosts, windows and queue."""
    found = [*_splits(snapshot), *_split_jobs(snapshot), *disagreements(snapshot)]
    found += faults.of_cloud(snapshot)
    found.sort(key=lambda each: (KINDS.index(each.kind), each.host, each.gpus))
    return [_with_owner(snapshot, each) for each in found]


def _with_owner(snapshot: Snapshot, finding: Finding) -> Finding:
    if not finding.consumer:
        return finding
    return finding._replace(**owners.of_consumer(snapshot, finding.consumer)._asdict())


def _split_models(host: Host, gpus: list[Device]) -> Iterator[list[Device]]:
    for name, groups in host.inventory.managed_groups.items():
        own = [gpu for gpu in gpus if gpu.resource_class == name]
        if own and not groups.is_group(gpu.id for gpu in own):
            yield own


def _splits(snapshot: Snapshot) -> Iterator[Finding]:
    # One call read each allocation whole, so a split is real even in the middle of a move.
    for server in snapshot.servers:
        for host, gpus in by_host(snapshot.held(server.id)):
            for own in _split_models(host, gpus):
                problem = f"Its {len(own)} {own[0].model} GPUs are not one NVLink group."
                finding = Finding.about(server.id, server, host, own)
                yield finding("split", problem=problem, remedy=_MOVE)


def _split_jobs(snapshot: Snapshot) -> Iterator[Finding]:
    """One finding a job, under a server of the clique that has the fewest."""
    wanting = (s for s in snapshot.servers if specs.wants_one_clique(s.flavor.extra_specs))
    jobs = {job[0].id: job for job in map(snapshot.job_of, wanting)}
    group_names = {member: group.name for group in snapshot.groups for member in group.members}
    for job in jobs.values():
        by_clique: dict[str, list[Server]] = {}
        for server in job:
            if clique := _clique(snapshot, server):
                by_clique.setdefault(clique, []).append(server)
        if len(by_clique) > 1:
            stray = min(by_clique.values(), key=len)[0]
            group = group_names.get(stray.id)
            name = f"server group {group}" if group else f"create request {stray.reservation_id}"
            parts = (
                f"{listed(sorted(each.name for each in servers), 3)} in {clique}"
                for clique, servers in sorted(by_clique.items())
            )
            yield Finding(
                "split-job",
                consumer=stray.id,
                server=stray.name,
                host=stray.host or "",
                problem=f"The job of {name} is in {len(by_clique)} cliques: {'; '.join(parts)}.",
                remedy="Correct the hosts' cliques, or cold-migrate a server that is alone in its "
                "clique.",
            )


def _clique(snapshot: Snapshot, server: Server) -> str | None:
    """Where it runs. An evacuated server also holds GPUs on its old host."""
    held = (each for each in snapshot.held(server.id) if each[0].name == server.host)
    return next(
        (host.inventory.managed_groups[gpu.resource_class].clique for host, gpu in held), None
    )


def _comparable(host: Host) -> list[Device]:
    """A guest's XML names a mediated slice only by a UUID, which does not tell its GPU."""
    return [gpu for gpu in host.gpus if traits.MEDIATED not in gpu.traits]


def _gpus_at(addresses: AbstractSet[str], gpus: list[Device]) -> list[Device]:
    """The whole GPUs at some addresses, and a slice for each virtual function of a sliced GPU."""
    sliced = {slices.card_of(gpu.address): gpu for gpu in gpus if gpu.is_slice}
    cards = map(slices.card_of, sorted(addresses))
    whole = [gpu for gpu in gpus if not gpu.is_slice and gpu.address in addresses]
    return whole + [sliced[card] for card in cards if card in sliced]


def compare(
    snapshot: Snapshot, host: Host, domains: Mapping[str, AbstractSet[str]]
) -> list[Finding]:
    """Guests of a host that have other GPUs than Placement says.

    :param domains: the PCI addresses in each libvirt domain, by its UUID, which is the server's.
    """
    found, comparable = [], _comparable(host)
    for server_id, addresses in sorted(domains.items()):
        server = snapshot.server_by_id.get(server_id)
        if server and not snapshot.at_rest(server):
            continue
        real = _gpus_at(addresses, comparable)
        held = [gpu for _, gpu in snapshot.held(server_id) if gpu in comparable]
        # Placement does not say which of a GPU's slices a server has, so their GPUs are compared.
        if sorted(addresses_of(real)) == sorted(addresses_of(held)):
            continue
        if server is None or server.host != host.name:
            problem = "This domain has GPUs, but Nova has no such server on this host."
            remedy = "Find out whose domain it is, and undefine it: its GPUs count as free."
        else:
            is_split = any(_split_models(host, [gpu for gpu in real if not gpu.is_slice]))
            split = ", which are not one NVLink group" if is_split else ""
            allocated = ", ".join(addresses_of(held)) or "none"
            problem = f"The guest has these GPUs{split}. Placement gives it {allocated}."
            remedy = _MOVE
        finding = Finding.about(server_id, server, host, real)
        found.append(finding("astray", problem=problem, remedy=remedy))
    return [_with_owner(snapshot, each) for each in found]
