"""Claim a group, and another on the same host when a racing request took it first.

Placement's claim is the lock. After losing one, the host is read again, and its best group that is
still free is tried. That group must be of a kind that passed Nova's filters, since they do not run
again. Where another host now wastes less, the claim gives up and Nova goes on to that host.
"""

from __future__ import annotations

import enum
from typing import Any, Iterable, MutableMapping, NamedTuple, Sequence

import tenacity
from keystoneauth1 import exceptions as keystone
from oslo_log import log as logging

from nvlink_sched.model import fit
from nvlink_sched.nova_common import survey
from nvlink_sched.nova_common.types import AllocationRequest, Context
from nvlink_sched.scheduler.constraints import moves
from nvlink_sched.scheduler.placement import candidates, claim_lock, client

LOG = logging.getLogger(__name__)

MAX_TRIES = 32
"""Claims on one host for one server. Each loss means that another server won a group there."""

MAX_UNEXPLAINED = 3
"""Claims that may fail while their devices stay free, before Placement counts as broken."""

_BACKOFF = tenacity.wait_random(0, 0.3)


class _Try(enum.Enum):
    WON = enum.auto()
    REJECTED = enum.auto()
    SHARED = enum.auto()
    """Placement granted the devices to another server too, and the claim was given back."""
    NOTHING_LEFT = enum.auto()


class GrantedClaim(NamedTuple):
    server: str
    host: candidates.HostCandidates
    choice: fit.Choice
    tries: int
    devices: str
    """For the log."""


