"""Devices that are kept for someone.

A *hold* is a trait of a host's root provider. It names some of the host's devices, and the key of
the requests that may take them. A held device may still be in use: it is then *fenced*, and nobody
else gets it even at the instant it comes free. An allocation could not do that.

A provider with several slices is named once for each that is held. So many of its free slices, or
of the next to come free, are then closed.

The trait is ``CUSTOM_NVLINK_HOLD_<kind>_<key>_<Unix time, or 0>_<a tag for each device>``. A key is
a hash of a project's id and a name. The scheduler hashes a request's own project, so no project can
use another's hold, whatever it knows.

Before the tags, a reservation that has not begun has ``FROM<Unix time>``, and a slice that one of
the reservation's own servers uses has ``AFTER<that server's tag>``.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import re
from typing import Callable, Iterable, NamedTuple

from nvlink_sched.model import slices, traits

_TAGS_PER_TRAIT = 18
"""What fits in a trait's 255 characters."""
_TRAIT = re.compile(
    traits.HOLD + "(?P<kind>[A-Z]+)_(?P<key>[0-9A-F]{24})_(?P<until>[0-9]{1,11})"
    "(?:_FROM(?P<starts>[0-9]{1,11}))?(?:_AFTER(?P<occupant>[0-9A-F]{8}))?"
    "(?P<tags>(?:_[0-9A-F]{8})+)"
)
_ENDS_TAG, _RESERVATION_TAG = "nvlink-ends-", "nvlink-reservation-"


class Kind(enum.Enum):
    WAITING = "waiting"
    """For the first job in the queue."""
    STARTING = "starting"
    RESERVATION = "reservation"
    """For a reservation, or for a project's guaranteed GPUs."""
    DEFRAG = "defrag"
    MAINTENANCE = "maintenance"
    """For the servers that verify a host before it returns from a window."""

    @property
    def is_the_queues(self) -> bool:
        return self not in (Kind.DEFRAG, Kind.MAINTENANCE)


_FIRST_SERVED = (Kind.MAINTENANCE, Kind.DEFRAG, Kind.STARTING, Kind.RESERVATION, Kind.WAITING)


class Hold(NamedTuple):
    kind: Kind
    key: str
    until: int = 0
    """The Unix time at which the hold lapses by itself; 0 for never."""
    starts: int = 0
    """When the reservation begins; 0 if it has begun, or if the hold is not for a reservation."""
    occupant: str = ""
    """The tag of the server that has the slice now. The hold counts once that server has left."""

    def has_lapsed(self, now: float) -> bool:
        return 0 < self.until <= now

    def traits(self, device_ids: Iterable[str]) -> set[str]:
        """The traits that put this hold on some providers of one host."""
        tags = sorted(map(tag, set(device_ids)))
        head = f"{traits.HOLD}{self.kind.name}_{self.key}_{self.until}"
        if self.starts:
            head += f"_FROM{self.starts}"
        if self.occupant:
            head += f"_AFTER{self.occupant}"
        offsets = range(0, len(tags), _TAGS_PER_TRAIT)
        return {"_".join([head, *tags[at : at + _TAGS_PER_TRAIT]]) for at in offsets}


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length].upper()


def tag(device_id: str) -> str:
    """Tells a provider from the others of its host. Placement's summaries have no addresses."""
    return _digest(slices.provider_of(device_id), 8)


def key_for_hint(project_id: str, hint: str) -> str:
    """Opens a hold to the project's requests with this value of the scheduler hint."""
    return _digest(f"{project_id} hint {hint}", 24)


def key_for_flavor(project_id: str, flavor_id: str) -> str:
    """Opens a hold to all of the project's requests for a flavor."""
    return _digest(f"{project_id} flavor {flavor_id}", 24)


def key_for_project(project_id: str) -> str:
    """Opens a hold to all of the project's requests, except those for a queue-only flavor."""
    return _digest(f"{project_id} guarantee", 24)


