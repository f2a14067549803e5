"""Which of a host's PCI devices a server gets. Callers go through ``fit``.

The GPUs come first: every free group of the right size, ordered by what taking it would cost.
Then, for each group, the other devices. One that is tied to a place in the host, as a NIC is to
its rail and an audio function to its card, must come from the places of the chosen GPUs. A group
whose places cannot supply them is passed over.

A slice is a group by itself, and comes from the GPU that has the fewest left.

Listing every subset would not do: a mesh of sixteen has 12,870 groups of eight. Devices that
agree in everything that matters here are interchangeable, so only one subset is made for each way
to spread the count over such classes. Devices are known by their position and not by their UUID,
so equal hosts in an equal state share one cached answer.
"""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Hashable, Iterable, Iterator, NamedTuple, Sequence, Tuple

from nvlink_sched.model import choice, gpu_groups, providers, traits
from nvlink_sched.model.demand import DeviceNeed
from nvlink_sched.model.providers import Provider

DevicesByNeed = Tuple[Tuple[Provider, ...], ...]
"""For each need, the host's devices of its class, with their ids left empty."""
_Kind = Tuple[Hashable, Tuple[bool, ...]]
"""What Nova tells a device apart by, and which of the requests its traits satisfy."""


class Cost(NamedTuple):
    """What taking some GPUs gives up. Less is better, field by field."""

    groups_lost: choice.GroupsLost = ()
    slack: int = 0
    """How much stays free in the mesh, or on the sliced GPU, that the devices come from."""
    extra_nodes: int = 0
    """How many NUMA nodes they span, beyond one."""


class Selection(NamedTuple):
    cost: Cost
    positions: tuple[tuple[int, ...], ...]
    """For each need, a position among its class's devices for each unit, request by request."""
    kind: Hashable
    """Equal for selections that Nova's filters cannot tell apart."""


class _Part(NamedTuple):
    """One way to meet one need."""

    cost: Cost
    positions: tuple[int, ...]
    kind: Hashable


@functools.lru_cache(maxsize=16384)
def selections(
    needs: tuple[DeviceNeed, ...], devices_by_need: DevicesByNeed, isolate: bool, limit: int
) -> tuple[Selection, ...]:
    """The best selection of each kind, best first. ``needs`` has the GPUs first."""
    found: dict[Hashable, Selection] = {}
    for selection in _all(needs, devices_by_need, isolate):
        found.setdefault(selection.kind, selection)
        if len(found) == limit:
            break
    return tuple(found.values())


@functools.lru_cache(maxsize=16384)
def how_many(needs: tuple[DeviceNeed, ...], devices_by_need: DevicesByNeed, isolate: bool) -> int:
    """How many servers land one after another, each on the best selection."""
    servers = 0
    while needs and (found := selections(needs, devices_by_need, isolate, 1)):
        servers += 1
        devices_by_need = tuple(
            tuple(
                each._replace(used=each.used + taken.count(at)) for at, each in enumerate(devices)
            )
            for devices, taken in zip(devices_by_need, found[0].positions)
        )
    return servers


def usable_gpus(need: DeviceNeed, devices: Sequence[Provider]) -> tuple[choice.GroupMasks, int]:
    """The GPUs' groups, and the mask of those that are free and have the traits asked for."""
    free = (gpu.free_gpus > 0 and any(need.accepts(gpu.traits)) for gpu in devices)
    mask = sum(1 << bit for bit, usable in enumerate(free) if usable)
    return gpu_groups.GpuGroups(devices).masks, mask


def mixes_slices(gpus_by_need: Sequence[Sequence[Provider]]) -> bool:
    """Whether a server would have a slice beside GPUs or slices of another model."""
    return len(gpus_by_need) > 1 and any(map(providers.are_slices, gpus_by_need))


