"""Give each server alternate hosts and groups that other servers are unlikely to want.

After a failed build, nova-conductor claims an alternate exactly as the scheduler wrote it, minutes
later perhaps. Nova's own alternates are the next best hosts with their best groups. Those are the
same for every server that was sent to one broken host, so only one of them could have each.

Think of the other hosts as one row of *slots*, best host first, with a slot for each server that a
host has room for. A server that got the third place on its own host gets the third slot. Servers on
one host have different places, so they get different slots, and no scheduler worker has to know of
another. New launches fill the row from its front too, so further alternates come from its far half.
"""

from __future__ import annotations

import collections
import random
from typing import Iterator, NamedTuple, Sequence

from nova import objects

from nvlink_sched.nova_common.types import HostState, Selection
from nvlink_sched.scheduler.placement import claim

MIN_HOSTS = 32
"""The most hosts in the row, unless four for each server are more. On a large fleet the row has
only the shortlist, which includes one host from the far half of this many.
"""

SERVERS_PER_SLOT = 4
"""A large multi-create has alternates for one in this many servers, and for any one host's."""


class _Slot(NamedTuple):
    host: HostState
    after: int
    """How many servers would be placed on the host before this one."""


class Alternates:
    def __init__(
        self,
        claims: claim.Claimer,
        weighed: Sequence[HostState],
        version: str | None,
        one_a_host: bool,
    ) -> None:
        """:param weighed: the hosts that passed every filter, best first."""
        chosen = {granted.host.root for granted in claims.granted}
        self._claims = claims
        self._hosts = [host for host in weighed if host.uuid not in chosen]
        self._version = version
        self._one_a_host = one_a_host
        self._rows: dict[str, list[_Slot]] = {}
        self._given: collections.Counter[_Slot] = collections.Counter()

    def replace_in(self, selections: Sequence[list[Selection]]) -> None:
        """Replace Nova's alternates with as many of ours. Each server keeps its own host."""
        wanted = [len(per_server) for per_server in selections]
        for per_server in selections:
            del per_server[1:]
        # Every server's first alternate is chosen before any second one.
        for turn in range(1, max(wanted, default=0)):
            for per_server, granted, most in zip(selections, self._claims.granted, wanted):
                if turn < most and (found := self._next(per_server, granted)):
                    per_server.append(found)

    def _next(self, so_far: Sequence[Selection], granted: claim.GrantedClaim) -> Selection | None:
        used = {selection.compute_node_uuid for selection in so_far}
        row = [slot for slot in self._row(so_far[0].cell_uuid) if slot.host.uuid not in used]
        in_order = _from_start(
            row, granted.host.place_of(granted.choice) if len(so_far) == 1 else None
        )
        # A slot that another server of this request has is still better than none.
        for slot in sorted(in_order, key=self._given.__getitem__):
            if candidate := self._claims.set_aside(slot.host.uuid, slot.after):
                self._given[slot] += 1
                found: Selection = objects.Selection.from_host_state(
                    slot.host, candidate, self._version
                )
                return found
        return None

    def _row(self, cell: str) -> list[_Slot]:
        """Nova reschedules only within a cell."""
        if cell not in self._rows:
            hosts = [host for host in self._hosts if host.cell_uuid == cell]
            self._rows[cell] = [
                _Slot(host, after)
                for host in hosts[: max(MIN_HOSTS, 4 * len(self._claims.granted))]
                for after in range(1 if self._one_a_host else self._claims.room(host.uuid))
            ]
        return self._rows[cell]


def _from_start(row: Sequence[_Slot], place: int | None) -> Iterator[_Slot]:
    """The slots from a place on, or from one in the far half. Hosts with failed builds are last."""
    for failing in (False, True):
        slots = [slot for slot in row if bool(slot.host.failed_builds) == failing]
        if slots:
            count = len(slots)
            start = random.randrange(count // 2, count) if place is None else place % count
            yield from (*slots[start:], *slots[:start])
