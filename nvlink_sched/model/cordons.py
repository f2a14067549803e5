"""Why and when a device was cordoned.

Placement stores no text, so that is one more trait on the host, beside the cordon itself:
``CUSTOM_NVLINK_CORDON_<FAILED or NOTE>_<address>_<Unix time>_<the reason in base 32>``.
"""

from __future__ import annotations

import re
from typing import Iterable, Iterator, NamedTuple

from nvlink_sched.model import times, traits

FAILED = f"{traits.CORDON}FAILED_"
_BY_HAND = f"{traits.CORDON}NOTE_"
_NOTE = re.compile(rf"({FAILED}|{_BY_HAND})(\w+)_([0-9]{{1,11}})_([A-Z2-7]*)")


class Note(NamedTuple):
    address: str
    failed: bool
    """nova-compute made the cordon, because the device failed a guest's start."""
    time: int
    reason: str

    @property
    def trait(self) -> str:
        head = traits.fact(FAILED if self.failed else _BY_HAND, self.address)
        return f"{head}_{self.time}_{traits.encode_text(self.reason)}"

    @property
    def since(self) -> str:
        """UTC, in ISO 8601."""
        return times.iso(self.time)


def _parsed(root_traits: Iterable[str]) -> Iterator[tuple[str, Note]]:
    for match in filter(None, map(_NOTE.fullmatch, root_traits)):
        kind, device, time, encoded = match.groups()
        if (reason := traits.decode_text(encoded)) is None:
            continue
        for address in traits.cordoned([traits.CORDON + device]):
            yield match[0], Note(address, kind == FAILED, int(time), reason)


def notes(root_traits: Iterable[str]) -> dict[str, Note]:
    """The latest note on each cordon, by address. An older release's uncordon leaves its note."""
    ours = [trait for trait in root_traits if trait.startswith(traits.CORDON)]
    cordoned = traits.cordoned(ours)
    found = sorted((note for _, note in _parsed(ours)), key=lambda note: note.time)
    return {note.address: note for note in found if note.address in cordoned}


def note_traits(root_traits: Iterable[str], addresses: Iterable[str]) -> set[str]:
    """The traits that are notes on these devices."""
    wanted = set(addresses)
    return {trait for trait, note in _parsed(root_traits) if note.address in wanted}
