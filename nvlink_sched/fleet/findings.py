"""Where Nova's records and Placement's disagree about who holds a GPU."""

from __future__ import annotations

import collections
import datetime
import functools
from typing import Callable, Iterable, Iterator, NamedTuple

from nvlink_sched.fleet.demand import Demands
from nvlink_sched.fleet.snapshot import Device, Host, Server, Snapshot

STUCK_AFTER = datetime.timedelta(hours=1)


class Finding(NamedTuple):
    kind: str
    consumer: str = ""
    server: str = ""
    """The consumer's name, if it is a server."""
    host: str = ""
    gpus: tuple[str, ...] = ()
    problem: str = ""
    remedy: str = ""
    project: str = ""
    user: str = ""
    job: str = ""
    """Whom it concerns, by name. A finding on a whole host lists several."""

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}"

    @property
    def where(self) -> str:
        server = self.server or self.consumer
        return " on ".join(filter(None, (server, self.host))) or "the cloud"

    @classmethod
    def about(
        cls, consumer_id: str, server: Server | None, host: Host, gpus: Iterable[Device]
    ) -> Callable[..., Finding]:
        """A constructor for findings on some GPUs, which takes the kind, problem and remedy."""
        return functools.partial(
            cls,
            consumer=consumer_id,
            server=server.name if server else "",
            host=host.name,
            gpus=addresses_of(gpus),
        )


def by_host(held: Iterable[tuple[Host, Device]]) -> list[tuple[Host, list[Device]]]:
    found: dict[str, tuple[Host, list[Device]]] = {}
    for host, gpu in held:
        found.setdefault(host.id, (host, []))[1].append(gpu)
    return list(found.values())


def addresses_of(gpus: Iterable[Device]) -> tuple[str, ...]:
    return tuple(gpu.address for gpu in gpus)


def disagreements(snapshot: Snapshot) -> Iterator[Finding]:
    """Where Nova's records and Placement's differ, and no operation under way accounts for it."""
    for consumer in snapshot.consumers:
        if consumer.id in snapshot.changing or consumer.id in snapshot.migration_by_id:
            continue
        server = snapshot.server_by_id.get(consumer.id)
        for host, gpus in by_host(snapshot.held(consumer.id)):
            finding = Finding.about(consumer.id, server, host, gpus)
            if server is None:
                problem = "No server and no unfinished move has this allocation."
                remedy = f"openstack resource provider allocation delete {consumer.id}"
                yield finding("leak", problem=problem, remedy=remedy)
            elif snapshot.at_rest(server) and server.host != host.name:
                place = f"on {server.host}" if server.host else "on no host"
                problem = f"The server is {server.status} {place}, but holds GPUs here."
                remedy = "Delete the server, or remove this host's providers from its allocation."
                yield finding("leak", problem=problem, remedy=remedy)
            elif _stuck(snapshot, server):
                problem = f"The server has been building, unchanged, since {server.updated_at}."
                yield finding(
                    "stuck", problem=problem, remedy="Delete the server to free its GPUs."
                )
    yield from _shared(snapshot)
    yield from _unallocated(snapshot)


def _shared(snapshot: Snapshot) -> Iterator[Finding]:
    steady = [each.id for each in snapshot.consumers if each.id not in snapshot.changing]
    holders = collections.Counter(gpu.id for each in steady for _, gpu in snapshot.held(each))
    if max(holders.values(), default=0) < 2:
        return
    for consumer in steady:
        server = snapshot.server_of(consumer)
        twice = (item for item in snapshot.held(consumer) if holders[item[1].id] > 1)
        for host, gpus in by_host(twice):
            yield Finding.about(consumer, server, host, gpus)(
                "shared",
                problem="Placement has given these GPUs to another consumer too.",
                remedy="Run audit on the host to see which guest has them, and delete the other "
                "server.",
            )


def _stuck(snapshot: Snapshot, server: Server) -> bool:
    if server.status != "BUILD":
        return False
    try:
        then, now = (
            datetime.datetime.fromisoformat(each[:19])
            for each in (server.updated_at, snapshot.taken_at)
        )
    except ValueError:
        return False
    return now - then > STUCK_AFTER


def _unallocated(snapshot: Snapshot) -> Iterator[Finding]:
    demands = Demands(snapshot)
    classes = {host.name: host.inventory.managed_groups.keys() for host in snapshot.gpu_hosts}
    for server in snapshot.servers:
        if server.host not in classes or server.status == "ERROR" or not snapshot.at_rest(server):
            continue
        held = [gpu for host, gpu in snapshot.held(server.id) if host.name == server.host]
        counts = collections.Counter(gpu.resource_class for gpu in held)
        for name, count in demands.of(server.flavor).gpus.items():
            if name in classes[server.host] and counts[name] < count:
                yield Finding(
                    "unallocated",
                    consumer=server.id,
                    server=server.name,
                    host=server.host,
                    gpus=addresses_of(held),
                    problem=f"Its flavor has {count} {demands.models[name]} GPUs, but Placement "
                    f"gives it {counts[name]}, so its group is unknown.",
                    remedy="Restart nova-compute on its host, which allocates the GPUs in use.",
                )
