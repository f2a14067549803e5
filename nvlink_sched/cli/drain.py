"""``host drain``."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any, Sequence

from nvlink_sched.cli import moving, views

if TYPE_CHECKING:
    from openstack.connection import Connection

    from nvlink_sched.reports.moves import Move
    from nvlink_sched.reports.snapshot import Host


class Drain(moving.MovingCommand):
    """Empty a host by cold migrations that keep every server on one NVLink group.

    A cold migration reboots the guest. Servers stay in their zone and clique. With
    --apply it disables the host's compute service, moves one server at a time, and
    stops at the first surprise; run it again to go on. Exits 1 if a server stays.
    """

    example = """
        host drain gpu-01
        host drain gpu-01 --apply
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("host", metavar="HOST")
        return parser

    def owns(self, move: Move) -> bool:
        return self._host in (move.source.name, move.source.node, move.source.id)

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[Sequence[str], list[Any]]:
        from nvlink_sched.reports import drain
        from nvlink_sched.reports.fleet import find_host
        from nvlink_sched.reports.moves import Move

        args, self._host = parsed_args, parsed_args.host
        cloud, fleet, begun = self.begin(args)
        host = find_host(fleet.snapshot, args.host)
        if host.enabled and cloud and args.apply:
            from nvlink_sched.cloud import mover

            mover.disable(cloud, host)
            self.note(f"Disabled {host.name}.")
            # A server may have landed on it during the read.
            cloud, fleet, begun = self.begin(args)
        elif host.enabled:
            self.note(f"--apply first disables {host.name}, so that no new server lands on it.")

        plan = drain.plan(fleet, host)
        rows = self.carry_out(cloud, fleet, [*begun, *plan.moves], args)
        for server, reason in plan.staying:
            rows.append(self.row(fleet, Move(server, host, None), "stays", reason))
            self.note(f"{server.name} {reason}.")
            self.exit_code = 1
        if args.apply and not self.exit_code:
            after = views.read(self, args, cloud)
            left = [server.name for server in after.servers if server.host == host.name]
            self.exit_code = 1 if left else 0
            self.note(f"Still on it: {', '.join(left)}." if left else f"{host.name} is empty.")
        elif not rows:
            self.note(f"{host.name} has no server.")
        if cloud and args.apply:
            self._check_cordons(cloud, host)
            enable = f"openstack compute service set --enable {host.name} nova-compute"
            self.note(f"To put it back in service: {enable}")
        return moving.Row._fields, rows

    def _check_cordons(self, cloud: Connection, host: Host) -> None:
        """Disabled in the middle of its periodic update, nova-compute writes back old traits."""
        from nvlink_sched.cloud import cordons

        now = cordons.read(cloud, host.id)
        for address in sorted(now ^ host.cordoned):
            state, verb = ("now", "uncordon") if address in now else ("no longer", "cordon")
            self.note(
                f"{address} is {state} cordoned. If nobody meant that: "
                f"nvlink-sched gpu {verb} {host.name} {address} --apply"
            )
