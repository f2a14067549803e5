"""Fill the page's template. Jinja2 escapes every value, so other people's text stays text."""

from __future__ import annotations

import base64
import functools
import hashlib
import pkgutil
from typing import NamedTuple

import jinja2

from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.reports import audit, capacity, closures, hosts, overview

FINDINGS_SHOWN = 10
"""The rest are folded away, so that they do not push the map off the page."""


class _Asset(NamedTuple):
    text: str
    digest: str
    """The hash by which the page's Content-Security-Policy allows it."""


def page(snapshot: Snapshot) -> str:
    fleet = Fleet(snapshot)
    findings = audit.findings(snapshot)
    html = _template().render(
        title=f"GPU fleet of {snapshot.cloud}" if snapshot.cloud else "GPU fleet",
        taken_at=snapshot.taken_at,
        style=_asset("page.css"),
        script=_asset("page.js"),
        totals=overview.totals(fleet, findings),
        flavors=capacity.by_flavor(fleet),
        caveats=capacity.caveats(fleet, fleet.flavors),
        fragments=overview.fragments(fleet),
        findings=findings[:FINDINGS_SHOWN],
        more_findings=findings[FINDINGS_SHOWN:],
        closures=closures.of_cloud(snapshot),
        racks=overview.racks(snapshot, findings),
        drawing=functools.partial(hosts.drawing, snapshot),
    )
    # As ASCII, the page is the same whatever the encoding of the terminal that it is piped from.
    return html.encode("ascii", "xmlcharrefreplace").decode()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["number"] = "{:,}".format
    return environment.from_string(_asset("page.html").text)


def _asset(name: str) -> _Asset:
    data = pkgutil.get_data(__package__, name) or b""
    return _Asset(data.decode(), base64.b64encode(hashlib.sha256(data).digest()).decode())
