"""The fewest occupants that must leave a host for a server to fit."""

from __future__ import annotations

import itertools
from typing import Callable, Iterator, Sequence

from nvlink_sched.model import choice
from nvlink_sched.reports.demand import Demand
from nvlink_sched.reports.room import Occupant, Room

MAX_TRIES = 2000
"""Combinations tried to make up for CPUs, memory and disk, before the largest are taken."""


def least(
    room: Room, demand: Demand, may_leave: Callable[[Occupant], bool] = lambda _: True
) -> tuple[Occupant, ...] | None:
    """The fewest, and of those the ones with the fewest GPUs; None if no choice would do."""
    if room.fits(demand):
        return ()
    able = [each for each in room.occupants if may_leave(each)]
    lacking = room.shortfall(demand)
    best: tuple[Occupant, ...] | None = None
    for holders in sorted(_holders(room, demand, able), key=lambda each: (len(each), each)):
        if best is not None and len(holders) > len(best):
            break
        found = _top_up([able[index] for index in holders], able, lacking)
        if found is not None and (best is None or cost(found) < cost(best)):
            best = found
    return best


def cost(leaving: Sequence[Occupant]) -> tuple[int, int]:
    return len(leaving), sum(len(each.gpus) for each in leaving)


def _holders(room: Room, demand: Demand, able: Sequence[Occupant]) -> set[tuple[int, ...]]:
    """For each group that could serve, who holds it, as indices into ``able``."""
    holder = {gpu: index for index, each in enumerate(able) for gpu in each.gpus}
    usable = room.usable(frozenset(holder))
    by_model = []
    for name, count in demand.gpus.items():
        pool = room.pools[name]
        colours = tuple(holder.get(gpu.id, -1) for gpu in pool.gpus)
        options = choice.options(pool.layout, pool.free | pool.mask(usable), count, colours)
        by_model.append({frozenset(colours[bit] for bit in choice.bits(o.mask)) for o in options})
    return {tuple(sorted(set().union(*each) - {-1})) for each in itertools.product(*by_model)}


def _top_up(
    chosen: list[Occupant], able: Sequence[Occupant], lacking: dict[str, int]
) -> tuple[Occupant, ...] | None:
    def enough(more: Sequence[Occupant]) -> bool:
        return all(
            sum(each.resources.get(name, 0) for each in (*chosen, *more)) >= amount
            for name, amount in lacking.items()
        )

    def share(occupant: Occupant) -> float:
        return sum(min(1, occupant.resources.get(name, 0) / n) for name, n in lacking.items())

    if enough(()):
        return tuple(chosen)
    others = sorted((each for each in able if each not in chosen), key=share, reverse=True)
    return next(((*chosen, *more) for more in _choices(others) if enough(more)), None)


def _choices(others: Sequence[Occupant]) -> Iterator[Sequence[Occupant]]:
    sizes = range(1, len(others) + 1)
    every = (each for size in sizes for each in itertools.combinations(others, size))
    yield from itertools.islice(every, MAX_TRIES)
    yield from (others[:size] for size in sizes)
