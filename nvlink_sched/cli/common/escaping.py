"""Keep other people's text from acting on a terminal or a spreadsheet."""

from __future__ import annotations

import re
from typing import Any

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORMULA = ("=", "+", "-", "@")


def printable(text: str) -> str:
    """Spell out every control character but the newline."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def show(value: Any, formatter: str) -> Any:
    """A value as one of cliff's formatters should get it. JSON and YAML quote for themselves."""
    if formatter in ("json", "yaml"):
        return value
    if value is None and formatter == "table":
        return ""
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        value = ", ".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = printable(value)
    if formatter == "value":
        return text.replace("\n", " ")
    return f"'{text}" if formatter == "csv" and text.lstrip().startswith(_FORMULA) else text
