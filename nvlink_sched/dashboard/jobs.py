"""The table of the queue's jobs and the actions on them, which both panels have."""

from __future__ import annotations

import contextlib
import types
from typing import Any, Sequence

import msgspec
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext, ngettext_lazy
from horizon import tables

from nvlink_sched import exceptions
from nvlink_sched.dashboard import actions, pages, session, times
from nvlink_sched.queue import client, schema

IN_LINE = ("waiting", "preempted")
UNDER_WAY = ("starting", "running")
PRIORITIES = (("low", _("Low")), ("normal", _("Normal")), ("high", _("High")))
STATES = (
    ("waiting", _("Waiting")),
    ("starting", _("Starting")),
    ("running", _("Running")),
    ("preempted", _("Preempted")),
    ("pending", _("Pending")),
    ("booked", _("Booked")),
    ("active", _("Active")),
    ("ended", _("Ended")),
    ("failed", _("Failed")),
    ("cancelled", _("Cancelled")),
    ("refused", _("Refused")),
    ("expired", _("Expired")),
)
"""The labels for the states of jobs and of reservations."""


class _JobChange(actions.Change):
    def allowed(self, request: Any, job: Any = None) -> bool:
        return bool(session.rights(request)) and (job is None or self.applies_to(job))

    def applies_to(self, job: schema.Job) -> bool:
        raise NotImplementedError

    def row_name(self, request: Any, row_id: str) -> str:
        return session.queue(request).job(row_id).name


class Cancel(_JobChange):
    name = "cancel"
    action_type = "danger"
    help_text = _("A running job's servers are shut down, then shelved or deleted as it asked.")
    present = ngettext_lazy("Cancel Job", "Cancel Jobs")
    past = ngettext_lazy("Cancelled Job", "Cancelled Jobs")

    def applies_to(self, job: schema.Job) -> bool:
        return job.state not in client.OVER

    def change(self, request: Any, row_id: str) -> None:
        session.queue(request).cancel(row_id)


class Resume(_JobChange):
    name = "resume"
    present = ngettext_lazy("Resume Job", "Resume Jobs")
    past = ngettext_lazy("Resumed Job", "Resumed Jobs")

    def applies_to(self, job: schema.Job) -> bool:
        is_ours = job.project_id == self.table.request.user.project_id
        keeps_servers = job.servers and not (job.delete_servers or job.kept_images)
        return job.state in client.OVER and is_ours and bool(keeps_servers)

    def change(self, request: Any, row_id: str) -> None:
        session.queue(request).resume(row_id)


class Tidy(_JobChange):
    name = "tidy"
    action_type = "danger"
    help_text = _("The servers and images that the job has left are deleted, with their disks.")
    present = ngettext_lazy("Delete Its Servers", "Delete Their Servers")
    past = ngettext_lazy("Deleting the Servers of Job", "Deleting the Servers of Jobs")

    def applies_to(self, job: schema.Job) -> bool:
        return job.state in client.OVER and bool(job.servers or job.kept_servers or job.kept_images)

    def change(self, request: Any, row_id: str) -> None:
        queue = session.queue(request)
        # The same call would end a job that someone has resumed since the page was drawn.
        if queue.job(row_id).state not in client.OVER:
            raise exceptions.DoesNotFit(_("It has been resumed. Cancel it first."))
        queue.cancel(row_id, delete_servers=True)


class Hold(_JobChange):
    name = "hold"
    present = ngettext_lazy("Hold Job", "Hold Jobs")
    past = ngettext_lazy("Held Job", "Held Jobs")
    holds = True

    def applies_to(self, job: schema.Job) -> bool:
        return job.state in IN_LINE and job.held != self.holds

    def change(self, request: Any, row_id: str) -> None:
        session.queue(request).change(row_id, schema.JobChange(held=self.holds))


class Release(Hold):
    name = "release"
    present = ngettext_lazy("Release Job", "Release Jobs")
    past = ngettext_lazy("Released Job", "Released Jobs")
    holds = False


def row(record: msgspec.Struct, **more: object) -> Any:
    """A job or a reservation, with more fields for a table."""
    return types.SimpleNamespace(**msgspec.structs.asdict(record), **more)


def name_reservations(request: Any, rows: list[Any]) -> list[Any]:
    """Give each job's row the name of its reservation. One that has been purged keeps its id."""
    names = {key: key for each in rows if (key := each.reservation_id)}
    for key in names:
        with contextlib.suppress(exceptions.Error):
            names[key] = session.queue(request).reservation(key).name
    for each in rows:
        each.reservation = names.get(each.reservation_id)
    return rows


def count_gpus(listed: Sequence[schema.Job]) -> str:
    """How many GPUs some jobs have or ask for. A slice is no GPU."""
    gpus, slices = (sum(j.gpus for j in listed if j.has_slices == kind) for kind in (False, True))
    said = [str(gpus)] if gpus or not slices else []
    return " + ".join(said + [count_slices(slices)] * bool(slices))


def count_slices(count: int) -> str:
    return str(ngettext("%d slice", "%d slices", count) % count)


def _reason(job: Any) -> str | None:
    said = [times.localize_report(job.message)]
    if job.pending_time_limit_s:
        said.append(_("More time has been asked for."))
    elif job.extension_refused:
        said.append(_("Not extended: %s") % job.extension_refused)
    return " ".join(map(str, said)).strip() or None


def _priority(job: Any) -> Any:
    label = dict(PRIORITIES)[job.priority]
    return _("%s, preemptible") % label if job.preemptible else label


def _when(job: Any) -> Any:
    if job.stops_at:
        return _("Stops at %s") % times.local(job.stops_at)
    return job.estimated_start and _("Starts about %s") % times.local(job.estimated_start)


class Jobs(pages.Table):
    """A panel's tables choose among these columns."""

    searched: tuple[str, ...] = ("name", "state", "flavor")

    name = tables.WrappingColumn("name", verbose_name=_("Name"), link="horizon:project:gpus:job")
    state = tables.Column("state", verbose_name=_("State"), display_choices=STATES)
    servers = tables.Column(lambda job: f"{job.count} x {job.flavor}", verbose_name=_("Servers"))
    gpus = tables.Column(lambda job: count_gpus([job]), verbose_name=_("GPUs"))
    priority = tables.Column(_priority, verbose_name=_("Priority"))
    limit = tables.Column("time_limit_s", verbose_name=_("Time Limit"), filters=(times.duration,))
    reservation = tables.WrappingColumn("reservation", verbose_name=_("Reservation"))
    place = tables.Column("place", verbose_name=_("Place"))
    reason = tables.Column(_reason, verbose_name=_("Reason"), classes=("nvlink-prose",))
    when = tables.Column(_when, verbose_name=_("When"), classes=("nvlink-time",))
    exit_code = tables.Column("exit_code", verbose_name=_("Exit Status"))
    started_at = pages.time_column("started_at", _("Started"))
    ended_at = pages.time_column("ended_at", _("Ended"))
