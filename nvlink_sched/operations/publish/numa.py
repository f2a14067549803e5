"""How many NUMA nodes each published flavor gets.

Nova binds each node of a guest to one node of the host, and takes an equal part of the guest's
CPUs and RAM from it. A guest without nodes *floats*: it takes RAM from anywhere, and Nova does not
count that against any node. Passthrough locks all of a guest's RAM, so a bound guest that starts
beside a floating one can find its node full, and the kernel then kills one of them. Hence:

- A flavor that takes a whole host has no neighbours, and gets all of the host's nodes.
- The smaller flavors of a model are either all bound or all floating. They are bound if one of them
  spans nodes, and if they still fill a host in any order. That holds where every node has the same
  number of GPUs, and all groups of one size lie evenly on the same number of nodes: each server
  then takes from a node just the share of the GPUs that it has there.
- Pinned CPUs and huge pages bind a flavor anyway. It gets as many nodes as its share needs.
- Slices go with the flavors of their GPU's model. Nova puts no guest near its mediated slice, so
  where a model has mediated slices, all its smaller flavors float.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched.fleet import processors, slots
from nvlink_sched.fleet.snapshot import Host, Server
from nvlink_sched.model import choice, slices, specs, traits
from nvlink_sched.operations.publish import guest, sizing
from nvlink_sched.operations.publish.draft import FlavorDraft

_OWN = f"If you know the hosts' nodes, give {guest.NUMA_NODES} and the sizes in a catalog."
NO_TRAITS = (
    "the GPUs have no NUMA trait. Give each GPU its numa_node in the topology file, run "
    "'nvlink-sched config render' again, restart nova-compute, and publish again."
)
_UNEQUAL_CPUS = f"a host has nodes without CPUs, or offers only some of its CPUs. {_OWN}"
_UNLIKE_HOSTS = f"the hosts differ in their nodes. {_OWN}"
_UNEVEN_GROUPS = (
    "the GPU groups lie unevenly on the nodes, so bound flavors would not fill a host in every mix."
)
_OWN_SPECS = "your own sizes or extra specs do not divide evenly over the hosts' nodes."
_FLOATING = (
    "servers of this model run without nodes, and a bound server beside them could run out of "
    "memory. Publish again once they are gone."
)


class NumaLayout(NamedTuple):
    nodes: int
    """For ``hw:numa_nodes``; 0 for no such spec."""
    hosts: Sequence[Host]
    """The draft's hosts, with only the CPUs that such a flavor is sure to get."""
    why_not: str = ""
    """Why a flavor that spans nodes gets none, as the end of a sentence."""


class _Nodes(NamedTuple):
    """A host's NUMA nodes."""

    number: int
    host: Host
    """The host, with only as many CPUs as can be taken from its nodes in equal parts."""
    doubt: str = ""
    """Why a guest might not fit these nodes."""


def layouts(
    drafts: Sequence[FlavorDraft], known: processors.ByHost, servers: Iterable[Server]
) -> dict[FlavorDraft, NumaLayout]:
    floating = [
        server
        for server in servers
        if specs.OWNER in server.flavor.extra_specs
        and not guest.numa_nodes(server.flavor.extra_specs)
    ]
    families: dict[object, list[_Candidate]] = collections.defaultdict(list)
    for draft in drafts:
        families[slices.gpu_model(draft.model), draft.project].append(_Candidate(draft, known))
    return dict(pair for family in families.values() for pair in _decide(family, floating))


def _decide(
    family: Sequence[_Candidate], floating: Sequence[Server]
) -> Iterator[tuple[FlavorDraft, NumaLayout]]:
    """Choose the layouts of a family of flavors, which share the same hosts."""
    smaller = [each for each in family if not each.whole_host]
    obstacles = [each.obstacle() for each in smaller]
    if any(_may_share_a_host(each.draft, floating) for each in smaller):
        obstacles.append(_FLOATING)
    shared_obstacle = next(filter(None, obstacles), "")
    any_spans = any(each.nodes > 1 for each in smaller)

    for each in family:
        obstacle = each.obstacle() if each.whole_host else shared_obstacle
        wanted = each.nodes > 1 or (any_spans and not each.whole_host)
        if guest.NUMA_NODES in each.specs:
            layout = NumaLayout(0, each.draft.hosts)
        elif wanted and (not obstacle or each.confined):
            layout = NumaLayout(each.nodes, each.hosts)
        else:
            spans = each.nodes > 1 or (each.whole_host and obstacle == NO_TRAITS)
            layout = NumaLayout(0, each.draft.hosts, obstacle if spans else "")
        yield each.draft, layout


def _may_share_a_host(draft: FlavorDraft, servers: Sequence[Server]) -> bool:
    """A shelved server counts too, for it can come back to any host."""
    names = {None, *(host.name for host in draft.hosts)}
    model = slices.gpu_model(draft.model)
    whole = str(max(map(sizing.gpu_count, draft.hosts)))
    return any(
        server.host in names
        and slices.gpu_model(server.flavor.extra_specs.get(specs.MODEL, "")) == model
        and server.flavor.extra_specs.get(specs.GPUS) != whole
        for server in servers
    )


