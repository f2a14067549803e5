"""Run a trace on a cluster, and measure the waits."""

from __future__ import annotations

import collections
import dataclasses
import heapq
from typing import Hashable, Mapping, NamedTuple, Sequence

from nvlink_sched.queue.policy import fair_share, needs, outlook, prediction, quota
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.decision import Blocker, Decision, Start
from nvlink_sched.queue.policy.host_masks import NEVER, Allocation, RunningJob
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.policy.settings import PolicySettings, Project
from nvlink_sched.queue.simulate.cluster import Cluster
from nvlink_sched.queue.simulate.entries import Entry
from nvlink_sched.queue.simulate.policies import Policy

_SETTINGS = PolicySettings()
_TICK_S = 600
"""While jobs wait, a decision is made at least this often, and predictions are made anew. In a long
time without other events, the ticks grow apart."""


@dataclasses.dataclass
class Run:
    """What has become of a job."""

    entry: Entry
    gpus: int = 0
    """Rounded up to what the hosts offer."""
    started: float | None = None
    ended: float | None = None
    wait_s: float = 0
    """Including the waits after preemptions."""
    ran_s: float = 0
    """The time that it has had its GPUs."""
    preemptions: int = 0
    estimated_start: float | None = None
    """What it was told when it arrived, if it had to wait."""


class Result(NamedTuple):
    runs: list[Run]
    """Of the jobs that have started, in the order of arrival."""
    idle_share: float
    """The mean share of the GPUs that were idle at times when some job waited, up to the last
    arrival. After that the fleet only drains."""
    contended_hours: Mapping[str, float]
    """Each team's GPU-hours until the last arrival, while it and another team had jobs waiting."""


@dataclasses.dataclass
class _Job:
    run: Run
    waiting: WaitingJob
    work_s: float
    """What is left to do."""
    changed_at: float
    """When it last entered the queue or got GPUs."""
    running: RunningJob | None = None
    masks: Mapping[str, int] = dataclasses.field(default_factory=dict)
    stops_at: float = NEVER
    """When it gives its GPUs back."""

    @property
    def user(self) -> Hashable:
        return self.run.entry.team, self.run.entry.user

    @property
    def finishes_at(self) -> float:
        return self.changed_at + min(_SETTINGS.start_s + self.work_s, self.waiting.duration)


