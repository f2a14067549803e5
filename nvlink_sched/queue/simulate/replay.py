"""Run a trace on a fleet of equal hosts, and measure the waits."""

from __future__ import annotations

import collections
import heapq
import random
from typing import Iterable, Mapping, NamedTuple, Sequence

from nvlink_sched.model import choice
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.providers import Provider
from nvlink_sched.model.topology import HostKind
from nvlink_sched.queue.policy import decide, usage
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.policy.host_masks import NEVER, Allocation, RunningJob, of_inventory
from nvlink_sched.queue.policy.host_shapes import HostShape
from nvlink_sched.queue.policy.needs import JobNeed
from nvlink_sched.queue.policy.order import WaitingJob
from nvlink_sched.queue.simulate.policies import Past, Policy
from nvlink_sched.queue.simulate.trace import Entry

BOOT_S = 120


class Run(NamedTuple):
    entry: Entry
    gpus: int
    """Rounded up to what the hosts offer."""
    started: float
    ended: float

    @property
    def wait_h(self) -> float:
        return (self.started - self.entry.arrival) / 3600


class Result(NamedTuple):
    runs: list[Run]
    idle_share: float
    """The mean share of the GPUs that were idle at times when some job waited, up to the last
    arrival. After that the fleet only drains."""
    contended_hours: Mapping[str, float]
    """Each team's GPU-hours until the last arrival, while it and another team had jobs waiting."""


def with_limits(entries: Iterable[Entry], factors: tuple[float, float], seed: int) -> list[Entry]:
    """Give each job without a time limit one that is a random multiple of its true length."""
    rng = random.Random(seed)
    return [
        each._replace(limit=each.duration * rng.uniform(*factors)) if each.limit is None else each
        for each in entries
    ]


class Cluster:
    """Hosts of one kind, of which only the first GPU model counts."""

    def __init__(self, kind: HostKind, hosts: int) -> None:
        name = kind.gpus[0].placement_class
        own = (gpu for gpu in kind.gpus if gpu.placement_class == name)
        gpus = (Provider(str(gpu.index), frozenset(kind.gpu_traits(gpu, ""))) for gpu in own)
        inventory = HostInventory.build("", {name: gpus})
        empty = of_inventory(inventory, HostShape(inventory, {}), lambda _occupant: None)
        self.hosts = [empty._replace(id=f"{number:05}") for number in range(hosts)]
        self.gpus = hosts * len(empty.units)
        sizes = sorted(inventory.groups(name).sizes())
        self._demands = {size: Demand({name: size}, {}) for size in sizes}
        self._empty = ClusterState(self.hosts, (), 0)

    def need(self, gpus: int) -> JobNeed | None:
        """The smallest group that is enough, or else several of the largest. None if too many."""
        size = next((size for size in self._demands if size >= gpus), max(self._demands))
        need = JobNeed(self._demands[size], -(-gpus // size))
        return need if self._empty.fits_when_empty(need) else None


class Replay:
    def __init__(self, cluster: Cluster, policy: Policy, shares: Mapping[str, float]) -> None:
        self._cluster = cluster
        self._policy = policy
        self._shares = shares
        self._hosts = {host.id: host for host in cluster.hosts}
        self._entries: dict[str, Entry] = {}
        self._waiting: dict[str, WaitingJob] = {}
        self._kept: list[str] = []
        self._open_holds_since: float | None = None
        self._ends: list[tuple[float, str, int, list[str]]] = []
        self._in_use: dict[str, int] = collections.Counter()
        self._usage: dict[str, float] = {}
        self._contended: dict[str, float] = collections.defaultdict(float)
        self._runs: list[Run] = []
        self._now = self._idle = self._offered = 0.0

    def run(self, entries: Sequence[Entry]) -> Result:
        """:param entries: in the order of arrival. Each must fit the empty cluster."""
        arrivals = collections.deque(entries)
        self._now = entries[0].arrival
        while arrivals or self._ends:
            arrival = arrivals[0].arrival if arrivals else NEVER
            self._pass_time(min(arrival, self._ends[0][0] if self._ends else NEVER), bool(arrivals))
            while self._ends and self._ends[0][0] <= self._now:
                self._end(*heapq.heappop(self._ends)[1:])
            while arrivals and arrivals[0].arrival <= self._now:
                self._arrive(arrivals.popleft())
            while self._waiting and self._decide() >= decide.MOST_STARTS:
                pass
        return Result(self._runs, self._idle / (self._offered or 1), self._contended)

    def _pass_time(self, until: float, is_measured: bool) -> None:
        seconds, self._now = until - self._now, until
        used = {team: gpus * seconds for team, gpus in self._in_use.items() if gpus}
        self._usage = usage.advanced(self._usage, used, seconds, usage.HALF_LIFE_S)
        if is_measured and self._waiting:
            self._offered += self._cluster.gpus * seconds
            self._idle += self._cluster.gpus * seconds - sum(used.values())
            teams = {job.project for job in self._waiting.values()}
            for team in teams if len(teams) > 1 else ():
                self._contended[team] += used.get(team, 0) / 3600

    def _arrive(self, entry: Entry) -> None:
        need, job_id = self._cluster.need(entry.gpus), f"{len(self._entries):06}"
        assert need is not None
        duration = NEVER if entry.limit is None else BOOT_S + entry.limit
        self._entries[job_id] = entry
        self._waiting[job_id] = WaitingJob(
            id=job_id, project=entry.team, needs=(need,), since=entry.arrival, duration=duration
        )

    def _decide(self) -> int:
        state = ClusterState(self._hosts.values(), (), self._now)
        past = Past(self._usage, self._shares, self._open_holds_since)
        decision = self._policy(state, list(self._waiting.values()), past)
        self._open_holds_since = decision.open_holds_since
        for job_id in self._kept:
            self._waiting[job_id] = self._waiting[job_id]._replace(kept={})
        self._kept = [each.job.id for each in decision.planned_starts]
        for planned in decision.planned_starts:
            self._waiting[planned.job.id] = planned.job._replace(kept=planned.plan.masks)
        for start in decision.starts:
            self._start(start)
        return len(decision.starts)

    def _start(self, start: decide.Start) -> None:
        job, gpus = start.job, start.need.gpus
        del self._waiting[job.id]
        running_job = RunningJob(job.id, gpus, self._now + job.duration)
        for slot in start.slots:
            host = self._hosts[slot.host.id]
            assert choice.size(host.free & slot.mask) == start.need.demand.size
            allocations = (*host.allocations, Allocation(running_job, slot.mask, ()))
            self._hosts[host.id] = host._replace(
                free=host.free & ~slot.mask, allocations=allocations
            )
        entry = self._entries[job.id]
        ended = self._now + min(BOOT_S + entry.duration, job.duration)
        heapq.heappush(self._ends, (ended, job.id, gpus, [slot.host.id for slot in start.slots]))
        self._in_use[job.project] += gpus
        self._runs.append(Run(entry, gpus, self._now, ended))

    def _end(self, job_id: str, gpus: int, host_ids: Iterable[str]) -> None:
        self._in_use[self._entries[job_id].team] -= gpus
        for host in map(self._hosts.__getitem__, host_ids):
            freed = sum(each.mask for each in host.allocations if each.running_job.id == job_id)
            staying = tuple(each for each in host.allocations if each.running_job.id != job_id)
            self._hosts[host.id] = host._replace(free=host.free | freed, allocations=staying)
