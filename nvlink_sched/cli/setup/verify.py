"""``verify``."""

from __future__ import annotations

import argparse
import functools
import pathlib
from typing import TYPE_CHECKING, Any
from urllib import parse

from nvlink_sched import exceptions
from nvlink_sched.cli.common import snapshots
from nvlink_sched.cli.common.arguments import DURATION, NAME_LIST, REPEATED
from nvlink_sched.files import atomic
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet import fleet
from nvlink_sched.model import specs
from nvlink_sched.operations import signals

if TYPE_CHECKING:
    from nvlink_sched.operations.verify.results import Result


class Verify(snapshots.GpuLister):
    """Boot servers from your image, and check their GPUs from inside.

    Boots each GPU flavor, or each group of one host, reads each guest's report
    from its console, and deletes the servers, on Ctrl-C too. It needs an
    administrator, but no network. Exits 1 unless every row has passed.
    """

    example = """
        verify --image ubuntu-cuda
        verify --image ubuntu-cuda --flavor gpu.h100.x8 --save-consoles logs/
        verify --image ubuntu-cuda --host gpu-01
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--image", required=True, help="name or id; it needs cloud-init and the GPU driver")
        add("--flavor", metavar="NAME,...", help="use only these (default: all)", **NAME_LIST)
        add("--host", help="try each group of this host, instead of each flavor")
        add("--network", help="for an image that waits for one", **REPEATED)
        add(
            "--timeout",
            default=1800,
            help="for a server to start, and again for it to report (default: 30m)",
            **DURATION,
        )
        add("--save-consoles", metavar="DIR", help="keep each server's console log here")
        snapshots.add_options(parser, offline=False)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.operations.verify import results, run, servers

        # cliff would refuse a misspelt --column only after the whole run.
        self._generate_columns_and_selector(args, results.Result._fields)
        if args.save_consoles is not None and not pathlib.Path(args.save_consoles).is_dir():
            raise exceptions.Error(f"{args.save_consoles} is not a directory. Make it first.")
        cloud = self.connect()
        snapshot = snapshots.read(self, args, cloud)
        known = fleet.Fleet(snapshot)
        flavors = [known.flavor(name) for name in dict.fromkeys(args.flavor)] or known.flavors
        if parts := [each for each in flavors if specs.SLICES in each.extra_specs]:
            self.note(f"Slices are not verified: {listed([each.name for each in parts])}.")
            flavors = [each for each in flavors if each not in parts]
        if not flavors:
            raise exceptions.Error(
                "No flavor asks for whole GPUs. Run 'nvlink-sched flavor publish'."
            )
        host = None if args.host is None else fleet.find_host(snapshot, args.host)

        made = servers.VerifyServers(
            cloud, snapshot, args.image, args.network, timeout_s=args.timeout
        )
        self.note(f"The servers of this run have the tag {made.tag}.")
        if others := made.of_other_runs():
            self.note(
                f"Servers of another run exist: {others}. If that run is over, delete those that "
                f"'openstack server list --tags {servers.TAG}' shows."
            )
        checks = run.Verifier(made, self.note, functools.partial(_save, args.save_consoles))
        with signals.interrupting():
            rows = checks.each_group(host, flavors) if host else checks.each_flavor(flavors)

        passed = sum(row.result == results.PASSED for row in rows)
        self.note(f"Passed: {passed} of {len(rows)}.")
        self.exit_code = int(passed < len(rows))
        return results.Result._fields, rows


def _save(folder: str | None, result: Result, console: str) -> None:
    if folder is not None:
        name = "_".join([result.flavor, result.host, result.gpus[0], result.gpus[-1]])
        atomic.write(pathlib.Path(folder, parse.quote(name, safe=":")[-240:] + ".log"), console)
