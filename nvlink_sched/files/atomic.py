"""Write files whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tempfile
from typing import Iterator, Mapping

from nvlink_sched import exceptions

_ACCESS_ATTRIBUTES = ("system.posix_acl_access", "security.selinux")
"""The extended attributes that decide who may read a file."""


def write(path: str | os.PathLike[str], text: str, mode: int | None = None) -> None:
    """Replace ``path`` with ``text``.

    An existing file keeps its owner, group, access control list and SELinux label. Without
    ``mode``, it also keeps its permissions, and a new file gets 0644.
    """
    write_all({os.fspath(path): text}, mode)


def write_all(texts: Mapping[str, str], mode: int | None = None) -> None:
    """As ``write``, for several files. No file is replaced until all have been drafted."""
    drafts: dict[str, str] = {}
    try:
        for path, text in texts.items():
            # A rename would replace a device or a pipe such as /dev/stdout.
            if os.path.isfile(path) or not os.path.exists(path):
                with _reporting(path):
                    drafts[path] = _draft(os.path.realpath(path), text, mode)
        for path in [each for each in texts if each not in drafts]:
            with _reporting(path), open(path, "w", encoding="utf-8") as stream:
                stream.write(texts[path])
        for path in list(drafts):
            with _reporting(path):
                os.replace(drafts[path], os.path.realpath(path))
            del drafts[path]
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                os.unlink(draft)


@contextlib.contextmanager
def _reporting(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise exceptions.Error(f"{path}: cannot write: {error.strerror}.") from error


def _draft(target: str, text: str, mode: int | None) -> str:
    """Write a file beside ``target`` that is ready to take its place, and return its path."""
    folder, name = os.path.split(target)
    old = os.stat(target) if os.path.exists(target) else None
    if mode is None:
        mode = stat.S_IMODE(old.st_mode) if old else 0o644
    descriptor, draft = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            if old and not _may_be_planted(old, os.stat(folder)):
                _keep_owner_and_group(descriptor, old)
                _keep_access_attributes(descriptor, target)
            # This comes last, because a change of owner or of the access list changes the mode.
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    return draft


def _may_be_planted(file: os.stat_result, folder: os.stat_result) -> bool:
    """In a folder such as /tmp, anyone can create a file first, in order to own what we write."""
    is_open_to_all = folder.st_mode & stat.S_ISVTX and folder.st_mode & stat.S_IWOTH
    return bool(is_open_to_all) and file.st_uid not in (os.geteuid(), folder.st_uid)


def _keep_owner_and_group(descriptor: int, old: os.stat_result) -> None:
    """Only root can give a file away. Another user may own it if its readers can still read it."""
    for owner, group in ((old.st_uid, -1), (-1, old.st_gid)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    new = os.fstat(descriptor)
    if old.st_mode & stat.S_IROTH:
        return
    if old.st_mode & stat.S_IRGRP:
        keeps_its_readers = new.st_gid == old.st_gid
    else:
        keeps_its_readers = new.st_uid == old.st_uid
    if not keeps_its_readers:
        raise PermissionError(
            errno.EPERM,
            f"it would lose its owner and group, {old.st_uid}:{old.st_gid}. Run this as root",
        )


def _keep_access_attributes(descriptor: int, target: str) -> None:
    if not hasattr(os, "getxattr"):  # Only Linux has it.
        return
    for name in _ACCESS_ATTRIBUTES:
        value = _attribute(target, name)
        if value is not None and value != _attribute(descriptor, name):
            os.setxattr(descriptor, name, value)


def _attribute(file: str | int, name: str) -> bytes | None:
    try:
        return os.getxattr(file, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return None
        raise
