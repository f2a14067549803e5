"""What the pages of both panels share: tabs, paged tables, forms and their text fields."""

from __future__ import annotations

import html
from typing import Any, Iterable, Mapping, Sequence

from django import shortcuts, urls
from django.core.paginator import Paginator
from django.utils.html import format_html
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy as _
from horizon import forms, messages, tables
from horizon.utils import functions

from nvlink_sched.dashboard import session, times
from nvlink_sched.queue import client


class Search(tables.FilterAction):
    filter_type = "server"
    filter_choices = (("text", _("Contains"), True),)


class SearchableMeta:
    """A base for the ``Meta`` of a table that has a search box and no checkboxes."""

    table_actions: tuple[type, ...] = (Search,)
    multi_select = False


class Table(tables.DataTable):
    """A table that is paged by number, since a marker's row may be gone by the next page."""

    page: Any = None
    searched: Sequence[str] = ()
    """The fields that ``Search`` looks at."""

    def get_pagination_string(self) -> str:
        return f"page={self.page.next_page_number()}"

    def get_prev_pagination_string(self) -> str:
        return f"page={self.page.previous_page_number()}"


class Tabbed(times.UserTimeZoneMixin):
    """A view that is one tab of a panel. ``notes`` stand above its content."""

    tabs: Sequence[tuple[str, str]] = ()
    """Each tab's label and the name of its URL."""
    tab = ""
    request: Any

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.notes: list[str] = []
        self.extra: dict[str, Any] = {}
        """More variables for the template."""

    def get_context_data(self, **given: Any) -> dict[str, Any]:
        context: dict[str, Any] = super().get_context_data(**given)  # type: ignore[misc]
        tabs = [(label, urls.reverse(name), name == self.tab) for label, name in self.tabs]
        return {**context, **self.extra, "tabs": tabs, "notes": dict.fromkeys(self.notes)}


class Listing(Tabbed, tables.DataTableView):
    """A tab with a table. Where the cloud fails, the tab says why and the table is empty."""

    template_name = "nvlink/page.html"

    def rows(self) -> Iterable[Any]:
        raise NotImplementedError

    def complete(self, rows: list[Any]) -> list[Any]:
        """Add what is too costly to find for more than one page."""
        return rows

    def post(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        # Actions come first: Horizon drops an action whose POST also holds a changed filter.
        return self.get_table().maybe_preempt() or super().post(request, *args, **kwargs)

    def get_data(self) -> list[Any]:
        found: list[Any] = []
        with session.reporting(self.notes.append):
            found = list(self.rows())
        if wanted := self.get_filters().get("text", "").casefold():
            found = [row for row in found if wanted in _text(row, self.table.searched).casefold()]
        pages = Paginator(found, functions.get_page_size(self.request))
        self.table.page = pages.get_page(self.request.GET.get("page"))
        shown = list(self.table.page)
        with session.reporting(self.notes.append):
            shown = self.complete(shown)
        return shown

    def has_prev_data(self, table: Table) -> bool:
        return bool(table.page.has_previous())

    def has_more_data(self, table: Table) -> bool:
        return bool(table.page.has_next())


def _text(row: Any, fields: Sequence[str]) -> str:
    return "\n".join(str(getattr(row, field) or "") for field in fields)


class Change(tables.BatchAction):
    """An action on rows, which asks the cloud about each row by its id.

    Horizon would look for the row in the page as it is now, and silently do nothing if the row had
    moved to another page or left the list.
    """

    preempt = True

    def row_name(self, request: Any, row_id: str) -> str:
        """What the messages call the row."""
        raise NotImplementedError

    def change(self, request: Any, row_id: str) -> None:
        """Make the change, or raise the reason why it cannot be made."""
        raise NotImplementedError

    def handle(self, table: Table, request: Any, row_ids: Sequence[str]) -> Any:
        changed = []
        # A refusal concerns one row. An outage ends the batch, or each row would wait it out.
        with session.reporting(lambda sentence: messages.error(request, sentence)):
            for row_id in row_ids:
                name = row_id
                refusals: list[str] = []
                with session.reporting(refusals.append, passing_on=(client.Unavailable,)):
                    name = self.row_name(request, row_id)
                    self.change(request, row_id)
                    changed.append(name)
                for reason in refusals:
                    self._report_refusal(request, name, reason)
        if changed:
            messages.success(request, f"{self.action_past(len(changed))}: {', '.join(changed)}")
        return shortcuts.redirect(self.get_success_url(request))

    def _report_refusal(self, request: Any, name: str, reason: str) -> None:
        parts = {"action": self.action_present(1).lower(), "name": name, "reason": reason}
        messages.error(request, _("Unable to %(action)s %(name)s: %(reason)s") % parts)


class Form(forms.SelfHandlingForm):
    """A form that stays open with the reason if the cloud refuses. ``initial`` has URL parts."""

    subject = ""
    """The name of what the form acts on."""

    def __init__(self, request: Any, *args: Any, **options: Any) -> None:
        super().__init__(request, *args, **options)
        self.notes: list[str] = []
        with session.reporting(self.notes.append):
            self.prepare(request)

    def prepare(self, request: Any) -> None:
        """Set the subject and the fields' choices."""

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        """Make the change, and say what was done."""
        raise NotImplementedError

    def handle(self, request: Any, data: Mapping[str, Any]) -> bool:
        with session.reporting(self.api_error):
            messages.success(request, self.carry_out(request, data))
            return True
        return False


class Dialog(times.UserTimeZoneMixin, forms.ModalFormView):
    template_name = "nvlink/dialog.html"
    form_id = "nvlink_form"
    description = ""

    def get_initial(self) -> dict[str, str]:
        return dict(self.kwargs)

    def get_context_data(self, **given: Any) -> dict[str, Any]:
        return {
            **super().get_context_data(**given),
            "modal_header": self.page_title,
            "submit_url": self.request.get_full_path(),
            "description": self.description,
        }


class _VerbatimMixin:
    """Keeps ``{$`` and ``$}`` in a value.

    Horizon's escaping replaces them, so that AngularJS does not evaluate what is between them. A
    script in a refused form would come back changed. Here AngularJS is told to skip the field.
    """

    def format_value(self, value: Any) -> Any:
        text = super().format_value(value)  # type: ignore[misc]
        return text and mark_safe(html.escape(text))

    def render(self, *args: Any, **options: Any) -> Any:
        field = super().render(*args, **options)  # type: ignore[misc]
        return format_html("<div ng-non-bindable>{}</div>", field)


class TextInput(_VerbatimMixin, forms.TextInput):
    pass


class Textarea(_VerbatimMixin, forms.Textarea):
    pass
