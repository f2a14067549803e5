"""The options that describe a job's servers, which ``launch`` and ``job submit`` share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from nvlink_sched import exceptions
from nvlink_sched.cli.common import arguments, selector_options
from nvlink_sched.cli.common.arguments import COUNT, REPEATED

if TYPE_CHECKING:
    from nvlink_sched.operations import jobs

_MAX_USER_DATA = 65535 // 4 * 3
"""Nova's limit, before base64."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="several servers get NAME-1, NAME-2, ...")
    selector_options.add_options(parser, need_gpus=True)

    group = parser.add_argument_group("the servers")
    add = group.add_argument
    add("--image", required=True, help="name or id")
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
    """As it is: cloud-init also takes gzip."""
    try:
        with open(path, "rb") as stream:
            data = stream.read(_MAX_USER_DATA + 1)
    except OSError as error:
        raise exceptions.InputError(path, None, f"cannot read: {error.strerror}.") from error
    if len(data) > _MAX_USER_DATA:
        raise exceptions.InputError(
            path, None, f"Nova takes at most {_MAX_USER_DATA} bytes of user data. Compress it."
        )
    return data
