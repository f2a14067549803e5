"""The options that select a flavor and describe a job's servers, which several commands share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from nvlink_sched import exceptions
from nvlink_sched.cli.common import arguments
from nvlink_sched.cli.common.arguments import COUNT, NAME_LIST, REPEATED
from nvlink_sched.fleet import selectors


def add_selector_options(parser: argparse.ArgumentParser, need_gpus: bool) -> None:
    group = parser.add_argument_group("what the job needs")
    size = group.add_mutually_exclusive_group(required=True) if need_gpus else group
    if need_gpus:
        size.add_argument("--flavor", help="this flavor, by name or id, instead of selecting one")
    size.add_argument(
        "--gpus",
        help="GPUs of each server, at least; all are of one model and in one NVLink group",
        **COUNT,
    )
    group.add_argument("--count", default=1, help="servers (default: 1)", **COUNT)
    group.add_argument(
        "--same-clique", action="store_true", help="all servers in one multi-node NVLink domain"
    )
    group.add_argument(
        "--min-gpu-memory", metavar="SIZE", type=arguments.mib, help="of each GPU, such as 40G"
    )
    group.add_argument(
        "--allow-slice", action="store_true", help="a part of a GPU will do, in place of one GPU"
    )
    for option, text in (
        ("--model", "GPU models, best first, such as a100,h100"),
        ("--vendor", "such as nvidia or amd"),
        ("--architecture", "such as hopper"),
    ):
        group.add_argument(option, metavar="NAME,...", help=text, **NAME_LIST)
    arguments.add_zone(group, "availability_zone", "only this zone")


def selector(args: argparse.Namespace) -> selectors.Selector:
    return selectors.Selector(
        gpus=args.gpus,
        models=tuple(args.model),
        min_memory_mib=args.min_gpu_memory,
        vendors=tuple(args.vendor),
        architectures=tuple(args.architecture),
        same_clique=args.same_clique or bool(vars(args).get("segment_size")),
        flavor=vars(args).get("flavor"),
        allow_slice=args.allow_slice,
    )


if TYPE_CHECKING:
    from nvlink_sched.operations import jobs


def add_server_options(parser: argparse.ArgumentParser, need_image: bool = True) -> None:
    parser.add_argument("name", metavar="NAME", help="several servers get NAME-1, NAME-2, ...")
    add_selector_options(parser, need_gpus=True)

    group = parser.add_argument_group("the servers")
    add = group.add_argument
    add("--image", required=need_image, help="name or id")
    networks = group.add_mutually_exclusive_group().add_argument
    networks("--network", help="name or id (repeatable; default: Nova chooses)", **REPEATED)
    networks("--no-network", action="store_true", help="attach no network")
    add(
        "--boot-from-volume",
        metavar="GIB",
        type=arguments.count,
        help="boot each from a new volume of this size, which is deleted with the server",
    )
    add(
        "--segment-size", help="for a job larger than a clique: keep each N servers in one", **COUNT
    )
    add("--key-name", metavar="KEY", help="the keypair to log in with")
    add("--security-group", metavar="GROUP", help="name or id (repeatable)", **REPEATED)
    add("--server-group", metavar="GROUP", help="join this group; later servers can too")
    add("--user-data", metavar="FILE", help="for cloud-init")
    add("--use-config-drive", action="store_true", help="attach a config drive")
    add("--property", metavar="KEY=VALUE", type=arguments.pair, help="metadata", **REPEATED)


def job(args: argparse.Namespace) -> jobs.Job:
    from nvlink_sched.operations import jobs

    return jobs.Job(
        name=args.name,
        count=args.count,
        image=args.image,
        networks=None if args.no_network else tuple(args.network),
        key_name=args.key_name,
        security_groups=tuple(args.security_group),
        server_group=args.server_group,
        zone=args.availability_zone,
        user_data=None if args.user_data is None else _user_data(args.user_data),
        config_drive=args.use_config_drive,
        metadata=dict(args.property),
        timeout_s=args.timeout,
        volume_gib=args.boot_from_volume,
        segment_size=args.segment_size,
    )


def _user_data(path: str) -> bytes:
    """Read the file as bytes, since cloud-init also takes gzip."""
    from nvlink_sched.queue.schema import MAX_USER_DATA

    try:
        with open(path, "rb") as stream:
            data = stream.read(MAX_USER_DATA + 1)
    except OSError as error:
        raise exceptions.InputError.unreadable(path, error) from error
    if len(data) > MAX_USER_DATA:
        raise exceptions.InputError(
            path, None, f"Nova takes at most {MAX_USER_DATA} bytes of user data. Compress it."
        )
    return data
