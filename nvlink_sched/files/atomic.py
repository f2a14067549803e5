"""Write a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile

from nvlink_sched import exceptions


def write(path: str | os.PathLike[str], text: str, mode: int | None = None) -> None:
    """Replace ``path`` with ``text``.

    Without ``mode``, an existing file keeps its permissions and a new one gets 0644.
    """
    target = os.path.realpath(path)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A rename would replace a device or a pipe such as /dev/stdout.
            with open(path, "w", encoding="utf-8") as stream:
                stream.write(text)
            return
        if mode is None:
            mode = stat.S_IMODE(os.stat(target).st_mode) if os.path.exists(target) else 0o644
        _replace(target, text, mode)
    except OSError as error:
        raise exceptions.Error(f"{path}: cannot write: {error.strerror}.") from error


def _replace(target: str, text: str, mode: int) -> None:
    folder, name = os.path.split(target)
    descriptor, draft = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(descriptor)
            os.fchmod(descriptor, mode)
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
