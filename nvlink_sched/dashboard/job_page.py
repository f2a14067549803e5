"""The page of one job, which both panels have: its terms, servers, activity and output."""

from __future__ import annotations

import statistics
from typing import Any, Iterable, NamedTuple, Sequence

from django import urls
from django.utils.translation import gettext_lazy as _
from horizon import tables

from nvlink_sched.cloud.calls import Calls
from nvlink_sched.dashboard import jobs, modals, pages, session, times
from nvlink_sched.queue import schema

GPU_STATES = {
    "active": _("active"),
    "idle": _("idle"),
    "stopped": _("stopped"),
    "unknown": _("unknown"),
}
_MOST_SERVERS = 32
"""So many of a job's servers are shown at once, since each costs a call to Nova."""
_HOUR_S = 3600


class ServerRow(NamedTuple):
    id: str
    rank: int | None
    name: str
    status: str | None
    activity: schema.ServerActivity | None
    url: str | None


def _utilization(server: ServerRow) -> str | None:
    gpus = server.activity.gpus if server.activity else ()
    known = [gpu.utilization for gpu in gpus if gpu.utilization is not None]
    return f"{statistics.mean(known):.0f}%" if known else None


class Servers(pages.Table):
    rank = tables.Column("rank", verbose_name=_("Rank"))
    name = tables.WrappingColumn("name", verbose_name=_("Name"), link=lambda server: server.url)
    status = tables.Column("status", verbose_name=_("Status"), empty_value=_("Deleted"))
    utilization = tables.Column(_utilization, verbose_name=_("GPU Utilisation"))

    class Meta:
        name = "gpu_job_servers"
        verbose_name = _("Servers")
        hidden_title = False
        footer = False


class Bar(NamedTuple):
    """One hour of the chart of a job's activity."""

    title: str
    follows_a_gap: bool
    parts: list[tuple[str, int]]
    """Each state, with its percentage of the highest bar."""


def _in_words(gpu_hours: dict[str, float]) -> str:
    return ", ".join(f"{gpu_hours.get(key, 0):.2f} {label}" for key, label in GPU_STATES.items())


def bars(hours: Sequence[schema.JobHour]) -> list[Bar]:
    highest = max((sum(each.gpu_hours.values()) for each in hours), default=0) or 1
    return [
        Bar(
            title=f"{times.local(hour.start)}: {_in_words(hour.gpu_hours)}",
            follows_a_gap=(hour.start - before.start).total_seconds() > _HOUR_S,
            parts=[(key, round(100 * hour.gpu_hours[key] / highest)) for key in GPU_STATES],
        )
        for before, hour in zip([*hours[:1], *hours], hours)
    ]


def _facts(job: schema.Job) -> list[tuple[str, object]]:
    restarts = {"done": job.restarts, "most": job.max_restarts}
    facts = (
        (_("ID"), job.id),
        (_("Sweep"), job.array_name),
        (_("Exit Status"), job.exit_code),
        (_("Failed Rank"), job.failed_rank),
        (_("Submitted"), times.local(job.submitted_at)),
        (_("Started"), times.local(job.started_at)),
        (_("Ended"), times.local(job.ended_at)),
        (_("Maintenance"), times.local(job.maintenance_at)),
        (_("Preemptions"), job.preemptions or None),
        (_("Restarts"), _("%(done)d of %(most)d") % restarts if job.max_restarts else None),
        (_("Kept Images"), ", ".join(job.kept_images) or None),
        (_("Slice Hours") if job.has_slices else _("GPU Hours"), _in_words(job.gpu_hours)),
    )
    return [(label, value) for label, value in facts if value is not None]


class JobPage(pages.Listing):
    """Its table has one row, so that the job has the columns and the actions of the lists."""

    template_name = "nvlink/job.html"
    server_page = "horizon:project:instances:detail"

    def rows(self) -> Iterable[Any]:
        job = session.queue(self.request).job(str(self.kwargs["job_id"]))
        asked = self.request.GET.get("rank", "")
        rank = min(int(asked), job.count - 1) if asked.isdecimal() and len(asked) < 9 else 0
        self.extra.update(job=job, facts=_facts(job), rank=rank)
        for add in (self._add_servers, self._add_activity, self._add_output):
            with self.noting_failures():
                add(job, rank)
        return jobs.name_reservations(self.request, [jobs.row(job)])

    def _add_servers(self, job: schema.Job, rank: int) -> None:
        """A large job shows the servers from the chosen rank on."""
        calls, reports = Calls(session.cloud(self.request)), job.activity
        ranks = {key: number for number, key in enumerate(job.ranks)}
        ranks = ranks if len(ranks) == job.count else {}
        ids = list(dict.fromkeys([*ranks, *job.servers, *job.kept_servers]))
        first = rank if len(ids) > _MOST_SERVERS else 0

        def server_row(key: str) -> ServerRow:
            server = (calls.find("compute", f"/servers/{key}") or {}).get("server", {})
            return ServerRow(
                id=key,
                rank=ranks.get(key),
                name=server.get("name", key),
                status=server.get("status"),
                activity=next((each for each in reports if each.server_id == key), None),
                url=urls.reverse(self.server_page, args=[key]) if server else None,
            )

        if shown := calls.each(server_row, ids[first : first + _MOST_SERVERS]):
            self.extra.update(servers=Servers(self.request, shown), unshown=len(ids) - len(shown))

    def _add_activity(self, job: schema.Job, _rank: int) -> None:
        if hours := session.queue(self.request).hourly_activity(job.id):
            span = [times.local(each.start) for each in (hours[0], hours[-1])]
            self.extra.update(bars=bars(hours), span=span, gpu_states=GPU_STATES)

    def _add_output(self, job: schema.Job, rank: int) -> None:
        if job.command is not None:
            self.extra["command"] = modals.verbatim(job.command)
            log = session.queue(self.request).log(job.id, rank)
            self.extra.update(log=log, output=modals.verbatim(log.text))
