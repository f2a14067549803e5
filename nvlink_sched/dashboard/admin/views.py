"""The panel's tabs."""

from __future__ import annotations

import collections
import datetime
import types
from typing import Any, Iterable
from urllib import parse

from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from horizon import views

from nvlink_sched.cloud import read_nova
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.dashboard import job_page, jobs, pages, reservations, session, times
from nvlink_sched.dashboard.admin import (
    colours,
    cordons,
    shares,
    snapshots,
    tables,
    timeline,
    windows,
)
from nvlink_sched.fleet import fleet
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.queue import client
from nvlink_sched.reports import audit, capacity, closures, hosts, overview, picture
from nvlink_sched.reports.windows import progress

_TOTALS = {
    "hosts": _("hosts"),
    "GPUs": _("GPUs"),
    "in use": _("in use"),
    "free": _("free"),
    "held": _("held"),
    "fit no flavor": _("fit no flavor"),
    "out of service": _("out of service"),
    "sliced": _("sliced"),
    "slices": _("slices"),
    "slices free": _("slices free"),
    "to look into": _("to look into"),
}
"""The report's labels, here for translators to find."""
_COLOURINGS = {"state": _("By State"), "project": _("By Project"), "activity": _("By Activity")}


def _row(key: object, record: Any, **more: object) -> Any:
    """One of the reports' named tuples, with the id that Horizon's tables need."""
    return types.SimpleNamespace(id=str(key), **record._asdict(), **more)


def _numbered(records: Iterable[Any]) -> list[Any]:
    return [_row(number, record) for number, record in enumerate(records)]


class _Tab(pages.Tabbed):
    page_title = _("GPU Fleet")
    tabs = (
        (_("Map"), "horizon:admin:gpu_fleet:index"),
        (_("Hosts"), "horizon:admin:gpu_fleet:hosts"),
        (_("Capacity"), "horizon:admin:gpu_fleet:capacity"),
        (_("Findings"), "horizon:admin:gpu_fleet:findings"),
        (_("Cordons and Holds"), "horizon:admin:gpu_fleet:holds"),
        (_("Maintenance"), "horizon:admin:gpu_fleet:windows"),
        (_("Timeline"), "horizon:admin:gpu_fleet:timeline"),
        (_("Queue"), "horizon:admin:gpu_fleet:queue"),
        (_("Jobs"), "horizon:admin:gpu_fleet:jobs"),
        (_("Reservations"), "horizon:admin:gpu_fleet:reservations"),
        (_("Shares"), "horizon:admin:gpu_fleet:shares"),
    )

    def snapshot(self) -> Snapshot:
        snapshot = snapshots.recent(self.request)
        self.extra["read_at"] = times.local(snapshot.taken_at, "%Y-%m-%d %H:%M:%S %Z")
        self.extra["fresh_query"] = parse.urlencode({**self.request.GET.dict(), "fresh": 1})
        self.notes += snapshot.unseen
        if not snapshot.gpu_hosts:
            self.notes.append(_("No host reports a GPU. nvlink-sched doctor can say why."))
        return snapshot


class Map(_Tab, views.HorizonTemplateView):
    tab = "horizon:admin:gpu_fleet:index"
    template_name = "nvlink/map.html"

    def get_context_data(self, **given: Any) -> dict[str, Any]:
        with self.noting_failures():
            snapshot = self.snapshot()
            findings = audit.findings(snapshot)
            totals = overview.totals(fleet.Fleet(snapshot), findings)
            self.extra["totals"] = [(_TOTALS[name], total) for name, total in totals.items()]
            racks = self.extra["racks"] = overview.racks(snapshot, findings)
            if palette := self._palette(snapshot):
                self.extra["paints"] = palette.key
                for _rack, tiles in racks:
                    tiles[:] = [colours.painted(snapshot, tile, palette) for tile in tiles]
        return super().get_context_data(**given)

    def _palette(self, snapshot: Snapshot) -> colours.Palette | None:
        colouring = self.request.GET.get("colour", "state")
        self.extra.update(colouring=colouring, colourings=_COLOURINGS.items())
        if colouring == "activity":
            return colours.by_activity(session.queue(self.request).activity().servers)
        return colours.by_project(snapshot) if colouring == "project" else None


class Hosts(_Tab, pages.Listing):
    tab = "horizon:admin:gpu_fleet:hosts"
    table_class = tables.Hosts

    def rows(self) -> Iterable[Any]:
        snapshot = self.snapshot()
        return [_row(host.id, hosts.summary(snapshot, host)) for host in snapshot.gpu_hosts]


class Host(_Tab, pages.Listing):
    tab = "horizon:admin:gpu_fleet:hosts"
    table_class = tables.Gpus
    template_name = "nvlink/host.html"

    def rows(self) -> Iterable[Any]:
        self.snapshot()
        snapshot, host = snapshots.with_host(self.request, self.kwargs["host_id"])
        drawing = times.localize_report(hosts.drawing(snapshot, host))
        self.extra["drawing"] = f"{drawing}\n\n{picture.KEY}"
        own = (each for each in audit.findings(snapshot) if each.host == host.name)
        self.notes += (times.localize_report(str(each)) for each in own)
        reported = client.gpu_errors(session.cloud(self.request), host.id)
        self.notes += (f"{host.name}: {times.localize_report(each)}" for each in reported)
        listed = enumerate(hosts.gpus(snapshot, host))
        return [_row(cordons.row_id(n, host.id, gpu.address), gpu) for n, gpu in listed]


