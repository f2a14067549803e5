"""Terminal output, cleaned of what copying and pasting added."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple

from nvlink_sched.files.text import quote
from nvlink_sched.topology.survey import Place, Warn

MAX_LINES = 100_000
MAX_LINE = 16384
"""Line readers see this much of a line. The header of a CSV with every field is 7,000 long."""

# A real escape sequence, or what is left of one after `cat -v`, a log viewer or a web page.
_ESCAPE = re.compile(
    r"\x1b\[[0-9;?]{0,20}[A-Za-z]|\x1b\][^\x07\n]{0,200}\x07"
    r"|(?:\^\[|\\e|\\033|\\x1b|\\u001b|[\u241b\ufffd\u2190])?\[[0-9;]{1,12}m"
)
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
_INVISIBLE = re.compile("[\u200b-\u200f\u2060]")
_QUOTING = re.compile(r"(?m)^(?:> ?){1,5}")


class Capture(NamedTuple):
    source: str
    text: str
    lines: list[tuple[Place, str]]
    """The lines that are not empty, stripped."""

    @classmethod
    def of(cls, text: str, source: str) -> Capture:
        if text.count("\n") > MAX_LINES:
            raise Place(source).error(
                f"more than the limit of {MAX_LINES} lines. Is it the right file?"
            )
        text = _QUOTING.sub("", _INVISIBLE.sub("", _SPACES.sub(" ", _ESCAPE.sub("", text))))
        lines = [
            (Place(source, number), line.strip()[:MAX_LINE])
            for number, line in enumerate(text.split("\n"), 1)
            if line.strip()
        ]
        return cls(source, text, lines)

    def place(self, offset: int) -> Place:
        return Place(self.source, self.text.count("\n", 0, offset) + 1)


class Values:
    """A tool's fields for one GPU. A field that is present but unreadable gets a warning."""

    def __init__(self, place: Place, fields: Mapping[str, str], warn: Warn) -> None:
        self._place, self._fields, self._warn = place, fields, warn

    def text(self, key: str) -> str | None:
        # From NVIDIA's driver 610 on, a value can end in a note: "65534 [Deprecated; see ...]".
        value = re.sub(r"(?<=\S) \[[^\[\]]*\]$", "", self._fields.get(key, "").strip())
        return None if re.match(r"(?i)$|\[?(N/A|Not Supported|Unknown)", value) else value

    def matching(self, key: str, pattern: str) -> str | None:
        """The pattern's first group, in lower case."""
        value = self.text(key)
        match = re.fullmatch(pattern, value or "", re.IGNORECASE)
        if value and not match:
            self._warn(f"{self._place}: {key} is left out, since {quote(value)} cannot be read.")
        return match[1].lower() if match and match[1] else None

    def number(self, key: str, pattern: str = "([0-9]{1,15})") -> int | None:
        digits = self.matching(key, pattern)
        return None if digits is None else int(digits)


def number(text: str) -> int | None:
    """None for ``N/A`` and the like."""
    return int(text) if re.fullmatch("[0-9]{1,15}", text) else None
