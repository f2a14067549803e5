"""Types and shared options for argparse: lists, counts, sizes, durations, times and zones."""

from __future__ import annotations

import argparse
import datetime
import math
import re
from typing import Any

_MIB = {"m": 1, "g": 1024, "t": 1024**2}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"


def add_zone(parser: argparse._ActionsContainer, dest: str, meaning: str) -> None:
    """Add the option for an availability zone, in both spellings that every command takes."""
    parser.add_argument("--availability-zone", "--zone", dest=dest, metavar="ZONE", help=meaning)


def names(text: str) -> list[str]:
    found = [name.strip() for name in text.split(",")]
    if not all(found):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty name; write them as a,b")
    return found


def whole(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def count(text: str) -> int:
    if whole(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def number(text: str) -> float:
    """A number above 0, such as ``3`` or ``0.5``."""
    if not re.fullmatch(_NUMBER, text.strip()) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 3 or 0.5")
    return float(text)


def counts(text: str) -> list[int]:
    return [count(item) for item in names(text)]


def mib(text: str) -> int:
    """``40G``, ``40GB`` and ``40GiB`` are all 40960, as on a GPU's data sheet."""
    match = re.fullmatch(f"({_NUMBER}) ?([mgt])(?:i?b|i)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with a unit, such as 40G or 512M")
    return math.ceil(float(match[1]) * _MIB[match[2]])


def seconds(text: str) -> float:
    """``90``, ``90s``, ``15m``, ``1h30m`` or ``2d``."""
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    if not re.fullmatch(f"({_NUMBER}[smhd])+", plain):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration, such as 90s, 15m or 1h30m")
    return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(f"({_NUMBER})([smhd])", plain))


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key.strip(), value.strip()


def time(text: str) -> datetime.datetime:
    try:
        found = datetime.datetime.fromisoformat(re.sub("[Zz]$", "+00:00", text.strip()))
        if found.tzinfo:
            return found.astimezone(datetime.timezone.utc)
        return found.replace(tzinfo=datetime.timezone.utc)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time, such as 2026-03-01 or 2026-03-01T08:00+01:00"
        ) from None


# Keyword arguments of ``add_argument`` that many options share.
REPEATED: dict[str, Any] = {"action": "append", "default": []}
NAME_LIST: dict[str, Any] = {"action": "extend", "default": [], "type": names}
COUNT: dict[str, Any] = {"metavar": "N", "type": count}
DURATION: dict[str, Any] = {"metavar": "DURATION", "type": seconds}
