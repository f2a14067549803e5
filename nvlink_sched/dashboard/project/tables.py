"""The panel's tables and their actions."""

from __future__ import annotations

import collections
from typing import Any, Mapping, NamedTuple

from django.utils.translation import gettext_lazy as _
from horizon import tables
from horizon.templatetags import sizeformat

from nvlink_sched.dashboard import jobs, pages, reservations, session
from nvlink_sched.dashboard.project import links, maintenance
from nvlink_sched.model import refusals
from nvlink_sched.operations import offers
from nvlink_sched.queue import client


class QuotaRow(NamedTuple):
    id: str
    """The model."""
    is_slice: bool
    gpus_now: int | None
    limit: int | None
    gpu_hours: float | None


def _model(row: QuotaRow) -> Any:
    return _("%s (slices)") % row.id if row.is_slice else row.id


class Quota(pages.Table):
    model = tables.Column(_model, verbose_name=_("Model"))
    gpus_now = tables.Column("gpus_now", verbose_name=_("In Use"))
    limit = tables.Column("limit", verbose_name=_("Quota"), empty_value=_("No limit"))
    gpu_hours = tables.Column("gpu_hours", verbose_name=_("Hours in 30 Days"))

    class Meta:
        name = "gpu_quota"
        verbose_name = _("Quota and Usage")
        hidden_title = False
        footer = False


class FlavorRow(NamedTuple):
    id: str
    name: str
    model: str
    gpus: str
    memory_gib: int | None
    vcpus: int
    ram_mib: int
    fits: int | None
    """How many servers fit within the quota. None where the cloud does not tell."""
    reason: str | None

    @classmethod
    def of(cls, offer: offers.FlavorOffer) -> FlavorRow:
        gpus, flavor = offer.gpu_flavor, offer.gpu_flavor.flavor
        fits, reason = offer.room, offer.reason
        if offer.is_queue_only:
            fits, reason = 0, refusals.QUEUE_ONLY
        elif not offer.allowed.covers(fits or 1):
            fits, reason = offer.allowed.servers, offer.allowed.reason
        return cls(
            id=flavor.id,
            name=flavor.name,
            model=gpus.model,
            gpus=jobs.count_slices(gpus.gpus) if gpus.is_slice else str(gpus.gpus),
            memory_gib=gpus.memory_gib,
            vcpus=flavor.vcpus,
            ram_mib=flavor.ram_mib,
            fits=fits,
            reason=reason or None,
        )


class Launch(tables.LinkAction):
    name = "launch"
    verbose_name = _("Launch")
    url = "horizon:project:gpus:launch"
    classes = ("ajax-modal",)
    policy_rules = (("compute", "os_compute_api:servers:create"),)

    def allowed(self, request: Any, flavor: FlavorRow) -> bool:
        return flavor.fits != 0


class _OfTheQueue(tables.LinkAction):
    classes = ("ajax-modal",)

    def allowed(self, request: Any, row: Any) -> bool:
        return bool(session.rights(request))


class Submit(_OfTheQueue):
    name = "submit"
    verbose_name = _("Queue Job")
    url = "horizon:project:gpus:submit"
    policy_rules = Launch.policy_rules


class Flavors(pages.Table):
    searched = ("name", "model")

    name = tables.WrappingColumn("name", verbose_name=_("Flavor"))
    model = tables.Column("model", verbose_name=_("Model"))
    gpus = tables.Column("gpus", verbose_name=_("GPUs"))
    memory = tables.Column("memory_gib", verbose_name=_("GiB Each"))
    vcpus = tables.Column("vcpus", verbose_name=_("VCPUs"))
    ram = tables.Column("ram_mib", verbose_name=_("RAM"), filters=(sizeformat.mb_float_format,))
    fits = tables.Column("fits", verbose_name=_("Fit Now"), empty_value=_("Unknown"))
    reason = tables.Column("reason", verbose_name=_("Remark"), classes=("nvlink-prose",))

    class Meta:
        name = "gpu_flavors"
        verbose_name = _("Flavors")
        hidden_title = False
        row_actions = (Launch, Submit)


