"""Give each request for a device a device that has the traits it asks for."""

from __future__ import annotations

from typing import AbstractSet, Sequence


def assign(wants: Sequence[AbstractSet[str]], has: Sequence[AbstractSet[str]]) -> list[int] | None:
    """For each want, the position of its own device in ``has``; None where that cannot be."""
    if len(has) >= len(wants) and all(want <= traits for want, traits in zip(wants, has)):
        return list(range(len(wants)))

    holder: dict[int, int] = {}

    def place(want: int, seen: set[int]) -> bool:
        for device, traits in enumerate(has):
            if device not in seen and wants[want] <= traits:
                seen.add(device)
                if device not in holder or place(holder[device], seen):
                    holder[device] = want
                    return True
        return False

    if not all(place(want, set()) for want in range(len(wants))):
        return None
    return sorted(holder, key=holder.__getitem__)
