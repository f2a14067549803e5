"""The fleet as Prometheus metrics."""

from __future__ import annotations

import collections
import time
from typing import Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nvlink_sched.fleet import owners, slots
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.reports import audit, capacity, faults, states

PREFIX = "nvlink_sched_"


def gauge(
    name: str, meaning: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    family = GaugeMetricFamily(PREFIX + name, meaning, labels=labels)
    # Two flavors or classes can share a name, and a repeated series would fail the whole scrape.
    for values, number in sorted({tuple(values): number for values, number in rows}.items()):
        family.add_metric(values, number)
    return family


def _with_zeros(counts: states.Counts) -> states.Counts:
    every = {(model, zone, state) for model, zone, _ in counts for state in capacity.GPU_STATES}
    return {**dict.fromkeys(every, 0), **counts}


def _on_dead_hosts(snapshot: Snapshot) -> Iterator[tuple[str, ...]]:
    for host in snapshot.gpu_hosts:
        for server in faults.servers_on_dead_host(snapshot, host):
            owner = owners.of_server(snapshot, server)
            yield host.name, server.project_id, owner.project, owner.job


def families(snapshot: Snapshot) -> list[Metric]:
    fleet = Fleet(snapshot)
    gpus, parts = map(_with_zeros, states.census(fleet))
    sliced = {model for model, _, _ in parts}
    flavors = capacity.by_flavor(fleet, "zone")
    findings = audit.findings(snapshot)
    projects: dict[tuple[str, ...], int] = collections.Counter()
    for (project, name), count in fleet.usage.items():
        projects[project, snapshot.projects.get(project, ""), fleet.demands.models[name]] += count

    def count_of(kind: str) -> int:
        return len({finding.consumer for finding in findings if finding.kind == kind})

    by_flavor = ("flavor", "model", "zone")
    return [
        gauge("gpus", "GPUs by state.", ("model", "zone", "state"), gpus.items()),
        gauge("slices", "Slices of GPUs by state.", ("model", "zone", "state"), parts.items()),
        gauge(
            "missing_gpus",
            "GPUs that a host should have, and Placement does not.",
            ("host",),
            collections.Counter(
                (host.name,) for host, slot in fleet.incomplete if slot.state(host) == slots.MISSING
            ).items(),
        ),
        gauge(
            "findings",
            "What `audit` reports.",
            ("kind",),
            (((kind,), sum(each.kind == kind for each in findings)) for kind in audit.KINDS),
        ),
        gauge(
            "dead_host_servers",
            "Servers on a GPU host that is down.",
            ("host", "project_id", "project", "queue_job"),
            collections.Counter(_on_dead_hosts(snapshot)).items(),
        ),
        gauge(
            "failed_device_since_seconds",
            "When a GPU or NIC failed a guest's start and was cordoned, as Unix time.",
            ("host", "address"),
            (((h.name, note.address), note.time) for h in snapshot.hosts for note in h.failures),
        ),
        gauge(
            "launchable_servers",
            "How many more servers of this flavor alone would launch.",
            by_flavor,
            (((row.flavor, row.model, row.place), row.launchable) for row in flavors),
        ),
        gauge(
            "flavor_stranded_gpus",
            "Free GPUs that servers of this flavor would not get.",
            by_flavor,
            (((row.flavor, row.model, row.place), row.stranded_gpus) for row in flavors),
        ),
        gauge(
            "stranded_gpus",
            "Free GPUs that the flavor best suited to their host would not get.",
            ("model",),
            (((row.model,), row.stranded) for row in capacity.by_model(fleet) if not row.slice_of),
        ),
        gauge(
            "project_gpus",
            "GPUs allocated to a project.",
            ("project_id", "project", "model"),
            (item for item in projects.items() if item[0][-1] not in sliced),
        ),
        gauge(
            "project_slices",
            "Slices allocated to a project.",
            ("project_id", "project", "model"),
            (item for item in projects.items() if item[0][-1] in sliced),
        ),
        gauge(
            "split_servers", "Servers whose GPUs are not one group.", (), [((), count_of("split"))]
        ),
        gauge("split_jobs", "Jobs that are in several cliques.", (), [((), count_of("split-job"))]),
        gauge(
            "allocation_faults",
            "Allocations that are shared, leaked, stuck in a build or short of GPUs.",
            ("kind",),
            (((kind,), count_of(kind)) for kind in audit.ALLOCATION_KINDS),
        ),
    ]


class Exporter(Collector):
    """Serves the last good read, so that a scrape never waits for the cloud."""

    def __init__(self) -> None:
        self.failures = 0
        self._last: tuple[float | None, list[Metric]] = (None, [])

    def update(self, snapshot: Snapshot, more: Iterable[Metric] = ()) -> None:
        self._last = (snapshot.time, [*families(snapshot), *more])

    def collect(self) -> Iterator[Metric]:
        taken, fleet = self._last
        yield from fleet
        age = float("inf") if taken is None else max(0.0, time.time() - taken)
        meaning = "Time since the last good read of the cloud began."
        yield GaugeMetricFamily(PREFIX + "read_age_seconds", meaning, round(age, 3))
        meaning = "Reads of the cloud that failed."
        yield CounterMetricFamily(PREFIX + "read_failures", meaning, self.failures)
