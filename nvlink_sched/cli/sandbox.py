"""``sandbox up``, ``status``, ``stop``, ``restart`` and ``down``."""

from __future__ import annotations

import argparse
import os
import shlex
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common.arguments import REPEATED
from nvlink_sched.files import text
from nvlink_sched.topology import examples, file

if TYPE_CHECKING:
    from nvlink_sched.sandbox.cloud import Sandbox
    from nvlink_sched.sandbox.options import Options

_DONE = {"nova-setup": "Nova's databases are made", "finish": "the hosts and the image are in"}


def open_sandbox(directory: Path | None) -> Sandbox:
    """The sandbox of a directory, or of a new temporary one."""
    from nvlink_sched.sandbox import requirements

    requirements.check()
    from nvlink_sched.sandbox.cloud import Sandbox

    return Sandbox(directory or tempfile.mkdtemp(prefix="nvlink-sandbox-"))


def start(sandbox: Sandbox, options: Options, note: Callable[[str], None]) -> None:
    """Bring a sandbox up, with a line for each service."""
    began = time.monotonic()

    def progress(service: str) -> None:
        note(f"{time.monotonic() - began:5.1f} s  {_DONE.get(service, f'{service} is up')}")

    note(f"Starting OpenStack on loopback in {sandbox.layout.root}, with simulated GPUs.")
    sandbox.up(options, progress, note)


class _InDirectory(base.Command):
    audience = base.Audience.NO_CLOUD

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        parser.add_argument(
            "--dir",
            type=Path,
            default=Path(state_home, "nvlink-sched", "sandbox"),
            help="the sandbox's own directory (default: $XDG_STATE_HOME/nvlink-sched/sandbox)",
        )


class Up(_InDirectory):
    """Start Keystone, Glance, Placement, Nova and the queue on loopback, with simulated GPUs."""

    example = """
        sandbox up
        sandbox up --topology rack1.yaml --dir /tmp/rack1
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add = parser.add_argument
        add(
            "--topology",
            metavar="FILE",
            action="append",
            help="the hosts to simulate; may be repeated (default: two HGX H100)",
        )
        add("--cpu-hosts", metavar="N", type=int, default=0, help="add N hosts without GPUs")
        add("--stock", action="store_true", help="run Nova without this project, on plain aliases")
        add(
            "--plain-compute",
            metavar="HOST",
            help="turn [nvlink] compute_plugin off on this host; may be repeated",
            **REPEATED,
        )
        add("--no-middleware", action="store_true", help="leave our middleware out of nova-api")
        add("--no-queue", action="store_true", help="do not run nvlink-queue")
        add("--queue-conf", metavar="FILE", help="more text for its configuration")
        add("--neutron", action="store_true", help="add Neutron, with the shared network `sandbox`")
        add("--horizon", action="store_true", help="add Horizon with the GPU panels, and Neutron")
        add(
            "--real-guests",
            action="store_true",
            help="boot Debian guests on real libvirt and QEMU, with Neutron and the metadata "
            "service; needs root",
        )
        add(
            "--second-cell",
            metavar="HOST",
            help="put this host in a second cell, cell2; may be repeated",
            **REPEATED,
        )
        add("--controller-conf", metavar="FILE", help="more nova.conf text for the controllers")
        add("--compute-conf", metavar="FILE", help="more nova.conf text for every compute")
        add(
            "--production",
            action="store_true",
            help="use MariaDB, RabbitMQ and two scheduler workers; both must be installed",
        )

    def take_action(self, args: argparse.Namespace) -> None:
        from nvlink_sched.sandbox import options

        sandbox = open_sandbox(args.dir)
        topology = file.load(*args.topology) if args.topology else examples.hgx()
        wanted = options.Options(
            options.with_hosts(topology),
            stock=args.stock,
            middleware=not args.no_middleware,
            plain_hosts=args.plain_compute,
            cpu_hosts=args.cpu_hosts,
            controller_conf=text.read(args.controller_conf) if args.controller_conf else "",
            compute_conf=text.read(args.compute_conf) if args.compute_conf else "",
            production=args.production,
            neutron=args.neutron,
            horizon=args.horizon,
            real_guests=args.real_guests,
            second_cell=args.second_cell,
            queue=not (args.no_queue or args.stock),
            queue_conf=text.read(args.queue_conf) if args.queue_conf else "",
        )
        start(sandbox, wanted, self.note)
        sandbox.detach()
        if args.horizon:
            self.note(
                f"Horizon is at {sandbox.state.url('horizon')}/. Log in as admin, alice or bob, "
                f"with the password in {sandbox.layout.clouds_yaml}."
            )
        self.note("The sandbox runs until `sandbox down`. To use it as its administrator:")
        clouds_yaml = shlex.quote(str(sandbox.layout.clouds_yaml))
        print(f"export OS_CLIENT_CONFIG_FILE={clouds_yaml} OS_CLOUD=sandbox", file=self.app.stdout)


class Status(_InDirectory, base.Lister):
    """List a sandbox's services. Exits 1 unless all are up."""

    example = "sandbox status"

    def take_action(self, args: argparse.Namespace) -> Any:
        sandbox = open_sandbox(args.dir)
        from nvlink_sched.sandbox import control

        try:
            services = sandbox.services()
        except control.NotRunning as error:
            raise exceptions.DoesNotFit(str(error)) from error
        self.exit_code = int(any(service.state != "up" for service in services))
        rows = [(*service, str(sandbox.layout.log(service.name))) for service in services]
        return ("service", "state", "pid", "url", "log"), rows


class Stop(_InDirectory):
    """Kill services, or the second cell with its database. `sandbox restart` brings them back."""

    example = """
        sandbox stop nova-compute@hgx-1
        sandbox stop cell2
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "services", metavar="SERVICE", nargs="+", help="as `sandbox status` names it, or cell2"
        )

    def take_action(self, args: argparse.Namespace) -> None:
        open_sandbox(args.dir).stop(*args.services)
        self.note("Stopped.")


class Restart(_InDirectory):
    """Restart services on their edited files. Servers and their guests stay."""

    example = """
        sandbox restart
        sandbox restart nova-scheduler nova-compute@hgx-1
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "services",
            metavar="SERVICE",
            nargs="*",
            help="as `sandbox status` names it, or cell2 (default: all of Nova)",
        )

    def take_action(self, args: argparse.Namespace) -> None:
        open_sandbox(args.dir).restart(*args.services)
        self.note("Restarted.")


class Down(_InDirectory):
    """End a sandbox's processes and delete its files, its servers included."""

    example = "sandbox down"

    def take_action(self, args: argparse.Namespace) -> None:
        sandbox = open_sandbox(args.dir)
        found = sandbox.down()
        self.note("The sandbox is down." if found else f"{sandbox.layout.root} holds no sandbox.")
