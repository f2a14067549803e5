"""Unix times as text, always in UTC."""

from __future__ import annotations

import datetime


def _utc(unix: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(int(unix), datetime.timezone.utc)


def iso(unix: float) -> str:
    """For a column or a field."""
    return _utc(unix).isoformat()


def zulu(unix: float) -> str:
    """For a server's metadata, which scripts in guests parse."""
    return f"{_utc(unix):%Y-%m-%dT%H:%M:%SZ}"


def in_words(unix: float) -> str:
    """For a sentence."""
    return f"{_utc(unix):%F %T} UTC"
