"""The table of reservations, which both panels have."""

from __future__ import annotations

from typing import Any, Iterable

from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy
from horizon import tables

from nvlink_sched import exceptions
from nvlink_sched.dashboard import actions, jobs, pages, session
from nvlink_sched.queue import client, schema


def in_order(listed: Iterable[schema.Reservation]) -> list[schema.Reservation]:
    """Newest first. Reservations that are over come last, and show why one was refused."""
    newest_first = list(listed)[::-1]
    return sorted(newest_first, key=lambda each: each.state in client.OVER)


class Cancel(actions.Change):
    name = "cancel"
    action_type = "danger"
    help_text = _("Its waiting jobs fail, and its running jobs keep their time.")
    present = ngettext_lazy("Cancel Reservation", "Cancel Reservations")
    past = ngettext_lazy("Cancelled Reservation", "Cancelled Reservations")

    def allowed(self, request: Any, row: Any) -> bool:
        return row.state not in client.OVER and bool(session.rights(request))

    def row_name(self, request: Any, row_id: str) -> str:
        return session.queue(request).reservation(row_id).name

    def change(self, request: Any, row_id: str) -> None:
        booking = session.queue(request).delete_reservation(row_id)
        # The queue also accepts this for a reservation that is over, and leaves it as it was.
        if booking.state in client.OVER and booking.state != "cancelled":
            state = dict(jobs.STATES)[booking.state]
            raise exceptions.DoesNotFit(_("It is already over (%s).") % state)


class Reservations(pages.Table):
    searched: tuple[str, ...] = ("name", "state", "flavor")

    name = tables.WrappingColumn("name", verbose_name=_("Name"))
    state = tables.Column("state", verbose_name=_("State"), display_choices=jobs.STATES)
    flavor = tables.Column("flavor", verbose_name=_("Flavor"))
    count = tables.Column("count", verbose_name=_("Servers"))
    start = pages.time_column("start", _("Start"))
    end = pages.time_column("end", _("End"))
    message = tables.Column("message", verbose_name=_("Remark"), classes=("nvlink-prose",))
