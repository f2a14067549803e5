"""Read text however it was saved."""

from __future__ import annotations

import os
import sys

import charset_normalizer

from nvlink_sched import exceptions

MAX_BYTES = 4 << 20

# What terminals, editors and Windows write. More candidates would only give more wrong guesses.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> str:
    """A file's text with ``\\n`` line ends and no byte order mark. ``-`` is standard input."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(max_bytes + 1)
        else:
            with open(path, "rb") as stream:
                data = stream.read(max_bytes + 1)
    except OSError as error:
        raise exceptions.InputError.unreadable(path, error) from error
    if len(data) > max_bytes:
        raise exceptions.InputError(
            path, None, f"larger than the limit of {max_bytes >> 10} KiB. Is it the right file?"
        )
    # Many short samples, because one colour code makes the library distrust a whole sample.
    match = charset_normalizer.from_bytes(
        data, steps=20, chunk_size=32, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise exceptions.InputError(path, None, "not a text file. Save it as UTF-8.")
    # Files joined with `cat` have a byte order mark each, and a terminal's log ends lines twice.
    return (
        text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    )


def quote(value: str, limit: int = 60) -> str:
    """Untrusted text, made short and harmless for a one-line message."""
    return repr(value if len(value) <= limit else value[:limit] + "...")