class _Candidate:
    """One flavor, and the nodes that it would have if it were bound."""

    def __init__(self, draft: FlavorDraft, known: processors.ByHost) -> None:
        self.draft = draft
        self.specs = {**sizing.cpu_policy(draft.hosts), **draft.given}
        cpu_class = sizing.cpu_class(draft.hosts, self.specs)
        self._of_hosts = [_nodes(host, known.get(host.id), cpu_class) for host in draft.hosts]
        self.hosts = [each.host for each in self._of_hosts]
        self.whole_host = all(draft.share == sizing.gpu_count(host) for host in draft.hosts)
        self._spans = {
            each.number if self.whole_host else _even_span(draft, each) for each in self._of_hosts
        }
        # A share of the host that is larger than one node needs several, wherever its GPUs are.
        needed = (-(-draft.share * n.number // sizing.gpu_count(n.host)) for n in self._of_hosts)
        self.nodes = max(*self._spans, *needed)

    @property
    def confined(self) -> bool:
        """Whether Nova binds the flavor in any case, and its sizes can be split."""
        own = (self.draft.entry.size(size, self.draft.share) or 0 for size in sizing.PER_NODE)
        return bool(guest.numa_nodes(self.specs)) and not any(n % self.nodes for n in own)

    def obstacle(self) -> str:
        """Why binding the flavor might keep a server off a host that has room; empty if not."""
        for each in self._of_hosts:
            if each.doubt:
                return each.doubt
        if 0 in self._spans:
            return _UNEVEN_GROUPS
        if len(self._spans) > 1:
            return _UNLIKE_HOSTS
        if self.specs.get(guest.NUMA_NODES, str(self.nodes)) != str(self.nodes):
            return _OWN_SPECS
        for size in sizing.PER_NODE:
            share = sizing.share(size, self.draft.share, self.hosts, self.specs)
            own = self.draft.entry.size(size, self.draft.share)
            if own is None and share < self.nodes:
                return _UNEQUAL_CPUS
            if own is not None and (own % self.nodes or own > share):
                return _OWN_SPECS
        return ""


def _gpu_nodes(host: Host) -> Mapping[str, int | None]:
    return {gpu.id: traits.numbered(traits.NUMA, gpu.traits) for gpu in host.gpus}


def _nodes(host: Host, known: processors.Processors | None, cpu_class: str) -> _Nodes:
    with_gpus = set(_gpu_nodes(host).values())
    if known and known.nodes == 1:
        return _Nodes(1, host)
    if None in with_gpus:
        return _Nodes(1, host, NO_TRAITS)
    inventory = host.inventories.get(cpu_class)
    if known is None or inventory is None:
        return _Nodes(len(with_gpus), host)

    number, per_node = known
    first_nodes = len(with_gpus) > 1 and with_gpus == set(range(len(with_gpus)))
    if guest.is_arm(host) and first_nodes and inventory.total <= per_node:
        # Grace lists empty nodes for its GPUs' memory, after those of its CPUs.
        number, per_node = len(with_gpus), per_node // len(with_gpus)
    # No API says which CPUs the operator has kept back, so they may all be of one node.
    sure = min(inventory.total, number * (inventory.total - (number - 1) * per_node))
    if 4 * sure < 3 * inventory.total:
        return _Nodes(len(with_gpus), host, _UNEQUAL_CPUS)
    reserved = max(0, inventory.reserved - (inventory.total - sure))
    fewer = dataclasses.replace(inventory, total=sure, reserved=reserved)
    return _Nodes(
        number, dataclasses.replace(host, inventories={**host.inventories, cpu_class: fewer})
    )


def _even_span(draft: FlavorDraft, nodes: _Nodes) -> int:
    """The number of nodes that every group of the draft's size lies on in equal parts, or 0."""
    if nodes.number == 1:
        return 1
    node_of = _gpu_nodes(nodes.host)
    gpus = [slot.gpu for slot in slots.of(nodes.host) if slot.gpu]
    most = max(collections.Counter(node_of[gpu.id] for gpu in gpus).values())
    is_mixed = len({slices.gpu_model(gpu.model) for gpu in gpus}) > 1
    if most * nodes.number > sizing.gpu_count(nodes.host) or is_mixed or draft.is_mediated:
        return 0
    groups = nodes.host.inventory.managed_groups[draft.resource_class]
    by_bit = tuple(node_of[gpu.id] for gpu in groups.gpus)
    parts = {
        part
        for group in choice.free_groups(groups.masks, groups.mask(), draft.gpus, by_bit)
        for part in collections.Counter(by_bit[bit] for bit in choice.bits(group.mask)).values()
    }
    return draft.gpus // parts.pop() if len(parts) == 1 else 0
