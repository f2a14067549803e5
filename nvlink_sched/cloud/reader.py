"""Read a ``Snapshot`` with an administrator's connection."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import datetime
import time
from typing import IO, Iterable, Mapping

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched.cloud import middleware, read_nova, read_placement
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.files import lists
from nvlink_sched.fleet import findings, slice_units
from nvlink_sched.fleet.snapshot import Consumer, Host, Server, ServerGroup, Snapshot
from nvlink_sched.model import slices
from nvlink_sched.topology import lookup

CLOCKS_DIFFER_S = 30
"""Nova stamps a change before it commits it, and its clock is not ours."""
SETTLE_S = 3.0
"""Nova changes its own records and Placement's one after the other. This pause covers the gap."""


def read(
    connection: Connection, progress: IO[str] | None = None, earlier: Snapshot | None = None
) -> Snapshot:
    """Take a snapshot with an administrator's connection.

    It costs about a dozen calls, then one for each host with PCI devices and each server with one.

    :param progress: where to draw a progress bar, if it is a terminal.
    :param earlier: saves the calls for each host and server that has not changed since.
    """
    with contextlib.closing(Calls(connection, progress)) as calls:
        snapshot = _mark_changing(calls, _read(calls, earlier or Snapshot()))
        users = dict(earlier.users if earlier else {})
        unnamed = {server.user_id for server in snapshot.servers} - users.keys()
        users.update(read_nova.user_names(calls, unnamed))
    cells = middleware.cells(connection)
    hosts = (dataclasses.replace(host, cell=cells.get(host.name, "")) for host in snapshot.hosts)
    return dataclasses.replace(snapshot, hosts=tuple(hosts), users=users)


def refresh(connection: Connection, earlier: Snapshot, only_changes: bool = False) -> Snapshot:
    """Take a snapshot, with no call for a host or a server that is unchanged since ``earlier``.

    Records that disagree are not read again, so the result does not serve an audit. Its hosts have
    no cell, and its users no names.

    :param only_changes: list only the servers that have changed, which spares Nova most of its
        work. The others keep their earlier tags and metadata.
    """
    return _read(Calls(connection), earlier, only_changes and not earlier.unseen)


def _servers_since(calls: Calls, earlier: Snapshot) -> list[Server]:
    changed = read_nova.changed_servers(calls, (earlier.time or 0) - CLOCKS_DIFFER_S)
    by_id = {**earlier.server_by_id, **{server.id: server for server in changed}}
    return [each for each in by_id.values() if each.status not in ("DELETED", "SOFT_DELETED")]


def _read(calls: Calls, earlier: Snapshot, only_changes: bool = False) -> Snapshot:
    began = datetime.datetime.now(datetime.timezone.utc)
    # This also logs in, once, before the threads start.
    compute_version = calls.newest_version("compute")
    calls.newest_version("placement")
    trees, nodes, listed, flavors, aggregates, groups, limits, projects, aliases = calls.together(
        lambda calls: read_placement.hosts(calls, earlier.hosts),
        lambda calls: read_nova.hosts(calls, () if earlier.unseen else earlier.hosts),
        (lambda calls: _servers_since(calls, earlier)) if only_changes else read_nova.servers,
        read_nova.flavors,
        read_nova.aggregates,
        _groups,
        read_nova.all_limits,
        read_nova.projects,
        lambda calls: middleware.aliases(calls.connection),
    )
    if earlier.hosts and any(t.devices and t.id not in earlier.host_by_id for t in trees):
        nodes = read_nova.hosts(calls)  # A host that was set up anew keeps its service's name.
    silent = sorted(node.name for node in nodes if not (node.id or node.zone))
    unseen = []
    if silent:
        # A list of changes leaves such a cell's servers out, where a whole list marks them.
        listed = read_nova.servers(calls) if only_changes else listed
        unseen.append(
            f"A cell of Nova does not answer. Its hosts count as down, and little is known of "
            f"their servers: {lists.listed(silent)}."
        )
    if groups is None:
        unseen.append("Nova does not list server groups, as when one has a server in such a cell.")
    groups = groups or ()
    hosts = _join(nodes, trees)
    servers = _of_interest(listed, {host.name for host in hosts if host.devices}, groups)
    consumers = _unchanged_consumers(earlier, servers, hosts)
    unknown = (s.id for s in servers if s.flavor.aliases and s.id not in consumers)
    consumers.update(read_placement.consumers(calls, unknown))

    # A GPU can also be held by a migration, by an unlisted server, or by a leaked allocation.
    known = _holders(consumers.values())
    unexplained = [gpu.id for host in hosts for gpu in host.gpus if gpu.used > len(known[gpu.id])]
    others = read_placement.consumers(calls, read_placement.holders(calls, unexplained))
    consumers.update(others)
    roots = {host.id for host in hosts}
    moving = (
        others
        or any(server.task_state or server.status == "VERIFY_RESIZE" for server in servers)
        or any(len(roots.intersection(each.allocations)) > 1 for each in consumers.values())
    )
    migrations = read_nova.migrations(calls) if moving else ()
    unlisted = set(others) - {s.id for s in servers} - {m.id for m in migrations}
    servers += filter(None, calls.each(lambda s: read_nova.server(calls, s), sorted(unlisted)))

    holder = _holders(consumers.values())
    ids = {server.id for server in servers}
    snapshot = Snapshot(
        taken_at=began.isoformat(timespec="seconds"),
        cloud=_name(calls.connection),
        compute_version=compute_version,
        hosts=tuple(_reused(read_placement.with_holders(host, holder), earlier) for host in hosts),
        aggregates=aggregates,
        flavors=flavors,
        servers=tuple(servers),
        groups=tuple(group for group in groups if ids.intersection(group.members)),
        migrations=tuple(m for m in migrations if m.server_id in ids or m.id in consumers),
        consumers=tuple(consumers.values()),
        limits=limits.on_classes() if limits else (),
        default_limits=limits.registered() if limits else None,
        unseen=tuple(unseen),
        projects=projects,
        aliases={name: alias.resource_class for name, alias in aliases.items()},
        alias_traits={name: alias.required for name, alias in aliases.items()},
        gpu_classes=frozenset(each.resource_class for each in aliases.values() if each.is_gpu),
    )
    return slice_units.assign_slices(snapshot)


