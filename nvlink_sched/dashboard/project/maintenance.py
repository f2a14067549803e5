"""The maintenance that is announced in the metadata of a project's servers."""

from __future__ import annotations

import datetime
from typing import Any, Iterable, Mapping, NamedTuple

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from nvlink_sched.dashboard import times
from nvlink_sched.files.lists import listed
from nvlink_sched.model import windows


class Window(NamedTuple):
    start: datetime.datetime
    end: datetime.datetime | None = None
    """Unknown until the host's turn in a rolling window."""


def announced(server: Mapping[str, Any]) -> Window | None:
    """A server's owner can write its metadata too, so any other text announces nothing."""
    words = server.get("metadata", {}).get(windows.METADATA_KEY, "").split()
    try:
        found = [datetime.datetime.strptime(each, "%Y-%m-%dT%H:%M:%S%z") for each in words]
    except ValueError:
        return None
    is_plausible = len(found) in (1, 2) and all(1970 < each.year < 9999 for each in found)
    return Window(*found) if is_plausible else None


def period(window: Window | None) -> str | None:
    if window is None:
        return None
    ends = {"start": times.local(window.start), "end": times.local(window.end)}
    return str((_("%(start)s to %(end)s") if window.end else _("%(start)s or later")) % ends)


def notes(servers: Iterable[Mapping[str, Any]]) -> list[str]:
    """A note on the earliest maintenance, if there is any."""
    names: dict[Window, list[str]] = {}
    for server in servers:
        if window := announced(server):
            names.setdefault(window, []).append(server["name"])
    if not names:
        return []
    first = min(names, key=lambda each: each.start)
    parts = {"names": listed(sorted(names.pop(first))), "period": period(first)}
    said = _("Maintenance is planned for %(names)s: %(period)s. Expect a stop.") % parts
    if others := sum(map(len, names.values())):
        more = ngettext("%d more server has a window.", "%d more servers have a window.", others)
        said = f"{said} {more % others}"
    return [said]
