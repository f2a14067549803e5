"""The panel's tables."""

from __future__ import annotations

import datetime
from typing import Any, NamedTuple, Sequence

from django import urls
from django.utils.translation import gettext_lazy as _
from horizon import tables

from nvlink_sched.dashboard import jobs, pages, reservations, times
from nvlink_sched.dashboard.admin import cordons
from nvlink_sched.queue import schema


class Hosts(pages.Table):
    searched = ("host", "zone", "state", "model", "clique")

    host = tables.WrappingColumn(
        "host", verbose_name=_("Host"), link="horizon:admin:gpu_fleet:host"
    )
    zone = tables.Column("zone", verbose_name=_("Availability Zone"))
    state = tables.Column("state", verbose_name=_("State"))
    model = tables.Column("model", verbose_name=_("Model"))
    clique = tables.Column("clique", verbose_name=_("Clique"))
    gpus = tables.Column("gpus", verbose_name=_("GPUs"))
    free = tables.Column("free", verbose_name=_("Free"))
    largest = tables.Column("largest_free_group", verbose_name=_("Largest Free Group"))
    free_slices = tables.Column(
        lambda host: host.free_slices if host.slices else None, verbose_name=_("Free Slices")
    )

    class Meta:
        name = "gpu_hosts"
        verbose_name = _("Hosts")


class Gpus(pages.Table):
    gpu = tables.Column("gpu", verbose_name=_("GPU"))
    address = tables.Column("address", verbose_name=_("PCI Address"))
    model = tables.Column("model", verbose_name=_("Model"))
    state = tables.Column("state", verbose_name=_("State"))
    server = tables.WrappingColumn(lambda gpu: gpu.server or gpu.consumer, verbose_name=_("Server"))
    project = tables.WrappingColumn("project", verbose_name=_("Project"))
    user = tables.WrappingColumn("user", verbose_name=_("User"))
    job = tables.WrappingColumn("job", verbose_name=_("Job"))
    kept_for = tables.WrappingColumn("kept_for", verbose_name=_("Held For"))
    since = pages.time_column("cordoned_since", _("Cordoned Since"))
    reason = tables.WrappingColumn("cordon_reason", verbose_name=_("Reason"))

    def get_object_display(self, gpu: Any) -> Any:
        return gpu.address

    class Meta:
        name = "gpu_devices"
        verbose_name = _("GPUs")
        row_actions = (cordons.Cordon, cordons.Uncordon, cordons.ChangeReason)
        multi_select = False


class Fragments(pages.Table):
    model = tables.Column("model", verbose_name=_("Model"))
    largest_group = tables.Column("largest_group", verbose_name=_("Largest Free Group"))
    hosts = tables.Column("hosts", verbose_name=_("Hosts"))
    free_gpus = tables.Column("free_gpus", verbose_name=_("Free GPUs"))

    class Meta:
        name = "gpu_fragments"
        verbose_name = _("Fragmentation")
        hidden_title = False
        footer = False


class Capacity(pages.Table):
    searched = ("flavor", "model")

    flavor = tables.WrappingColumn("flavor", verbose_name=_("Flavor"))
    model = tables.Column("model", verbose_name=_("Model"))
    launchable = tables.Column("launchable", verbose_name=_("Launchable"))
    in_one_clique = tables.Column("in_one_clique", verbose_name=_("In One Clique"))
    free_gpus = tables.Column("free_gpus", verbose_name=_("Free GPUs"))
    stranded_gpus = tables.Column("stranded_gpus", verbose_name=_("Stranded GPUs"))

    class Meta:
        name = "gpu_capacity"
        verbose_name = _("Servers That Would Launch Now")
        hidden_title = False


class Findings(pages.Table):
    searched = ("kind", "host", "server", "consumer", "project", "problem")

    kind = tables.Column("kind", verbose_name=_("Kind"))
    host = tables.Column("host", verbose_name=_("Host"))
    server = tables.WrappingColumn(lambda row: row.server or row.consumer, verbose_name=_("Server"))
    project = tables.WrappingColumn("project", verbose_name=_("Project"))
    problem = tables.Column(
        "problem",
        verbose_name=_("Problem"),
        filters=(times.localize_report,),
        classes=("nvlink-prose",),
    )
    remedy = tables.Column("remedy", verbose_name=_("Remedy"), classes=("nvlink-prose",))

    class Meta:
        name = "gpu_findings"
        verbose_name = _("Findings")


