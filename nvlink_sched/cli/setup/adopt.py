"""``adopt``."""

from __future__ import annotations

import argparse
import os
from typing import Any

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import nova_conf_options, snapshots
from nvlink_sched.files import atomic
from nvlink_sched.files import text as textfile
from nvlink_sched.topology import file

_DEFAULT_OUTPUT = "adopted.yaml"


class Adopt(nova_conf_options.Paragraphs):
    """Plan the way in for a cloud that already runs passthrough GPUs.

    Prints the steps that are left, in order, and the servers that are already split. It
    changes nothing in the cloud. Exits 1 if something must be mended, waited for or moved.
    """

    example = """
        adopt topology.yaml --controller /etc/nova/nova.conf --computes copies/ -o adopted.yaml
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("files", nargs="+", metavar="TOPOLOGY", help="a topology file")
        parser.add_argument(
            "-o",
            "--output",
            metavar="FILE",
            help="write the topology here, with the resource classes that the cloud must keep",
        )
        snapshots.add_options(parser)
        nova_conf_options.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        from nvlink_sched import doctor
        from nvlink_sched.doctor.adopt import plan

        topology = file.load(*args.files)
        services = nova_conf_options.services(args, topology)
        if not any(service.role == "api" for service in services):
            raise exceptions.Error(
                "Only nova.conf has the aliases to keep. Give it with --controller or --api."
            )
        evidence = doctor.Evidence(topology, services, snapshots.read(self, args))
        made = plan.make(evidence, args.output or _DEFAULT_OUTPUT)
        actions = {step.action for step in made.steps}
        if "mend" in actions:
            self.note("Mend what is listed and run adopt again: the other steps depend on it.")
        elif args.output:
            _write(args.output, file.dump(made.topology))
            self.note(f"Wrote {args.output}. Use it as the topology file from now on.")
        elif "verify" in actions:
            self.note(
                f"The steps need {_DEFAULT_OUTPUT}: run this again with -o {_DEFAULT_OUTPUT}."
            )
        if not actions:
            self.note("Nothing is left to do.")
        self.exit_code = int(bool(actions.intersection(plan.NEEDS_A_PERSON)))
        return ("step", *plan.Step._fields), [(n, *step) for n, step in enumerate(made.steps, 1)]

    def paragraph(self, row: Any) -> tuple[str, str, str]:
        number, action, where, detail, command = row
        return f"{number}. {action}: {where}", detail, command and f"$ {command}"


def _write(path: str, text: str) -> None:
    if os.path.isfile(path) and textfile.read(path) not in (text, ""):
        raise exceptions.Error(f"{path} exists and differs, and is left alone. Name a new file.")
    atomic.write(path, text)
