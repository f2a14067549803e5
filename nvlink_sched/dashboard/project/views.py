"""The panel's tabs."""

from __future__ import annotations

import datetime
from typing import Any, Iterable

from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from nvlink_sched.cloud import limits, middleware
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.dashboard import job_page, jobs, pages, reservations, session
from nvlink_sched.dashboard.project import maintenance, tables
from nvlink_sched.fleet import selectors
from nvlink_sched.model import specs
from nvlink_sched.operations import offers, quota
from nvlink_sched.queue import client

USAGE_DAYS = 30


class _Tab(pages.Listing):
    page_title = _("GPUs")
    tabs = (
        (_("Flavors"), "horizon:project:gpus:index"),
        (_("Servers"), "horizon:project:gpus:servers"),
        (_("Jobs"), "horizon:project:gpus:jobs"),
        (_("Past Jobs"), "horizon:project:gpus:past_jobs"),
        (_("Reservations"), "horizon:project:gpus:reservations"),
    )

    def servers(self) -> list[Any]:
        """The project's servers. Maintenance that is planned for any of them becomes a note."""
        found = Calls(session.cloud(self.request)).pages("/servers/detail", "servers")
        self.notes += maintenance.notes(found)
        return found


class Flavors(_Tab):
    tab = "horizon:project:gpus:index"
    table_class = tables.Flavors
    # On a large cloud, each answer costs nova-api a read of the fleet.
    is_live = False

    def rows(self) -> Iterable[tables.FlavorRow]:
        cloud = session.cloud(self.request)
        found = offers.of(cloud, selectors.gpu_flavors(offers.flavors(cloud)))
        if found and all(offer.room is None for offer in found):
            self.notes.append(_("This cloud does not tell how many servers fit."))
        with self.noting_failures():
            slices = {each.gpu_flavor.model for each in found if each.gpu_flavor.is_slice}
            self.extra["summary"] = tables.Quota(self.request, self._quota(slices))
        with self.noting_failures():
            self.servers()
        return map(tables.FlavorRow.of, offers.within_quota(cloud, found))

    def _quota(self, slices: set[str]) -> list[tables.QuotaRow]:
        cloud, hours = session.cloud(self.request), self._gpu_hours()
        return [
            tables.QuotaRow(
                row.model,
                row.model in slices,
                row.gpus_now,
                None if row.limit == limits.UNLIMITED else row.limit,
                None if hours is None else round(hours.get(row.model, 0), 1),
            )
            for row in quota.show_own(cloud, limits.Limits(cloud))
        ]

    def _gpu_hours(self) -> dict[str, float] | None:
        """The project's GPU-hours by model. Only the queue's ledger shows them to a member."""
        with self.noting_failures():
            if session.has_queue(self.request):
                now = timezone.now()
                period = (now - datetime.timedelta(days=USAGE_DAYS), now)
                own = self.request.user.project_id
                usage = session.queue(self.request).usage(*period, "project", own)
                return {row.model: row.gpu_hours for row in usage.rows}
        return None


class Servers(_Tab):
    tab = "horizon:project:gpus:servers"
    table_class = tables.Servers

    def rows(self) -> Iterable[tables.ServerRow]:
        for server in self.servers():
            # A server in a cell that is down has only an id.
            flavor = server.get("flavor", {})
            extra_specs = flavor.get("extra_specs", {})
            if specs.alias_counts(extra_specs) or specs.mediated_counts(extra_specs):
                named = (server["id"], server["name"], server["status"], flavor["original_name"])
                fault = server.get("fault", {}).get("message")
                yield tables.ServerRow(*named, fault, maintenance.announced(server))

    def complete(self, rows: list[tables.ServerRow]) -> list[tables.ServerRow]:
        cloud = session.cloud(self.request)
        found = Calls(cloud).each(lambda row: middleware.server(cloud, row.id), rows)
        if rows and not any(found):
            self.notes.append(_("This cloud does not tell which GPUs a server has."))
        return [row._replace(attached=each) for row, each in zip(rows, found)]


class Jobs(_Tab):
    tab = "horizon:project:gpus:jobs"
    table_class = tables.Jobs

    def rows(self) -> Iterable[Any]:
        return client.by_place(session.queue(self.request).jobs())

    def complete(self, rows: list[Any]) -> list[Any]:
        return jobs.name_reservations(self.request, list(map(jobs.row, rows)))


class Job(_Tab, job_page.JobPage):
    tab = "horizon:project:gpus:jobs"
    table_class = tables.OneJob


class PastJobs(_Tab):
    tab = "horizon:project:gpus:past_jobs"
    table_class = tables.PastJobs

    def rows(self) -> Iterable[Any]:
        listed = session.queue(self.request).jobs(all="true")
        return reversed([job for job in listed if job.state in client.OVER])


class Reservations(_Tab):
    tab = "horizon:project:gpus:reservations"
    table_class = tables.Reservations

    def rows(self) -> Iterable[Any]:
        listed = reservations.in_order(session.queue(self.request).reservations(all="true"))
        if (rights := session.rights(self.request)) and rights.bookable_models == []:
            self.notes.append(_("Your project may book no GPUs. An administrator can allow it."))
        return listed
