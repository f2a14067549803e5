"""Find the kind that a host is of."""

from __future__ import annotations

import difflib

from nvlink_sched import exceptions
from nvlink_sched.files import text
from nvlink_sched.model import topology as model


def kind_of(topology: model.Topology, host: str) -> model.HostKind:
    """A topology of one kind that lists no hosts stands for any host."""
    if kind := topology.kind_of(host):
        return kind
    if len(topology.kinds) == 1 and not topology.kinds[0].hosts:
        return topology.kinds[0]
    hosts = topology.hosts
    close = difflib.get_close_matches(host[:200], hosts, n=3, cutoff=0)
    known = f" It has {', '.join(close)}{', ...' if len(hosts) > 3 else '.'}" if close else ""
    raise exceptions.Error(
        f"The topology has no host {text.quote(host)}.{known} "
        "Add the host to its kind, or name another with --host."
    )


def own_name(topology: model.Topology, hostname: str) -> str:
    """This host's name in the topology, which may have its domain or lack it."""
    short = hostname.partition(".")[0]
    alike = [name for name in topology.hosts if name == short or name.partition(".")[0] == hostname]
    return alike[0] if len(alike) == 1 and not topology.kind_of(hostname) else hostname
