"""GPU limits by project and model."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple

from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import limits, quotas
from nvlink_sched.fleet import fleet, selectors
from nvlink_sched.fleet.snapshot import Limit, Snapshot
from nvlink_sched.operations import offers
from nvlink_sched.reports import usage

EVERYONE = "(default)"
"""Shown in place of a project's name for the default limit."""


class LimitStep(NamedTuple):
    model: str
    change: limits.LimitChange
    held: int
    """The GPUs that the project has now. A lower limit does not take them away."""


class LimitRow(NamedTuple):
    project_id: str | None
    project: str
    model: str
    gpus_now: int | None
    limit: int
    source: str
    """``project``, ``default`` or ``unset``."""


def plan(
    snapshot: Snapshot,
    known: limits.Limits,
    project_id: str | None,
    wanted: Mapping[str, int | None],
) -> list[LimitStep]:
    """The steps to a project's limits, or with no project to the defaults.

    :param wanted: limits by model. None removes the project's own limit.
    """
    classes = fleet.model_classes(snapshot)
    if unknown := set(wanted) - set(classes):
        raise exceptions.Error(f"No host has {min(unknown)} GPUs. There are {', '.join(classes)}.")
    held = usage.gpus_now(snapshot)
    return [
        LimitStep(model, change, held[change.project_id or "", model])
        for model, limit in wanted.items()
        for change in known.plan(project_id, classes[model], limit)
    ]


def apply(known: limits.Limits, steps: Iterable[LimitStep]) -> None:
    for step in steps:
        if step.change.action != "keep":
            known.apply(step.change)


def show(snapshot: Snapshot, known: limits.Limits, project_id: str | None = None) -> list[LimitRow]:
    """One project's limits, or the defaults and those of each project with GPUs or a limit."""
    held = usage.gpus_now(snapshot)
    rows = []
    for model, resource_class in fleet.model_classes(snapshot).items():
        if not project_id:
            default = known.in_force(None, resource_class)
            rows.append(_row(None, EVERYONE, model, gpus_now=None, limit=default))
        holders = {project for project, held_model in held if held_model == model}
        for project in [project_id] if project_id else holders | known.projects(resource_class):
            limit = known.in_force(project, resource_class)
            name = snapshot.projects.get(project, "")
            rows.append(_row(project, name, model, gpus_now=held[project, model], limit=limit))
    return sorted(rows, key=lambda row: (row.project_id is not None, row.project, row.model))


def show_own(cloud: Connection, known: limits.Limits) -> list[LimitRow]:
    """The caller's project's limits on the models of its flavors, which any member can read."""
    auth: Any = cloud.session.auth
    login = auth.get_access(cloud.session)
    classes = {f.model: f.resource_class for f in selectors.gpu_flavors(offers.flavors(cloud))}
    held = quotas.own_usage(cloud)
    rows = []
    for model, resource_class in classes.items():
        now = None if held is None else held.get(resource_class, 0)
        limit = known.in_force(login.project_id, resource_class)
        rows.append(_row(login.project_id, login.project_name, model, gpus_now=now, limit=limit))
    return rows


def _row(
    project_id: str | None, name: str, model: str, gpus_now: int | None, limit: Limit | None
) -> LimitRow:
    if limit is None:
        return LimitRow(project_id, name, model, gpus_now, limit=limits.UNLIMITED, source="unset")
    source = "project" if limit.project_id else "default"
    return LimitRow(project_id, name, model, gpus_now, limit=limit.limit, source=source)
