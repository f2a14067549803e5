"""``reservation create``, ``list`` and ``delete``."""

from __future__ import annotations

import argparse
import datetime
from typing import Any

from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, queue_commands
from nvlink_sched.cli.common.arguments import COUNT, DURATION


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

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("name", metavar="NAME")
        add("--flavor", required=True, help="name or id")
        add("--count", default=1, help="servers (default: 1)", **COUNT)
        add("--start", metavar="TIME", type=arguments.time, help="UTC (default: now)")
        end = parser.add_mutually_exclusive_group(required=True).add_argument
        end("--end", metavar="TIME", type=arguments.time, help="when its GPUs are free again")
        end("--for", dest="length", help="such as 6h", **DURATION)
        arguments.add_zone(parser, "availability_zone", "only this zone")
        add("--segment-size", help="servers in each clique", **COUNT)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.queue import client, schema

        queue = queue_commands.client(self)
        start = args.start or datetime.datetime.now(datetime.timezone.utc)
        end = args.end or client.period(start, args.length)[1]
        new = schema.NewReservation(
            name=args.name,
            flavor=args.flavor,
            start=start,
            end=end,
            count=args.count,
            availability_zone=args.availability_zone,
            segment_size=args.segment_size,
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

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        queue_commands.add_list_options(parser)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import read_nova
        from nvlink_sched.queue import client, schema

        cloud = self.connect()
        found = list(client.Client(cloud).reservations(**queue_commands.list_query(args)))
        names = read_nova.project_names(cloud)
        rows = [[*queue_commands.shown(each)[1], names.get(each.project_id, "")] for each in found]
        return (*schema.Reservation.__struct_fields__, "project"), rows


class Delete(base.ShowOne):
    """Cancel a reservation. Its waiting jobs fail, and its running jobs keep their time."""

    audience = base.Audience.TENANTS
    example = "reservation delete demo"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("reservation", metavar="RESERVATION", help="its name or id")

    def take_action(self, args: argparse.Namespace) -> Any:
        queue = queue_commands.client(self)
        booking = queue.reservation(args.reservation)
        return queue_commands.shown(queue.delete_reservation(booking.id))
