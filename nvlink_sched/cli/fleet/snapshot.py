"""``snapshot save``."""

from __future__ import annotations

import argparse

from nvlink_sched.cli import base
from nvlink_sched.cli.common import snapshots
from nvlink_sched.files import atomic


class Save(base.Command):
    """Save what the views need of a cloud to a file.

    The file names hosts, projects and servers, so only its owner may read it.
    """

    example = """
        snapshot save fleet.json
        capacity --snapshot fleet.json
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE", help="where to write it; - is standard output")
        snapshots.add_options(parser, offline=False)

    def take_action(self, args: argparse.Namespace) -> None:
        from nvlink_sched.fleet import snapshot_file

        snapshot = snapshots.read(self, args)
        if args.file == "-":
            self.app.stdout.write(snapshot_file.dump(snapshot))
            return
        atomic.write(args.file, snapshot_file.dump(snapshot), 0o600)
        self.note(
            f"Saved {len(snapshot.gpu_hosts)} GPU hosts, {len(snapshot.gpus)} GPUs and "
            f"{len(snapshot.servers)} servers to {args.file}."
        )
