"""``reservation create``, ``list`` and ``delete``."""

from __future__ import annotations

import argparse
import datetime
from typing import Any

from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, queue_commands


class Create(base.ShowOne):
    """Book GPUs for some servers of a flavor, from one time to another.

    A member needs an allowance: see `share list`. Use the GPUs with `job submit
    --reservation`. A booking that has no job soon after its start expires. Exits 1
    if it could not be kept.
    """

    audience = base.Audience.TENANTS
    example = """
        reservation create demo --flavor gpu.h100.x8 --count 2 --start 2026-03-01T08:00 --for 6h
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        add = parser.add_argument
        add("name", metavar="NAME")
        add("--flavor", required=True, help="name or id")
        add("--count", metavar="N", type=arguments.count, default=1, help="servers (default: 1)")
        add("--start", metavar="TIME", type=arguments.time, help="UTC (default: now)")
        end = parser.add_mutually_exclusive_group(required=True).add_argument
        end("--end", metavar="TIME", type=arguments.time, help="when its GPUs are free again")
        end("--for", dest="length", metavar="DURATION", type=arguments.seconds, help="such as 6h")
        arguments.add_zone(parser, "availability_zone", "only this zone")
        add("--segment-size", metavar="N", type=arguments.count, help="servers in each clique")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> Any:
        from nvlink_sched.queue import client, schema

        args, queue = parsed_args, queue_commands.client(self)
        start = args.start or datetime.datetime.now(datetime.timezone.utc)
        end = args.end or client.period(start, args.length)[1]
        new = schema.NewReservation(
            args.name,
            args.flavor,
            start,
            end,
            args.count,
            args.availability_zone,
            args.segment_size,
        )
        asked = queue.reserve(new)
        booking = queue_commands.until(
            self, lambda: queue.reservation(asked.id), lambda r: r.state != "pending"
        )
        client.check_booked(booking)
        return queue_commands.shown(booking)


class List(base.Lister):
    """List your project's reservations."""

    audience = base.Audience.TENANTS
    example = "reservation list"

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        queue_commands.add_list_options(parser)
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> Any:
        from nvlink_sched.queue import schema

        found = queue_commands.client(self).reservations(**queue_commands.list_query(parsed_args))
        return schema.Reservation.__struct_fields__, [
            queue_commands.shown(each)[1] for each in found
        ]


class Delete(base.ShowOne):
    """Cancel a reservation. Its waiting jobs fail, and its running jobs keep their time."""

    audience = base.Audience.TENANTS
    example = "reservation delete demo"

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("reservation", metavar="RESERVATION", help="its name or id")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> Any:
        queue = queue_commands.client(self)
        booking = queue.reservation(parsed_args.reservation)
        return queue_commands.shown(queue.delete_reservation(booking.id))
