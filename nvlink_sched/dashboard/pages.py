"""The tabs of both panels, and their paged tables."""

from __future__ import annotations

from typing import Any, ContextManager, Iterable, Sequence
from urllib import parse

from django import urls
from django.core.paginator import Paginator
from horizon import tables
from horizon.utils import functions, http

from nvlink_sched.dashboard import session, times


def time_column(field: str, label: str) -> Any:
    return tables.Column(field, label, filters=(times.local,), classes=("nvlink-time",))


class Table(tables.DataTable):
    """A table that is paged by number, since a marker's row may be gone by the next page."""

    page: Any = None
    searched: Sequence[str] = ()
    """The fields that the search looks at."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # A narrow screen shows each row as a card, with a label for each cell.
        for column in self.columns.values():
            label = {"data-label": column.verbose_name or ""}
            column.cell_attributes_getter = lambda _value, label=label: label

    def get_pagination_string(self) -> str:
        return self._query_for(self.page.next_page_number())

    def get_prev_pagination_string(self) -> str:
        return self._query_for(self.page.previous_page_number())

    def _query_for(self, page: int) -> str:
        kept = {name: value for name, value in self.request.GET.items() if name != "fresh"}
        return parse.urlencode({**kept, "page": page})


class Tabbed(times.UserTimeZoneMixin):
    """A view that is one tab of a panel. ``notes`` stand above its content.

    ``live.js`` asks for the same address again and again, and gets only the content.
    """

    tabs: Sequence[tuple[str, str]] = ()
    """Each tab's label and the name of its URL."""
    tab = ""
    template_name = "nvlink/content.html"
    is_live = True
    request: Any

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.notes: list[str] = []
        self.extra: dict[str, Any] = {}
        """More variables for the template."""

    def noting_failures(self) -> ContextManager[None]:
        return session.reporting(self.request, self.notes.append)

    def get_template_names(self) -> list[str]:
        return [self.template_name if http.is_ajax(self.request) else "nvlink/page.html"]

    def get_context_data(self, **given: Any) -> dict[str, Any]:
        context: dict[str, Any] = super().get_context_data(**given)  # type: ignore[misc]
        return {
            **context,
            **self.extra,
            "tabs": [(label, urls.reverse(name), name == self.tab) for label, name in self.tabs],
            "notes": dict.fromkeys(self.notes),
            "content": self.template_name,
            "is_live": self.is_live,
        }


class Listing(Tabbed, tables.DataTableView):
    """A tab with a table. Where the cloud fails, the tab says why and the table is empty.

    A search is in the address. Horizon's own filter stays in the session, and hides rows later.
    """

    def rows(self) -> Iterable[Any]:
        raise NotImplementedError

    def complete(self, rows: list[Any]) -> list[Any]:
        """Add what is too costly to find for more than one page."""
        return rows

    def get_data(self) -> list[Any]:
        found: list[Any] = []
        with self.noting_failures():
            found = list(self.rows())
        if wanted := self.request.GET.get("search", "").strip().casefold():
            found = [row for row in found if wanted in _text(row, self.table.searched).casefold()]
        pages = Paginator(found, functions.get_page_size(self.request))
        self.table.page = pages.get_page(self.request.GET.get("page"))
        shown = list(self.table.page)
        with self.noting_failures():
            shown = self.complete(shown)
        return shown

    def has_prev_data(self, table: Table) -> bool:
        return bool(table.page.has_previous())

    def has_more_data(self, table: Table) -> bool:
        return bool(table.page.has_next())


def _text(row: Any, fields: Sequence[str]) -> str:
    return "\n".join(str(getattr(row, field) or "") for field in fields)
