"""Put the cloud and the database's jobs in the policy's terms."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any, Iterable, Iterator, Sequence

from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import holds, slices, traits
from nvlink_sched.model.inventory import Occupant
from nvlink_sched.queue import job_needs
from nvlink_sched.queue.policy import host_masks, order
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import NEVER, Promise, RunningJob
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import Cleanup, Devices, JobRecord, Phase, Setback
from nvlink_sched.queue.watcher import View

_GIVEN_UP_S = 900
"""A server that is this late in giving its GPUs back is no longer counted on."""


def waiting_key(job: JobRecord) -> str:
    """The key of a waiting job's hold. An extension changes it, and so ends the job's promise."""
    return holds.closed_key(job.id + "+" * job.progress.extensions)


class QueueSnapshot:
    def __init__(self, view: View, jobs: Sequence[JobRecord], settings: Any, now: float) -> None:
        self.view, self._settings, self._now = view, settings, now
        self._flavors = {each.id: each for each in view.snapshot.flavors if not each.is_half_made}
        running_jobs: dict[str, RunningJob] = {}
        self._failed_preemptors: set[str | None] = set()
        """The jobs whose victims do not get off their GPUs. More victims might fare no better."""
        for job in jobs:
            if job.phase in (*records.STARTING, Phase.RUNNING):
                running_jobs.update(dict.fromkeys(job.progress.servers, self._running_job(job)))
            for server, cleanup in job.progress.cleanups.items():
                running_jobs[server] = self._server_in_cleanup(job, server, cleanup)
                if running_jobs[server].ends == NEVER:
                    self._failed_preemptors.add(cleanup.preempted_for)

        def job_of(occupant: Occupant) -> RunningJob | None:
            server = view.snapshot.server_of(occupant.id)
            return running_jobs.get(server.id) if server else None

        self.state = ClusterState(host_masks.of_fleet(view.fleet, job_of), (), now)
        self._held: dict[str, Devices] = {}
        """The held devices, by the key of their hold."""
        self.state.add_promises(self._promises_of_holds())
        for job in jobs:
            if job.phase in records.STARTING and (attempt := job.progress.attempt):
                ends = self._running_job(job).ends
                self.state.add_promises(
                    self.promises(attempt.devices, now, ends, job.id, is_booking=False)
                )

    def masks(self, devices: Devices) -> dict[str, int]:
        known = self.state.hosts
        return {host: known[host].mask_of(ids) for host, ids in devices.items() if host in known}

    def devices(self, masks: dict[str, int]) -> Devices:
        return {host: self.state.hosts[host].providers(mask) for host, mask in masks.items()}

    def promises(
        self, devices: Devices, start: float, end: float, owner: str, is_booking: bool = True
    ) -> list[Promise]:
        by_host = self.masks(devices).items()
        return [Promise(host, mask, start, end, owner, is_booking) for host, mask in by_host]

    def _promises_of_holds(self) -> Iterator[Promise]:
        for host in self.view.snapshot.hosts:
            for provider, (hold, *_) in host.inventory.holds.items():
                self._held.setdefault(hold.key, {}).setdefault(host.id, []).append(provider)
                if hold.kind is holds.Kind.DEFRAG:
                    yield from self.promises({host.id: [provider]}, -NEVER, hold.until, hold.key)

    def has_holds(self, devices: Devices) -> bool:
        """Whether the read of the cloud found some hold on each device."""
        held = {each for by_host in self._held.values() for ids in by_host.values() for each in ids}
        providers = set(map(slices.provider_of, held))
        return all(providers.issuperset(map(slices.provider_of, ids)) for ids in devices.values())

    def ends(self, job: JobRecord, running_since: float) -> float:
        """When the GPUs of a job that runs from some time are free again."""
        deadline = job.deadline(running_since, self._settings.stop_seconds)
        return NEVER if deadline is None else float(deadline + self._settings.stop_seconds)

    def _running_job(self, job: JobRecord) -> RunningJob:
        """The policy's record of a job that starts or runs."""
        progress, settings, now = job.progress, self._settings, self._now
        running_job = RunningJob(job.id, job.gpus, reservation=job.terms.reservation_id)
        if progress.attempt:
            return running_job._replace(ends=self.ends(job, now + settings.start_seconds))
        if progress.notice_for is not None:
            ends = progress.notice_for + settings.stop_seconds
        elif progress.preempted_for:
            ends = now + settings.notice_seconds + settings.stop_seconds
        else:
            ends = self.ends(job, progress.running_since)
            if job.terms.preemptible and self._can_give_back(job):
                preemption_rank = order.preemption_rank(job.terms.priority, preemptible=True)
                running_job = running_job._replace(
                    preemption_rank=preemption_rank, began=progress.running_since
                )
        return running_job._replace(ends=max(ends, now + 1))

    def _can_give_back(self, job: JobRecord) -> bool:
        """Stopping a job whose ephemeral disks must be kept would free nothing."""
        own = filter(None, map(self.view.snapshot.server_by_id.get, job.progress.servers))
        may_lose = job.terms.delete_servers or job.terms.discard_ephemeral
        return may_lose or not any(server.flavor.ephemeral_gib for server in own)

    def _server_in_cleanup(self, job: JobRecord, server_id: str, cleanup: Cleanup) -> RunningJob:
        running_job = RunningJob(server_id, reservation=job.terms.reservation_id)
        if cleanup.problem or self._now > cleanup.since + _GIVEN_UP_S:
            return running_job
        return running_job._replace(
            ends=max(cleanup.since + self._settings.stop_seconds, self._now + 1)
        )

    def digest(self, job: JobRecord, host_ids: Iterable[str]) -> str:
        """A digest of everything known that Nova's answer to a start on some hosts depends on."""
        inventories = filter(None, map(self.view.fleet.inventories.get, sorted(host_ids)))
        hosts = [
            (
                inventory.state,
                sorted(each for each in inventory.traits if not each.startswith(traits.HOLD)),
                list(inventory.addresses),
                sorted((name, sorted(own.items())) for name, own in inventory.aggregates.items()),
            )
            for inventory in inventories
        ]
        current = filter(None, (self._flavors.get(each.id) for each in job.terms.ask.flavors))
        flavors = [(each.id, sorted(each.extra_specs.items())) for each in current]
        return hashlib.sha256(repr((hosts, flavors)).encode()).hexdigest()[:16]

    def classes(self, flavor: Flavor) -> Iterable[str]:
        """The resource classes of a flavor's GPUs."""
        return self.view.fleet.demands.of(flavor).gpus

    def flavors(self, job: JobRecord) -> list[Flavor]:
        """A job's flavors as they are now, which may differ from when the job was submitted.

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

    def waiting(self, job: JobRecord, counts_shelved: bool = True) -> order.WaitingJob | None:
        """None where the fleet has no GPUs for any of its flavors now.

        :param counts_shelved: whether shelved servers still take their cores and RAM of the quota.
        """
        terms, progress = job.terms, job.progress
        options = [(need, f) for f in self.flavors(job) if (need := self.need(job, f)).demand.gpus]
        if not options:
            return None
        failed = progress.failed_attempt
        return order.WaitingJob(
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
                job_needs.cost_of_unshelving(need, flavor, counts_shelved)
                if progress.servers
                else job_needs.quota_cost(need, flavor)
                for need, flavor in options
            ),
            # A build that failed on its host is no refusal, and a large job needs its hold.
            may_hold=failed is None or failed.setback is Setback.BUILD,
            may_preempt=failed is None and job.id not in self._failed_preemptors,
        )

    def need(self, job: JobRecord, flavor: Flavor) -> JobNeed:
        found = job_needs.job_need(self.view.fleet, job.terms.ask, flavor)._replace(
            flavor_id=flavor.id
        )
        if job.progress.servers:
            found = found._replace(servers=len(job.progress.servers))
        if job.terms.reservation_id:
            return found._replace(reservation=job.terms.reservation_id)
        if self._held and (key := holds.key_for_flavor(job.project_id, flavor.id)) in self._held:
            found = found._replace(keys=frozenset([key]))
        return self._avoiding(found, job.progress.avoid)

    def _avoiding(self, need: JobNeed, hosts: Iterable[str]) -> JobNeed:
        """Hosts that have refused the job are left out, while there are others."""
        narrowed = need._replace(avoid=need.avoid.union(hosts))
        return narrowed if narrowed != need and self.state.fits_when_empty(narrowed) else need
