"""One scheduling cycle: from a read of the cloud to a decision, and the holds that it needs."""

from __future__ import annotations

import time
from typing import Mapping

import msgspec

from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import holds
from nvlink_sched.queue import lifecycle
from nvlink_sched.queue.engine import (
    dependencies,
    job_controller,
    projects,
    slice_assignment,
    starting,
    status,
    windows,
)
from nvlink_sched.queue.engine.bookings import Bookings
from nvlink_sched.queue.engine.context import Context
from nvlink_sched.queue.engine.hold_writer import Holds, write_move_tags
from nvlink_sched.queue.engine.readiness import Readiness
from nvlink_sched.queue.engine.run_history import RunHistory
from nvlink_sched.queue.engine.snapshot import QueueSnapshot
from nvlink_sched.queue.lifecycle import Transition
from nvlink_sched.queue.policy import decide, guarantees, needs, outlook
from nvlink_sched.queue.policy.decision import Decision, Memory
from nvlink_sched.queue.policy.settings import PolicySettings
from nvlink_sched.queue.store import records, rows
from nvlink_sched.queue.store.records import (
    JobRecord,
    Phase,
    ReservationRecord,
    Setback,
    StartAttempt,
)
from nvlink_sched.queue.watcher import View

_MOST_RECHECKS = 50
"""The most paused jobs that one cycle checks again."""
_FREE_EXTENSION_S = 3600


