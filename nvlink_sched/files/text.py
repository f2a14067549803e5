"""Read text however it was saved."""

from __future__ import annotations

import codecs
import os
import sys

from nvlink_sched import exceptions

MAX_BYTES = 4 << 20

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> str:
    """A file's text with ``\\n`` line ends and no byte order mark. ``-`` is standard input."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(max_bytes + 1)
        else:
            with open(path, "rb") as stream:
                data = stream.read(max_bytes + 1)
    except OSError as error:
        raise exceptions.InputError(path, None, f"cannot read: {error.strerror}.") from error
    if len(data) > max_bytes:
        raise exceptions.InputError(
            path, None, f"larger than the limit of {max_bytes >> 10} KiB. Is it the right file?"
        )
    try:
        text = _decode(data)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise exceptions.InputError(path, None, "not a text file. Save it as UTF-8.")
    # Files that were joined with `cat` have a mark each, and a terminal's log ends lines twice.
    return (
        text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    )


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    for start, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if data[start::2].count(0) > len(data) // 4:
            return data.decode(encoding)
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def quote(value: str, limit: int = 60) -> str:
    """Somebody's text, made short and harmless for a one-line message."""
    return repr(value if len(value) <= limit else value[:limit] + "...")
