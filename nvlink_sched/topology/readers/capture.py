"""Terminal output, with what copying and pasting added taken off."""

from __future__ import annotations

import re
from typing import NamedTuple

from nvlink_sched.topology.survey import Place

MAX_LINES = 100_000
MAX_LINE = 4096
"""Line readers see this much of a line. A row of the largest matrix is far shorter."""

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
    """Those that are not empty, stripped."""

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


def number(text: str) -> int | None:
    """None for ``N/A`` and the like."""
    return int(text) if re.fullmatch("[0-9]{1,15}", text) else None
