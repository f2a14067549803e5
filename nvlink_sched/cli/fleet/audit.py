"""``audit``."""

from __future__ import annotations

import argparse
import os

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import snapshots
from nvlink_sched.fleet import domains, findings, fleet
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.reports import audit, closures
from nvlink_sched.topology import lookup


class Audit(snapshots.GpuLister):
    """List what is wrong: split servers, leaks, dead hosts, lost GPUs, failed windows and more.

    Run as root on a GPU host, it also compares each guest's XML with Placement,
    which is the only way to see a move that took other GPUs than it was allocated.
    Exits 1 if there is a finding.
    """

    example = """
        audit
        audit --host gpu-01 --domains copies-of-xml/
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--domains",
            metavar="PATH",
            nargs="+",
            action="extend",
            default=[],
            help="libvirt domain XML, as files or folders (default: /etc/libvirt/qemu, when this "
            "machine is a GPU host of the cloud)",
        )
        parser.add_argument("--host", help="the host of those domains (default: this machine)")
        snapshots.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        if args.host and not args.domains and args.snapshot is not None:
            raise exceptions.Error(
                "--host names the host of some domains. Give them with --domains."
            )
        paths, unread = args.domains or [domains.LIBVIRT_FOLDER], "run it on a GPU host"
        before = None
        if args.domains or args.host or (args.snapshot is None and os.path.isdir(paths[0])):
            try:
                before = domains.read(paths)
            except exceptions.InputError as error:
                if args.domains or args.host:
                    raise
                unread = str(error).rstrip(".")

        snapshot = snapshots.read(self, args)
        snapshots.note_if_empty(self, snapshot)
        found = audit.findings(snapshot)
        if closed := closures.of_cloud(snapshot):
            self.note(f"Cordons, holds and windows: {len(closed)}. 'hold list' shows them.")
        host = fleet.find_host(snapshot, args.host) if args.host else _this_machine(snapshot)
        if args.domains and host is None:
            raise exceptions.Error("Say with --host which host these domains are from.")
        if host and before is not None:
            # A guest that came, went or changed while the cloud was read proves nothing.
            after = before if "-" in paths else domains.read(paths)
            steady = {uuid: gpus for uuid, gpus in before.items() if after.get(uuid) == gpus}
            found += audit.compare(snapshot, host, steady)
            compared = f"Compared {len(steady)} guests of {host.name} with Placement."
        else:
            compared = f"No guest's XML was compared: {unread}."

        checked = sum(1 for server in snapshot.servers if snapshot.held(server.id))
        self.note(f"Servers with GPUs: {checked}. Findings: {len(found)}. {compared}")
        self.exit_code = 1 if found else 0
        return findings.Finding._fields, found


def _this_machine(snapshot: Snapshot) -> Host | None:
    hosts = snapshot.gpu_hosts
    # Try the service's name, and then the node's. One match is enough, and both may match.
    for names in ([host.name for host in hosts], [host.node for host in hosts]):
        name = lookup.find_name(lookup.hostname(), names)
        if name and names.count(name) == 1:
            return hosts[names.index(name)]
    return None
