"""Find a host by its name, and find the host's kind."""

from __future__ import annotations

import difflib
import socket
from typing import Iterable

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


def hostname() -> str:
    """What this machine calls itself, which is also Nova's default name for it."""
    return socket.gethostname()


def find_name(wanted: str, known: Iterable[str]) -> str | None:
    """The one known name of a host, where either spelling may lack the domain.

    Names in two different domains are two hosts. If several known names fit, the result is None.
    """
    names = set(known)
    if wanted in names:
        return wanted
    alike = [name for name in names if _is_same_host(name.lower(), wanted.lower())]
    return alike[0] if len(alike) == 1 else None


def _is_same_host(one: str, other: str) -> bool:
    return one in (other, other.partition(".")[0]) or other == one.partition(".")[0]


def own_name(topology: model.Topology, hostname: str) -> str:
    """This host's name in the topology, or ``hostname`` where the topology lacks it."""
    return find_name(hostname, topology.hosts) or hostname