def _unchanged_consumers(
    earlier: Snapshot, servers: Iterable[Server], hosts: Iterable[Host]
) -> dict[str, Consumer]:
    """The allocations from an earlier read, for the servers that have not changed since."""
    used = {gpu.id for host in hosts for gpu in host.gpus if gpu.used}
    return {
        server.id: slice_units.by_provider(earlier.consumer_by_id[server.id])
        for server in servers
        if server == earlier.server_by_id.get(server.id)
        and earlier.at_rest(server)
        and (held := earlier.held(server.id))
        and all(at.name == server.host and slices.provider_of(gpu.id) in used for at, gpu in held)
    }


def _reused(host: Host, earlier: Snapshot) -> Host:
    """The earlier record of an unchanged host, which has its inventory worked out already."""
    before = earlier.host_by_id.get(host.id)
    return before if before and before == host else host


def _groups(calls: Calls) -> tuple[ServerGroup, ...] | None:
    try:
        return read_nova.groups(calls)
    except sdk.HttpException as error:
        if error.status_code != 500:
            raise
        return None


def _mark_changing(calls: Calls, snapshot: Snapshot) -> Snapshot:
    """A read is not atomic, so read disagreeing records again, and mark those that changed."""
    suspect = sorted({finding.consumer for finding in findings.disagreements(snapshot)})
    if not suspect:
        return snapshot
    time.sleep(SETTLE_S)
    # Read the allocations last, so that they show a move or a delete that ends meanwhile.
    migrations = read_nova.migrations(calls)
    moving = {each.id for each in migrations} | {each.server_id for each in migrations}
    servers = calls.each(lambda server_id: read_nova.server(calls, server_id), suspect)
    consumers = read_placement.consumers(calls, suspect)
    before = {each.id: slice_units.by_provider(each) for each in snapshot.consumers}
    changing = frozenset(
        each
        for each, server in zip(suspect, servers)
        if each in moving
        or server != snapshot.server_by_id.get(each)
        or consumers.get(each) != before.get(each)
    )
    return dataclasses.replace(snapshot, changing=changing)


def _name(connection: Connection) -> str:
    name = connection.config.name
    return "" if name in (None, "envvars", "defaults") else str(name)


def _join(nodes: Iterable[Host], trees: Iterable[Host]) -> list[Host]:
    # A tree that Nova does not list, as when its cell is down, can take no server.
    hosts = {tree.id: dataclasses.replace(tree, up=False) for tree in trees}
    by_name = {tree.name: tree for tree in hosts.values()}
    listed = set()
    for node in nodes:
        if not node.id:
            name = node.name if node.name in by_name else lookup.find_name(node.name, list(by_name))
            ids = (by_name[name].id, name) if name else (node.name, node.name)
            node = dataclasses.replace(node, id=ids[0], node=ids[1])
        listed.add(node.id)
        tree = hosts.get(node.id, node)
        hosts[node.id] = dataclasses.replace(
            node, traits=tree.traits, inventories=tree.inventories, devices=tree.devices
        )
    known = (host for host in hosts.values() if host.devices or host.id in listed)
    return sorted(known, key=lambda host: (host.name, host.node))


def _of_interest(
    servers: list[Server], hosts: set[str], groups: Iterable[ServerGroup]
) -> list[Server]:
    near = {server.id for server in servers if server.flavor.aliases or server.host in hosts}
    peers = {peer for group in groups if near.intersection(group.members) for peer in group.members}
    return [server for server in servers if server.id in near or server.id in peers]


def _holders(consumers: Iterable[Consumer]) -> Mapping[str, list[str]]:
    """Consumers by provider. A race in Placement can give one GPU to two."""
    found = collections.defaultdict(list)
    for consumer in consumers:
        for provider in consumer.allocations:
            found[provider].append(consumer.id)
    return found
