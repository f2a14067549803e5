"""Run cycles while this copy has the lease."""

from __future__ import annotations

import contextlib
import threading
import time

from nvlink_sched.cloud.calls import Calls
from nvlink_sched.queue.engine import job_controller, periodic, recording
from nvlink_sched.queue.engine.console_reader import ConsoleReader
from nvlink_sched.queue.engine.context import LOG, SLOW_WORK_S, Context, CycleFacts, surviving
from nvlink_sched.queue.engine.cycle import Cycle
from nvlink_sched.queue.engine.hold_writer import Holds
from nvlink_sched.queue.engine.idle_servers import IdleServers
from nvlink_sched.queue.engine.meter import Meter
from nvlink_sched.queue.engine.ranks import Readings
from nvlink_sched.queue.engine.readiness import Readiness
from nvlink_sched.queue.engine.run_history import RunHistory
from nvlink_sched.queue.engine.wakeups import Wakeups
from nvlink_sched.queue.engine.windows import Windows
from nvlink_sched.queue.policy.decision import Blocker
from nvlink_sched.queue.policy.settings import PolicySettings
from nvlink_sched.queue.store import rows
from nvlink_sched.queue.store.database import NotTheDecider
from nvlink_sched.queue.store.records import JobRecord
from nvlink_sched.queue.watcher import View, Watcher

_IDLE_CYCLES = 6
"""With no job, reservation, hold or window at hand, the fleet is read once in this many cycles."""


class Engine:
    def __init__(self, context: Context, policy: PolicySettings, watcher: Watcher) -> None:
        self._context, self._policy, self._watcher = context, policy, watcher
        self._readiness = Readiness(context)
        self._consoles, self._idle_servers = ConsoleReader(context), IdleServers(context)
        self._meter, self._windows = Meter(context, time.time()), Windows(context)
        self._wakeups = Wakeups(context)
        self._history: RunHistory | None = None
        self._is_decider = False
        self._must_keep_reading = True
        self._next_periodic = 0.0
        self._suspect_trusts: set[str] = set()

    def run(self, stop: threading.Event) -> None:
        """A cycle can take longer than the lease lasts, so another thread renews it."""
        settings = self._context.settings
        self._renew()
        done = threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=(done,), daemon=True)
        renewer.start()
        while not stop.is_set():
            if self._is_decider:
                began = time.monotonic()
                with contextlib.suppress(NotTheDecider), surviving("The jobs were not read"):
                    self.run_once()
                self._wakeups.pause(stop, time.monotonic() - began)
            else:
                self._must_keep_reading, self._history = True, None
                self._meter = Meter(self._context, time.time())
                stop.wait(min(settings.interval_seconds, settings.lease_seconds / 4))
        done.set()
        renewer.join()
        self._context.database.give_up_lease(self._context.copy)

    def _keep_renewing(self, done: threading.Event) -> None:
        while not done.wait(self._context.settings.lease_seconds / 4):
            self._renew()

    def _renew(self) -> None:
        context, had = self._context, self._is_decider
        with surviving("The lease was not renewed"):
            seconds = context.settings.lease_seconds
            self._is_decider = context.database.take_lease(context.copy, seconds)
            if had != self._is_decider:
                change = "no longer decides" if had else "decides from now on"
                LOG.info("%s %s.", context.copy, change)

    def run_once(self) -> None:
        """Cancels, time limits and cleanups go on even if the fleet cannot be read."""
        context = self._context
        self._wakeups.begin_cycle()
        with context.database.reading() as connection:
            jobs = rows.JOBS.find(connection, rows.JOB_IS_OPEN)
            reservations = rows.RESERVATIONS.find(connection, rows.RESERVATION_IS_LIVE)
        history = self._history = self._history or RunHistory.read(context)
        view = holds = None
        with surviving("No decision in this cycle"):
            view = self._read_fleet(has_work=bool(jobs or reservations))
            with surviving("Deleted projects were not looked for"):
                periodic.cancel_work_of_deleted_projects(context, view, jobs, reservations)
            cycle = Cycle(context, self._policy, self._readiness, jobs, reservations, view, history)
            decision, holds = cycle.run(), cycle.holds
            awaited = {
                name for job in decision.waiting for n in job.needs for name in n.demand.gpus
            }
            is_behind = Blocker.BUSY in decision.blockers.values() and bool(decision.starts)
            self._wakeups.note_decision(view.snapshot, awaited, is_behind)
        readings: Readings = {}
        if view:
            with surviving("No console was read in this cycle"):
                readings = self._consoles.read(view.snapshot, jobs)
                self._meter.take_in(view.snapshot, readings, time.time())
        self._step_jobs(jobs, view, holds, readings)
        history.follow(jobs)
        if view:
            with surviving("The ledger waits"):
                recording.carry_forward(context, view, jobs, reservations)
            with surviving("The GPUs' activity was not recorded"):
                self._meter.count(view.snapshot, jobs, time.time())
            with surviving("Idle servers were not shelved"):
                self._idle_servers.step(self._meter.idle_for, jobs, time.time())
            self._windows.step(view.snapshot, jobs, reservations)
            self._run_periodic(view, jobs, holds)

    def _read_fleet(self, has_work: bool) -> View:
        is_idle = not (has_work or self._must_keep_reading)
        max_age_s = _IDLE_CYCLES * self._context.settings.interval_seconds if is_idle else 0
        view = self._watcher.view(max_age_s)
        windows = (each for host in view.snapshot.hosts for each in host.inventory.windows)
        is_due = any(each.has_begun or each.start < time.time() + max_age_s for each in windows)
        self._must_keep_reading = has_work or is_due or bool(view.snapshot.hold_keys)
        return view

    def _step_jobs(
        self, jobs: list[JobRecord], view: View | None, holds: Holds | None, readings: Readings
    ) -> None:
        """Step the jobs in parallel, so that a call which hangs for one job delays no other."""
        facts = CycleFacts(
            snapshot=view.snapshot if view else None,
            unheld_hosts=holds.unwritten if holds else None,
            servers_of_jobs={server for job in jobs for server in job.all_servers},
            slow_work_until=time.time() + SLOW_WORK_S,
            readings=readings,
            idle_for=self._meter.idle_for if view else {},
        )

        def step(job: JobRecord) -> None:
            with surviving(f"Job {job.id} waits for the next cycle"):
                job_controller.step(self._context, job, facts, time.time())

        settings, now = self._context.settings, time.time()
        busy = (job for job in jobs if not job_controller.only_waits(job, settings, now))
        Calls(self._context.logins.own).each(step, busy)

    def _run_periodic(self, view: View, jobs: list[JobRecord], holds: Holds | None) -> None:
        context = self._context
        if time.monotonic() < self._next_periodic:
            return
        self._next_periodic = time.monotonic() + context.settings.lost_seconds
        if holds:
            with surviving("Holds were not swept"):
                holds.sweep(context)
        with surviving("Trusts were not swept"):
            self._suspect_trusts = periodic.delete_orphaned_trusts(context, self._suspect_trusts)
        with surviving("Stopped servers were not shelved"):
            periodic.shelve_long_stopped(context, view, jobs)
