"""What a tenant is told. No sentence here may name a host, a clique or another project."""

from __future__ import annotations

import enum
from typing import AbstractSet, NamedTuple

from nvlink_sched.model import slices, traits

HEADER = "X-NVLink-Refusal"
"""The middleware's 409 has the refusal's code in this header."""

_OPERATOR_MARK = "[nvlink:misconfigured]"
_SMALLER = "Try a smaller flavor, or ask your administrator."


class Code(enum.Enum):
    """Programs branch on these. The sentences may change."""

    NO_GROUP = "no-group"
    OFF_RAIL = "off-rail"
    NO_ROOM = "no-room"
    BARRED = "barred"
    TOO_MANY = "too-many"
    NO_CLIQUE = "no-clique"
    CLIQUE_FULL = "clique-full"
    JOB_SPLIT = "job-split"
    UNSAFE_MOVE = "unsafe-move"
    LAGGING = "lagging"
    STILL_HELD = "still-held"
    QUEUE_ONLY = "queue-only"
    HALF_MADE = "half-made"
    CONTENDED = "contended"
    UNAVAILABLE = "unavailable"
    MISCONFIGURED = "misconfigured"


class Refusal(NamedTuple):
    code: Code
    message: str


def needs_operator(fault_message: str) -> bool:
    """Whether a server's fault is a refusal that waiting cannot mend.

    A fault has no field for a code, so such a refusal ends in a mark that never changes.
    """
    return _OPERATOR_MARK in fault_message


def is_passing(fault_message: str) -> bool:
    """Whether a server's fault is a refusal that says nothing about the room that there is."""
    passing = (UNAVAILABLE, CELL_DOWN, CONTENDED, LAGGING, HALF_MADE)
    return any(each in fault_message for each in passing)


def _gpus(count: int, model: str) -> str:
    return f"{count} free {model} {slices.noun(model)}{'' if count == 1 else 's'}"


def no_group(model: str, count: int, free_sizes: AbstractSet[int]) -> str:
    """No host has such a group; ``free_sizes`` are the counts that would fit somewhere."""
    if not free_sizes:
        what = f"{model} {slices.noun(model)}"
        return f"No host has a free {what}. Try again later, or ask your administrator."
    head = f"No host has {_gpus(count, model)} in one NVLink group."
    if max(free_sizes) < count:
        return f"{head} The largest free group has {max(free_sizes)}. {_SMALLER}"
    *most, last = sorted(free_sizes)
    listed = f"{', '.join(map(str, most))} or {last}" if most else str(last)
    return f"{head} Free groups have {listed}. Try another flavor, or ask your administrator."


def no_room(model: str, count: int) -> str:
    """A group is free, but its host cannot take the server."""
    together = "" if count == 1 else " in one NVLink group"
    return (
        f"No host with {_gpus(count, model)}{together} meets the rest of the request "
        f"(CPUs, memory, disk, NUMA layout, other devices, zone or server group). {_SMALLER}"
    )


def barred(model: str, count: int) -> str:
    """A group is free, but a scheduler filter of the operator's keeps the request off its host."""
    together = "" if count == 1 else " in one NVLink group"
    return (
        f"Some hosts have {_gpus(count, model)}{together}, but this cloud's scheduling rules keep "
        "the request off them. They may need a reservation, or be closed to this project, image or "
        "flavor. Ask your administrator."
    )


def off_rail(model: str, count: int) -> str:
    """A group is free, but the NICs or card functions beside it are not."""
    together = "" if count == 1 else " in one NVLink group"
    return (
        f"No host with {_gpus(count, model)}{together} also has the flavor's NICs or other devices "
        "free beside them. Try a flavor without those devices, or ask your administrator."
    )


def too_many(model: str, count: int, servers: int, fit: int) -> str:
    together = "" if slices.name_of(model) else " in one NVLink group"
    return (
        f"Only {fit} of {servers} servers can each get {_gpus(count, model)}{together}. "
        "Try fewer servers or a smaller flavor, or ask your administrator."
    )


def no_clique(model: str, count: int, servers: int, fit: int) -> str:
    return (
        f"No NVLink clique has room for {servers} server{'' if servers == 1 else 's'} with "
        f"{_gpus(count, model)} each. The most that fit in one clique is {fit}. "
        "Try fewer servers or a smaller flavor, or ask your administrator."
    )


def clique_full(model: str, count: int, servers: int, fit: int) -> str:
    return (
        f"The NVLink clique that this job runs in has room for {fit} more with "
        f"{_gpus(count, model)} each, and the request is for {servers}. "
        "Try again later, or start the job anew in another server group."
    )


def because_of_holds(shortage: str, is_reserved: bool) -> str:
    """One of the sentences above, for a request that would fit if no GPU were held."""
    facts, _, _advice = shortage.partition(" Try ")
    why = "reserved" if is_reserved else "held for a queued job"
    # Nova cuts a server's fault off at 255 characters.
    return f"{facts} Idle GPUs that would do are {why}. Try 'nvlink-sched job submit'."


def unsafe_move(model: str, count: int) -> str:
    return (
        f"No host can take this move and be sure to keep its {count} {model} "
        f"GPU{'' if count == 1 else 's'} in the NVLink group allocated. "
        "Ask your administrator to set [nvlink] compute_plugin on the GPU hosts."
    )


UNAVAILABLE = "GPU availability could not be checked. Try again, or ask your administrator."
CELL_DOWN = (
    "A part of this cloud that has servers of this job does not answer, so the job's NVLink clique "
    "is not known. Try again later, or ask your administrator."
)
BAD_JOB_SIZE = "The scheduler hint nvlink_job_size must be one whole number from 1 to 99999."
QUEUE_ONLY = "Servers of this flavor start only through the queue. Use 'nvlink-sched job submit'."
HALF_MADE = "This flavor is not fully published yet. Try again shortly, or ask your administrator."
CONTENDED = "Other requests kept taking the GPUs chosen for this one. Try again."
LAGGING = (
    "The GPUs that would serve this request were freed a moment ago and are not ready yet. "
    "Try again in a minute, or ask your administrator."
)
STILL_HELD = (
    "This server's old host has not released its GPUs yet. "
    "Try again in a minute, or ask your administrator."
)
MISCONFIGURED = (
    "GPU scheduling is not set up correctly in this cloud. "
    f"Ask your administrator. {_OPERATOR_MARK}"
)
ASKED_TWICE = (
    "This flavor asks for the same devices by PCI alias and by resource class. "
    f"Ask your administrator to remove its resources: extra spec. {_OPERATOR_MARK}"
)
ONE_SLICE = (
    "A server that has a slice of a GPU can have no other slice or GPU, and this flavor asks for "
    f"more. Ask your administrator. {_OPERATOR_MARK}"
)
IMAGE_ASKS_FOR_OTHER_HOSTS = (
    "This image asks for hosts that are not set aside for your project. Use another image, or "
    f"remove its trait:{traits.PROJECT}... property."
)
JOB_SPLIT = (
    "This job's servers are already in more than one NVLink clique. "
    "Start the job anew in another server group."
)
