"""The hosts of a replay. Only their GPUs count, and each model's name stands for its class."""

from __future__ import annotations

import collections
from typing import FrozenSet, Iterable, Mapping, Sequence, Tuple

from nvlink_sched import exceptions
from nvlink_sched.files.text import quote
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.providers import Provider
from nvlink_sched.model.topology import HostKind
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import HostMasks, of_inventory
from nvlink_sched.queue.policy.host_shapes import HostShape, only_gpus
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.simulate.entries import Entry

_MOST_HOSTS = 10_000

Hardware = Tuple[Tuple[str, FrozenSet[str]], ...]
"""The model and the traits of each GPU of a host."""


def hardware_of(kind: HostKind) -> Hardware:
    whole = kind.unsliced
    return tuple((gpu.model, frozenset(whole.gpu_traits(gpu, ""))) for gpu in whole.gpus)


def hosts_of(snapshot: Snapshot) -> dict[str, Hardware]:
    """A cloud's hosts by name, as if all were in service. Slices are left out."""
    found = {
        host.name: tuple((gpu.model, gpu.traits) for gpu in host.gpus if not gpu.is_slice)
        for host in snapshot.gpu_hosts
    }
    return {name: hardware for name, hardware in found.items() if hardware}


def changed(
    hosts: Mapping[str, Hardware],
    kinds: Mapping[str, Hardware],
    added: Iterable[tuple[str, int]],
    removed: Iterable[tuple[str, int]],
) -> list[Hardware]:
    """A fleet with some hosts more and some fewer.

    A name is that of one of ``kinds``, or of one of the hosts, or a GPU model. A model stands for
    its commonest kind of host.
    """
    counts = collections.Counter(hosts.values())
    models = {model: kind for kind, _ in reversed(counts.most_common()) for model, _ in kind}
    known = {**models, **hosts, **kinds}

    def named(name: str) -> Hardware:
        if name not in known:
            raise exceptions.Error(
                f"There is no kind, host or GPU model {quote(name)}. Use a host's name, or one "
                f"of: {', '.join(sorted({*models, *kinds}))}. --topology gives more kinds."
            )
        return known[name]

    for name, count in removed:
        if count > counts[named(name)]:
            raise exceptions.Error(f"The fleet has only {counts[named(name)]} hosts like {name}.")
        counts[named(name)] -= count
    for name, count in added:
        counts[named(name)] += count
    check_size(sum(counts.values()))
    return list(counts.elements())


def check_size(hosts: int) -> None:
    if hosts > _MOST_HOSTS:
        raise exceptions.Error(f"A replay can have {_MOST_HOSTS} hosts at most.")


class Cluster:
    def __init__(self, hosts: Sequence[Hardware]) -> None:
        empty = {each: _empty_host(each) for each in dict.fromkeys(hosts)}
        self.hosts = [empty[each]._replace(id=f"{at:05}") for at, each in enumerate(hosts)]
        self.gpus = sum(map(len, hosts))
        self._sizes: dict[str, set[int]] = {}
        """By model, the sizes of its groups."""
        for hardware, host in empty.items():
            for model, _ in hardware:
                self._sizes.setdefault(model, set()).update(host.shape.sizes(model))
        self._empty = ClusterState(self.hosts, 0)

    @property
    def models(self) -> list[str]:
        return list(self._sizes)

    def needs(self, entry: Entry) -> tuple[JobNeed, ...]:
        """For each model that could run a job, the smallest group that is enough for a server, or
        else several of the largest."""
        found, servers = [], entry.servers or 1
        gpus = -(-entry.gpus // servers)
        for model in entry.models or self._sizes:
            sizes = sorted(self._sizes.get(model, ()))
            enough = [size for size in sizes if size >= gpus][:1]
            for size in enough or sizes[::-1]:
                need = JobNeed(only_gpus(model, size), servers * -(-gpus // size))
                if self._empty.fits_when_empty(need):
                    found.append(need)
                    break
        return tuple(found)


def _empty_host(hardware: Hardware) -> HostMasks:
    devices: dict[str, list[Provider]] = {}
    for at, (model, traits) in enumerate(hardware):
        devices.setdefault(model, []).append(Provider(str(at), traits))
    inventory = HostInventory.build("", devices)
    return of_inventory(inventory, HostShape(inventory, {}), lambda _occupant: None)