def keys_without_hint(project_id: str, flavor_id: str, is_queue_only: bool) -> frozenset[str]:
    """The keys that a request has whatever its hints."""
    of_project = () if is_queue_only else (key_for_project(project_id),)
    return frozenset((key_for_flavor(project_id, flavor_id), *of_project))


def closed_key(owner_id: str) -> str:
    """The key of a hold that no hint can open, since no project has an empty id."""
    return key_for_hint("", owner_id)


def move_tags(ends: int | None, reservation_id: str | None) -> set[str]:
    """The tags by which the queue tells Nova when a job's server ends, and where it belongs."""
    named = {_ENDS_TAG: ends, _RESERVATION_TAG: reservation_id}
    return {f"{prefix}{value}" for prefix, value in named.items() if value is not None}


def move_tags_among(server_tags: Iterable[str]) -> frozenset[str]:
    """Those of a server's tags that ``move_tags`` gives."""
    return frozenset(tag for tag in server_tags if tag.startswith((_ENDS_TAG, _RESERVATION_TAG)))


def keys_for_move(server_tags: Iterable[str], holds: Iterable[Hold]) -> set[str]:
    """A server may be moved into its own reservation, and into any that begins after it ends."""
    keys, ends = set(), None
    for each in server_tags:
        if each.startswith(_RESERVATION_TAG):
            keys.add(closed_key(each[len(_RESERVATION_TAG) :]))
        elif each.startswith(_ENDS_TAG) and each[len(_ENDS_TAG) :].isdecimal():
            ends = int(each[len(_ENDS_TAG) :])
    return {
        hold.key
        for hold in holds
        if hold.kind is Kind.RESERVATION
        and (hold.key in keys or (ends is not None and ends < hold.starts))
    }


@functools.lru_cache(maxsize=4096)
def parse(trait: str) -> tuple[Hold, tuple[str, ...]] | None:
    """A trait's hold, and the tags of its devices."""
    match = _TRAIT.fullmatch(trait)
    if match is None or match["kind"] not in Kind.__members__:
        return None
    hold = Hold(
        kind=Kind[match["kind"]],
        key=match["key"],
        until=int(match["until"]),
        starts=int(match["starts"] or 0),
        occupant=match["occupant"] or "",
    )
    return hold, tuple(match["tags"].split("_")[1:])


def traits_of_kind(root_traits: Iterable[str], kind: Kind) -> list[str]:
    prefix = f"{traits.HOLD}{kind.name}_"
    return [each for each in root_traits if each.startswith(prefix)]


def has_lapsed(trait: str, now: float) -> bool:
    parsed = parse(trait) if trait.startswith(traits.HOLD) else None
    return parsed is not None and parsed[0].has_lapsed(now)


def on_providers(
    root_traits: Iterable[str],
    providers: Iterable[str],
    now: float = 0,
    list_consumers: Callable[[str], Iterable[str]] = lambda _provider: (),
) -> dict[str, list[Hold]]:
    """For each held provider of a host, a hold for each unit, in the order that they are served.

    :param list_consumers: gives the ids of a provider's consumers. It is called only for a
        provider with a hold that has an occupant.
    """
    parsed = filter(None, (parse(each) for each in root_traits if each.startswith(traits.HOLD)))
    by_tag: dict[str, list[Hold]] = {}
    for hold, tags in sorted(parsed, key=lambda p: (_FIRST_SERVED.index(p[0].kind), p[0].key)):
        for name in () if hold.has_lapsed(now) else tags:
            by_tag.setdefault(name, []).append(hold)
    if not by_tag:
        return {}
    found = {}
    for provider in providers:
        own = by_tag.get(tag(provider), [])
        if any(hold.occupant for hold in own):
            present = set(map(tag, list_consumers(provider)))
            own = [hold for hold in own if hold.occupant not in present]
        if own:
            found[provider] = own
    return found
