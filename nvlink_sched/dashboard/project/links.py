"""Draw a server's GPUs in a ring, with a line for each link."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

from django.template import loader
from django.utils.translation import gettext as _

_RADIUS = 40
_MARGIN = 10


class _Point(NamedTuple):
    x: int
    y: int


def draw(devices: Sequence[Mapping[str, Any]]) -> str | None:
    """:param devices: as the middleware gives them."""
    own = [each for each in devices if each["name"].startswith(("gpu", "slice"))]
    if not own:
        return None
    points = {gpu["name"]: _on_ring(number, len(own)) for number, gpu in enumerate(own)}
    pairs = [(gpu["name"], peer) for gpu in own for peer in gpu["linked_to"] if gpu["name"] < peer]
    reach = max(abs(point.y) for point in points.values()) + _MARGIN
    half_width = _RADIUS + _MARGIN
    context = {
        "view_box": f"{-half_width} {-reach} {2 * half_width} {2 * reach}",
        "gpus": points.values(),
        "links": [(points[one], points[other]) for one, other in pairs],
        "label": ", ".join(map("-".join, pairs)) or _("No links"),
    }
    return str(loader.render_to_string("nvlink/links.html", context))


def _on_ring(number: int, count: int) -> _Point:
    """The first GPU is at the left, so that a pair is drawn horizontally."""
    angle = 2 * math.pi * number / count
    return _Point(round(-_RADIUS * math.cos(angle)), round(-_RADIUS * math.sin(angle)))
