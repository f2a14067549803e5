"""Put the cloud and the database's jobs in the policy's terms."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any, Iterable, Iterator, Sequence

from nvlink_sched.fleet.room import Occupant
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import holds, slices, traits
from nvlink_sched.queue import asks
from nvlink_sched.queue.policy import order, sites
from nvlink_sched.queue.policy.board import Board
from nvlink_sched.queue.policy.needs import Need
from nvlink_sched.queue.policy.sites import NEVER, Claim, Stay
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import Cleanup, Devices, Job, Phase, Setback
from nvlink_sched.queue.watch import View

_GIVEN_UP_S = 900
"""A server that is this late in giving its GPUs back is no longer counted on."""


def waiting_key(job: Job) -> str:
    """The key of a waiting job's hold. An extension changes it, and so ends the job's promise."""
    return holds.closed_key(job.id + "+" * job.progress.extensions)


class QueueSnapshot:
    def __init__(self, view: View, jobs: Sequence[Job], settings: Any, now: float) -> None:
        self.view, self._settings, self._now = view, settings, now
        self._flavors = {each.id: each for each in view.snapshot.flavors if not each.is_half_made}
        stays: dict[str, Stay] = {}
        self._let_down: set[str | None] = set()
        """The jobs whose victims do not get off their GPUs. More victims might fare no better."""
        for job in jobs:
            if job.phase in (*records.STARTING, Phase.RUNNING):
                stays.update(dict.fromkeys(job.progress.servers, self._stay(job)))
            for server, cleanup in job.progress.cleanups.items():
                stays[server] = self._stay_in_cleanup(job, server, cleanup)
                if stays[server].ends == NEVER:
                    self._let_down.add(cleanup.preempted_for)

        def stay_of(occupant: Occupant) -> Stay | None:
            return stays.get(occupant.server.id) if occupant.server else None

        self.board = Board(sites.of_fleet(view.fleet, stay_of), (), now)
        self._held: dict[str, Devices] = {}
        """By the key of the hold."""
        self.board.promise(self._claims_of_holds())
        for job in jobs:
            if job.phase in records.STARTING and (attempt := job.progress.attempt):
                ends = self._stay(job).ends
                self.board.promise(self.claims(attempt.devices, now, ends, job.id, False))

    def masks(self, devices: Devices) -> dict[str, int]:
        known = self.board.sites
        return {host: known[host].mask_of(ids) for host, ids in devices.items() if host in known}

    def devices(self, masks: dict[str, int]) -> Devices:
        return {host: self.board.sites[host].providers(mask) for host, mask in masks.items()}

    def claims(
        self, devices: Devices, start: float, end: float, owner: str, is_booking: bool = True
    ) -> list[Claim]:
        by_host = self.masks(devices).items()
        return [Claim(host, mask, start, end, owner, is_booking) for host, mask in by_host]

    def _claims_of_holds(self) -> Iterator[Claim]:
        for host in self.view.snapshot.hosts:
            for provider, hold in host.holds.items():
                self._held.setdefault(hold.key, {}).setdefault(host.id, []).append(provider)
                if hold.kind is holds.Kind.DEFRAG:
                    yield from self.claims({host.id: [provider]}, -NEVER, hold.until, hold.key)

    def has_holds(self, devices: Devices) -> bool:
        """Whether the read of the cloud found some hold on each device."""
        held = {each for by_host in self._held.values() for ids in by_host.values() for each in ids}
        providers = set(map(slices.provider_of, held))
        return all(providers.issuperset(map(slices.provider_of, ids)) for ids in devices.values())

    def ends(self, job: Job, running_since: float) -> float:
        """When the GPUs of a job that runs from some time are free again."""
        deadline = job.deadline(running_since, self._settings.stop_seconds)
        return NEVER if deadline is None else float(deadline + self._settings.stop_seconds)

    def _stay(self, job: Job) -> Stay:
        """Of a job that starts or runs."""
        progress, settings, now = job.progress, self._settings, self._now
        stay = Stay(job.id, job.gpus, reservation=job.terms.reservation_id)
        if progress.attempt:
            return stay._replace(ends=self.ends(job, now + settings.start_seconds))
        if progress.notice_for is not None:
            ends = progress.notice_for + settings.stop_seconds
        elif progress.preempted_for:
            ends = now + settings.notice_seconds + settings.stop_seconds
        else:
            ends = self.ends(job, progress.running_since)
            if job.terms.preemptible and self._can_give_back(job):
                standing = order.standing(job.terms.priority, preemptible=True)
                stay = stay._replace(standing=standing, began=progress.running_since)
        return stay._replace(ends=max(ends, now + 1))

    def _can_give_back(self, job: Job) -> bool:
        """Stopping a job whose ephemeral disks must be kept would free nothing."""
        own = filter(None, map(self.view.snapshot.server_by_id.get, job.progress.servers))
        may_lose = job.terms.delete_servers or job.terms.discard_ephemeral
        return may_lose or not any(server.flavor.ephemeral_gib for server in own)

    def _stay_in_cleanup(self, job: Job, server_id: str, cleanup: Cleanup) -> Stay:
        stay = Stay(server_id, reservation=job.terms.reservation_id)
        if cleanup.problem or self._now > cleanup.since + _GIVEN_UP_S:
            return stay
        return stay._replace(ends=max(cleanup.since + self._settings.stop_seconds, self._now + 1))

    def digest(self, job: Job, host_ids: Iterable[str]) -> str:
        """Of all that we know on which Nova's answer to a start on some hosts could depend."""
        rooms = filter(None, map(self.view.fleet.rooms.get, sorted(host_ids)))
        hosts = [
            (
                room.host.state,
                sorted(each for each in room.host.traits if not each.startswith(traits.HOLD)),
                [each.id for each in room.host.devices],
                sorted((name, sorted(own.items())) for name, own in room.stock.aggregates.items()),
            )
            for room in rooms
        ]
        current = filter(None, (self._flavors.get(each.id) for each in job.terms.ask.flavors))
        flavors = [(each.id, sorted(each.extra_specs.items())) for each in current]
        return hashlib.sha256(repr((hosts, flavors)).encode()).hexdigest()[:16]

    def classes(self, flavor: Flavor) -> Iterable[str]:
        """The resource classes of a flavor's GPUs."""
        return self.view.fleet.demands.of(flavor).gpus

    def flavors(self, job: Job) -> list[Flavor]:
        """As they are now, which need not be as they were when the job was submitted.

        Shelved servers have their own copy of one. A retired flavor is left to ``readiness``.
        """
        asked, progress = job.terms.ask.flavors, job.progress
        if not progress.servers:
            current = [self._flavors[each.id] for each in asked if each.id in self._flavors]
            return current or list(asked)
        servers = filter(None, map(self.view.snapshot.server_by_id.get, progress.servers))
        copy = next((server.flavor for server in servers if server.flavor.aliases), None)
        own = (each for each in asked if each.id == progress.flavor_id)
        return [dataclasses.replace(copy or each, id=each.id) for each in own]

    def waiting(self, job: Job, counts_shelved: bool = True) -> order.Waiting | None:
        """None where the fleet has no GPUs for any of its flavors now.

        :param counts_shelved: whether shelved servers still take their cores and RAM of the quota.
        """
        terms, progress = job.terms, job.progress
        options = [(need, f) for f in self.flavors(job) if (need := self.need(job, f)).demand.gpus]
        if not options:
            return None
        failed = progress.failed_attempt
        return order.Waiting(
            id=job.id,
            project=job.project_id,
            needs=tuple(need for need, _ in options),
            since=job.waiting_since,
            duration=self.ends(job, self._now + self._settings.start_seconds) - self._now,
            priority=terms.priority,
            preemptible=terms.preemptible,
            not_before=max(terms.not_before, progress.paused_until),
            kept=self.masks(self._held.get(waiting_key(job), {})) if self._held else {},
            has_preempted=progress.has_preempted,
            quota=tuple(
                asks.cost_of_unshelving(need, flavor, counts_shelved)
                if progress.servers
                else asks.quota_cost(need, flavor)
                for need, flavor in options
            ),
            # A build that failed on its host is no refusal, and a large job needs its hold.
            may_hold=failed is None or failed.setback is Setback.BUILD,
            may_preempt=failed is None and job.id not in self._let_down,
        )

    def need(self, job: Job, flavor: Flavor) -> Need:
        found = asks.need(self.view.fleet, job.terms.ask, flavor)._replace(flavor_id=flavor.id)
        if job.progress.servers:
            found = found._replace(servers=len(job.progress.servers))
        if job.terms.reservation_id:
            return found._replace(reservation=job.terms.reservation_id)
        if self._held and (key := holds.key_for_flavor(job.project_id, flavor.id)) in self._held:
            found = found._replace(keys=frozenset([key]))
        return self._avoiding(found, job.progress.avoid)

    def _avoiding(self, need: Need, hosts: Iterable[str]) -> Need:
        """Hosts that have refused the job are left out, while there are others."""
        narrowed = need._replace(avoid=need.avoid.union(hosts))
        return narrowed if narrowed != need and self.board.fits_when_empty(narrowed) else need
