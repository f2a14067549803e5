"""The GPU-hours that an update of every host of a busy fleet costs.

    python -m benchmarks.rolling_update [--hosts 96] [--at-a-time 8] [--seeds 3]

A rolling window is compared with draining each host in turn: closing it, and waiting until its jobs
have ended. The loss is the work that the same trace gets done without an update, less the work that
it gets done with one, from the announcement until a day after the last host is back.
"""

import argparse
import bisect
import statistics

from nvlink_sched.model import choice, windows
from nvlink_sched.model.windows import Stage, Window
from nvlink_sched.queue.policy import decide, maintenance
from nvlink_sched.queue.policy.settings import PolicySettings
from nvlink_sched.queue.simulate import replay
from tests.unit.queue import clusters

HOUR, DAY = 3600, 86400
START, WORK_S, DAYS = 2 * DAY, HOUR, 13
MOST_WAITING = 50
SETTINGS = PolicySettings()
REDONE_S = SETTINGS.start_s + SETTINGS.preemption_s / 2
"""What a stop costs a job in the replay: a boot, and its time on the way to the shelf."""


class Update(replay.Replay):
    def __init__(self, cluster, at_a_time=0, notice_s=0, stops_jobs=False):
        super().__init__(cluster, self.decide, {})
        self.announced, self.stops_jobs = START - notice_s, stops_jobs
        window = Window("update", START, START + WORK_S, at_a_time=at_a_time)
        self.windows = dict.fromkeys(self._hosts, window) if at_a_time else {}
        self.ended_at, self.stopped = None, 0
        self.times, self.work = [0.0], [0.0]
        """GPU-seconds of work done, at each event."""

    def members(self):
        def gpus_in_use(key):
            return choice.size(self._hosts[key].in_service & ~self._hosts[key].free)

        return [
            windows.Member(key, window, gpus_in_use(key) if self.stops_jobs else 0)
            for key, window in self.windows.items()
        ]

    def decide(self, state, *others):
        known = [each for each in self.members() if self.stops_jobs or each.window.has_begun]
        if self._now >= self.announced:
            maintenance.promise(state, [known], SETTINGS)
        return decide.decide(state, *others)

    def _occupy(self, job, running):
        super()._occupy(job, running and running._replace(yields_to_maintenance=self.stops_jobs))

    def _arrive(self, entry):
        """The oldest job gives up, so that the line stays short enough to replay."""
        job = super()._arrive(entry)
        if len(self._waiting) > MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]
        return job

    def _decide(self, arrived):
        return super()._decide([])

    def _stop(self, job):
        if self._now < job.finishes_at:
            self.stopped += 1
            self.work[-1] -= job.run.gpus * REDONE_S
        super()._stop(job)

    def _pass_time(self, until, is_measured):
        self.work.append(self.work[-1] + sum(self._busy.values()) * (until - self._now))
        self.times.append(until)
        super()._pass_time(until, is_measured)

    def _predict(self):
        """Each event also takes the hosts a step further."""
        super()._predict()
        now = self._now
        for key, window in list(self.windows.items()):
            if window.stage is Stage.READY and now >= window.end:
                del self.windows[key]
                self.ended_at = now
            elif window.stage is Stage.EMPTYING and not self._hosts[key].allocations:
                self.windows[key] = window._replace(stage=Stage.READY, start=now, end=now + WORK_S)
        for key, at in windows.turns(self.members(), now).items():
            if at <= now:
                begun = {"stage": Stage.EMPTYING, "start": now, "end": now + WORK_S}
                self.windows[key] = self.windows[key]._replace(**begun)

    def hours_of_work(self, start, end):
        first, last = (self.work[bisect.bisect(self.times, at) - 1] for at in (start, end))
        return (last - first) / HOUR


def replayed(cluster, entries, *how, **more):
    update = Update(cluster, *how, **more)
    update.run(entries)
    return update


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=96)
    parser.add_argument("--at-a-time", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    cluster = clusters.hgx(args.hosts)
    print(f"The work itself takes {cluster.gpus * WORK_S / HOUR:.0f} GPU-hours.")
    for limits in ("with", "without"):
        results = {}
        for seed in range(args.seeds):
            entries = clusters.saturating("a", cluster.gpus, DAYS, seed)
            if limits == "without":
                entries = [each._replace(limit=None) for each in entries]
            undisturbed = replayed(cluster, entries)
            for label, how in (
                ("Draining in turn", {}),
                ("A rolling window from now", {"stops_jobs": True}),
                ("A rolling window, a day ahead", {"stops_jobs": True, "notice_s": DAY}),
            ):
                is_short = how.get("stops_jobs")
                own = [each for each in entries if not is_short or each.arrival < START + 2 * DAY]
                update = replayed(cluster, own, args.at_a_time, **how)
                period = update.announced, update.ended_at + DAY
                assert not update.windows and period[1] < own[-1].arrival, "The trace is too short."
                lost = undisturbed.hours_of_work(*period) - update.hours_of_work(*period)
                hours = (update.ended_at - START) / HOUR
                results.setdefault(label, []).append((lost, hours, update.stopped))
        for label, runs in results.items():
            lost, hours, stopped = zip(*runs)
            print(
                f"{label}, {limits} time limits: {statistics.mean(lost):.0f} GPU-hours lost "
                f"({min(lost):.0f} to {max(lost):.0f}) in {statistics.mean(hours):.0f} hours, "
                f"{statistics.mean(stopped):.0f} stops of jobs.",
                flush=True,
            )


if __name__ == "__main__":
    main()
