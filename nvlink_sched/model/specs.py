"""The flavor extra specs that this project writes or reads."""

from __future__ import annotations

import re
from typing import Mapping

from nvlink_sched.model import traits

ALIAS = "pci_passthrough:alias"
INTERLOCK = f"trait:{traits.INTERLOCK}"

CLIQUE = "nvlink:clique"
"""``same``: the servers of one server group, or of one multi-create, share a clique."""

JOB_SIZE_HINT = "nvlink_job_size"
"""A scheduler hint: how many servers a server group will have, if they are created one by one."""

HOLD_HINT = "nvlink_hold"
"""A scheduler hint, with which the queue opens a job's hold to its servers."""

QUEUE = "nvlink:queue"
"""``required``: only the queue starts servers of this flavor."""

LAYOUT = "nvlink:guest_layout"
"""``mirror``: the guest sees its devices on their NUMA nodes, and under their rails' switches."""

MEDIATED_GROUP = "_nvlink_slice"
"""The suffix of the request group in which a flavor asks for a mediated slice."""
MEDIATED = f"resources{MEDIATED_GROUP}:"
"""Followed by the slice's resource class."""

# Written by ``flavor publish``. They describe a flavor; only ALIAS and MEDIATED ask for GPUs.
OWNER = "nvlink:published"
"""``true``: ``flavor publish`` made this flavor and may change it."""
MODEL = "nvlink:model"
GPUS = "nvlink:gpus"
RESOURCE_CLASS = "nvlink:resource_class"
VENDOR = "nvlink:vendor"
ARCHITECTURE = "nvlink:architecture"
MEMORY_MIB = "nvlink:gpu_memory_mib"
SLICES = "nvlink:slices_per_gpu"
"""On the flavor of a slice: the most such slices that one GPU holds."""


def alias_mentions(extra_specs: Mapping[str, str]) -> list[tuple[str, int]]:
    """Each alias name and amount, in the flavor's order.

    :raises ValueError: where Nova could not read the spec either.
    """
    items = extra_specs[ALIAS].split(",") if extra_specs.get(ALIAS) else []
    return [(name.strip(), int(amount)) for name, amount in (item.split(":") for item in items)]


def alias_counts(extra_specs: Mapping[str, str]) -> dict[str, int]:
    """Devices asked for by alias name: ``h100:1,h100:1`` is two.

    :raises ValueError: where Nova could not read the spec either.
    """
    counts: dict[str, int] = {}
    for name, amount in alias_mentions(extra_specs):
        counts[name] = counts.get(name, 0) + amount
    return counts


def mediated_counts(extra_specs: Mapping[str, str]) -> dict[str, int]:
    """Mediated slices asked for, by resource class."""
    return {
        key[len(MEDIATED) :]: int(value)
        for key, value in extra_specs.items()
        if key.startswith(MEDIATED) and re.fullmatch("[1-9][0-9]{0,2}", value)
    }


def wants_mirrored_layout(extra_specs: Mapping[str, str]) -> bool:
    return extra_specs.get(LAYOUT) == "mirror"


def wants_one_clique(extra_specs: Mapping[str, str]) -> bool:
    return extra_specs.get(CLIQUE) == "same"


def is_queue_only(extra_specs: Mapping[str, str]) -> bool:
    return extra_specs.get(QUEUE) == "required"