class Capacity(_Tab, pages.Listing):
    tab = "horizon:admin:gpu_fleet:capacity"
    table_class = tables.Capacity

    def rows(self) -> Iterable[Any]:
        known = fleet.Fleet(self.snapshot())
        self.notes += capacity.caveats(known, known.flavors)
        fragments = _numbered(overview.fragments(known))
        self.extra["summary"] = tables.Fragments(self.request, fragments)
        return _numbered(capacity.by_flavor(known))


class Findings(_Tab, pages.Listing):
    tab = "horizon:admin:gpu_fleet:findings"
    table_class = tables.Findings

    def rows(self) -> Iterable[Any]:
        return _numbered(audit.findings(self.snapshot()))


class Holds(_Tab, pages.Listing):
    tab = "horizon:admin:gpu_fleet:holds"
    table_class = tables.Holds

    def rows(self) -> Iterable[Any]:
        for number, each in enumerate(closures.of_cloud(self.snapshot())):
            key = cordons.row_id(number, each.host, next(iter(each.gpus), None))
            yield _row(key, each, cordoned=each.kind == "cordon")


class Windows(_Tab, pages.Listing):
    tab = "horizon:admin:gpu_fleet:windows"
    table_class = windows.Table

    def rows(self) -> Iterable[Any]:
        return [_row(f"{each.name} {each.host}", each) for each in progress(self.snapshot())]


class Timeline(_Tab, pages.Listing):
    tab = "horizon:admin:gpu_fleet:timeline"
    table_class = timeline.Table
    template_name = "nvlink/timeline.html"

    def rows(self) -> Iterable[timeline.Span]:
        asked = self.request.GET.get("days")
        days = next((each for each in timeline.DAYS if str(each) == asked), 3)
        period = timeline.Period(timezone.now(), datetime.timedelta(days=days))
        self.extra.update(days=days, choices=timeline.DAYS)
        self.table.draw(period)
        snapshot = self.snapshot()
        spans = list(timeline.of_windows(progress(snapshot)))
        with self.noting_failures():
            queue, names = session.queue(self.request), snapshot.projects
            spans += timeline.of_bookings(queue.reservations(all_projects="true"), names)
            held_for = queue.status().kept_hosts
            spans += timeline.of_jobs(queue.jobs(all_projects="true"), held_for, names)
        return timeline.within(spans, period)


class _QueueTab(_Tab, pages.Listing):
    def calls(self) -> Calls:
        return Calls(session.cloud(self.request))


class Projects(_QueueTab):
    tab = "horizon:admin:gpu_fleet:queue"
    table_class = tables.Projects

    def rows(self) -> Iterable[tables.ProjectRow]:
        queue = session.queue(self.request)
        by_project = collections.defaultdict(list)
        for job in queue.jobs(all_projects="true"):
            by_project[job.project_id].append(job)
        factors, names = queue.status().fair_share, read_nova.projects(self.calls())
        found = (
            tables.ProjectRow.of(project, names.get(project, project), own, factors.get(project))
            for project, own in by_project.items()
        )
        return sorted(found, key=lambda row: (-row.waiting, row.name))


class Jobs(_QueueTab):
    tab = "horizon:admin:gpu_fleet:jobs"
    table_class = tables.Jobs

    def rows(self) -> Iterable[Any]:
        whose = self.kwargs or {"all_projects": "true"}
        listed = client.by_place(session.queue(self.request).jobs(**whose))
        names = read_nova.projects(self.calls())
        users = read_nova.user_names(self.calls(), (job.user_id for job in listed))
        return [
            jobs.row(
                job,
                project=names.get(job.project_id, job.project_id),
                user=users.get(job.user_id, job.user_id),
            )
            for job in listed
        ]


class Job(_Tab, job_page.JobPage):
    tab = "horizon:admin:gpu_fleet:jobs"
    table_class = tables.OneJob
    server_page = "horizon:admin:instances:detail"


class Reservations(_QueueTab):
    tab = "horizon:admin:gpu_fleet:reservations"
    table_class = tables.Reservations

    def rows(self) -> Iterable[Any]:
        listed = session.queue(self.request).reservations(all="true", all_projects="true")
        names = read_nova.projects(self.calls())
        return [
            jobs.row(each, project=names.get(each.project_id, each.project_id))
            for each in reservations.in_order(listed)
        ]


class Shares(_QueueTab):
    tab = "horizon:admin:gpu_fleet:shares"
    table_class = shares.Table
    # Each answer can cost the queue a read of the fleet.
    is_live = False

    def rows(self) -> Iterable[Any]:
        listed, names = session.queue(self.request).shares(), read_nova.projects(self.calls())
        users = read_nova.user_names(self.calls(), (key for s in listed for key in s.user_caps))
        found = (
            jobs.row(s, id=s.project_id, project=names.get(s.project_id, s.project_id), users=users)
            for s in listed
        )
        return sorted(found, key=lambda row: row.project)