class Replay:
    """A preempted job keeps the work that it has done, and has to boot again."""

    def __init__(self, cluster: Cluster, policy: Policy, teams: Mapping[str, Project]) -> None:
        """:param teams: their ``quota`` has whole limits, by model or by ``quota.UserCap``."""
        self._cluster, self._policy, self._teams = cluster, policy, dict(teams)
        self._hosts = {host.id: host for host in cluster.hosts}
        self._jobs: dict[str, _Job] = {}
        self._waiting: dict[str, _Job] = {}
        self._under_notice: dict[str, _Job] = {}
        self._stops: list[tuple[float, str]] = []
        self._last = Decision()
        self._history = prediction.History()
        self._changed_users: set[Hashable] = set()
        self._in_use: dict[str, float] = collections.defaultdict(float)
        """By team, the GPUs that count in fair share."""
        self._busy: dict[str, int] = collections.Counter()
        self._spent: dict[tuple[str, Hashable], int] = collections.Counter()
        self._usage: dict[str, float] = {}
        self._contended: dict[str, float] = collections.defaultdict(float)
        self._now = self._last_event = self._next_tick = self._idle = self._offered = 0.0

    def run(self, entries: Sequence[Entry]) -> Result:
        """:param entries: in the order of arrival. Each must fit the empty cluster."""
        arrivals = collections.deque(entries)
        self._now = entries[0].arrival
        while arrivals or self._stops:
            events = [arrivals[0].arrival if arrivals else NEVER, *(s[0] for s in self._stops[:1])]
            self._pass_time(
                min(*events, self._next_tick if self._waiting else NEVER), bool(arrivals)
            )
            while self._stops and self._stops[0][0] <= self._now:
                at, job_id = heapq.heappop(self._stops)
                if self._jobs[job_id].stops_at == at:
                    self._stop(self._jobs[job_id])
            arrived = []
            while arrivals and arrivals[0].arrival <= self._now:
                arrived.append(self._arrive(arrivals.popleft()))
            self._predict()
            while self._waiting and self._decide(arrived):
                pass
        runs = [job.run for job in self._jobs.values() if job.run.started is not None]
        return Result(runs, self._idle / (self._offered or 1), self._contended)

    def _pass_time(self, until: float, is_measured: bool) -> None:
        seconds, self._now = until - self._now, until
        used = {team: gpus * seconds for team, gpus in self._in_use.items() if gpus}
        self._usage = fair_share.advanced(self._usage, used, seconds, fair_share.HALF_LIFE_S)
        if is_measured and self._waiting:
            self._offered += self._cluster.gpus * seconds
            self._idle += (self._cluster.gpus - sum(self._busy.values())) * seconds
            teams = {job.waiting.project for job in self._waiting.values()}
            for team in teams if len(teams) > 1 else ():
                self._contended[team] += self._busy[team] * seconds / 3600

    def _arrive(self, entry: Entry) -> _Job:
        needs = self._cluster.needs(entry)
        is_limited = bool(self._teams.get(entry.team, Project()).quota)
        waiting = WaitingJob(
            id=f"{len(self._jobs):06}",
            project=entry.team,
            needs=needs,
            since=entry.arrival,
            duration=NEVER if entry.limit is None else _SETTINGS.start_s + entry.limit,
            priority=entry.priority,
            preemptible=entry.preemptible,
            quota=tuple(_cost(need, entry.user) for need in needs) if is_limited else (),
        )
        job = _Job(Run(entry), waiting, work_s=entry.duration, changed_at=self._now)
        self._jobs[waiting.id] = self._waiting[waiting.id] = job
        self._changed_users.add(job.user)
        return job

    def _predict(self) -> None:
        is_tick = self._now >= self._next_tick
        for job in self._waiting.values():
            if is_tick or job.user in self._changed_users:
                gpus, limit_s = job.waiting.needs[0].gpus, job.waiting.duration
                expected_s = self._history.predict(job.user, gpus, limit_s, self._now)
                job.waiting = job.waiting._replace(expected_s=expected_s)
        if self._changed_users:
            self._changed_users, self._last_event = set(), self._now
        if is_tick:
            self._next_tick = self._now + max(_TICK_S, (self._now - self._last_event) / 100)

    def _projects(self) -> dict[str, Project]:
        found = {team: Project(usage=usage) for team, usage in self._usage.items()}
        for team, own in self._teams.items():
            found[team] = own._replace(
                usage=self._usage.get(team, 0),
                quota={name: most - self._spent[team, name] for name, most in own.quota.items()},
                kept=self._last.guaranteed.get(team, {}),
            )
        return found

    def _decide(self, arrived: Sequence[_Job]) -> bool:
        """Returns whether the decision has left work that another would do at once."""
        state = ClusterState(self._hosts.values(), self._now)
        waiting = [job.waiting for job in self._waiting.values()]
        decision = self._policy(state, waiting, self._projects(), _SETTINGS, self._last.memory)
        for planned in self._last.planned_starts:
            job = self._jobs[planned.job.id]
            job.waiting = job.waiting._replace(kept={}, has_preempted=False)
        self._last = decision
        for planned in decision.planned_starts:
            job = self._jobs[planned.job.id]
            job.waiting = job.waiting._replace(
                kept=decision.held_for(planned), has_preempted=planned.preempts
            )
        for start in decision.starts:
            self._start(start, state.running_jobs[start.job.id])
        has_new_victims = self._give_notice(decision.victims)
        still_waiting = [job for job in arrived if job.running is None]
        if still_waiting and decision.waiting:
            told = outlook.estimated_starts(state, decision)
            for job in still_waiting:
                job.run.estimated_start = told.get(job.waiting.id)
        return has_new_victims or Blocker.BUSY in decision.blockers.values()

    def _give_notice(self, victims: Mapping[str, str]) -> bool:
        """Returns whether any job has got its notice just now."""
        for job_id, job in list(self._under_notice.items()):
            assert job.running is not None
            if job_id not in victims and self._now < job.running.ends - _SETTINGS.preemption_s / 2:
                del self._under_notice[job_id]
                ends = job.changed_at + job.waiting.duration
                self._occupy(job, job.running._replace(ends=ends, preempted_for=None))
        new = sorted(victims.keys() - self._under_notice.keys())
        for job_id in new:
            job = self._under_notice[job_id] = self._jobs[job_id]
            assert job.running is not None
            ends = self._now + _SETTINGS.preemption_s
            self._occupy(job, job.running._replace(ends=ends, preempted_for=victims[job_id]))
        return bool(new)

    def _start(self, start: Start, running: RunningJob) -> None:
        job = self._waiting.pop(start.job.id)
        job.run.wait_s += self._now - job.changed_at
        job.run.gpus, job.changed_at = start.need.gpus, self._now
        if job.run.started is None:
            job.run.started = self._now
        job.masks = needs.masks(start.slots)
        assert all(self._hosts[host].free & mask == mask for host, mask in job.masks.items())
        self._occupy(job, running)
        self._count(job, running, sign=1)
        self._record(job, ended=None)

    def _occupy(self, job: _Job, running: RunningJob | None) -> None:
        """Put a job on its hosts as it now is, or take it off them."""
        for host_id, mask in job.masks.items():
            host = self._hosts[host_id]
            others = tuple(each for each in host.allocations if not each.mask & mask)
            self._hosts[host_id] = host._replace(
                free=host.free & ~mask if running else host.free | mask,
                allocations=(*others, Allocation(running, mask, ())) if running else others,
            )
        job.running, job.stops_at = (
            running,
            min(running.ends, job.finishes_at) if running else NEVER,
        )
        if running:
            heapq.heappush(self._stops, (job.stops_at, running.id))

    def _stop(self, job: _Job) -> None:
        assert job.running is not None
        self._count(job, job.running, sign=-1)
        self._under_notice.pop(job.running.id, None)
        self._occupy(job, None)
        job.run.ran_s += self._now - job.changed_at
        if self._now >= job.finishes_at:
            job.run.ended = self._now
            self._record(job, ended=self._now)
            return
        done_s = max(0, self._now - job.changed_at - _SETTINGS.start_s - _SETTINGS.preemption_s / 2)
        job.work_s, job.changed_at = job.work_s - done_s, self._now
        job.waiting = job.waiting._replace(duration=job.waiting.duration - done_s)
        job.run.preemptions += 1
        self._waiting[job.waiting.id] = job

    def _count(self, job: _Job, running: RunningJob, sign: int) -> None:
        self._busy[running.project] += sign * running.gpus
        self._in_use[running.project] += sign * running.gpus / (1 + job.waiting.preemptible)
        for name, amount in running.quota:
            self._spent[running.project, name] += sign * amount

    def _record(self, job: _Job, ended: float | None) -> None:
        entry = job.run.entry
        began = self._now - job.run.ran_s
        limit_s = NEVER if entry.limit is None else _SETTINGS.start_s + entry.limit
        run = prediction.Run(began, job.waiting.id, ended, limit_s)
        self._history.record(job.user, job.waiting.needs[0].gpus, run)
        self._changed_users.add(job.user)


def _cost(need: JobNeed, user: str) -> dict[Hashable, int]:
    found: dict[Hashable, int] = quota.of_user(user, need)
    return {**found, **dict.fromkeys(need.demand.gpus, need.gpus)}
