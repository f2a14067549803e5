"""``launch``: a whole job, asked for by what it needs."""

from __future__ import annotations

import argparse
from typing import Any

from nvlink_sched.cli import base
from nvlink_sched.cli.common import cloud_options, job_options
from nvlink_sched.cli.common.arguments import DURATION
from nvlink_sched.operations import signals

_COLUMNS = ("id", "name", "status", "flavor", "model", "gpus", "addresses", "tag", "cloud")


class Launch(base.Lister):
    """Start all of a job's servers, on the first flavor and cloud where they fit.

    Waits until all are active. On any failure, and on Ctrl-C, it deletes the
    servers that it made. Exits 1 if the job does not fit.
    """

    audience = base.Audience.TENANTS
    example = """
        launch train --gpus 4 --count 8 --same-clique --image ubuntu --key-name me
        launch big --gpus 4 --count 64 --segment-size 16 --image ubuntu
        launch one --flavor gpu.h100.x2 --image ubuntu
        launch eval --gpus 1 --model a100,h100 --image ubuntu --wait-for-capacity 2h
        launch sweep --gpus 2 --min-gpu-memory 40G --image ubuntu --cloud east,west
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        job_options.add_server_options(parser)
        add = parser.add_argument_group("waiting").add_argument
        add("--wait-for-capacity", default=0, help="retry this long, such as 2h", **DURATION)
        add("--timeout", default=1800, help="for the servers to start (default: 30m)", **DURATION)
        cloud_options.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.operations import jobs, launch

        job = job_options.job(args)
        columns = (*_COLUMNS, "segment") if job.segment_size else _COLUMNS
        # cliff would refuse a misspelt --column only after the servers had started.
        self._generate_columns_and_selector(args, columns)
        with signals.interrupting():
            started = launch.start(
                job,
                job_options.selector(args),
                lambda question: cloud_options.ask(self, args, question),
                self.note,
                args.wait_for_capacity,
            )
        chosen = started.gpu_flavor
        what = (chosen.flavor.name, chosen.model, chosen.gpus)
        where = (started.tag, str(started.target))

        def row(server: Any) -> tuple[object, ...]:
            segment = [int(server["metadata"][jobs.SEGMENT_KEY])] if job.segment_size else []
            own = (server["id"], server["name"], server["status"])
            return (*own, *what, _addresses(server), *where, *segment)

        return columns, list(map(row, started.servers))


def _addresses(server: Any) -> list[str]:
    return [port["addr"] for ports in server["addresses"].values() for port in ports]
