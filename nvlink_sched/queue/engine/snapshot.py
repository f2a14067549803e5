"""Put the cloud and the database's jobs in the policy's terms."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import math
from typing import Any, Collection, Hashable, Iterable, Mapping, Sequence

from nvlink_sched.cloud import history
from nvlink_sched.fleet.snapshot import Flavor, Server
from nvlink_sched.model import holds, slices, traits
from nvlink_sched.model.inventory import Occupant
from nvlink_sched.queue import job_needs
from nvlink_sched.queue.engine.run_history import RunHistory
from nvlink_sched.queue.policy import host_masks, order, quota
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import NEVER, Promise, RunningJob
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.store import records
from nvlink_sched.queue.store.records import Cleanup, Devices, JobRecord, Phase, Setback
from nvlink_sched.queue.watcher import View

_PASSING_TRAITS = (traits.HOLD, traits.WINDOW)
_GIVEN_UP_S = 900
"""A server that is this late in giving its GPUs back is no longer counted on."""


def _is_preemptible(job: JobRecord) -> bool:
    return job.terms.preemptible and not job.terms.reservation_id


class QueueSnapshot:
    def __init__(
        self,
        view: View,
        jobs: Sequence[JobRecord],
        settings: Any,
        now: float,
        runs: RunHistory,
        freed_by_shelving: Collection[str] = (),
    ) -> None:
        """:param freed_by_shelving: the projects whose shelved servers take no cores or RAM."""
        self.view, self._settings, self._now = view, settings, now
        self._history, self._freed_by_shelving = runs, freed_by_shelving
        self._flavors = {each.id: each for each in view.snapshot.flavors if not each.is_half_made}
        self._failed_preemptors: set[str | None] = set()
        """The jobs whose victims do not get off their GPUs. More victims might fare no better."""
        self.gpus_of_users: dict[tuple[str, str, str], int] = collections.Counter()
        """What jobs have, by project, user and model."""
        self._held: dict[str, Devices] = {}
        """The held devices, by the key of their hold."""

        running_jobs: dict[str, RunningJob] = {}
        starting = []
        for job in jobs:
            if job.phase in (*records.STARTING, Phase.RUNNING):
                running_job = self._running_job(job)
                running_jobs.update(dict.fromkeys(job.progress.servers, running_job))
                if job.progress.attempt:
                    starting.append((running_job, job.progress.attempt.devices))
            for server, cleanup in job.progress.cleanups.items():
                running_jobs[server] = self._server_in_cleanup(job, server, cleanup)
                if running_jobs[server].ends == NEVER:
                    self._failed_preemptors.add(cleanup.preempted_for)

        def job_of(occupant: Occupant) -> RunningJob | None:
            server = view.snapshot.server_of(occupant.id)
            if server is None:
                return None
            return running_jobs.get(server.id) or self._without_a_job(server)

        self.state = ClusterState(host_masks.of_fleet(view.fleet, job_of), now)
        self._read_holds()
        # The servers of a job that is starting may not show in Placement yet.
        for running_job, devices in starting:
            self.state.take_free_units(self.masks(devices), running_job)

    def masks(self, devices: Devices) -> dict[str, int]:
        known = self.state.hosts
        return {host: known[host].mask_of(ids) for host, ids in devices.items() if host in known}

    def devices(self, masks: Mapping[str, int]) -> Devices:
        return {host: self.state.hosts[host].providers(mask) for host, mask in masks.items()}

    def held_for(self, key: str) -> dict[str, int]:
        """The units that the read of the cloud found held under a key."""
        return self.masks(self._held.get(key, {}))

    def _read_holds(self) -> None:
        of_defrag: dict[holds.Hold, Devices] = {}
        for host in self.view.snapshot.hosts:
            for provider, (hold, *_) in host.inventory.holds.items():
                self._held.setdefault(hold.key, {}).setdefault(host.id, []).append(provider)
                if hold.kind is holds.Kind.DEFRAG:
                    of_defrag.setdefault(hold, {}).setdefault(host.id, []).append(provider)
        for hold, devices in of_defrag.items():
            self.state.add_promise(Promise(self.masks(devices), -NEVER, hold.until, hold.key))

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
        began = now + settings.start_seconds if progress.attempt else progress.running_since
        if progress.notice_for is not None:
            ends = progress.notice_for + settings.stop_seconds
        elif progress.preempted_for:
            ends = now + settings.notice_seconds + settings.stop_seconds
        else:
            ends = self.ends(job, began)
        can_give_back = self._can_give_back(job)
        yields = _is_preemptible(job) and can_give_back
        rank = order.preemption_rank(job.priority, preemptible=True)
        chosen = progress.attempt.flavor_id if progress.attempt else progress.flavor_id
        flavor = next(
            (f for f in job.terms.ask.flavors if f.id == chosen), job.terms.ask.flavors[0]
        )
        count = job.terms.ask.count if progress.attempt else len(progress.servers)
        return RunningJob(
            id=job.id,
            gpus=job.gpus,
            ends=max(ends, now + 1),
            preemption_rank=rank if yields else math.inf,
            began=began,
            reservation=job.terms.reservation_id,
            project=job.project_id,
            expected_s=progress.expected_s,
            preempted_for=progress.preempted_for,
            quota=self._count(job, flavor, count),
            yields_to_maintenance=can_give_back,
        )

    def _count(
        self, job: JobRecord, flavor: Flavor, servers: int
    ) -> tuple[tuple[Hashable, int], ...]:
        """Count some servers of a job for its user. Returns what they give back when it stops."""
        demands = self.view.fleet.demands
        need = JobNeed(demands.of(flavor), servers)
        for name, count in need.demand.gpus.items():
            self.gpus_of_users[job.project_id, job.user_id, demands.models[name]] += count * servers
        return tuple(self._cost(job, need, flavor, of_shelving=not job.deletes_servers).items())

    def _cost(
        self, job: JobRecord, need: JobNeed, flavor: Flavor, of_shelving: bool
    ) -> dict[Hashable, int]:
        """:param of_shelving: only what a shelve gives back, and an unshelve takes again."""
        if of_shelving:
            counts_shelved = job.project_id not in self._freed_by_shelving
            cost = job_needs.cost_of_unshelving(need, flavor, counts_shelved)
        else:
            cost = job_needs.quota_cost(need, flavor)
        return dict([*cost.items(), *quota.of_user(job.user_id, need).items()])

    def _without_a_job(self, server: Server) -> RunningJob:
        need = JobNeed(self.view.fleet.demand(server))
        return RunningJob(
            id=server.id,
            gpus=need.gpus,
            began=history.time_of(server.created_at).timestamp() if server.created_at else 0,
            project=server.project_id,
            quota=tuple(job_needs.quota_cost(need, server.flavor).items()),
        )

    def _can_give_back(self, job: JobRecord) -> bool:
        """Stopping a job whose ephemeral disks must be kept would free nothing."""
        own = filter(None, map(self.view.snapshot.server_by_id.get, job.progress.servers))
        return job.may_lose_ephemeral_disks or not any(each.flavor.ephemeral_gib for each in own)

    def _server_in_cleanup(self, job: JobRecord, server_id: str, cleanup: Cleanup) -> RunningJob:
        is_late = cleanup.problem or self._now > cleanup.since + _GIVEN_UP_S
        ends = max(cleanup.since + self._settings.stop_seconds, self._now + 1)
        server = self.view.snapshot.server_by_id.get(server_id)
        has_gpus = self.view.snapshot.held(server_id)
        return RunningJob(
            id=server_id,
            ends=NEVER if is_late else ends,
            reservation=job.terms.reservation_id,
            project=job.project_id,
            quota=self._count(job, server.flavor, 1) if server and has_gpus else (),
        )

    def digest(self, job: JobRecord, host_ids: Iterable[str]) -> str:
        """A digest of everything known that Nova's answer to a start on some hosts depends on."""
        inventories = filter(None, map(self.view.fleet.inventories.get, sorted(host_ids)))
        hosts = [
            (
                inventory.state,
                sorted(each for each in inventory.traits if not each.startswith(_PASSING_TRAITS)),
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

    def waiting(self, job: JobRecord) -> order.WaitingJob | None:
        """None where the fleet has no GPUs for any of its flavors now."""
        terms, progress = job.terms, job.progress
        options = [(need, f) for f in self.flavors(job) if (need := self.need(job, f)).demand.gpus]
        if not options:
            return None
        failed = progress.failed_attempt
        duration = self.ends(job, self._now + self._settings.start_seconds) - self._now
        return order.WaitingJob(
            id=job.id,
            project=job.project_id,
            needs=tuple(need for need, _ in options),
            since=job.waiting_since,
            duration=duration,
            expected_s=self._history.predict(job, duration, self._now),
            priority=job.priority,
            preemptible=_is_preemptible(job),
            not_before=max(terms.not_before, progress.paused_until),
            kept=self.held_for(job.waiting_key) if self._held else {},
            has_preempted=progress.has_preempted,
            quota=tuple(self._cost(job, *each, bool(progress.servers)) for each in options),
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

    def _avoiding(self, need: JobNeed, hosts: Collection[str]) -> JobNeed:
        """Hosts that have refused the job are left out, while there are others."""
        if need.avoid.issuperset(hosts):
            return need
        narrowed = need._replace(avoid=need.avoid.union(hosts))
        return narrowed if self.state.fits_when_empty(narrowed) else need
