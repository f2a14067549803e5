"""Read and show times in the time zone of the user's Horizon settings."""

from __future__ import annotations

import datetime
import math
import re
from typing import Any

from django.template.response import SimpleTemplateResponse
from django.utils import timezone
from django.utils.translation import gettext as _
from horizon.utils import functions

_TIME_IN_A_REPORT = re.compile(
    r"(?P<lead>\b(?:from|until|start at) )"
    r"(?P<time>\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)(?: UTC|\+00:00)"
)
"""The time of a hold, a window or a failure. The leading words rule out a server's name."""


class UserTimeZoneMixin:
    """Runs a view in the user's time zone.

    Horizon's middleware sets no zone for an AJAX request, such as a dialog's. The thread would
    keep the zone of whichever user it served before.
    """

    def dispatch(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        with timezone.override(functions.get_timezone(request) or None):
            response = super().dispatch(request, *args, **kwargs)  # type: ignore[misc]
            # Django would otherwise render it after this block has ended.
            return response.render() if isinstance(response, SimpleTemplateResponse) else response


def local(time: datetime.datetime | str | None, pattern: str = "%Y-%m-%d %H:%M %Z") -> str | None:
    """Format a time in the user's zone. It also serves as a column's filter.

    :param time: as text, it is in ISO 8601 with an offset.
    """
    if not time:
        return None
    if isinstance(time, str):
        time = datetime.datetime.fromisoformat(time)
    # Django's date filter leaves out the zone's name in the hour that the clocks repeat.
    return time.astimezone(timezone.get_current_timezone()).strftime(pattern)


def localize_report(text: str) -> str:
    """Put the UTC times in a report's sentences into the user's zone."""
    return _TIME_IN_A_REPORT.sub(
        lambda match: f"{match['lead']}{local(match['time'] + '+00:00')}", text
    )


def duration(seconds: float | None) -> str | None:
    """Such as ``3 h 30 min``. It also serves as a column's filter."""
    if seconds is None:
        return None
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    parts = [_("%d h") % hours] * bool(hours) + [_("%d min") % minutes] * bool(minutes or not hours)
    return " ".join(parts)
