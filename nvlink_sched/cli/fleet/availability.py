"""``availability``: a tenant's view of what fits."""

from __future__ import annotations

import argparse

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments

_COLUMNS = ("flavor", "model", "gpus", "fits", "servers", "servers_in_one_clique", "reason")


class Availability(base.Lister):
    """Show which of your GPU flavors fit now. A project member's credentials are enough.

    Exits 1 when none of the flavors shown fits.
    """

    audience = base.Audience.TENANTS
    example = """
        availability
        availability gpu.h100.x4 --availability-zone east -f json
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "flavors", nargs="*", metavar="FLAVOR", help="name or id (default: every GPU flavor)"
        )
        arguments.add_zone(parser, "availability_zone", "count only this zone")

    def take_action(self, args: argparse.Namespace) -> base.Table:
        from nvlink_sched.cloud import middleware

        found = middleware.availability(self.connect(), args.availability_zone)
        if found is None:
            raise exceptions.Error(
                "This cloud does not publish GPU availability. Ask your administrator to add the "
                "nvlink filter to nova-api's api-paste.ini."
            )
        for name in args.flavors:
            if not any(name in (each.id, each.name) for each in found):
                raise exceptions.Error(
                    f"You have no GPU flavor {name!r}. Leave the name out to list them."
                )
        if args.flavors:
            found = [each for each in found if {each.id, each.name} & set(args.flavors)]
        if not found:
            self.note("Your project has no GPU flavor.")
        self.exit_code = int(not any(each.fits for each in found))
        return _COLUMNS, [
            (each.name, *(getattr(each, column) for column in _COLUMNS[1:])) for each in found
        ]
