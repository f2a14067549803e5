"""The table of the queue's jobs, which both panels show."""

from __future__ import annotations

from typing import Any

from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy
from horizon import tables

from nvlink_sched.dashboard import pages, session, times
from nvlink_sched.queue import client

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


class Cancel(pages.Change):
    name = "cancel"
    action_type = "danger"
    help_text = _("A running job's servers are shut down, then shelved or deleted as it asked.")

    @staticmethod
    def action_present(count: int) -> Any:
        return ngettext_lazy("Cancel Job", "Cancel Jobs", count)

    @staticmethod
    def action_past(count: int) -> Any:
        return ngettext_lazy("Cancelled Job", "Cancelled Jobs", count)

    def allowed(self, request: Any, job: Any = None) -> bool:
        return job is None or job.state not in client.OVER

    def row_name(self, request: Any, row_id: str) -> str:
        return session.queue(request).job(row_id).name

    def change(self, request: Any, row_id: str) -> None:
        session.queue(request).cancel(row_id)


def _reason(job: Any) -> str | None:
    said = [job.message]
    if job.pending_time_limit_s:
        said.append(_("More time has been asked for."))
    elif job.extension_refused:
        said.append(_("Not extended: %s") % job.extension_refused)
    return " ".join(map(str, said)).strip() or None


class Jobs(pages.Table):
    searched: tuple[str, ...] = ("name", "state", "flavor")

    name = tables.WrappingColumn("name", verbose_name=_("Name"))
    state = tables.Column("state", verbose_name=_("State"), display_choices=STATES)
    flavor = tables.Column("flavor", verbose_name=_("Flavor"))
    count = tables.Column("count", verbose_name=_("Servers"))
    gpus = tables.Column("gpus", verbose_name=_("GPUs"))
    place = tables.Column("place", verbose_name=_("Place"))
    reason = tables.Column(_reason, verbose_name=_("Reason"))
    estimated_start = tables.Column(
        "estimated_start", verbose_name=_("Estimated Start"), filters=(times.local,)
    )
    stops_at = tables.Column("stops_at", verbose_name=_("Stops At"), filters=(times.local,))