class Holds(pages.Table):
    searched = ("host", "kind", "reason")

    host = tables.Column(
        "host",
        verbose_name=_("Host"),
        link=lambda row: urls.reverse("horizon:admin:gpu_fleet:host", args=[row.host]),
    )
    kind = tables.Column("kind", verbose_name=_("Kind"))
    gpus = tables.WrappingColumn(lambda row: " ".join(row.gpus) or _("All"), verbose_name=_("GPUs"))
    in_use = tables.Column("in_use", verbose_name=_("In Use"))
    since = pages.time_column("since", _("Since"))
    until = pages.time_column("until", _("Until"))
    reason = tables.WrappingColumn("reason", verbose_name=_("Reason"))

    class Meta:
        name = "gpu_holds"
        verbose_name = _("Cordons and Holds")
        row_actions = (cordons.Uncordon, cordons.ChangeReason)


class ProjectRow(NamedTuple):
    id: str
    name: str
    waiting: int
    waiting_gpus: str
    waiting_since: datetime.datetime | None
    running: int
    running_gpus: str
    fair_share: float | None

    @classmethod
    def of(
        cls, project_id: str, name: str, own: Sequence[schema.Job], fair_share: float | None
    ) -> ProjectRow:
        waiting = [job for job in own if job.state in jobs.IN_LINE]
        running = [job for job in own if job.state in jobs.UNDER_WAY]
        return cls(
            id=project_id,
            name=name,
            waiting=len(waiting),
            waiting_gpus=jobs.count_gpus(waiting),
            waiting_since=min((job.submitted_at for job in waiting), default=None),
            running=len(running),
            running_gpus=jobs.count_gpus(running),
            fair_share=fair_share and round(fair_share, 2),
        )


class Projects(pages.Table):
    searched = ("name",)

    name = tables.WrappingColumn(
        "name", verbose_name=_("Project"), link="horizon:admin:gpu_fleet:project_jobs"
    )
    waiting = tables.Column("waiting", verbose_name=_("Waiting Jobs"))
    waiting_gpus = tables.Column("waiting_gpus", verbose_name=_("Waiting GPUs"))
    waiting_since = pages.time_column("waiting_since", _("Waiting Since"))
    running = tables.Column("running", verbose_name=_("Running Jobs"))
    running_gpus = tables.Column("running_gpus", verbose_name=_("Running GPUs"))
    fair_share = tables.Column(
        "fair_share",
        verbose_name=_("Fair Share"),
        help_text=_("Below 1 for a project that has had more than its share."),
    )

    class Meta:
        name = "gpu_projects"
        verbose_name = _("Queue")


_OF_JOBS = ("state", "servers", "priority", "limit", "place", "reason", "when")


class Jobs(jobs.Jobs):
    searched = ("project", "user", *jobs.Jobs.searched)

    name = tables.WrappingColumn("name", verbose_name=_("Name"), link="horizon:admin:gpu_fleet:job")
    project = tables.WrappingColumn("project", verbose_name=_("Project"))
    user = tables.WrappingColumn("user", verbose_name=_("User"))

    class Meta:
        name = "gpu_all_jobs"
        verbose_name = _("Jobs")
        columns = ("project", "user", "name", *_OF_JOBS)
        table_actions = (jobs.Cancel,)
        row_actions = (jobs.Cancel, jobs.Hold, jobs.Release)


class OneJob(jobs.Jobs):
    searched = ()

    class Meta:
        name = "gpu_job"
        columns = (*_OF_JOBS, "gpus", "reservation")
        row_actions = (jobs.Cancel, jobs.Hold, jobs.Release, jobs.Tidy)
        footer = False


class Reservations(reservations.Reservations):
    searched = ("project", *reservations.Reservations.searched)

    project = tables.WrappingColumn("project", verbose_name=_("Project"))

    class Meta:
        name = "gpu_all_reservations"
        verbose_name = _("Reservations")
        columns = ("project", "name", "state", "flavor", "count", "start", "end", "message")
        row_actions = (reservations.Cancel,)
