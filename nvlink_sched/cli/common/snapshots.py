"""What the commands that look at a snapshot share."""

from __future__ import annotations

import argparse
import dataclasses
import re
from typing import TYPE_CHECKING, Any, Iterable, Sequence

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments
from nvlink_sched.cli.common.arguments import REPEATED
from nvlink_sched.cloud import projects
from nvlink_sched.fleet.snapshot import Snapshot

if TYPE_CHECKING:
    from openstack.connection import Connection


class GpuLister(base.Lister):
    """Rows with a ``gpus`` column of PCI addresses, which a table shortens as lspci does."""

    def produce_output(
        self, args: argparse.Namespace, column_names: Sequence[str], data: Iterable[Any]
    ) -> int:
        if args.formatter == "table" and "gpus" in column_names:
            data = [
                row._replace(gpus=" ".join(re.sub("^0000:", "", each) for each in row.gpus))
                for row in data
            ]
        return super().produce_output(args, column_names, data)


def add_options(parser: argparse.ArgumentParser, offline: bool = True) -> None:
    if offline:
        parser.add_argument(
            "--snapshot", metavar="FILE", help="read this file from `snapshot save`, not the cloud"
        )
    parser.add_argument(
        "--alias",
        metavar="NAME=CLASS[,TRAIT...]",
        type=arguments.pair,
        help="a PCI alias's resource class and the traits that it requires, for a cloud without "
        "the middleware",
        **REPEATED,
    )


def read(
    command: base.Command, args: argparse.Namespace, cloud: Connection | None = None
) -> Snapshot:
    """The snapshot that the options name: a file's, or else the cloud's."""
    if getattr(args, "snapshot", None) is None:
        return with_aliases(read_cloud(command, cloud or command.connect()), args)
    from nvlink_sched.fleet import snapshot_file

    snapshot = snapshot_file.load(args.snapshot)
    note_unseen(command, snapshot)
    return with_aliases(snapshot, args)


def read_cloud(command: base.Command, cloud: Connection) -> Snapshot:
    from nvlink_sched.cloud import reader
    from nvlink_sched.queue import client

    stream: Any = command.app.stderr
    snapshot = client.with_queue_state(cloud, reader.read(cloud, stream))
    note_unseen(command, snapshot)
    return snapshot


def is_administrator(cloud: Connection) -> bool:
    """Whether Nova's policy lets the caller see hosts. A tenant may not even reach Placement."""
    from openstack import exceptions as sdk

    from nvlink_sched.cloud.calls import Calls

    calls = Calls(cloud)
    calls.newest_version("compute")
    try:
        calls.get("compute", "/os-aggregates")
    except sdk.ForbiddenException:
        return False
    return True


def note_unseen(command: base.Command, snapshot: Snapshot) -> None:
    for sentence in snapshot.unseen:
        command.note(sentence)


def with_aliases(snapshot: Snapshot, args: argparse.Namespace) -> Snapshot:
    if not args.alias:
        return snapshot
    classes = sorted({device.resource_class for host in snapshot.hosts for device in host.devices})
    aliases, alias_traits = dict(snapshot.aliases), dict(snapshot.alias_traits)
    for alias, given in args.alias:
        name, *required = (part.strip() for part in given.split(","))
        if name not in classes:
            raise exceptions.Error(
                f"--alias {alias}={name}: no device has this resource class. "
                f"There are: {', '.join(classes) or 'none'}."
            )
        aliases[alias], alias_traits[alias] = name, frozenset(filter(None, required))
    return dataclasses.replace(snapshot, aliases=aliases, alias_traits=alias_traits)


def project_id(snapshot: Snapshot, given: str | None) -> str | None:
    """Where Keystone did not list the projects, what was given is taken for an id."""
    return projects.id_of(snapshot.projects, given) if given and snapshot.projects else given


def note_if_empty(command: base.Command, snapshot: Snapshot) -> None:
    if not snapshot.gpu_hosts:
        command.note("No host reports a GPU with the trait CUSTOM_NVLINK. `doctor` can say why.")