class Claimer:
    def __init__(
        self,
        placement: client.Placement,
        hosts_by_root: MutableMapping[str, candidates.HostCandidates],
        move: moves.MovingServer | None,
    ) -> None:
        self.granted: list[GrantedClaim] = []
        self.lost = 0
        self.gave_back = False
        self._unexplained = 0
        self._placement = placement
        self._made: list[tuple[str, str]] = []
        self._hosts_by_root = hosts_by_root
        self._move = move
        self._candidates: dict[int, tuple[str, candidates.Candidate]] = {}
        self._passed: dict[str, Sequence[candidates.Candidate]] = {}
        self._ranks: dict[str, fit.Rank] = {}

    def allow(
        self, passed: Iterable[tuple[candidates.HostCandidates, Sequence[candidates.Candidate]]]
    ) -> None:
        """Record the candidates that passed every filter. Only their kinds may be claimed."""
        self._candidates, self._passed, self._ranks = {}, {}, {}
        for host, current in passed:
            self._candidates.update((id(each.candidate), (host.root, each)) for each in current)
            self._passed[host.root] = current
            if current:
                self._ranks[host.root] = host.rank(current[0].choice)

    def rank(self, root: str) -> fit.Rank:
        return self._ranks.get(root, fit.Rank())

    def _best(self, host: candidates.HostCandidates) -> candidates.Candidate | None:
        """The best candidate that is free now, and of a kind that passed the filters."""
        alike = (
            host.write(choice, passed.bases)
            for choice in host.choices()
            for passed in self._passed.get(host.root, ())
            if passed.choice.kind == choice.kind
        )
        return next(filter(None, alike), None)

    def _is_unsure(self, host: candidates.HostCandidates) -> bool:
        """Whether nova-compute there may take other devices than those allocated.

        Then only the very candidate that was checked against the host's state may be claimed.
        """
        return self._move is not None and not self._move.is_sure(host)

    def claim(
        self, context: Context, server: str, candidate: AllocationRequest, *args: Any, **kwargs: Any
    ) -> bool:
        """In place of ``claim_resources``. Nova reads ``candidate`` again afterwards."""
        if id(candidate) not in self._candidates:
            LOG.error("Not claiming a candidate that NVLinkFilter did not write: %s", candidate)
            return False
        root, current = self._candidates[id(candidate)]
        del self._ranks[root]
        tries: list[_Try] = []

        def one_try() -> _Try:
            nonlocal current
            if tries:
                another = self._after_loss(root, current, tries[-1])
                if another is None:
                    return _Try.NOTHING_LEFT
                current = another
                candidate.update(current.candidate)
            claim_lock.reacquire()
            # Noted first, because a claim can take effect and its answer be lost.
            self._made.append((server, root))
            granted = self._put_allocations(context, server, candidate, *args, **kwargs)
            claim_lock.keep_alive()
            tries.append(self._check(granted, server, self._hosts_by_root[root], current.choice))
            return tries[-1]

        last = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda last: last in (_Try.REJECTED, _Try.SHARED)),
            stop=tenacity.stop_after_attempt(MAX_TRIES),
            # Both holders of a shared device may be backing off, and must not meet again.
            wait=lambda state: _BACKOFF(state) if tries[-1] is _Try.SHARED else 0,
            retry_error_callback=lambda _: _Try.NOTHING_LEFT,
        )(one_try)
        if last is _Try.WON:
            host, choice = self._hosts_by_root[root], current.choice
            host.take(choice, current.bases)
            self.granted.append(
                GrantedClaim(server, host, choice, len(tries), host.describe(choice))
            )
        return last is _Try.WON

    def _check(
        self, granted: bool, server: str, host: candidates.HostCandidates, choice: fit.Choice
    ) -> _Try:
        if granted and not self._is_granted_twice(host, choice):
            return _Try.WON
        if granted:
            self._give_back(server, host.root)
        self._made.pop()
        self.lost += 1
        return _Try.SHARED if granted else _Try.REJECTED

    def _after_loss(
        self, root: str, lost: candidates.Candidate, how: _Try
    ) -> candidates.Candidate | None:
        """Read the host again, and choose what to try next there."""
        fresh = self._placement.read_again(self._hosts_by_root[root])
        if fresh is None:
            self._hosts_by_root[root].max_servers = 0
            return None
        if how is _Try.REJECTED and fresh.holds(lost.candidate):
            self._unexplained += 1
            if self._unexplained >= MAX_UNEXPLAINED:
                raise survey.Unavailable("Placement keeps rejecting claims for free devices")
        self._hosts_by_root[root] = fresh
        found = None if self._is_unsure(fresh) else self._best(fresh)
        elsewhere = min((rank.groups_lost for rank in self._ranks.values()), default=None)
        if (
            found
            and elsewhere is not None
            and found.choice.groups_lost > max(elsewhere, lost.choice.groups_lost)
        ):
            return None
        return found

    def _put_allocations(
        self, context: Context, server: str, candidate: AllocationRequest, *args: Any, **kwargs: Any
    ) -> bool:
        try:
            if self._placement.client.claim_resources(context, server, candidate, *args, **kwargs):
                return True
        except (keystone.ClientException, ValueError, KeyError) as error:
            # The last two are Nova reading a proxy's error page as Placement's JSON.
            raise survey.Unavailable(f"Placement failed on a claim: {error!r}") from error
        # Nova reports a conflict and a lost answer alike, and would add a second claim to a first.
        return bool(candidate["allocations"].keys() <= self._placement.allocations(server).keys())

    def _is_granted_twice(self, host: candidates.HostCandidates, choice: fit.Choice) -> bool:
        """Whether Placement gave a device to another server too.

        On MySQL it can: it retries a conflicting claim inside its old transaction, whose snapshot
        hides the winner. Whoever commits last sees both claims here.
        """
        claimed = {
            uuid: need.resource_class
            for need, ids in zip(host.needs, choice.providers)
            for uuid in ids
        }
        used, devices = self._placement.used(host.root, claimed), host.inventory.device_by_id
        return any(used[uuid] > devices[uuid].capacity for uuid in claimed)

    def room(self, root: str) -> int:
        """How many more such servers a host has room for."""
        return self._hosts_by_root[root].how_many()

    def set_aside(self, root: str, after: int = 0) -> AllocationRequest | None:
        """A candidate for an alternate host: the one that is left after some other servers."""
        host = self._hosts_by_root[root].scratch_copy()
        if self._is_unsure(host):
            return next((each.candidate for each in self._passed[root] if not after), None)
        found = self._best(host)
        for _ in range(after):
            if found:
                host.take(found.choice, found.bases)
                found = self._best(host)
        return found.candidate if found else None

    def _give_back(self, server: str, root: str) -> None:
        """Undo a claim, but keep what an evacuated server holds on its old host."""
        client, context = self._placement.client, self._placement.context.elevated()
        self.gave_back = True
        held = self._placement.allocations(server)
        host = self._hosts_by_root[root]
        ours = host.base_providers | host.inventory.device_by_id.keys()
        if not held.keys() <= ours:
            client.remove_provider_tree_from_instance_allocation(context, server, root)
        elif held:
            client.delete_allocation_for_instance(context, server, force=True)
        if root in self._placement.allocations(server):
            raise survey.Unavailable("Placement did not take a claim back")

    def release(self) -> None:
        """Give back all that this attempt claimed."""
        for server, root in self._made:
            try:
                self._give_back(server, root)
            except Exception:
                LOG.exception("Server %s may keep an allocation. Run 'nvlink-sched audit'.", server)
        self._made.clear()