class ServerRow(NamedTuple):
    id: str
    name: str
    status: str
    flavor: str
    fault: str | None
    window: maintenance.Window | None
    attached: Mapping[str, Any] | None = None
    """The middleware's description of its devices."""

    @property
    def devices(self) -> Any:
        return self.attached["devices"] if self.attached else []


def _models(server: ServerRow) -> str | None:
    counts = collections.Counter(
        _("%s slice") % each["model"] if each["name"].startswith("slice") else each["model"]
        for each in server.devices
    )
    return ", ".join(f"{count} x {model}" for model, count in counts.items()) or None


def _remark(server: ServerRow) -> Any:
    found = server.attached or {}
    if found.get("one_group") is False:
        return _("Its GPUs are not one NVLink group. Tell your administrator.")
    if found.get("job_shares_clique") and found["job_servers"] > 1:
        return _("The %d servers of its job share NVLink.") % found["job_servers"]
    return server.fault


class Servers(pages.Table):
    searched = ("name", "status", "flavor")

    name = tables.WrappingColumn(
        "name", verbose_name=_("Name"), link="horizon:project:instances:detail"
    )
    status = tables.Column("status", verbose_name=_("Status"))
    flavor = tables.Column("flavor", verbose_name=_("Flavor"))
    devices = tables.Column(_models, verbose_name=_("Devices"))
    drawing = tables.Column(
        lambda server: links.draw(server.devices), verbose_name=_("GPUs and Links"), sortable=False
    )
    window = tables.Column("window", verbose_name=_("Maintenance"), filters=(maintenance.period,))
    remark = tables.Column(_remark, verbose_name=_("Remark"), classes=("nvlink-prose",))

    class Meta:
        name = "gpu_servers"
        verbose_name = _("Servers")


class Extend(_OfTheQueue):
    name = "extend"
    verbose_name = _("Extend")
    url = "horizon:project:gpus:extend"

    def allowed(self, request: Any, row: Any) -> bool:
        has_limit = row.time_limit_s is not None and row.state not in client.OVER
        return has_limit and super().allowed(request, row)


_OF_LIVE_JOBS = (
    *("name", "state", "servers", "gpus", "priority", "limit", "reservation"),
    *("place", "reason", "when"),
)


class Jobs(jobs.Jobs):
    class Meta:
        name = "gpu_jobs"
        verbose_name = _("Jobs")
        columns = _OF_LIVE_JOBS
        table_actions = (jobs.Cancel,)
        row_actions = (Extend, jobs.Cancel)


class OneJob(jobs.Jobs):
    searched = ()

    class Meta:
        name = "gpu_job"
        columns = _OF_LIVE_JOBS[1:]
        row_actions = (Extend, jobs.Resume, jobs.Cancel, jobs.Tidy)
        footer = False


class PastJobs(jobs.Jobs):
    class Meta:
        name = "gpu_past_jobs"
        verbose_name = _("Past Jobs")
        columns = (
            *("name", "state", "servers", "gpus", "exit_code", "reason"),
            *("started_at", "ended_at"),
        )
        table_actions = (jobs.Tidy,)
        row_actions = (jobs.Resume, jobs.Tidy)


class Reserve(_OfTheQueue):
    name = "reserve"
    verbose_name = _("Create Reservation")
    url = "horizon:project:gpus:reserve"
    icon = "plus"

    def allowed(self, request: Any, row: Any) -> bool:
        rights = session.rights(request)
        return rights is not None and rights.bookable_models != []


class Reservations(reservations.Reservations):
    class Meta:
        name = "gpu_reservations"
        verbose_name = _("Reservations")
        table_actions = (Reserve,)
        row_actions = (reservations.Cancel,)
        multi_select = False
