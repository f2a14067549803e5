"""The actions on a table's rows that need no form."""

from __future__ import annotations

import functools
from typing import Any, Sequence

from django import shortcuts
from django.utils.translation import gettext_lazy as _
from horizon import messages, tables

from nvlink_sched.dashboard import session
from nvlink_sched.queue import client


class Change(tables.BatchAction):
    """An action on rows, which asks the cloud about each row by its id.

    Horizon would look for the row in the page as it is now, and silently do nothing if the row had
    moved to another page or left the list.
    """

    preempt = True
    present: Any
    past: Any
    """Both are from ``ngettext_lazy``, without a number."""

    def action_present(self, count: int) -> Any:
        return self.present % count

    def action_past(self, count: int) -> Any:
        return self.past % count

    def row_name(self, request: Any, row_id: str) -> str:
        """What the messages call the row."""
        raise NotImplementedError

    def change(self, request: Any, row_id: str) -> None:
        """Make the change, or raise the reason why it cannot be made."""
        raise NotImplementedError

    def after_changes(self, request: Any) -> None:
        """Called once, if any row was changed."""

    def handle(self, table: Any, request: Any, row_ids: Sequence[str]) -> Any:
        changed, show_error = [], functools.partial(messages.error, request)
        # A refusal concerns one row. An outage ends the batch, or each row would wait it out.
        with session.reporting(request, show_error):
            for row_id in row_ids:
                name = row_id
                refusals: list[str] = []
                with session.reporting(request, refusals.append, (client.Unavailable,)):
                    name = self.row_name(request, row_id)
                    self.change(request, row_id)
                    changed.append(name)
                for reason in refusals:
                    parts = {"action": self.action_present(1), "name": name, "reason": reason}
                    show_error(_("%(action)s failed for %(name)s: %(reason)s") % parts)
        if changed:
            messages.success(request, f"{self.action_past(len(changed))}: {', '.join(changed)}")
            with session.reporting(request, show_error):
                self.after_changes(request)
        return shortcuts.redirect(self.get_success_url(request))
