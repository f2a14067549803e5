"""``quota set`` and ``quota show``: GPU limits by project and model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, snapshots
from nvlink_sched.cloud import projects

if TYPE_CHECKING:
    from nvlink_sched.cloud import limits

_WORDS = {"unlimited": -1, "-1": -1, "default": None}


def _limit(text: str) -> tuple[str, int | None]:
    model, amount = arguments.pair(text.lower())
    return model, _WORDS[amount] if amount in _WORDS else arguments.whole(amount)


class _Quota(base.Lister):
    def warn(self, known: limits.Limits) -> None:
        if known.has_stash:
            self.note(
                "Warning: a change of a default was cut short, and some projects lack their own "
                "limits. Any 'quota set --apply' gives them back."
            )
            self.exit_code = 1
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

    def add_options(self, parser: argparse.ArgumentParser) -> None:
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

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import limits
        from nvlink_sched.operations import quota

        wanted = dict(args.limits)
        if len(wanted) < len(args.limits):
            raise exceptions.Error("A model is named twice. Give each one limit.")
        if args.default and None in wanted.values():
            raise exceptions.Error("The default needs a number or 'unlimited'.")
        cloud = self.connect()
        snapshot = snapshots.read_cloud(self, cloud)
        names = snapshot.projects
        project = None if args.default else projects.id_of(names, args.project)
        known = limits.Limits(cloud)
        if known.has_stash and args.apply:
            known.stash.give_back()
            self.note("Gave back the limits that an interrupted run had stashed.")
            known = limits.Limits(cloud)
        steps = quota.plan(snapshot, known, project, wanted)
        self.warn(known)
        if args.apply:
            quota.apply(known, steps)

        rows = []
        for model, change, held in steps:
            whose = names[change.project_id] if change.project_id else quota.EVERYONE
            rows.append((change.action, whose, model, change.old, change.new))
            if change.new is not None and 0 <= change.new < held:
                self.note(f"{whose} holds {held} {model} GPUs; its servers keep them.")
        if not args.apply and any(row[0] != "keep" for row in rows):
            self.note(base.ONLY_A_PLAN)
        return ("action", "project", "model", "old", "new"), rows


class Show(_Quota):
    """Show GPU limits, and what projects hold. A limit of -1 is no limit.

    A member sees their own project. Exits 1 where Nova would ignore the limits.
    """

    audience = base.Audience.TENANTS
    example = "quota show --project research"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--project", help="default: all that have GPUs or a limit")

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import limits
        from nvlink_sched.operations import quota

        cloud = self.connect()
        sees_all = snapshots.is_administrator(cloud)
        known, only = limits.Limits(cloud), args.project
        if sees_all:
            snapshot = snapshots.read_cloud(self, cloud)
            rows = quota.show(snapshot, known, only and projects.id_of(snapshot.projects, only))
        else:
            rows = quota.show_own(cloud, known)
            if only and any(only not in (row.project_id, row.project) for row in rows):
                raise exceptions.Error("Another project's quota needs an administrator's login.")
        if any(row.source != "unset" for row in rows):
            self.warn(known)
        return quota.LimitRow._fields, rows
