"""The queue's Prometheus metrics, which ``nvlink-sched metrics`` adds to the fleet's."""

from __future__ import annotations

import collections
from typing import Mapping

from prometheus_client.core import CounterMetricFamily, Metric

from nvlink_sched.queue import schema
from nvlink_sched.reports.metrics import PREFIX, gauge

_BY_WAITER = ("project_id", "project", "size")
_BY_SERVER = ("project_id", "project", "server_id")


def families(status: schema.Status | None, projects: Mapping[str, str]) -> list[Metric]:
    """:param status: None where the queue does not answer."""
    up = gauge("queue_up", "Whether the queue's API answers.", (), [((), status is not None)])
    if status is None:
        return [up]
    waits = [((w.project_id, projects.get(w.project_id, ""), str(w.size)), w) for w in status.waits]

    def now(name: str, meaning: str, field: str) -> Metric:
        return gauge(name, meaning, _BY_WAITER, ((key, getattr(w, field)) for key, w in waits))

    def so_far(name: str, meaning: str, field: str) -> Metric:
        family = CounterMetricFamily(PREFIX + name, meaning, labels=_BY_WAITER)
        for key, each in waits:
            family.add_metric(key, getattr(each, field))
        return family

    failing = collections.Counter(each.problem for each in status.failing_cleanups)
    decided = status.decided_at.timestamp() if status.decided_at else 0
    return [
        up,
        gauge("queue_decided_seconds", "When it last decided, as Unix time.", (), [((), decided)]),
        now("queue_waiting_jobs", "Jobs that wait. Size is GPUs, up to a power of two.", "waiting"),
        now("queue_waiting_gpus", "The GPUs that they ask for.", "waiting_gpus"),
        now("queue_longest_wait_seconds", "Of the jobs that wait now.", "longest_wait_s"),
        so_far("queue_started_jobs", "Jobs that have started.", "started"),
        so_far("queue_wait_seconds", "How long they had waited.", "waited_s"),
        so_far("queue_preemptions", "How often jobs were preempted.", "preemptions"),
        gauge(
            "queue_held_gpus",
            "GPUs that the queue holds. Fenced ones are still in use.",
            ("model", "kind", "state"),
            (
                ((each.model, each.kind, state), getattr(each, state))
                for each in status.held
                for state in ("idle", "fenced")
            ),
        ),
        gauge(
            "queue_failing_cleanups",
            "Servers of jobs that have not given their GPUs back as they should.",
            ("problem",),
            (((problem,), failing[problem]) for problem in schema.CLEANUP_PROBLEMS),
        ),
        gauge(
            "queue_idle_gpus",
            "GPUs in service that nothing uses while a job waits for their model.",
            ("model",),
            (((model,), count) for model, count in status.idle_while_waiting.items()),
        ),
    ]


def activity_families(activity: schema.Activity, projects: Mapping[str, str]) -> list[Metric]:
    """What guests report. A server that reports nothing has no series but its hours."""
    hours = CounterMetricFamily(
        f"{PREFIX}server_gpu_seconds",
        "GPU time of the servers that have GPUs now. The states add up to the allocated time.",
        labels=(*_BY_SERVER, "user_id", "model", "state"),
    )
    for row in activity.hours:
        server = (row.project_id, projects.get(row.project_id, ""), row.server_id)
        for state, amount in row.gpu_hours.items():
            hours.add_metric((*server, row.user_id, row.model, state), amount * 3600)
    servers = [
        ((s.project_id, projects.get(s.project_id, ""), s.server_id), s) for s in activity.servers
    ]

    def of_gpus(name: str, meaning: str, field: str, scale: float = 1) -> Metric:
        values = (
            ((*key, str(index)), getattr(gpu, field) * scale)
            for key, server in servers
            for index, gpu in enumerate(server.gpus)
            if getattr(gpu, field) is not None
        )
        return gauge(name, meaning, (*_BY_SERVER, "gpu"), values)

    return [
        hours,
        gauge(
            "server_idle_seconds",
            "How long all of a server's GPUs have been idle.",
            _BY_SERVER,
            ((key, server.idle_s) for key, server in servers if server.idle_s is not None),
        ),
        of_gpus("gpu_utilization_ratio", "By the GPU's number in its guest.", "utilization", 0.01),
        of_gpus("gpu_memory_used_bytes", "A GPU's memory that is in use.", "memory_mib", 1 << 20),
        of_gpus("gpu_power_watts", "A GPU's power draw.", "power_w"),
        of_gpus("gpu_temperature_celsius", "A GPU's temperature.", "celsius"),
        gauge(
            "gpu_uncorrected_errors",
            "What a server's guest has reported within the last week.",
            ("host", "server_id"),
            (((each.host, each.server_id), each.count) for each in activity.errors),
        ),
    ]
