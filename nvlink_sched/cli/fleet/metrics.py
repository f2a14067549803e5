"""``metrics``."""

from __future__ import annotations

import argparse
import re
import time
from typing import TYPE_CHECKING, Any, Mapping

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import snapshots
from nvlink_sched.cli.common.arguments import DURATION
from nvlink_sched.files import atomic

if TYPE_CHECKING:
    from nvlink_sched.reports.metrics import Exporter

LOOPBACK = "127.0.0.1"
PORT = 9779


def _endpoint(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:(?:\[(.+)\]|([^:]*)):)?([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not PORT or ADDRESS:PORT")
    return match[1] or match[2] or LOOPBACK, int(match[3])


class Metrics(base.Command):
    """Print the fleet's Prometheus metrics, or serve them.

    Served, they come from the last good read of the cloud, and
    nvlink_sched_read_age_seconds says how old that is. They name projects, and the
    server asks for no password.
    """

    example = """
        metrics
        metrics --serve --interval 2m
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        where = parser.add_mutually_exclusive_group()
        where.add_argument(
            "--serve",
            metavar="[ADDRESS:]PORT",
            nargs="?",
            type=_endpoint,
            const=(LOOPBACK, PORT),
            help=f"serve over HTTP until interrupted (default: {LOOPBACK}:{PORT})",
        )
        where.add_argument(
            "--output",
            metavar="FILE",
            help="replace this file in one step, for node_exporter's textfile collector",
        )
        parser.add_argument(
            "--interval",
            default=60.0,
            help="the pause between reads while serving (default: 60s)",
            **DURATION,
        )
        snapshots.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> None:
        import prometheus_client

        from nvlink_sched.reports.metrics import Exporter

        if args.interval < 1:
            raise exceptions.Error("--interval must be 1s or more.")
        cloud = self.connect() if args.snapshot is None else None
        exporter = Exporter()
        self._update(exporter, args, cloud)
        registry = prometheus_client.CollectorRegistry()
        registry.register(exporter)
        if args.serve:
            address, port = args.serve
            try:
                started = prometheus_client.start_http_server(port, address, registry)
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", None) or error
                raise exceptions.Error(f"Cannot listen on {address}:{port}: {cause}.") from error
            # Older releases of the client return nothing.
            self.note(f"Serving on {address} port {started[0].server_port if started else port}.")
            self._refresh(exporter, args, cloud)
        elif args.output:
            atomic.write(args.output, prometheus_client.generate_latest(registry).decode())
        else:
            self.app.stdout.write(prometheus_client.generate_latest(registry).decode())

    def _update(self, exporter: Exporter, args: argparse.Namespace, cloud: Any) -> None:
        snapshot = snapshots.read(self, args, cloud)
        exporter.update(snapshot, self._of_queue(cloud, snapshot.projects) if cloud else ())

    def _of_queue(self, cloud: Any, projects: Mapping[str, str]) -> list[Any]:
        from nvlink_sched.queue import client, metrics

        try:
            queue = client.Client(cloud)
            of_guests = metrics.activity_families(queue.activity(), projects)
            return [*metrics.families(queue.status(), projects), *of_guests]
        except client.NoQueue:
            return []
        except exceptions.Error as error:
            self.note(f"No figures of the queue. {error}")
            return metrics.families(None, projects)

    def _refresh(self, exporter: Exporter, args: argparse.Namespace, cloud: Any) -> None:
        while True:
            time.sleep(args.interval)
            try:
                self._update(exporter, args, cloud)
            except Exception as error:
                exporter.failures += 1
                self.note(f"Kept the last good read. {base.describe(error)}")
