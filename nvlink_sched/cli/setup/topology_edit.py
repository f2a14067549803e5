"""``topology add`` and ``remove``."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Callable

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.setup import topology
from nvlink_sched.files import atomic, text, yamlfile
from nvlink_sched.topology import names

if TYPE_CHECKING:
    from nvlink_sched.topology.edit import Editor


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topology", metavar="TOPOLOGY", help="the file to change")
    parser.add_argument("--apply", action="store_true", help="without this, only show the diff")


def edit(command: base.Command, args: argparse.Namespace, change: Callable[[Editor], None]) -> None:
    from nvlink_sched.topology import edit as editing
    from nvlink_sched.topology.assembly import host_kinds

    if args.topology == "-":
        raise exceptions.Error("TOPOLOGY is changed in place, so it must be a file.")
    before = text.read(args.topology, yamlfile.MAX_BYTES)
    editor = editing.Editor(before, args.topology, command.note)
    change(editor)
    after, changed = editor.result()
    known = set(host_kinds.remarks(editor.topology))
    for line in host_kinds.remarks(changed):
        if line not in known:
            command.note(line)
    command.app.stdout.write(editing.diff(before, after, args.topology))
    if after == before:
        command.note("The file says this already.")
    elif args.apply:
        atomic.write(args.topology, after)
    else:
        command.note("This is the change. Add --apply to make it.")


class Add(topology.ReadsHosts):
    """Add hosts to a topology file, or replace them. Its comments and other hosts stay.

    A host joins the kind that has the same hardware, or gets a new one. Exits 1 if
    a host's folder could not be read.
    """

    example = """
        topology add topology.yaml gpu-07.yaml --apply
        topology add topology.yaml topo.txt query.txt --host gpu-03 --replace
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add_options(parser)
        topology.add_inputs(parser)
        add = parser.add_argument
        add("--replace", action="store_true", help="also hosts that the file has already")
        add("--clique", metavar="NAME", help="put them in this clique")
        add("--kind", metavar="NAME", help="put them in this kind, if they have all that it offers")

    def take_action(self, args: argparse.Namespace) -> None:
        if args.clique is not None:
            names.SLUG.check("--clique", args.clique)
        kinds = self.read_inputs(args)
        found = self.topology(kinds, args)
        self.warn_of_direct_links(kinds, args)

        def change(editor: Editor) -> None:
            if not args.replace and (twice := set(found.hosts) & set(editor.topology.hosts)):
                raise exceptions.Error(f"{args.topology} has {min(twice)}. Add --replace.")
            editor.add(found.kinds, args.clique, args.kind, keep_models=not args.model)

        edit(self, args, change)


class Remove(base.Command):
    """Remove hosts from a topology file. A kind or a clique goes with its last host."""

    audience = base.Audience.NO_CLOUD
    example = "topology remove topology.yaml gpu-03 --apply"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add_options(parser)
        parser.add_argument("hosts", nargs="+", metavar="HOST")

    def take_action(self, args: argparse.Namespace) -> None:
        edit(self, args, lambda editor: editor.remove(args.hosts))