def _all(
    needs: tuple[DeviceNeed, ...], devices_by_need: DevicesByNeed, isolate: bool
) -> Iterator[Selection]:
    gpu_needs = [(need, devices) for need, devices in zip(needs, devices_by_need) if need.is_gpu]
    other_needs = list(zip(needs, devices_by_need))[len(gpu_needs) :]
    if mixes_slices([devices for _, devices in gpu_needs]):
        return
    supplies = _supplies(other_needs, name_places=len(gpu_needs) > 1)
    by_model = [_gpu_parts(need, devices, supplies) for need, devices in gpu_needs]
    combinations = itertools.islice(itertools.product(*by_model), choice.MAX_SUBSETS)

    for gpu_parts in sorted(combinations, key=_total_cost):
        gpus = [
            devices[at] for (_, devices), part in zip(gpu_needs, gpu_parts) for at in part.positions
        ]
        by_class = [_other_parts(need, devices, gpus, isolate) for need, devices in other_needs]
        for other_parts in itertools.product(*by_class):
            parts = (*gpu_parts, *other_parts)
            yield Selection(
                _total_cost(gpu_parts),
                tuple(part.positions for part in parts),
                tuple(part.kind for part in parts),
            )


def _total_cost(parts: Sequence[_Part]) -> Cost:
    return Cost(
        tuple(sorted((loss for part in parts for loss in part.cost.groups_lost), reverse=True)),
        sum(part.cost.slack for part in parts),
        sum(part.cost.extra_nodes for part in parts),
    )


def _supplies(
    other_needs: Iterable[tuple[DeviceNeed, Sequence[Provider]]], name_places: bool
) -> dict[str, Hashable]:
    """For each rail and card, a description of the other devices that it can still give.

    Places with equal descriptions are interchangeable, unless ``name_places`` tells them apart.
    That is needed where GPUs of two models may meet on one rail.
    """
    found = collections.defaultdict(list)
    for need, devices in other_needs:
        for device in devices:
            if device.spare and (place := traits.tie(device.traits)):
                found[place].append((need.resource_class, device.spare, _kind(need, device)))
    return {place: (name_places and place, _bag(devices)) for place, devices in found.items()}


def _gpu_parts(
    need: DeviceNeed, devices: Sequence[Provider], supplies: dict[str, Hashable]
) -> list[_Part]:
    """The free groups, best first. Of those that nothing tells apart, only the best is kept."""
    group_masks, free = usable_gpus(need, devices)
    if providers.are_slices(devices):
        return _slice_parts(need, devices, free)
    nodes = [gpu.node for gpu in devices]
    rails = [traits.rail(gpu.traits) for gpu in devices]
    free_on_rail = collections.Counter(rails[bit] for bit in choice.bits(free))
    likeness = tuple(
        (
            _kind(need, gpu),
            node,
            free_on_rail[rail] > 1 and rail,  # A rail's name matters only where GPUs share it.
            tuple(supplies.get(place) for place in traits.places(gpu.traits)),
        )
        for gpu, node, rail in zip(devices, nodes, rails)
    )

    def cost(option: choice.FreeGroup) -> Cost:
        spanned, _ = _span(nodes, option.mask, free)
        return Cost(
            option.groups_lost, choice.slack(group_masks, free, option.mask), max(0, spanned - 1)
        )

    def preference(option: choice.FreeGroup) -> tuple[Cost, int, int, int]:
        rail_count, left_on_rails = _span(rails, option.mask, free)
        # Filling a node or a rail that is begun keeps the others whole for later pairs.
        return cost(option), rail_count, _span(nodes, option.mask, free)[1], left_on_rails

    found: dict[Hashable, _Part] = {}
    for option in sorted(
        choice.free_groups(group_masks, free, need.amount, likeness), key=preference
    ):
        places = collections.Counter(
            place
            for bit in choice.bits(option.mask)
            for place in traits.places(devices[bit].traits)
        )
        within_reach = _bag((supplies[at], gpus) for at, gpus in places.items() if at in supplies)
        for positions, kind in _assignments(need, devices, choice.bits(option.mask)):
            found.setdefault((kind, within_reach), _Part(cost(option), positions, kind))
    return list(found.values())


def _slice_parts(need: DeviceNeed, devices: Sequence[Provider], free: int) -> list[_Part]:
    """One slice of each kind, from the fullest GPU, so that the others stay empty."""
    left: dict[str | None, int] = collections.Counter()
    for device in devices:
        left[traits.tie(device.traits)] += device.spare
    parts = (
        _Part(Cost(slack=left[traits.tie(devices[at].traits)] - 1), positions, kind)
        for at in (choice.bits(free) if need.amount == 1 else ())
        for positions, kind in _assignments(need, devices, [at])
    )
    found: dict[Hashable, _Part] = {}
    for part in sorted(parts, key=lambda part: part.cost):
        found.setdefault(part.kind, part)
    return list(found.values())


