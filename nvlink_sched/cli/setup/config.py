"""``config render``."""

from __future__ import annotations

import argparse
import functools
import os

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common.arguments import REPEATED
from nvlink_sched.topology import file, names


class Render(base.Command):
    """Print the nova.conf lines for the controllers, or with --host for one compute."""

    audience = base.Audience.NO_CLOUD
    example = """
        config render topology.yaml --nova-conf /etc/nova/nova.conf
        config render topology.yaml --host gpu-01
        config render topology.yaml --host gpu-01 --format bind
        config render topology.yaml --format kolla --output-dir /etc/kolla/config
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("files", nargs="+", metavar="FILE", help="a topology file")
        parser.add_argument("--host", help="render for this compute instead of the controllers")
        parser.add_argument(
            "-f",
            "--format",
            choices=(
                *("ini", "kolla", "helm", "osa", "bind", "modprobe", "driverctl"),
                *("slices", "mig-parted"),
            ),
            default="ini",
            help="nova.conf (the default); the form for Kolla-Ansible, OpenStack-Helm or "
            "OpenStack-Ansible; a host's VFIO binding: `bind` as recommended, `modprobe` or "
            "`driverctl` for every device for good; or what makes a host's slices: `slices`, a "
            "script for each boot, or a config for `mig-parted`",
        )
        parser.add_argument(
            "--nova-conf",
            metavar="FILE",
            help="keep the filters, weighers, aliases and devices in this file or directory "
            "(repeat in the order that Nova reads them)",
            **REPEATED,
        )
        where = parser.add_mutually_exclusive_group()
        where.add_argument(
            "-o", "--output", metavar="FILE", help="write here instead of to standard output"
        )
        where.add_argument(
            "--output-dir",
            metavar="DIR",
            help="write the files of the controllers and of every host, in the format's layout",
        )

    def take_action(self, args: argparse.Namespace) -> None:
        from nvlink_sched.novaconf import deployers, parsing

        host, folder = args.host, args.output_dir
        if host is not None and folder:
            raise exceptions.Error("--output-dir writes every host. Leave out --host, or use -o.")
        renderer = deployers.Renderer(
            file.load_to_deploy(*args.files),
            args.format,
            parsing.read(*args.nova_conf),
            # Each host would repeat a warning about the existing file.
            functools.lru_cache(maxsize=None)(self.note),
        )
        if folder:
            files = {os.path.join(folder, path): text for path, text in renderer.files().items()}
            deployers.write(files)
            self.app.stdout.writelines(f"{path}\n" for path in files)
            return
        if host is None:
            text = renderer.controller()
        else:
            text = renderer.compute(names.NAME.check("--host", host))
        if args.output:
            deployers.write({args.output: text})
        else:
            self.app.stdout.write(text)
        if args.nova_conf and args.format == "ini":
            self.note("Use these lines in place of the same options in your file, not beside them.")
