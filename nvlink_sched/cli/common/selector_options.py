"""The selector options of ``flavor find``, ``launch`` and ``job submit``."""

from __future__ import annotations

import argparse

from nvlink_sched.cli.common import arguments
from nvlink_sched.cli.common.arguments import COUNT, NAME_LIST
from nvlink_sched.fleet import selectors


def add_options(parser: argparse.ArgumentParser, need_gpus: bool) -> None:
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