def _span(places: Sequence[object], taken: int, free: int) -> tuple[int, int]:
    """How many known nodes or rails some GPUs are on, and how many GPUs stay free on those."""
    used = {places[bit] for bit in choice.bits(taken)} - {None}
    return len(used), sum(places[bit] in used for bit in choice.bits(free & ~taken))


def _other_parts(
    need: DeviceNeed, devices: Sequence[Provider], gpus: Sequence[Provider], isolate: bool
) -> list[_Part]:
    """The ways to add a need's devices to some GPUs: one of each kind, the most even first.

    Each rail or card gives at most its GPUs' share of the need, rounded up. So four GPUs on two
    rails that ask for two NICs get one from each rail, and never both from one.
    """
    gpus_at = collections.Counter(place for gpu in gpus for place in traits.places(gpu.traits))
    ties = [traits.tie(device.traits) for device in devices]
    shares = {
        tie: need.amount if tie is None else -(-need.amount * gpus_at[tie] // max(len(gpus), 1))
        for tie in ties
    }
    units: list[int] = []
    alike: dict[tuple[str | None, Hashable], list[int]] = collections.defaultdict(list)
    for at, (device, tie) in enumerate(zip(devices, ties)):
        members = alike[tie, _kind(need, device)]
        for _ in range(min(device.spare, 1 if isolate else need.amount)):
            if any(need.accepts(device.traits)) and len(members) < shares[tie]:
                members.append(len(units))
                units.append(at)

    # The tied devices go first, so that a cut-off list still has the subsets that are preferred.
    classes = [alike[key] for key in sorted(alike, key=lambda key: key[0] is None)]
    subsets = []
    for mask in itertools.islice(choice.subsets(need.amount, classes), choice.MAX_SUBSETS):
        positions = [units[bit] for bit in choice.bits(mask)]
        taken = collections.Counter(ties[at] for at in positions)
        if all(count <= shares[tie] for tie, count in taken.items()):
            subsets.append(((taken[None], -len(taken)), positions))

    found: dict[Hashable, _Part] = {}
    for _, positions in sorted(subsets):
        for assigned, kind in _assignments(need, devices, positions):
            found.setdefault(kind, _Part(Cost(), assigned, kind))
    return list(found.values())


def _assignments(
    need: DeviceNeed, devices: Sequence[Provider], positions: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Hashable]]:
    """The distinct ways to hand some units to a need's requests, each with its kind."""
    kinds = [_kind(need, devices[at]) for at in positions]
    amounts = [request.amount for request in need.requests]
    for shares in splits((1 << len(positions)) - 1, amounts, kinds):
        assigned = tuple(positions[bit] for share in shares for bit in share)
        yield assigned, tuple(_bag(kinds[bit] for bit in share) for share in shares)


def _kind(need: DeviceNeed, device: Provider) -> _Kind:
    return device.kind, need.accepts(device.traits)


def _bag(items: Iterable[Hashable]) -> Hashable:
    """Equal for the same items in any order."""
    return frozenset(collections.Counter(items).items())


def splits(
    mask: int, counts: Sequence[int], kinds: Sequence[_Kind], request: int = 0
) -> Iterator[list[list[int]]]:
    """The distinct ways to give each request its count of the devices in ``mask``.

    Nova applies a NUMA policy to each request in turn, so one way may pass and another fail.

    :param request: the first request that is still to be served.
    """
    if request == len(counts):
        yield []
        return
    alike: dict[_Kind, list[int]] = {}
    for bit in choice.bits(mask):
        _, satisfies = kinds[bit]
        if satisfies[request]:
            alike.setdefault(kinds[bit], []).append(bit)
    for share in choice.subsets(counts[request], list(alike.values())):
        for others in splits(mask & ~share, counts, kinds, request + 1):
            yield [choice.bits(share), *others]
