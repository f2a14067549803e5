"""``capacity``."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, cloud_options, snapshots
from nvlink_sched.cli.common.arguments import NAME_LIST
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import facts
from nvlink_sched.reports import capacity


class Capacity(base.Lister):
    """Show how many more servers of each GPU flavor would launch.

    Each row stands alone: the flavors share the same free GPUs. Stranded GPUs are
    free, but would still be free after every server that fits had launched.

    Counted: NVLink groups, cliques, CPUs, RAM, disk, required traits, isolated
    aggregates, disabled and down hosts, and cordoned and reserved GPUs. Not
    foreseen: NUMA fit, what an image or a port asks for, server groups, other
    scheduler filters, and quotas other than GPU limits.
    """

    example = """
        capacity
        capacity --by zone --model h100 --project research
        capacity --by model --cloud east,west
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--by",
            choices=("flavor", "model", "zone", "clique", "host"),
            default="flavor",
            help="split each flavor's row by zone, clique or host, or count GPUs by model",
        )
        add("--flavor", metavar="NAME,...", help="only these flavors", **NAME_LIST)
        add("--model", metavar="NAME,...", help="only these GPU models", **NAME_LIST)
        add("--vendor", metavar="NAME,...", help="only GPUs of these vendors", **NAME_LIST)
        add("--architecture", metavar="NAME,...", help="only these GPU architectures", **NAME_LIST)
        add(
            "--min-gpu-memory",
            metavar="SIZE",
            type=arguments.mib,
            help="only GPUs with this much memory each, such as 40G",
        )
        add("--project", help="only the flavors that this project may use, up to its GPU limits")
        snapshots.add_options(parser)
        cloud_options.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        several = bool(args.clouds or args.regions)
        if several and args.snapshot is not None:
            raise exceptions.Error("Give --snapshot, or --cloud and --region, but not both.")
        if args.by == "model" and (args.flavor or args.project):
            raise exceptions.Error("--by model counts GPUs, and takes no --flavor or --project.")

        rows: list[Any] = []
        for label, fleet in self._fleets(args, several):
            try:
                rows += [(label, *row) for row in self._rows(fleet, args)]
            except exceptions.Error as error:
                if not several:
                    raise
                self.note(f"Left out {label}: {error}")
        if not rows:
            self.exit_code = 1
            self.note("Nothing matches. `flavor publish` makes flavors for the GPUs.")

        if args.by == "model":
            columns = ["cloud", *capacity.ModelRow._fields]
        else:
            columns = ["cloud", args.by, *capacity.FlavorRow._fields[1:]]
        hidden = set() if several else {0}
        if args.by == "flavor":
            hidden.add(1)
        if args.formatter == "table" and not args.columns:
            hidden.update(i for i in range(len(columns)) if {row[i] for row in rows} == {None})
        shown = [index for index in range(len(columns)) if index not in hidden]
        return [columns[i] for i in shown], [[row[i] for i in shown] for row in rows]

    def _fleets(self, args: argparse.Namespace, several: bool) -> list[tuple[str, Fleet]]:
        if not several:
            return [("", Fleet(snapshots.read(self, args)))]
        from nvlink_sched.cloud import reader

        answers = cloud_options.ask(
            self, args, lambda cloud: snapshots.with_aliases(reader.read(cloud), args)
        )
        for answer in answers:
            snapshots.note_unseen(self, answer.value)
        return [(str(answer.target), Fleet(answer.value)) for answer in answers]

    def _rows(self, fleet: Fleet, args: argparse.Namespace) -> Sequence[Sequence[Any]]:
        snapshots.note_if_empty(self, fleet.snapshot)
        wanted = facts.Filter(args.model, args.vendor, args.architecture, args.min_gpu_memory)
        for sentence in facts.unknown_models(args.model, set(fleet.demands.models.values())):
            self.note(sentence)
        classes = capacity.matching_classes(fleet, wanted)
        if args.by == "model":
            return capacity.by_model(fleet, classes)
        flavors: list[Flavor] = [fleet.flavor(name) for name in args.flavor] or fleet.flavors
        flavors = [each for each in flavors if classes.issuperset(fleet.demands.of(each).gpus)]
        for line in capacity.caveats(fleet, flavors):
            self.note(line)
        project_id = snapshots.project_id(fleet.snapshot, args.project)
        return capacity.by_flavor(fleet, args.by, flavors, project_id)
