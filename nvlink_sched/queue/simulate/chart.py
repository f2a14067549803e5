"""Draw the mean waits of some replays side by side, by size and by team, as SVG."""

from __future__ import annotations

import pkgutil
from typing import Mapping, NamedTuple

import jinja2

from nvlink_sched.queue.simulate import summary
from nvlink_sched.queue.simulate.replay import Result

_MOST_TEAMS = 12
_LONGEST_LABEL = 24


class _Panel(NamedTuple):
    title: str
    groups: list[tuple[str, list[float | None]]]
    """Each group's label, and its wait in each replay. None where it had no job."""

    @property
    def longest(self) -> float:
        return max((wait or 0 for _, waits in self.groups for wait in waits), default=0) or 1


def svg(results: Mapping[str, Result]) -> str:
    """:param results: by the label for the legend."""
    sizes = [
        {r.gpus: r.mean_wait_h for r in summary.by_size("", each)} for each in results.values()
    ]
    teams = [summary.by_team("", each) for each in results.values()]
    by_team = [{row.team: row.mean_wait_h for row in rows} for rows in teams]
    largest_first = sorted((row for rows in teams for row in rows), key=lambda row: -row.gpu_hours)
    names = list(dict.fromkeys(row.team for row in largest_first))
    which = f", for the {_MOST_TEAMS} that used most" if len(names) > _MOST_TEAMS else ""
    panels = [
        _Panel(
            "Mean wait in hours, by the size of job",
            [(_size(n), [own.get(n) for own in sizes]) for n in sorted(set().union(*sizes))],
        ),
        _Panel(
            f"Mean wait in hours, by project{which}",
            [(_label(name), [own.get(name) for own in by_team]) for name in names[:_MOST_TEAMS]],
        ),
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = (pkgutil.get_data(__package__, "chart.svg") or b"").decode()
    return environment.from_string(template).render(series=list(results), panels=panels) + "\n"


def _size(gpus: int) -> str:
    return {1: "1 GPU", 2: "2 GPUs"}.get(gpus, f"{gpus // 2 + 1} to {gpus} GPUs")


def _label(team: str) -> str:
    """XML cannot hold control characters, even escaped."""
    printable = "".join(each if each.isprintable() else "?" for each in team) or "all jobs"
    return printable if len(printable) <= _LONGEST_LABEL else f"{printable[:_LONGEST_LABEL]}..."