class Cycle:
    """Jobs and reservations are read before the cloud, so the cloud shows all that they say."""

    def __init__(
        self,
        context: Context,
        policy: PolicySettings,
        readiness: Readiness,
        jobs: list[JobRecord],
        reservations: list[ReservationRecord],
        view: View,
        history: RunHistory,
    ) -> None:
        view = slice_assignment.arranged(view, jobs, reservations)
        self._context, self._policy, self._readiness = context, policy, readiness
        self._view, self._now = view, time.time()
        self._jobs = {job.id: job for job in jobs}
        self._quotas = projects.read_quotas(context, view.fleet, self._in_line())
        freeing = {key for key, quota in self._quotas.items() if not quota.counts_shelved}
        self._snapshot = QueueSnapshot(view, jobs, context.settings, self._now, history, freeing)
        self._bookings = Bookings(context, policy, self._snapshot, reservations)
        self._without_gpus: set[str] = set()
        """The ids of the jobs for whose flavors no host has GPUs now."""
        self._blocked: Mapping[str, outlook.Reason] = {}
        """The jobs that wait for other jobs."""
        self.holds = Holds()

    def run(self) -> Decision:
        """Decide, and store the decision. The jobs' steps afterwards use only what is stored."""
        jobs = list(self._jobs.values())
        # 1. Keep the promises to maintenance windows and to reservations.
        windows.promise(self._snapshot, self._bookings.live, self._policy)
        self._bookings.keep(jobs)
        self._fail_jobs_of_past_reservations()
        # 2. Bring the jobs in line up to date.
        for job in self._in_line():
            if job.wants_limit_s is not None:
                self._extend_waiting(job, job.wants_limit_s)
        self._blocked = dependencies.blocked(self._context, jobs, self._now)
        self._recheck_paused()
        self._forget_refusals_whose_cause_has_changed()
        # 3. Decide, and take out of the decision each job that turns out unable to start.
        decision = self._decide()
        self._drop_unready(decision)
        self._begin_starts(decision)
        self._choose_victims(decision)
        # 4. Grant what is compatible with the decision.
        self._bookings.place_new()
        for job in jobs:
            if job.wants_limit_s is not None and job.phase in (Phase.RUNNING, Phase.STOPPING):
                self._extend_running(job, job.wants_limit_s, decision)
        # 5. Tell the scheduler, and the API's readers.
        self._write_holds(decision)
        write_move_tags(self._context, self._snapshot, jobs, self._bookings.live)
        outlooks = outlook.of(self._snapshot.state, decision, self._policy.weights)
        unserved = outlook.Outlook(place=None, reason=outlook.Reason.MAINTENANCE, start=None)
        outlooks.update(dict.fromkeys(self._without_gpus, unserved))
        outlooks.update(
            {key: outlook.Outlook(None, why, None) for key, why in self._blocked.items()}
        )
        status.post(self._context, self._view, jobs, decision, outlooks, self.holds)
        return decision

    def _in_line(self) -> list[JobRecord]:
        return [j for j in self._jobs.values() if j.phase in records.IN_LINE and not j.wants_cancel]

    def _candidates(self) -> list[JobRecord]:
        """The jobs in line that are not known to be unable to start."""
        return [
            job
            for job in self._in_line()
            if not (job.progress.pause or job.awaits_cleanup or job.has_lost_its_servers)
            and not (job.is_held or job.id in self._blocked)
        ]

    def _fail_jobs_of_past_reservations(self) -> None:
        live = {each.id for each in self._bookings.live}
        for job in self._in_line():
            if job.terms.reservation_id and job.terms.reservation_id not in live:
                failure = Transition(Phase.FAILED, lifecycle.RESERVATION_IS_OVER)
                job_controller.enter(self._context, job, failure, self._now)

    def _recheck_paused(self) -> None:
        paused = [
            job
            for job in self._in_line()
            if job.progress.pause and not (job.awaits_cleanup or job.has_lost_its_servers)
        ]
        paused.sort(key=lambda job: job.progress.paused_until)
        due = [job for job in paused[:_MOST_RECHECKS] if job.progress.paused_until <= self._now]
        self._not_ready(due)

    def _not_ready(
        self, jobs: list[JobRecord], chosen: Mapping[str, str] | None = None, afresh: bool = False
    ) -> list[JobRecord]:
        """:param chosen: by job id, the id of the flavor that the decision gave it."""

        def flavor(job: JobRecord) -> Flavor:
            own = self._snapshot.flavors(job) or job.terms.ask.flavors
            return next((each for each in own if each.id == (chosen or {}).get(job.id)), own[0])

        flavors = {job.id: flavor(job) for job in jobs}
        return self._readiness.not_ready(jobs, flavors, self._view.snapshot, self._now, afresh)

    def _forget_refusals_whose_cause_has_changed(self) -> None:
        for job in self._candidates():
            failed, quota = job.progress.failed_attempt, self._quotas.get(job.project_id)
            if failed is None or quota is None:
                continue
            if failed.setback is Setback.QUOTA:
                before = failed.quota_left.items()
                has_changed = any(quota.left.get(name, left + 1) > left for name, left in before)
                if has_changed:
                    job.progress.paused_until = 0
            else:
                has_changed = failed.circumstances != self._snapshot.digest(job, failed.devices)
            if has_changed:
                job.progress.failed_attempt = None
                self._context.save(job)

    def _decide(self) -> Decision:
        snapshot = self._snapshot
        candidates = (job for job in self._candidates() if job.project_id in self._quotas)
        waiting = {job.id: snapshot.waiting(job) for job in candidates}
        self._without_gpus = {key for key, found in waiting.items() if found is None}
        with self._context.database.reading() as database:
            last = rows.last_cycle(database)
        return decide.decide(
            state=snapshot.state,
            jobs=list(filter(None, waiting.values())),
            projects=projects.read(self._context, snapshot, self._quotas),
            settings=self._policy,
            memory=Memory(last.oldest_since, last.idle, tuple(last.first)),
        )

    def _drop_unready(self, decision: Decision) -> None:
        chosen = {each.job.id: each.need.flavor_id for each in decision.planned_starts}
        chosen.update((each.job.id, each.need.flavor_id) for each in decision.starts)
        # A job that starts or preempts now needs a new check, so that nobody is stopped in vain.
        acting = {
            each.job.id
            for each in decision.planned_starts
            if any(not victim.preempted_for for victim in each.plan.victims)
        }
        acting.update(each.job.id for each in decision.starts)
        unready = self._not_ready([self._jobs[key] for key in acting], chosen, afresh=True)
        unready += self._not_ready([self._jobs[key] for key in chosen.keys() - acting], chosen)
        dropped = {job.id for job in unready}
        decision.starts = [each for each in decision.starts if each.job.id not in dropped]
        decision.planned_starts = [
            each for each in decision.planned_starts if each.job.id not in dropped
        ]
        # A project's other jobs often share the cause, and each would be first for one cycle.
        owners = {j.project_id for j in unready if j.progress.pause or j.phase is Phase.FAILED}
        others = (j for j in self._candidates() if j.project_id in owners and j.id not in chosen)
        self._not_ready([job for job in others if job.progress.paused_until <= self._now])

    def _begin_starts(self, decision: Decision) -> None:
        for start in decision.starts:
            job = self._jobs[start.job.id]
            devices = self._snapshot.devices(needs.masks(start.slots))
            job.gpus, job.progress.expected_s = start.need.gpus, start.job.expected_s
            attempt = StartAttempt(
                flavor_id=start.need.flavor_id,
                devices=devices,
                began=self._now,
                circumstances=self._snapshot.digest(job, devices),
                quota_left=self._quotas[job.project_id].left,
            )
            starting.begin(self._context, job, attempt)

    def _choose_victims(self, decision: Decision) -> None:
        preemptors = {each.job.id for each in decision.planned_starts if each.preempts}
        victims = decision.victims
        with self._context.writing() as database:
            for job in self._jobs.values():
                progress = job.progress
                before = (progress.has_preempted, progress.preempted_for)
                progress.has_preempted = job.id in preemptors
                # A victim whose preemptor has gone, or has found other GPUs, runs on. But a victim
                # that has powered off at its notice stays preempted, so that it gets another turn.
                is_undecided = job.phase is Phase.RUNNING and not (
                    progress.preempted_for and progress.off_since
                )
                if is_undecided:
                    progress.preempted_for = victims.get(job.id)
                if before != (progress.has_preempted, progress.preempted_for):
                    rows.JOBS.save(database, job)

    def _extend_waiting(self, job: JobRecord, limit_s: float) -> None:
        """Grant the extension, and rank the job anew: it won its place with the shorter limit."""
        job.progress.has_preempted = False
        self._answer_extension(job, limit_s, refusal="")

    def _extend_running(self, job: JobRecord, limit_s: float, decision: Decision) -> None:
        progress, refusal = job.progress, ""
        longer = msgspec.structs.replace(
            job, progress=msgspec.structs.replace(progress, time_limit_s=limit_s)
        )
        ends = self._snapshot.ends(longer, progress.running_since)
        ranked_s = progress.ranked_limit_s = progress.ranked_limit_s or progress.time_limit_s or 0
        longest_s = ranked_s + max(ranked_s, _FREE_EXTENSION_S)
        own_promises = (job.terms.reservation_id, guarantees.owner(job.project_id))
        if job.phase is Phase.STOPPING:
            refusal = "Its servers are already being stopped."
        elif self._snapshot.state.is_promised(job.id, own_promises, ends):
            refusal = "Its GPUs are promised to a waiting job, a reservation or another project."
        elif self._snapshot.state.would_meet_a_window(job.id, ends):
            refusal = "It would run into the maintenance of its GPUs."
        elif limit_s > longest_s and self._others_wait_for_its_gpus(job, decision):
            refusal = (
                "Other jobs wait for such GPUs, and this one got its turn with a shorter limit. "
                f"Meanwhile its limit can be at most {longest_s:.0f} s."
            )
        self._answer_extension(job, limit_s, refusal)

    def _others_wait_for_its_gpus(self, job: JobRecord, decision: Decision) -> bool:
        own = {name for f in self._snapshot.flavors(job) for name in self._snapshot.classes(f)}
        return not job.terms.reservation_id and any(
            own.intersection(need.demand.gpus)
            for other in decision.waiting
            if other.id not in decision.blockers
            for need in other.needs
        )

    def _answer_extension(self, job: JobRecord, limit_s: float, refusal: str) -> None:
        job.progress.extension_refused, job.wants_limit_s = refusal, None
        if not refusal:
            job.progress.time_limit_s = limit_s
            job.progress.extensions += 1
        with self._context.writing() as database:
            rows.JOBS.save(database, job)
            rows.JOBS.change(database, job.id, wants_limit_s=None)

    def _write_holds(self, decision: Decision) -> None:
        snapshot, jobs = self._view.snapshot, self._jobs.values()
        for job in jobs:
            if job.phase in records.STARTING and job.progress.attempt:
                hold = holds.Hold(holds.Kind.STARTING, job.starting_key)
                occupants = slice_assignment.occupants(snapshot, [job])
                self.holds.add(hold, job.progress.attempt.devices, occupants)
        for booking in sorted(self._bookings.live, key=lambda each: each.starts_at):
            starts = int(booking.starts_at) if booking.starts_at > self._now else 0
            hold = holds.Hold(holds.Kind.RESERVATION, holds.closed_key(booking.id), starts=starts)
            own = [job for job in jobs if job.terms.reservation_id == booking.id]
            self.holds.add(hold, booking.devices, slice_assignment.occupants(snapshot, own))
        for planned in decision.planned_starts:
            hold = holds.Hold(holds.Kind.WAITING, self._jobs[planned.job.id].waiting_key)
            self.holds.add(hold, self._snapshot.devices(decision.held_for(planned)))
        for project_id, masks in decision.guaranteed.items():
            hold = holds.Hold(holds.Kind.RESERVATION, holds.key_for_project(project_id))
            self.holds.add(hold, self._snapshot.devices(masks))
        self.holds.write(self._context, snapshot)
