"""``topology discover``, ``import``, ``show`` and ``check``."""

from __future__ import annotations

import argparse
from typing import Any, Iterable, Iterator

from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments
from nvlink_sched.files import text
from nvlink_sched.model import topology as model
from nvlink_sched.topology import file, lookup, names


def indices(text: str) -> list[int]:
    found: list[int] = []
    for item in arguments.names(text):
        first, dash, last = item.partition("-")
        low, high = arguments.whole(first), arguments.whole(last if dash else first)
        if not low <= high <= model.MAX_INDEX:
            raise argparse.ArgumentTypeError(f"{item!r} is not a GPU or a range such as 0-3")
        found += range(low, high + 1)
    return found


def _add_sysfs(parser: Any) -> None:
    parser.add_argument(
        "--sysfs", default="/sys", metavar="DIR", help="where sysfs is mounted (default: /sys)"
    )


class _Derives(base.Command):
    """A command that works out groups."""

    audience = base.Audience.NO_CLOUD

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--whole-host",
            action="store_true",
            help="make all of a host's GPUs a set, even where no links join them",
        )
        parser.add_argument(
            "--skip-hidden",
            action="store_true",
            help="leave out GPUs that the vendor's driver does not see, instead of stopping",
        )
        parser.add_argument(
            "--never-split",
            action="store_true",
            help="offer directly linked GPUs only all together, not in parts or singly",
        )
        parser.add_argument(
            "--sizes",
            type=arguments.counts,
            metavar="N,...",
            help="keep only groups of these sizes",
        )
        parser.add_argument(
            "--only",
            type=indices,
            action="append",
            metavar="GPU,...",
            help="keep only this group, such as 0,2 or 0-3 (repeat for more)",
        )

    def topology(self, kinds: Iterable[model.HostKind], args: argparse.Namespace) -> model.Topology:
        from nvlink_sched.topology.assembly import direct_links, host_kinds, narrow

        if args.never_split:
            kinds = [direct_links.keep_whole(kind) for kind in kinds]
        if args.only:
            kinds = [narrow.to_groups(kind, args.only) for kind in kinds]
        if args.sizes:
            kinds = [narrow.to_sizes(kind, set(args.sizes)) for kind in kinds]
        return host_kinds.collapse(kinds)

    def remark(self, topology: model.Topology) -> None:
        from nvlink_sched.topology.assembly import host_kinds

        for line in host_kinds.remarks(topology):
            self.note(line)


def add_inputs(parser: Any) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="one host's output (- for standard input), a directory with one folder a host, "
        "or topology files to merge",
    )
    parser.add_argument("--host", help="the name in Nova of the host that the output is from")


class ReadsHosts(_Derives):
    """A command that describes hosts for a topology file."""

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--model", help="name the GPUs' model, and so their alias, yourself")
        parser.add_argument(
            "--device-type",
            choices=("type-PCI", "type-PF"),
            help="type-PF for GPUs with SR-IOV, where no input says",
        )
        parser.add_argument(
            "--nics",
            type=arguments.names,
            metavar="NIC,...",
            help="the rail NICs that go to guests, as models, addresses or RDMA names, or `none` "
            "(default: the product that is beside most GPUs)",
        )

    def choices(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.topology.assembly import assemble

        if args.host is not None:
            names.NAME.check("--host", args.host)
        if args.model is not None:
            names.SLUG.check("--model", args.model)
        nics = tuple(word.lower() for word in args.nics) if args.nics else None
        return assemble.Choices(
            args.whole_host, args.skip_hidden, args.model, args.device_type, nics=nics
        )

    def warn_of_direct_links(
        self, kinds: Iterable[model.HostKind], args: argparse.Namespace
    ) -> None:
        """Give the kinds as they were read, since --sizes and --only turn meshes into sets."""
        from nvlink_sched.topology.assembly import direct_links

        if not args.never_split:
            for warning in dict.fromkeys(filter(None, map(direct_links.warning, kinds))):
                self.note(warning)

    def read_inputs(self, args: argparse.Namespace) -> list[model.HostKind]:
        from nvlink_sched.topology.assembly import inputs

        def leave_out(error: Exception) -> None:
            self.note(f"Left out: {error}")
            self.exit_code = 1

        return inputs.kinds(args.files, args.host, self.choices(args), self.note, leave_out)


class _Writes(ReadsHosts):
    """A command that writes a topology file."""

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "-o", "--output", metavar="FILE", help="write here instead of to standard output"
        )

    def _merged(self, topology: model.Topology, args: argparse.Namespace) -> str:
        """The output file's text, with its hosts replaced. The diff is shown."""
        from nvlink_sched.topology import edit

        before = text.read(args.output)
        editor = edit.Editor(before, args.output, self.note)
        if editor.topology.hosts and all(kind.hosts for kind in topology.kinds):
            editor.add(topology.kinds, keep_models=not args.model)
            after, _ = editor.result()
        else:
            after = file.dump(topology)
        for line in edit.diff(before, after, args.output).splitlines():
            self.note(line)
        return after

    def write(self, kinds: Iterable[model.HostKind], args: argparse.Namespace) -> None:
        from nvlink_sched.topology.assembly import host_kinds

        kinds = list(kinds)
        topology = host_kinds.mark_odd(self.topology(kinds, args))
        self.remark(topology)
        self.warn_of_direct_links(kinds, args)
        if args.output:
            file.save(topology, args.output, lambda: self._merged(topology, args))
        else:
            self.app.stdout.write(file.dump_checked(topology))


