"""The fewest occupants that must leave a host for a server to fit.

Once a group is picked, its missing GPUs are one more resource that the host is short of, beside
CPUs, memory and disk. Each occupant supplies some of each, and the fewest must cover them all.

That counts devices, and cannot see which NIC belongs to which GPU or which traits an alias asks
for. So the fit engine checks the answer. Where it is not enough, it is still a lower bound, and
combinations of occupants are tried from that size up.
"""

from __future__ import annotations

import itertools
from typing import Callable, Iterator, Sequence

from nvlink_sched.model import fit
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory, Occupant

MAX_TRIES = 2000
"""Combinations tried for one group, before the occupants that supply the most are taken."""


def least(
    inventory: HostInventory, demand: Demand, may_leave: Callable[[Occupant], bool] = lambda _: True
) -> tuple[Occupant, ...] | None:
    """None if no choice of occupants would do."""
    if fit.fits(demand, inventory):
        return ()
    able = sorted(filter(may_leave, inventory.occupants), key=lambda each: cost([each]))
    usable = {gpu for each in able for gpu in each.gpus if inventory.comes_free(gpu)}
    short = fit.shortfall(demand, inventory)
    found = []
    by_model = (_groups(inventory, name, count) for name, count in demand.gpus.items())
    for groups in itertools.product(*by_model):
        supplies = [
            [len(each.gpus & usable & gpus) for gpus, _ in groups]
            + [each.resources.get(name, 0) for name in short]
            for each in able
        ]
        chosen = _cover([missing for _, missing in groups] + list(short.values()), supplies)
        if chosen is not None:
            found.append(tuple(able[index] for index in chosen))
    fewest = min(found, key=cost, default=None)
    if fewest is None or _is_enough(inventory, demand, fewest):
        return fewest
    return _by_trial(inventory, demand, able, len(fewest))


def _is_enough(inventory: HostInventory, demand: Demand, leaving: Sequence[Occupant]) -> bool:
    return fit.fits(demand, inventory.without(*leaving))


def _by_trial(
    inventory: HostInventory, demand: Demand, able: Sequence[Occupant], at_least: int
) -> tuple[Occupant, ...] | None:
    if not _is_enough(inventory, demand, able):
        return None
    holders = [each for each in able if each.gpus or each.other_devices]
    candidates = [*holders, *(each for each in able if each not in holders)]
    sizes = range(at_least, len(able) + 1)
    every = (each for size in sizes for each in itertools.combinations(candidates, size))
    tries = itertools.chain(itertools.islice(every, MAX_TRIES), [tuple(able)])
    return next(leaving for leaving in tries if _is_enough(inventory, demand, leaving))


def cost(leaving: Sequence[Occupant]) -> tuple[int, int, int]:
    """The servers, those of them that run, and their GPUs."""
    return (
        len(leaving),
        sum(each.is_running for each in leaving),
        sum(len(each.gpus) for each in leaving),
    )


def _groups(
    inventory: HostInventory, name: str, count: int
) -> Iterator[tuple[frozenset[str], int]]:
    """The groups that could serve ``count``, each with how many free GPUs it lacks for that."""
    groups = inventory.groups(name)
    candidates = [
        group.gpus
        for group in groups.all
        if len(group.gpus) == count or (group.kind == "mesh" and len(group.gpus) > count)
    ]
    for gpus in [frozenset(gpu.id for gpu in groups.gpus)] if count == 1 else candidates:
        yield gpus, count - len(gpus & inventory.free_gpu_ids)


def _cover(needs: Sequence[int], supplies: Sequence[Sequence[int]]) -> list[int] | None:
    """The indices of the fewest supplies that add up to every need."""

    def unmet(chosen: Sequence[int]) -> dict[int, int]:
        left = (need - sum(supplies[i][kind] for i in chosen) for kind, need in enumerate(needs))
        return {kind: amount for kind, amount in enumerate(left) if amount > 0}

    everyone = range(len(supplies))
    slack = [sum(each[kind] for each in supplies) - need for kind, need in enumerate(needs)]
    if min(slack, default=0) < 0:
        return None
    forced = [i for i in everyone if any(has > spare for has, spare in zip(supplies[i], slack))]
    lacking = unmet(forced)
    if not lacking:
        return forced

    def share(index: int) -> float:
        return sum(min(1, supplies[index][kind] / amount) for kind, amount in lacking.items())

    def fewest_for(kind: int) -> int:
        sums = itertools.accumulate(sorted((supplies[i][kind] for i in others), reverse=True))
        return next(size for size, total in enumerate(sums, 1) if total >= lacking[kind])

    others = sorted((i for i in everyone if i not in forced and share(i)), key=share, reverse=True)
    sizes = range(max(map(fewest_for, lacking)), len(others) + 1)
    every = (each for size in sizes for each in itertools.combinations(others, size))
    tries = itertools.chain(itertools.islice(every, MAX_TRIES), (others[:size] for size in sizes))
    return next([*forced, *more] for more in tries if not unmet([*forced, *more]))
