"""Pass a command's log on to the console, no faster than the queue can read it there."""

import os
import string
import time
from urllib import parse

from nvlink_sched.queue.guest import frames

# Nova returns a console's last 100 KiB, so the queue misses nothing if it reads once a minute.
_BURST_BYTES, _BYTES_PER_SECOND = 32 << 10, 1 << 10
_CHUNK_BYTES = 768
_LAST_BYTES = 8 << 10
_READABLE = "".join(set(string.punctuation + " ") - set('%"\\<'))


class Output:
    """Offsets count from the start of one run. The queue shows where some were left out."""

    def __init__(self, path: str, run: int, start: int) -> None:
        self._path, self._run, self._start = path, run, start
        self._sent = 0
        self._allowance, self._counted_at = float(_BURST_BYTES), time.monotonic()

    def send_new(self) -> None:
        now = time.monotonic()
        earned = (now - self._counted_at) * _BYTES_PER_SECOND
        self._allowance, self._counted_at = min(_BURST_BYTES, self._allowance + earned), now
        length = self._length()
        if length - self._sent > _BURST_BYTES:
            self._sent = length - _LAST_BYTES
        while self._sent < length and self._allowance > 0:
            self._send_chunk(length)

    def send_last(self) -> None:
        """Send the end of the log, whatever the allowance, and even if it has been sent before."""
        self.send_new()
        length = self._length()
        self._sent = max(0, length - _LAST_BYTES)
        while self._sent < length:
            self._send_chunk(length)

    def _length(self) -> int:
        return os.path.getsize(self._path) - self._start if os.path.exists(self._path) else 0

    def _send_chunk(self, length: int) -> None:
        size = min(_CHUNK_BYTES, length - self._sent)
        with open(self._path, "rb") as log:
            log.seek(self._start + self._sent)
            text = parse.quote_from_bytes(log.read(size), _READABLE)
        self._allowance -= frames.send(kind="output", run=self._run, offset=self._sent, text=text)
        self._sent += size
