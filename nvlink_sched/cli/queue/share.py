"""``share set`` and ``share list``."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any, Iterable, Mapping

from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments
from nvlink_sched.cloud import projects

if TYPE_CHECKING:
    from nvlink_sched.queue import schema

_COLUMNS = ("project_id", "project", "model", "booking_allowance", "booked")


def _gpus_of_model(text: str) -> tuple[str, int]:
    model, amount = arguments.pair(text.lower())
    return model, arguments.whole(amount)


def _rows(shares: Iterable[schema.Share], names: Mapping[str, str]) -> list[tuple[object, ...]]:
    return [
        (
            share.project_id,
            names.get(share.project_id, ""),
            model,
            share.booking_allowance.get(model, 0),
            share.booked.get(model, 0),
        )
        for share in shares
        for model in sorted({*share.booking_allowance, *share.booked})
    ]


class Set(base.Lister):
    """Let a project's members book GPUs.

    The allowance is how many GPUs the project's reservations may add up to,
    whatever their times. It takes effect at once. Bookings that exist stay.
    """

    example = """
        share set research --booking-allowance h100=16
        share set research --booking-allowance h100=0
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("project", metavar="PROJECT", help="its name or id")
        parser.add_argument(
            "--booking-allowance",
            metavar="MODEL=GPUS",
            type=_gpus_of_model,
            action="append",
            required=True,
            help="0 takes it away (repeatable)",
        )

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import read_nova
        from nvlink_sched.queue import client, schema

        cloud = self.connect()
        names = read_nova.project_names(cloud)
        change = schema.ShareChange(booking_allowance=dict(args.booking_allowance))
        share = client.Client(cloud).set_share(projects.id_of(names, args.project), change)
        return _COLUMNS, _rows([share], names)


class List(base.Lister):
    """List how many GPUs each project may book, and has booked. A member sees their own."""

    audience = base.Audience.TENANTS
    example = "share list"

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import read_nova
        from nvlink_sched.queue import client

        cloud = self.connect()
        return _COLUMNS, _rows(client.Client(cloud).shares(), read_nova.project_names(cloud))
