"""``flavor publish`` and ``flavor export``."""

from __future__ import annotations

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, snapshots
from nvlink_sched.cli.common.arguments import COUNT, NAME_LIST
from nvlink_sched.cloud import projects
from nvlink_sched.files import atomic
from nvlink_sched.fleet.processors import ByHost
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.operations.publish import catalog, export, isolation, plan, scope

if TYPE_CHECKING:
    from openstack.connection import Connection


def _read(command: base.Command, cloud: Connection) -> tuple[Snapshot, ByHost]:
    from nvlink_sched.cloud import calls, processors

    snapshot = snapshots.read_cloud(command, cloud)
    if snapshot.unseen:
        raise exceptions.Error(
            "Flavors are sized by every host's CPUs, which Nova does not show while a cell is "
            "down. Try again when it is back."
        )
    return snapshot, processors.read(calls.Calls(cloud))


class Publish(base.Lister):
    """Make a flavor for each GPU model and count that the cloud can serve.

    Shows its plan, and acts with --apply. A run that names only models, or only
    hosts, changes just those. Exits 1 if a flavor is blocked: it belongs to
    someone else, or no host could start it.
    """

    example = """
        flavor publish
        flavor publish --model h100 --gpus 4,8 --project research --apply
        flavor publish --rail-nics --apply
        flavor publish --catalog flavors.yaml --prune --apply
        flavor publish --isolate --dedicate research=gpu01,gpu02 --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--apply", action="store_true", help="carry the plan out")
        parser.add_argument(
            "--prune", action="store_true", help="delete the published flavors not asked for"
        )
        parser.add_argument("--catalog", metavar="FILE", help="the flavors to publish, in YAML")

        flavors = parser.add_argument_group("flavors, without a catalog")
        add = flavors.add_argument
        add("--model", metavar="NAME,...", help="default: every model", **NAME_LIST)
        add(
            "--gpus",
            metavar="N,...",
            help="default: those of 1,2,4,8 that a host can serve",
            **{**NAME_LIST, "type": arguments.counts},
        )
        add("--name", default=catalog.DEFAULT_NAME, help="default: %(default)s")
        share = "default: one GPU's share of its host"
        add("--vcpus-per-gpu", help=share, **COUNT)
        add("--ram-mib-per-gpu", help=share, **COUNT)
        disk: dict[str, Any] = {"metavar": "N", "type": arguments.whole}
        disks = flavors.add_mutually_exclusive_group()
        disks.add_argument("--disk-gib", help="default: the smallest server's share", **disk)
        disks.add_argument("--disk-gib-per-gpu", help="then servers resize only upwards", **disk)
        repeated: dict[str, Any] = {"action": "append", "default": [], "type": arguments.pair}
        add("--property", metavar="KEY=VALUE", help="an extra spec (repeatable)", **repeated)
        add("--project", metavar="NAME,...", help="who may use them (default: all)", **NAME_LIST)
        add("--rail-nics", action="store_true", help="add the RDMA NICs on the GPUs' PCIe switches")

        hosts = parser.add_argument_group("hosts; what is not named stays as it is")
        add = hosts.add_mutually_exclusive_group().add_argument
        switch: dict[str, Any] = {"dest": "isolate", "action": "store_const"}
        add("--isolate", const=True, help="keep other flavors off the GPU hosts", **switch)
        add("--no-isolate", const=False, help="let them on again", **switch)
        add = hosts.add_argument
        add("--dedicate", metavar="PROJECT=HOST,...", help="set hosts aside", **repeated)
        add("--release", metavar="PROJECT,...", help="share a project's hosts again", **NAME_LIST)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.operations.publish import publisher

        wanted = _catalog(args)
        cloud = self.connect()
        snapshot, known = _read(self, cloud)
        # A deleted project's hosts can still be released, by its id.
        names = {**{key: key for key in isolation.dedicated_now(snapshot)}, **snapshot.projects}
        wanted = wanted.with_project_ids(lambda given: projects.id_of(names, given))
        writer = publisher.Publisher(cloud)
        in_scope: scope.InScope = scope.everything
        names_hosts = wanted.dedicated or wanted.isolate is not None
        if args.model:
            in_scope = scope.of_models(snapshot, args.model)
        elif names_hosts and not args.catalog and wanted.entries == (catalog.Entry(),):
            wanted, in_scope = scope.of_hosts(snapshot, wanted, known)
        steps, notes = plan.make(
            snapshot, writer.custom_traits(), wanted, args.prune, known, in_scope
        )
        if args.apply:
            steps = list(writer.apply(steps))

        changes = sum(step.action not in plan.IDLE for step in steps)
        blocked = sum(step.action == plan.BLOCKED for step in steps)
        self.exit_code = 1 if blocked else 0
        for note in notes:
            self.note(note)
        if not changes:
            self.note(f"Changes blocked: {blocked}." if blocked else "Nothing to change.")
        elif args.apply:
            self.note(f"Changes made: {changes}.")
        else:
            self.note(f"Changes planned: {changes}. Add --apply to make them.")
        rows = [(step.action, step.kind, step.name, step.detail) for step in steps]
        return ("action", "kind", "name", "detail"), rows


def _catalog(args: argparse.Namespace) -> catalog.Catalog:
    sizes = {f"{size}_per_gpu": getattr(args, f"{size}_per_gpu") for size in catalog.SIZES}
    sizes["disk_gib"] = args.disk_gib
    entry = catalog.Entry(
        models=tuple(model.lower() for model in args.model),
        gpus=tuple(args.gpus),
        name=args.name,
        sizes={key: amount for key, amount in sizes.items() if amount is not None},
        extra_specs=dict(args.property),
        projects=tuple(args.project),
        rail_nics=args.rail_nics,
    )
    if args.catalog is None:
        found = catalog.Catalog((entry,))
    elif entry == catalog.Entry():
        found = catalog.load(args.catalog)
    else:
        raise exceptions.Error("Describe the flavors in --catalog or in flags, not in both.")

    dedicated: dict[str, tuple[str, ...]] = dict.fromkeys(args.release, ())
    for project, hosts in args.dedicate:
        if project in args.release or not hosts:
            raise exceptions.Error(f"Either name the hosts of {project}, or --release it.")
        dedicated[project] = (*dedicated.get(project, ()), *map(str.strip, hosts.split(",")))
    return dataclasses.replace(
        found,
        isolate=found.isolate if args.isolate is None else args.isolate,
        dedicated={**found.dedicated, **dedicated},
    )


class Export(base.Command):
    """Write the catalog that describes the published flavors and the hosts set aside.

    Exits 1, and says why, if publishing that catalog would change anything.
    """

    example = """
        flavor export
        flavor export --output flavors.yaml
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--output", metavar="FILE", help="default: standard output")

    def take_action(self, args: argparse.Namespace) -> None:
        snapshot, known = _read(self, self.connect())
        found, gaps = export.describe(snapshot, known)
        names = snapshot.unique_project_names
        text = catalog.dump(found.with_project_ids(lambda key: names.get(key, key)))
        if args.output:
            atomic.write(args.output, text)
        else:
            self.app.stdout.write(text)
        for gap in gaps:
            self.note(gap)
        self.exit_code = 1 if gaps else 0
