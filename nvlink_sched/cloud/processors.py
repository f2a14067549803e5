"""Read each host's processors from Nova's list of hypervisors."""

from __future__ import annotations

import math

from nvlink_sched.cloud import read_nova
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet import processors

_PER_NODE = ("sockets", "cores", "threads")


def read(calls: Calls) -> processors.ByHost:
    found = {}
    for node in read_nova.hypervisors(calls):
        shape = (node.get("cpu_info") or {}).get("topology") or {}
        if all(shape.get(key) for key in ("cells", *_PER_NODE)):
            cpus = math.prod(shape[key] for key in _PER_NODE)
            found[node["id"]] = processors.Processors(shape["cells"], cpus)
    return found
