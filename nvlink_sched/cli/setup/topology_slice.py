"""``topology slice``."""

from __future__ import annotations

import argparse
import dataclasses
from typing import TYPE_CHECKING

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments
from nvlink_sched.cli.setup import topology, topology_edit
from nvlink_sched.files import text
from nvlink_sched.model import slices
from nvlink_sched.model import topology as model
from nvlink_sched.topology import lookup, names

if TYPE_CHECKING:
    from nvlink_sched.topology.edit import Editor
    from nvlink_sched.topology.survey import Survey


class Slice(base.Command):
    """Mark GPUs in a topology file as sliced, or as whole again, and say what that costs.

    It changes only the file. `gpu convert` then changes a running host.
    """

    audience = base.Audience.NO_CLOUD
    example = """
        topology slice topology.yaml gpu-01 --cheapest 2 --into 1g.10gb --from saved.txt
        topology slice topology.yaml gpu-01 --gpu 0 --into 12q --vgpu-type 947 --vf-offset 4
        topology slice topology.yaml gpu-01 --gpu 0,2 --whole --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        topology_edit.add_options(parser)
        add, count = parser.add_argument, arguments.count
        add("hosts", nargs="+", metavar="HOST")
        which = parser.add_mutually_exclusive_group(required=True).add_argument
        which("--gpu", type=topology.indices, metavar="GPU,...", help="these, such as 0,2 or 0-3")
        which("--cheapest", type=count, metavar="N", help="the N whole GPUs that cost least NVLink")
        what = parser.add_mutually_exclusive_group(required=True).add_argument
        what(
            "--into",
            dest="profile",
            metavar="PROFILE",
            help="MIG, such as 1g.10gb; time-sliced, such as 12q; or both, such as 1g.24gb+gfx/12q",
        )
        what("--whole", action="store_true", help="take their slices out")
        add(
            "--from",
            dest="files",
            nargs="+",
            default=[],
            metavar="FILE",
            help="saved output that gives what the options below do: `nvidia-smi mig -lgip`, "
            "`mdevctl types` or creatable_vgpu_types, and `sudo lspci -Dnnvv`",
        )
        add("--count", type=count, metavar="N", help="slices on each GPU (default: the most)")
        add("--vgpu-type", type=count, metavar="N", help="the driver's number for the profile")
        add("--form", choices=slices.FORMS, help="vf from Nova 31 on, or mdev")
        add("--vf-offset", type=count, metavar="N", help="a GPU's sriov_offset in sysfs")

    def take_action(self, args: argparse.Namespace) -> None:
        from nvlink_sched.topology import readers
        from nvlink_sched.topology.survey import Survey

        survey = Survey(self.note)
        if args.whole and args.cheapest:
            raise exceptions.Error("--whole needs --gpu.")
        if args.profile is not None:
            names.PROFILE.check("--into", args.profile)
        for path in args.files:
            if not readers.read(text.read(path), path, survey):
                raise exceptions.InputError(path, None, f"not the output of {readers.FORMATS}.")

        def change(editor: Editor) -> None:
            kinds = {host: lookup.kind_of(editor.topology, host) for host in args.hosts}
            for kind in {each.name: each for each in kinds.values()}.values():
                hosts = [host for host, own in kinds.items() if own is kind]
                editor.reslice(_changed(kind, args, survey), hosts)

        topology_edit.edit(self, args, change)


def _changed(kind: model.HostKind, args: argparse.Namespace, survey: Survey) -> model.HostKind:
    from nvlink_sched.topology.assembly import slice_cost, slicing
    from nvlink_sched.topology.hardware import slice_profiles

    profile = (args.profile or "").lower()
    chosen = args.gpu
    if args.cheapest:
        able = [gpu.index for gpu in kind.unsliced.gpus if not slice_profiles.why_not(gpu, profile)]
        if len(able) < args.cheapest:
            raise exceptions.Error(f"{kind.name} has {len(able)} whole GPUs that take {profile}.")
        chosen = slice_cost.cheapest(kind, able, args.cheapest)
    if unknown := set(chosen) - {gpu.index for gpu in kind.gpus}:
        raise exceptions.Error(f"{kind.name} has no GPU {names.ranges(unknown)}.")
    wish = slicing.Wish(
        profile, args.count, args.vgpu_type, form=args.form, vf_offset=args.vf_offset
    )

    def changed(gpu: model.GpuSpec) -> model.GpuSpec:
        if args.whole:
            return dataclasses.replace(gpu, slicing=None)
        return slicing.as_wished(gpu, wish, survey)

    gpus = (changed(gpu) if gpu.index in chosen else gpu for gpu in kind.gpus)
    return dataclasses.replace(kind, gpus=tuple(gpus))
