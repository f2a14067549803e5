"""``--cloud`` and ``--region``, for the commands that can ask several at once."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Callable, TypeVar

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common.arguments import NAME_LIST
from nvlink_sched.cloud import fanout

if TYPE_CHECKING:
    from openstack.connection import Connection

T = TypeVar("T")


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several clouds")
    group.add_argument(
        "--cloud",
        dest="clouds",
        metavar="NAME[:REGION],...",
        help="entries of clouds.yaml to ask in parallel, in place of --os-cloud",
        **NAME_LIST,
    )
    group.add_argument(
        "--region",
        dest="regions",
        metavar="NAME,...",
        help="regions to ask, of each cloud that is given without one",
        **NAME_LIST,
    )


def targets(args: argparse.Namespace) -> list[fanout.Target]:
    """What the options name; without them, one target whose label is empty."""
    found = []
    for entry in args.clouds or [""]:
        cloud, _, region = entry.partition(":")
        for each in [region] if region else args.regions or [None]:
            found.append(fanout.Target(cloud or None, each))
    return list(dict.fromkeys(found))


def ask(
    command: base.Command, args: argparse.Namespace, question: Callable[[Connection], T]
) -> list[fanout.CloudAnswer[T]]:
    """The answers of the clouds that answered. Failures are reported on standard error.

    :raises exceptions.Error: when no cloud answered.
    """
    wanted = targets(args)
    if wanted == [fanout.Target()]:
        cloud = command.connect()
        return [fanout.CloudAnswer(wanted[0], cloud, question(cloud))]
    answers, failures = fanout.ask(wanted, lambda target: command.connect(*target), question)
    lines = [f"{failure.target}: {failure.reason}" for failure in failures]
    if not answers:
        raise exceptions.Error("\n".join(lines))
    for line in lines:
        command.note(f"Left out {line}")
    return answers
