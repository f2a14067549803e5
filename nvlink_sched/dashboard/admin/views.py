"""The panel's tabs."""

from __future__ import annotations

import collections
import types
from typing import Any, Iterable

import msgspec
from django.utils.translation import gettext_lazy as _
from horizon import views

from nvlink_sched.cloud import read_nova
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.dashboard import pages, session, times
from nvlink_sched.dashboard.admin import cordons, snapshots, tables
from nvlink_sched.fleet import fleet
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.queue import client
from nvlink_sched.reports import audit, capacity, closures, hosts, overview, picture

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


def _row(key: object, record: Any) -> Any:
    """One of the reports' named tuples, with the id that Horizon's tables need."""
    return types.SimpleNamespace(id=str(key), **record._asdict())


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
        (_("Queue"), "horizon:admin:gpu_fleet:queue"),
        (_("Jobs"), "horizon:admin:gpu_fleet:jobs"),
    )

    def snapshot(self) -> Snapshot:
        snapshot = snapshots.recent(self.request)
        self.extra["read_at"] = times.local(snapshot.taken_at, "%H:%M:%S %Z")
        self.notes += snapshot.unseen
        if not snapshot.gpu_hosts:
            self.notes.append(_("No host reports a GPU. nvlink-sched doctor can say why."))
        return snapshot


class Map(_Tab, views.HorizonTemplateView):
    tab = "horizon:admin:gpu_fleet:index"
    template_name = "nvlink/map.html"

    def get_context_data(self, **given: Any) -> dict[str, Any]:
        with session.reporting(self.notes.append):
            snapshot = self.snapshot()
            findings = audit.findings(snapshot)
            totals = overview.totals(fleet.Fleet(snapshot), findings)
            self.extra["totals"] = [(_TOTALS[name], total) for name, total in totals.items()]
            self.extra["racks"] = overview.racks(snapshot, findings)
        return super().get_context_data(**given)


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
        # Never use a cached snapshot: another of Horizon's workers may just have cordoned a GPU.
        snapshot = snapshots.current(self.request)
        host = fleet.find_host(snapshot, self.kwargs["host_id"])
        drawing = times.localize_report(hosts.drawing(snapshot, host))
        self.extra["drawing"] = f"{drawing}\n\n{picture.KEY}"
        own = (each for each in audit.findings(snapshot) if each.host == host.name)
        self.notes += (times.localize_report(str(each)) for each in own)
        reported = client.gpu_errors(session.cloud(self.request), host.id)
        self.notes += (f"{host.name}: {times.localize_report(each)}" for each in reported)
        listed = enumerate(hosts.gpus(snapshot, host))
        return [_row(cordons.gpu_row_id(number, gpu.address), gpu) for number, gpu in listed]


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
        return _numbered(closures.of_cloud(self.snapshot()))


class Projects(_Tab, pages.Listing):
    tab = "horizon:admin:gpu_fleet:queue"
    table_class = tables.Projects

    def rows(self) -> Iterable[tables.ProjectRow]:
        queue = session.queue(self.request)
        jobs = collections.defaultdict(list)
        for job in queue.jobs(all_projects="true"):
            jobs[job.project_id].append(job)
        shares = queue.status().fair_share
        names = read_nova.projects(Calls(session.cloud(self.request)))
        found = (
            tables.ProjectRow.of(project, names.get(project, project), own, shares.get(project))
            for project, own in jobs.items()
        )
        return sorted(found, key=lambda row: (-row.waiting_gpus, row.name))


class Jobs(_Tab, pages.Listing):
    tab = "horizon:admin:gpu_fleet:jobs"
    table_class = tables.Jobs

    def rows(self) -> Iterable[Any]:
        jobs = client.by_place(session.queue(self.request).jobs(all_projects="true"))
        calls = Calls(session.cloud(self.request))
        names = read_nova.projects(calls)
        users = read_nova.user_names(calls, (job.user_id for job in jobs))
        return [
            types.SimpleNamespace(
                project=names.get(job.project_id, job.project_id),
                user=users.get(job.user_id, job.user_id),
                **msgspec.structs.asdict(job),
            )
            for job in jobs
            if self.kwargs.get("project_id") in (None, job.project_id)
        ]
