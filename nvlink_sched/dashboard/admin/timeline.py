"""The coming days: maintenance windows, bookings, running jobs, and the starts of waiting jobs."""

from __future__ import annotations

import datetime
from typing import Any, Collection, Iterable, Iterator, Mapping, NamedTuple

from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext
from horizon import tables

from nvlink_sched.dashboard import jobs, pages, times
from nvlink_sched.queue import client, schema
from nvlink_sched.reports.windows import Progress

DAYS = (1, 3, 7, 14)
_TICKS = 4
_KINDS = {
    "window": _("Maintenance"),
    "booking": _("Reservation"),
    "promised": _("GPUs held for its start"),
    "running": _("Running job"),
    "estimated": _("Estimated start"),
}
"""In the order of the table."""


class Span(NamedTuple):
    id: str
    kind: str
    name: str
    project: str | None
    size: str
    start: datetime.datetime | None
    end: datetime.datetime | None
    """Either is None where nobody knows it."""


class Period(NamedTuple):
    start: datetime.datetime
    length: datetime.timedelta

    def percent(self, time: datetime.datetime) -> float:
        return max(0, min(100, 100 * ((time - self.start) / self.length)))


def of_jobs(
    listed: Iterable[schema.Job], held_for: Collection[str], projects: Mapping[str, str]
) -> Iterator[Span]:
    """:param held_for: the ids of the waiting jobs for which GPUs are held."""
    for job in listed:
        start, end, limit_s = job.started_at, job.stops_at, job.time_limit_s
        if job.state in jobs.UNDER_WAY:
            kind = "running"
        elif job.id in held_for or job.estimated_start:
            kind, start = "promised" if job.id in held_for else "estimated", job.estimated_start
            if start and limit_s:
                left = datetime.timedelta(seconds=max(0, limit_s - job.ran_s))
                end = job.reservation_stops_at or start + left
        else:
            continue
        project = projects.get(job.project_id, job.project_id)
        yield Span(job.id, kind, job.name, project, f"{job.count} x {job.flavor}", start, end)


def of_bookings(listed: Iterable[schema.Reservation], projects: Mapping[str, str]) -> list[Span]:
    return [
        Span(
            *(each.id, "booking", each.name, projects.get(each.project_id, each.project_id)),
            *(f"{each.count} x {each.flavor}", each.start, each.end),
        )
        for each in listed
        if each.state not in client.OVER
    ]


def of_windows(progress: Iterable[Progress]) -> Iterator[Span]:
    """A window lasts from its first host's start to its last host's end."""
    by_name: dict[str, list[Progress]] = {}
    for each in progress:
        by_name.setdefault(each.name, []).append(each)
    for name, own in by_name.items():
        starts = [datetime.datetime.fromisoformat(each.start) for each in own if each.start]
        ends = [datetime.datetime.fromisoformat(each.end) for each in own if each.end]
        size = ngettext("%d host", "%d hosts", len(own)) % len(own)
        end = max(ends) if len(ends) == len(own) else None
        yield Span(name, "window", name, None, size, min(starts, default=None), end)


def within(spans: Iterable[Span], period: Period) -> list[Span]:
    begun = (each for each in spans if not each.start or period.percent(each.start) < 100)
    return sorted(begun, key=lambda s: (list(_KINDS).index(s.kind), s.start or period.start))


class Table(pages.Table):
    searched = ("name", "project", "kind")

    kind = tables.Column("kind", verbose_name=_("What"), display_choices=tuple(_KINDS.items()))
    name = tables.WrappingColumn("name", verbose_name=_("Name"))
    project = tables.WrappingColumn("project", verbose_name=_("Project"))
    size = tables.Column("size", verbose_name=_("Size"))
    start = pages.time_column("start", _("Start"))
    end = pages.time_column("end", _("End"))
    track = tables.Column("id", verbose_name="", sortable=False, classes=("nvlink-track",))

    def draw(self, period: Period) -> None:
        ticks = (period.start + period.length * n / _TICKS for n in range(_TICKS))
        labels = ((times.local(each, "%m-%d %H:%M"),) for each in ticks)
        scale = format_html_join("", "<span>{}</span>", labels)
        self.columns["track"].verbose_name = format_html(
            '<div class="nvlink-scale">{}</div>', scale
        )
        self.columns["track"].transform = lambda span: _bar(span, period)

    class Meta:
        name = "gpu_timeline"
        verbose_name = _("Timeline")


def _bar(span: Span, period: Period) -> Any:
    if span.start is None and span.kind != "running":
        return None
    left = period.percent(span.start or period.start)
    right = period.percent(span.end) if span.end else 100
    return format_html(
        '<i class="nvlink-span {} {}" style="margin-left: {}%; width: {}%"></i>',
        *(span.kind, "open" if right == 100 else "", f"{left:.1f}", f"{max(0, right - left):.1f}"),
    )
