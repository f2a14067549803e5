"""Maintenance windows.

A window is a trait on the root provider of each of its hosts, and has no other record:
``CUSTOM_NVLINK_WINDOW_<stage>_<start>_<end>_<hosts at a time, or 0>_<MOVE or LIST>_<the id of the
image that verifies, or 0>_<name>``. A host whose window has failed has the cause in one more trait,
``CUSTOM_NVLINK_WINDOW_NOTE_<the cause in base 32>``.
"""

from __future__ import annotations

import enum
import functools
import heapq
import re
import uuid
from typing import Iterable, Mapping, NamedTuple, Sequence

from nvlink_sched.model import times, traits

NAME = "[a-z0-9][a-z0-9-]{0,63}"
METADATA_KEY = "nvlink_maintenance"
"""In a server's metadata, where its owner and its guest can read it: see ``announcement``."""
DISABLED_REASON = "In a maintenance window of nvlink-sched"
LATEST = 10**11 - 1
"""The latest Unix time that a trait can hold."""

_NOTE = f"{traits.WINDOW}NOTE_"
_TRAIT = re.compile(
    traits.WINDOW + "(?P<stage>[A-Z]+)_(?P<start>[0-9]{1,11})_(?P<end>[0-9]{1,11})"
    "_(?P<at_a_time>[0-9]{1,9})_(?P<servers>MOVE|LIST)_(?P<image>0|[0-9A-F]{32})_(?P<name>\\w+)"
)
_BOOKING_MARGIN_S = 900
"""A host's turn in a rolling window is this much longer than its work, since it must be emptied."""


class Stage(enum.Enum):
    """In this order. The host's compute service is disabled from ``EMPTYING`` on."""

    PLANNED = "planned"
    EMPTYING = "emptying"
    READY = "ready"
    """The operator can do the work."""
    VERIFYING = "verifying"
    FAILED = "failed"
    """The host stays out of service until the operator's word."""


class Window(NamedTuple):
    """One host's part of a window."""

    name: str
    start: int
    end: int
    """In a rolling window, both times move with the host's turn."""
    stage: Stage = Stage.PLANNED
    at_a_time: int = 0
    """How many hosts a rolling window takes at once; 0 where it takes them all."""
    moves_servers: bool = False
    image: str = ""
    """The id of the image with which the host is verified before it returns."""
    failure: str = ""

    @property
    def has_begun(self) -> bool:
        return self.stage is not Stage.PLANNED

    @property
    def awaits_its_turn(self) -> bool:
        return bool(self.at_a_time) and not self.has_begun

    @property
    def length_s(self) -> int:
        return self.end - self.start

    @property
    def traits(self) -> set[str]:
        image = uuid.UUID(self.image).hex if self.image else 0
        servers = "MOVE" if self.moves_servers else "LIST"
        parts = (self.stage.name, self.start, self.end, self.at_a_time, servers, image, self.name)
        notes = [_NOTE + traits.encode_text(self.failure)] if self.failure else []
        return {traits.fact(traits.WINDOW, "_".join(map(str, parts))), *notes}

    @property
    def announcement(self) -> str:
        """The start and the end. Until its turn, a host of a rolling window has only a start."""
        known = [self.start] if self.awaits_its_turn else [self.start, self.end]
        return " ".join(map(times.zulu, known))

    def overlaps(self, other: Window) -> bool:
        """A host's turn in a rolling window may come at any time after the start."""
        first, second = sorted((self, other), key=lambda each: each.start)
        return first.awaits_its_turn or second.start < first.end


def of_host(root_traits: Iterable[str]) -> tuple[Window, ...]:
    """A host's windows: the one that has begun, and then the others by their start."""
    own = frozenset(each for each in root_traits if each.startswith(traits.WINDOW))
    return _parse(own) if own else ()


@functools.lru_cache(maxsize=4096)
def _parse(window_traits: frozenset[str]) -> tuple[Window, ...]:
    notes = (each[len(_NOTE) :] for each in sorted(window_traits) if each.startswith(_NOTE))
    failure = traits.decode_text(next(notes, "")) or ""
    found = (
        Window(
            name=traits.facts("", [match["name"]])[0],
            start=int(match["start"]),
            end=int(match["end"]),
            stage=Stage[match["stage"]],
            at_a_time=int(match["at_a_time"]),
            moves_servers=match["servers"] == "MOVE",
            image="" if match["image"] == "0" else str(uuid.UUID(match["image"])),
            failure=failure if match["stage"] == Stage.FAILED.name else "",
        )
        for match in filter(None, map(_TRAIT.fullmatch, window_traits))
        if match["stage"] in Stage.__members__
    )
    return tuple(sorted(found, key=lambda each: (not each.has_begun, each.start, each.name)))


class Member(NamedTuple):
    """A host of a window."""

    host_id: str
    window: Window
    gpus_in_use: int = 0
    booked: Sequence[tuple[float, float]] = ()
    """The start and the end of each reservation of its GPUs."""


def turns(members: Sequence[Member], now: float) -> Mapping[str, float]:
    """By host id, when each host of one window that has not begun is expected to.

    A rolling window takes the emptiest host whose turn would overlap no reservation. While one of
    its hosts has failed, no host has a turn.
    """
    waiting = [each for each in members if not each.window.has_begun]
    if not (waiting and waiting[0].window.at_a_time):
        return {each.host_id: each.window.start for each in waiting}
    if any(each.window.stage is Stage.FAILED for each in members):
        return {}
    window = waiting[0].window
    earliest = max(now, window.start)
    # A host that is late still takes up its place.
    taken = [max(each.window.end, earliest + 1) for each in members if each.window.has_begun]
    unused = [earliest] * min(window.at_a_time - len(taken), len(waiting))
    places = sorted(taken + unused)[-window.at_a_time :]

    def first_gap(member: Member, at: float) -> float:
        for start, end in sorted(member.booked):
            if start < at + window.length_s + _BOOKING_MARGIN_S and at < end:
                at = end
        return at

    waiting.sort(key=lambda each: (each.gpus_in_use, each.host_id))
    found = {}
    while waiting:
        at = heapq.heappop(places)
        unbooked = (each for each in waiting if first_gap(each, at) == at)
        member = next(unbooked, None) or min(waiting, key=lambda each: first_gap(each, at))
        waiting.remove(member)
        found[member.host_id] = first_gap(member, at)
        heapq.heappush(places, found[member.host_id] + window.length_s)
    return found
