"""``quota set`` and ``quota show``: GPU limits by project and model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from nvlink_sched import exceptions
from nvlink_sched.cli import arguments, base
from nvlink_sched.reports import usage
from nvlink_sched.reports.publish import design

if TYPE_CHECKING:
    from nvlink_sched.cloud import limits

_WORDS = {"unlimited": -1, "-1": -1, "default": None}
_EVERYONE = "(default)"


def _limit(text: str) -> tuple[str, int | None]:
    model, amount = arguments.pair(text.lower())
    return model, _WORDS[amount] if amount in _WORDS else arguments.whole(amount)


class _Quota(base.Lister):
    def warn(self, known: limits.Limits) -> None:
        for reason in known.why_ignored():
            self.note(f"Warning: Nova will not enforce GPU limits: {reason}")
            self.exit_code = 1


class Set(_Quota):
    """Limit the GPUs of a project, or of every project without a limit of its own.

    Shows its plan, and acts with --apply. Exits 1 where Nova would ignore the limit.
    """

    example = """
        quota set --project research h100=16 a100=unlimited --apply
        quota set --default h100=4 --apply
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "limits",
            metavar="MODEL=GPUS",
            nargs="+",
            type=_limit,
            help="a number, 'unlimited', or 'default' to remove a project's own limit",
        )
        whose = parser.add_mutually_exclusive_group(required=True)
        whose.add_argument("--project", help="name or id")
        whose.add_argument("--default", action="store_true", help="projects without their own")
        parser.add_argument("--apply", action="store_true", help="carry the plan out")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import limits, projects, reader

        wanted = dict(parsed_args.limits)
        if len(wanted) < len(parsed_args.limits):
            raise exceptions.Error("A model is named twice. Give each one limit.")
        if parsed_args.default and None in wanted.values():
            raise exceptions.Error("The default needs a number or 'unlimited'.")
        cloud = self.connect()
        snapshot = reader.read(cloud, progress=self.app.stderr)
        classes = design.models(snapshot)
        for model in sorted(set(wanted) - set(classes)):
            raise exceptions.Error(f"No host has {model} GPUs. There are {', '.join(classes)}.")
        names = snapshot.projects
        project = None if parsed_args.default else projects.id_of(names, parsed_args.project)

        known = limits.Limits(cloud)
        changes = [
            (model, change)
            for model, limit in wanted.items()
            for change in known.plan(project, classes[model], limit)
        ]
        for model, change in changes:
            others = sorted(names.get(key, key) for key in known.projects(classes[model]))
            if change.project_id is None and change.action == "update" and others:
                raise exceptions.Error(
                    f"Keystone does not change the default for {model} while projects have their "
                    f"own limit: {', '.join(others)}. Note those with 'quota show', remove them "
                    f"with {model}=default, set the default, and set them again."
                )
        self.warn(known)
        now = usage.gpus_now(snapshot)
        rows = []
        for model, change in changes:
            if parsed_args.apply and change.action != "keep":
                known.apply(change)
            whose = names[change.project_id] if change.project_id else _EVERYONE
            rows.append((change.action, whose, model, change.old, change.new))
            held = now[change.project_id or "", model]
            if change.new is not None and 0 <= change.new < held:
                self.note(f"{whose} holds {held} {model} GPUs; its servers keep them.")
        if not parsed_args.apply and any(row[0] != "keep" for row in rows):
            self.note("This is the plan. Add --apply to carry it out.")
        return ("action", "project", "model", "old", "new"), rows


class Show(_Quota):
    """Show GPU limits, and what projects hold. A limit of -1 is no limit.

    Exits 1 where Nova would ignore the limits.
    """

    example = "quota show --project research"

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("--project", help="default: all that have GPUs or a limit")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import limits, projects, reader

        cloud = self.connect()
        snapshot = reader.read(cloud, progress=self.app.stderr)
        names = snapshot.projects
        only = parsed_args.project and projects.id_of(names, parsed_args.project)
        known, now = limits.Limits(cloud), usage.gpus_now(snapshot)
        classes = design.models(snapshot)
        if any(known.get(None, name) is not None for name in classes.values()):
            self.warn(known)

        rows: list[tuple[Any, ...]] = []
        for model, name in classes.items():
            default = known.get(None, name)
            fallback = (limits.UNLIMITED, "unset") if default is None else (default, "default")
            if not only:
                rows.append((None, _EVERYONE, model, None, *fallback))
            holders = {project for project, held in now if held == model}
            for project in [only] if only else holders | known.projects(name):
                own = known.get(project, name)
                limit = fallback if own is None else (own, "project")
                rows.append((project, names.get(project, ""), model, now[project, model], *limit))
        rows.sort(key=lambda row: (row[0] is not None, row[1], row[2]))
        return ("project_id", "project", "model", "gpus_now", "limit", "source"), rows
