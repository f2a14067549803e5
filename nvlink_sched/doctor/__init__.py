"""Check a cloud and its nova.conf files against the topology."""

from __future__ import annotations

from nvlink_sched.doctor import aliases, devices, flavors, guests, hosts, options, slices
from nvlink_sched.doctor.evidence import Evidence, Finding, Service

__all__ = ["Evidence", "Finding", "Service", "examine"]


def examine(evidence: Evidence) -> list[Finding]:
    """Run every check. A finding comes once, although services may share a file."""
    checks = (
        options.check,
        aliases.check,
        devices.check,
        slices.check_vgpus,
        slices.check,
        hosts.check,
        flavors.check,
        guests.check,
        flavors.check_blazar,
    )
    return list(dict.fromkeys(finding for check in checks for finding in check(evidence)))
