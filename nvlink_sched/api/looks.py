"""Share reads of the fleet among a worker's requests, so that asking often costs no more.

A large fleet is read at most once in ``[nvlink] read_interval``. Availability is told from the last
read. A create is refused only by a read that began after it arrived, and so may wait for the next.
"""

from __future__ import annotations

import time
from typing import Any, Callable, Hashable, TypeVar, cast

import nova.conf

from nvlink_sched.api import stock
from nvlink_sched.api.ask import Wanted
from nvlink_sched.model import fit, jobs, verdict
from nvlink_sched.model.stock import Stock
from nvlink_sched.nova_common import reads

CONF = nova.conf.CONF

T = TypeVar("T")


def ceilings(wanted: Wanted, stocks: list[Stock]) -> list[jobs.HostCount]:
    demand = wanted.demand
    return [
        jobs.HostCount(each.id, fit.clique(demand, each), verdict.ceiling(demand, each))
        for each in stocks
    ]


class Look:
    """One read of the hosts with some GPU models free, and what has been worked out from it."""

    def __init__(self, reader: stock.Reader, wanted: Wanted) -> None:
        self._reader = reader
        self._worked_out: reads.SharedReads[Any] = reads.SharedReads()
        stocks = reader.stocks(wanted)
        self.is_large = len(stocks) > reads.FEW_HOSTS
        self._hold_keys = {key for each in stocks for key in each.hold_by_key}

    def has_hold_for(self, wanted: Wanted) -> bool:
        return wanted.hold_key in self._hold_keys

    def _shared_form(self, wanted: Wanted) -> Wanted:
        """Projects for which nothing is held get the same answers."""
        return wanted if self.has_hold_for(wanted) else wanted._replace(hold_key=None)

    def _once(self, key: Hashable, work: Callable[[], T]) -> T:
        return cast(T, self._worked_out.get(key, work, lambda _read: True).value)

    def ceilings(self, wanted: Wanted) -> list[jobs.HostCount]:
        wanted = self._shared_form(wanted)
        return self._once(repr(wanted), lambda: ceilings(wanted, self._reader.stocks(wanted)))

    def judge(self, wanted: Wanted, servers: int = 1) -> verdict.Verdict:
        wanted = self._shared_form(wanted)

        def work() -> verdict.Verdict:
            return verdict.judge(wanted.demand, self._reader.judged_stocks(wanted), servers)

        return self._once((repr(wanted), servers), work)


def _rest(look: Look) -> float:
    return float(CONF.nvlink.read_interval) if look.is_large else 0.0


def shared_reads() -> reads.SharedReads[Look]:
    return reads.SharedReads(_rest)


class Looks:
    """For one request."""

    def __init__(self, reader: stock.Reader, shared: reads.SharedReads[Look]) -> None:
        self._reader = reader
        self._shared = shared
        self._arrived = time.monotonic()

    def recent(self, wanted: Wanted) -> Look:
        return self._get(wanted, lambda read: read.ended + _rest(read.value) >= self._arrived)

    def fresh(self, wanted: Wanted) -> Look:
        return self._get(wanted, lambda read: read.began >= self._arrived)

    def _get(self, wanted: Wanted, will_do: Callable[[reads.Read[Look]], bool]) -> Look:
        key = (tuple(wanted.demand.gpus), wanted.member_of)
        return self._shared.get(key, lambda: Look(self._reader.anew(), wanted), will_do).value