class Discover(_Writes):
    """Write the topology file of this host, while the vendor's driver holds its GPUs."""

    example = """
        topology discover -o gpu-01.yaml
        topology discover --partitions fmpm-l.json --sizes 2,8
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--host", help="this host's name in Nova (default: its host name)")
        parser.add_argument(
            "--partitions",
            metavar="FILE",
            help="saved output of `fmpm -l` (default: run it, if it is on the PATH)",
        )
        _add_sysfs(parser)

    def take_action(self, args: argparse.Namespace) -> None:
        from nvlink_sched.topology.assembly import assemble
        from nvlink_sched.topology.discovery import discover

        args.host = args.host or lookup.hostname()
        choices = self.choices(args)
        survey = discover.survey(args.sysfs, args.partitions, self.note)
        self.write([assemble.kind(survey, args.host, choices)], args)


class Import(_Writes):
    """Write a topology file from saved output of nvidia-smi, fmpm, lspci, rocm-smi or amd-smi.

    Exits 1 if some hosts' folders could not be read. The others are written.
    """

    example = """
        topology import topo.txt query.txt --host gpu-01 -o topology.yaml
        topology import hosts/ -o topology.yaml
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add_inputs(parser)

    def take_action(self, args: argparse.Namespace) -> None:
        self.write(self.read_inputs(args), args)


class Show(_Derives, base.Lister):
    """List the groups and slices in topology files, or in output that `topology import` takes."""

    example = """
        topology show topology.yaml
        topology show topo.txt -f json
        topology show topology.yaml --rails
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("files", nargs="+", metavar="FILE", help="- is standard input")
        parser.add_argument(
            "--rails",
            action="store_true",
            help="list each PCIe switch with its GPUs and NICs, instead of the groups",
        )

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.topology.assembly import assemble, inputs

        choices = assemble.Choices(args.whole_host, args.skip_hidden, groups_only=True)
        kinds = inputs.kinds(args.files, None, choices, self.note)
        topology = self.topology(kinds, args)
        self.remark(topology)
        if args.rails:
            columns = ("host_kind", "rail", "numa_node", "gpus", "addresses", "nics", "nic_models")
            return columns, [row for kind in topology.kinds for row in _rail_rows(kind)]
        if any(gpu.rail is not None for kind in topology.kinds for gpu in kind.gpus):
            self.note("`topology show --rails` lists the rails and their NICs.")
        rows: list[tuple[object, ...]] = []
        for kind in topology.kinds:
            gpus = {gpu.index: gpu for gpu in kind.gpus}
            for gpu, slicing in kind.sliced:
                gpu_model = slicing.model(gpu.model)
                rows.append((kind.name, "slices", [gpu.index], gpu_model, slicing.vfs))
            for word, groups in (("mesh", kind.unsliced.meshes), ("set", kind.unsliced.sets)):
                for group in model.in_order(groups):
                    addresses = [gpus[index].address for index in group if gpus[index].address]
                    gpu_model = gpus[group[0]].model
                    rows.append((kind.name, word, list(group), gpu_model or None, addresses))
        return ("host_kind", "kind", "gpus", "model", "addresses"), rows


def _rail_rows(kind: model.HostKind) -> Iterator[tuple[object, ...]]:
    for rail in sorted({gpu.rail for gpu in kind.gpus if gpu.rail is not None}):
        gpus = [gpu for gpu in kind.gpus if gpu.rail == rail]
        nics = [nic for nic in kind.nics if nic.rail == rail]
        yield (
            kind.name,
            rail,
            gpus[0].numa_node,
            [gpu.index for gpu in gpus],
            [gpu.address for gpu in gpus if gpu.address],
            [nic.address for nic in nics],
            sorted({nic.model for nic in nics}),
        )


class Check(base.Lister):
    """Compare a topology file with this host's sysfs. Works after vfio-pci has taken the GPUs."""

    audience = base.Audience.NO_CLOUD
    example = "topology check topology.yaml"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("files", nargs="+", metavar="FILE", help="a topology file")
        parser.add_argument("--host", help="this host's name in the file (default: its host name)")
        _add_sysfs(parser)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.topology.discovery import check, sysfs

        topology = file.load(*args.files)
        host = lookup.own_name(topology, args.host or lookup.hostname())
        kind, root = lookup.kind_of(topology, host), args.sysfs
        rows = check.compare(kind, sysfs.devices(root), sysfs.vgpu_types(root))
        self.exit_code = int(any(row.status == "error" for row in rows))
        return check.Row._fields, rows
