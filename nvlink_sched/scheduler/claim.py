"""Claim a group, and another on the same host when a racing request took it first."""

from __future__ import annotations

import random
import time
from typing import Any, Hashable, Iterable, MutableMapping, Sequence

from keystoneauth1 import exceptions as keystone
from oslo_log import log as logging

from nvlink_sched.model import choice
from nvlink_sched.scheduler import moves, offer, query

LOG = logging.getLogger(__name__)

MAX_TRIES = 32
"""Claims on one host for one server. Each loss means that another server won a group there."""

MAX_UNEXPLAINED = 3
"""Claims that may fail while their devices stay free, before Placement counts as broken."""

_BACKOFF_S = 0.3


class Claims:
    def __init__(
        self,
        placement: query.Placement,
        queries: Sequence[Any],
        offers: MutableMapping[str, offer.Offer],
        move: moves.Move | None,
    ) -> None:
        self.contended = False
        self._unexplained = 0
        self._placement = placement
        self._queries = queries
        self._made: list[tuple[str, str]] = []
        self._offers = offers
        self._move = move
        self._written: dict[int, tuple[str, offer.Pick]] = {}
        self._looks: dict[str, set[Hashable]] = {}
        self._ranks: dict[str, tuple[choice.Damage, int]] = {}

    def allow(
        self,
        passed: Iterable[tuple[offer.Offer, list[tuple[offer.Candidate, offer.Pick]]]],
    ) -> None:
        """Note the candidates that passed every filter. Only their like may be claimed."""
        self._written, self._looks, self._ranks = {}, {}, {}
        for host, written in passed:
            self._written.update((id(each), (host.root, pick)) for each, pick in written)
            self._looks[host.root] = {pick.look for _, pick in written}
            if written:
                self._ranks[host.root] = host.rank(written[0][1])

    def rank(self, root: str) -> tuple[choice.Damage, int]:
        return self._ranks.get(root, ((), 0))

    def _best(self, host: offer.Offer) -> offer.Pick | None:
        if self._move and not self._move.is_sure(host):
            # What nova-compute would take there has changed too, so the host must be read anew.
            return None
        return next((pick for pick in host.picks() if pick.look in self._looks[host.root]), None)

    def claim(
        self, context: Any, server: str, candidate: offer.Candidate, *args: Any, **kwargs: Any
    ) -> bool:
        """In place of ``claim_resources``. Nova reads ``candidate`` again afterwards."""
        if id(candidate) not in self._written:
            LOG.error("Not claiming a candidate that NVLinkFilter did not write: %s", candidate)
            return False
        root, pick = self._written[id(candidate)]
        host = self._offers[root]
        del self._ranks[root]
        for _ in range(MAX_TRIES):
            # Noted first, because a claim can take effect and its answer be lost.
            self._made.append((server, root))
            granted = self._put(context, server, candidate, *args, **kwargs)
            if granted and not self._shared(host, pick):
                host.take(pick)
                return True
            if granted:
                self._give_back(server, root)
                # Both may be backing off, and must not meet again.
                time.sleep(random.uniform(0, _BACKOFF_S))
            self._made.pop()
            self.contended = True

            fresh = self._placement.refresh(root, self._queries)
            if fresh is None:
                host.room = 0
                return False
            if not granted and all(fresh.has_spare(uuid) for ids in pick.providers for uuid in ids):
                self._unexplained += 1
                if self._unexplained >= MAX_UNEXPLAINED:
                    raise query.Unavailable("it keeps rejecting claims for free devices")
            fresh.colours = host.colours
            host = self._offers[root] = fresh
            found = self._best(host)
            # Where the next host now wastes less, let Nova go on to it.
            rival = min((damage for damage, _ in self._ranks.values()), default=None)
            if found is None or (rival is not None and found.damage > max(rival, pick.damage)):
                return False
            pick = found
            candidate.update(host.candidate(host.bases[0], pick))
        return False

    def _put(
        self, context: Any, server: str, candidate: offer.Candidate, *args: Any, **kwargs: Any
    ) -> bool:
        try:
            if self._placement.client.claim_resources(context, server, candidate, *args, **kwargs):
                return True
        except (keystone.ClientException, ValueError, KeyError) as error:
            # The last two are Nova reading a proxy's error page as Placement's JSON.
            raise query.Unavailable(f"claim: {error!r}") from error
        # Nova reports a conflict and a lost answer alike, and would add a second claim to a first.
        return bool(candidate["allocations"].keys() <= self._placement.allocations(server).keys())

    def _shared(self, host: offer.Offer, pick: offer.Pick) -> bool:
        """Whether Placement gave a device to another server too.

        On MySQL it can: it retries a conflicting claim inside its old transaction, whose snapshot
        hides the winner. Whoever commits last sees both claims here.
        """
        for need, ids in zip(host.needs, pick.providers):
            for uuid in set(ids):
                usages = self._placement.get(
                    f"/resource_providers/{uuid}/usages", query.CONSUMER_VERSION
                )
                if usages["usages"].get(need.resource_class, 0) > host.devices[uuid].capacity:
                    return True
        return False

    def set_aside(self, root: str) -> offer.Candidate | None:
        """A candidate for an alternate host that no other server of the request was given."""
        host = self._offers[root]
        pick = self._best(host) if root in self._looks else None
        if pick is None:
            return None
        host.take(pick)
        return host.candidate(host.bases[0], pick)

    def _give_back(self, server: str, root: str) -> None:
        """Undo a claim, but keep what an evacuated server holds on its old host."""
        client, context = self._placement.client, self._placement.context.elevated()
        held = self._placement.allocations(server)
        host = self._offers[root]
        ours = {uuid for base in host.bases for uuid in base["allocations"]} | host.devices.keys()
        if not held.keys() <= ours:
            client.remove_provider_tree_from_instance_allocation(context, server, root)
        elif held:
            client.delete_allocation_for_instance(context, server, force=True)
        if root in self._placement.allocations(server):
            raise query.Unavailable("it did not take a claim back")

    def release(self) -> None:
        """Give back all that this attempt claimed."""
        for server, root in self._made:
            try:
                self._give_back(server, root)
            except Exception:
                LOG.exception("Server %s may keep an allocation. Run 'nvlink-sched audit'.", server)
        self._made.clear()
