"""``doctor``."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import nova_conf_options, snapshots
from nvlink_sched.files.lists import listed
from nvlink_sched.topology import file

if TYPE_CHECKING:
    from nvlink_sched.doctor.evidence import Evidence, Finding


class Doctor(nova_conf_options.Paragraphs):
    """Check the cloud and its nova.conf files against the topology, and say what to mend.

    It checks what it is given, and says what it could not. Exits 1 if there is a finding.
    """

    example = """
        doctor topology.yaml --controller /etc/nova/nova.conf --computes copies/
        doctor topology.yaml --no-cloud --compute gpu-01=/etc/nova/nova.conf
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("files", nargs="*", metavar="TOPOLOGY", help="a topology file")
        parser.add_argument("--no-cloud", action="store_true", help="check only the files")
        snapshots.add_options(parser)
        nova_conf_options.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        from nvlink_sched import doctor

        topology = file.load(*args.files) if args.files else None
        services = nova_conf_options.services(args, topology)
        if args.no_cloud and args.snapshot is not None:
            raise exceptions.Error("--snapshot is a cloud to check. Leave it or --no-cloud out.")
        if args.no_cloud and not services:
            raise exceptions.Error("There is nothing to check. Give --controller or --compute.")
        snapshot = None if args.no_cloud else snapshots.read(self, args)
        evidence = doctor.Evidence(topology, services, snapshot)
        found = doctor.examine(evidence)
        self.note(f"Findings: {len(found)}.{_unchecked(evidence)}")
        self.exit_code = 1 if found else 0
        return doctor.Finding._fields, found

    def paragraph(self, row: Finding) -> tuple[str, str, str]:
        return f"{row.where} [{row.check}]", row.problem, row.remedy


def _unchecked(evidence: Evidence) -> str:
    from nvlink_sched.doctor.evidence import CONTROLLERS

    inputs = {"the cloud": evidence.snapshot, "the topology": evidence.topology}
    missing = [name for name, value in inputs.items() if value is None]
    missing += [f"nova-{role}'s nova.conf" for role in CONTROLLERS if not evidence.running(role)]
    given = (evidence.kind(service.host) for service in evidence.running("compute"))
    seen = {found[1] for found in given if found}
    hosts = [name for kind in evidence.kinds for name in kind.hosts if name not in seen]
    if hosts or not evidence.running("compute"):
        missing.append(f"the nova.conf of {listed(hosts, 3) or 'any compute'}")
    return f" Not checked: {'; '.join(missing)}." if missing else ""
