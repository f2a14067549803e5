"""``share set`` and ``share list``."""

from __future__ import annotations

import argparse
import contextlib
from typing import TYPE_CHECKING, Any, Iterable

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments
from nvlink_sched.cli.common.arguments import REPEATED
from nvlink_sched.cloud import projects

if TYPE_CHECKING:
    from openstack.connection import Connection

    from nvlink_sched.queue import schema

_COLUMNS = (
    *("project_id", "project", "weight", "model", "guaranteed", "in_use"),
    *("booking_allowance", "booked", "user_caps"),
)


def _gpus_of_model(text: str) -> tuple[str, int]:
    model, amount = arguments.pair(text.lower())
    return model, arguments.whole(amount)


def _cap(text: str) -> tuple[str, int | None]:
    model, amount = arguments.pair(text.lower())
    return model, None if amount == "none" else arguments.whole(amount)


def _table(cloud: Connection, shares: Iterable[schema.Share]) -> base.Table:
    """A row for each model of each project."""
    from nvlink_sched.cloud import read_nova

    names, rows = read_nova.project_names(cloud), []
    for share in shares:
        caps = {_user_name(cloud, user_id): own for user_id, own in share.user_caps.items()}
        models = {*share.guaranteed, *share.booking_allowance, *share.booked}.union(*caps.values())
        for model in sorted(models) or [""]:
            rows.append(
                (
                    share.project_id,
                    names.get(share.project_id, ""),
                    share.weight,
                    model,
                    share.guaranteed.get(model, 0),
                    share.in_use.get(model, 0) if model else sum(share.in_use.values()),
                    share.booking_allowance.get(model, 0),
                    share.booked.get(model, 0),
                    [f"{user}={own[model]}" for user, own in sorted(caps.items()) if model in own],
                )
            )
    return _COLUMNS, rows


def _user_name(cloud: Connection, user_id: str) -> str:
    """The id where the user is gone, or where Keystone does not show the user to the caller."""
    from openstack import exceptions as sdk

    with contextlib.suppress(sdk.ForbiddenException, sdk.NotFoundException):
        return str(cloud.get_user_by_id(user_id).name)
    return user_id


class Set(base.Lister):
    """Set a project's weight, guaranteed GPUs and booking allowance, or cap one of its users.

    What is not named stays as it is. A change counts from the queue's next decision.
    It ends no job or booking that exists.
    """

    example = """
        share set research --weight 3 --guaranteed h100=16
        share set research --booking-allowance h100=16
        share set research --user ada --cap h100=8
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("project", metavar="PROJECT", help="its name or id")
        add("--weight", type=arguments.number, help="its part in fair share; a new project has 1")
        gpus: dict[str, Any] = {"metavar": "MODEL=GPUS", **REPEATED}
        add(
            "--guaranteed",
            type=_gpus_of_model,
            help="GPUs that others may only borrow; 0 takes them away (repeatable)",
            **gpus,
        )
        add(
            "--booking-allowance",
            type=_gpus_of_model,
            help="what its reservations may add up to; 0 takes it away (repeatable)",
            **gpus,
        )
        add("--user", help="whom --cap is for, by name or id")
        add(
            "--cap",
            type=_cap,
            help="the most that the user's jobs may have at once; none lifts it (repeatable)",
            **gpus,
        )

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import read_nova
        from nvlink_sched.queue import client, schema

        if bool(args.user) != bool(args.cap):
            raise exceptions.Error("Give --user and --cap together.")
        if args.weight is None and not (args.guaranteed or args.booking_allowance or args.cap):
            raise exceptions.Error("Give --weight, --guaranteed, --booking-allowance or --cap.")
        cloud, caps = self.connect(), dict(args.cap)
        project_id = projects.id_of(read_nova.project_names(cloud), args.project)
        is_capped = any(gpus is not None for gpus in caps.values())
        change = schema.ShareChange(
            weight=args.weight,
            guaranteed=dict(args.guaranteed),
            booking_allowance=dict(args.booking_allowance),
            user_caps={read_nova.user_id(cloud, args.user, is_capped): caps} if caps else {},
        )
        return _table(cloud, [client.Client(cloud).set_share(project_id, change)])


class List(base.Lister):
    """List each project's weight, guaranteed GPUs, booking allowance and caps.

    A member sees their own project's.
    """

    audience = base.Audience.TENANTS
    example = "share list"

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.queue import client

        cloud = self.connect()
        return _table(cloud, client.Client(cloud).shares())
