"""What ``doctor`` and ``adopt`` share: options that name nova.conf files, and their layout."""

from __future__ import annotations

import argparse
import glob
import os
import textwrap
from typing import TYPE_CHECKING, Any, Iterable, Sequence

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import escaping
from nvlink_sched.cli.common.arguments import REPEATED
from nvlink_sched.model.topology import Topology
from nvlink_sched.topology import lookup

if TYPE_CHECKING:
    from nvlink_sched.doctor.evidence import Service
    from nvlink_sched.novaconf.parsing import NovaConf

_CONTROLLERS = ("api", "conductor", "scheduler")


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "nova.conf", "PATH is a file, or a directory of *.conf. Repeat in the order Nova reads."
    )
    options = [
        ("controller", "PATH", "read by nova-api, nova-conductor and nova-scheduler"),
        *((role, "PATH", f"read by nova-{role} alone, after those") for role in _CONTROLLERS),
        ("compute", "[HOST=]PATH", "a compute's (default HOST: its `host`, or this machine)"),
        ("computes", "DIR", "every compute's, each as DIR/HOST.conf or DIR/HOST/*.conf"),
    ]
    for name, metavar, text in options:
        group.add_argument(f"--{name}", metavar=metavar, help=text, **REPEATED)


def services(args: argparse.Namespace, topology: Topology | None) -> tuple[Service, ...]:
    from nvlink_sched.doctor.evidence import Service

    found = []
    for role in _CONTROLLERS:
        if paths := (*args.controller, *getattr(args, role)):
            found.append(Service(role, paths, _read(paths)))
    for host, own in _computes(args, topology).items():
        found.append(Service("compute", tuple(own), _read(own), host))
    return tuple(found)


def _read(paths: Sequence[str]) -> NovaConf:
    from nvlink_sched.novaconf import parsing

    if "-" in paths:
        raise exceptions.Error("nova.conf cannot come from standard input. Save it to a file.")
    conf = parsing.read(*paths)
    if not conf.files:
        raise exceptions.InputError(paths[-1], None, "this directory has no *.conf file.")
    return conf


def _computes(args: argparse.Namespace, topology: Topology | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for folder in args.computes:
        inside = glob.escape(folder)
        files = glob.glob(os.path.join(inside, "*.conf"))
        folders = set(map(os.path.dirname, glob.glob(os.path.join(inside, "*", "*.conf"))))
        if not files and not folders:
            raise exceptions.InputError(folder, None, "it has no HOST.conf and no HOST/*.conf.")
        for path in sorted([*files, *folders]):
            name = os.path.basename(path)
            found.setdefault(name if path in folders else name[: -len(".conf")], []).append(path)

    unnamed = []
    for given in args.compute:
        host, equals, path = given.partition("=")
        if equals and host and not os.path.exists(given):
            found.setdefault(host, []).append(path)
        else:
            unnamed.append(given)
    if unnamed:
        named = [each for each in _read(unnamed).all("DEFAULT", "host") if "$" not in each.raw]
        if len({each.value for each in named}) > 1:
            raise named[-1].error("these files are of several hosts. Give each as HOST=PATH.")
        host = named[0].value.partition("\n")[0] if named else lookup.hostname()
        found.setdefault(lookup.own_name(topology, host) if topology else host, []).extend(unnamed)
    return found


class Paragraphs(base.Lister):
    """Rows of sentences and of lines to paste, which the cells of a table would cut up."""

    def paragraph(self, row: Any) -> tuple[str, str, str]:
        """A row's heading, its text, and what must stay on one line."""
        raise NotImplementedError

    def produce_output(
        self, args: argparse.Namespace, column_names: Sequence[str], data: Iterable[Any]
    ) -> int:
        if args.formatter != "table" or args.columns or args.sort_columns:
            return super().produce_output(args, column_names, data)
        for row in data:
            heading, text, line = map(escaping.printable, self.paragraph(row))
            wrapped = textwrap.wrap(text, 92, break_long_words=False, break_on_hyphens=False)
            print(heading, *wrapped, *filter(None, [line]), sep="\n    ", file=self.app.stdout)
        return 0
