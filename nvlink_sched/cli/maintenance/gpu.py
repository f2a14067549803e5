"""``gpu cordon`` and ``gpu uncordon``."""

from __future__ import annotations

import argparse

from nvlink_sched.cli import base
from nvlink_sched.cli.common import snapshots
from nvlink_sched.fleet import fleet
from nvlink_sched.operations.maintenance import cordon


class _Change(base.Lister):
    cordon: bool

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("host", metavar="HOST")
        add("gpus", metavar="GPU", nargs="+", help="its number or PCI address, as in `host show`")
        if self.cordon:
            add(
                "--absent",
                action="store_true",
                help="`host show` does not list the address; keep it out if it returns",
            )
            add("--reason", metavar="TEXT", help="why; `host show` gives it with the time")
        add("--apply", action="store_true", help="make the change; without this, only show it")
        parser.set_defaults(alias=[], absent=False, reason="")

    def take_action(self, args: argparse.Namespace) -> base.Table:
        from nvlink_sched.cloud import cordons

        cloud = self.connect()
        snapshot = snapshots.read(self, args, cloud)
        # Any host, because all of a host's GPUs may have vanished.
        host = fleet.find_host(snapshot, args.host, snapshot.hosts)
        steps = cordon.plan(snapshot, host, args.gpus, self.cordon, args.absent, args.reason)
        changes = [step.address for step in steps if step.action != "none"]
        if not changes:
            self.note("Nothing to change.")
        elif args.apply:
            cordons.write(cloud, host.id, changes, self.cordon, args.reason)
            self.note(f"{'Cordoned' if self.cordon else 'Uncordoned'} {', '.join(changes)}.")
        else:
            self.note(base.ONLY_A_PLAN)
        for step in steps:
            if self.cordon and step.server:
                self.note(f"{step.server} keeps {step.address} until it is deleted or moved.")
        return cordon.CordonStep._fields, steps


class Cordon(_Change):
    """Take GPUs, and so the sets that hold them, out of service.

    Nothing restarts, and a server that has the GPU keeps it. The cordon lasts through
    a restart of nova-compute, and through the GPU vanishing and returning.
    """

    example = "gpu cordon gpu-01 2 --reason 'ECC errors' --apply"
    cordon = True


class Uncordon(_Change):
    """Put cordoned GPUs back in service."""

    example = "gpu uncordon gpu-01 0000:18:00.0 --apply"
    cordon = False
