"""The Linux namespaces that keep real guests and their hosts apart from this machine."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
from typing import Iterator

from nvlink_sched.sandbox.layout import SandboxFiles

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_OWN_NETWORK = "/proc/thread-self/ns/net"


def new_network() -> int:
    """Make an empty network namespace, which lasts while the returned descriptor is open."""
    with in_network(_OWN_NETWORK):
        _call("unshare", _CLONE_NEWNET)
        return os.open(_OWN_NETWORK, os.O_RDONLY)


@contextlib.contextmanager
def in_network(path: str | os.PathLike[str]) -> Iterator[None]:
    """The sockets and processes that this thread makes in the block belong to that namespace."""
    with open(_OWN_NETWORK) as before, open(path) as wanted:
        _call("setns", wanted.fileno(), _CLONE_NEWNET)
        try:
            yield
        finally:
            _call("setns", before.fileno(), _CLONE_NEWNET)


def enter_host(layout: SandboxFiles, host: str) -> None:
    """Show this process a host's folder at the path that all hosts use for their own.

    A move copies a disk to the same path on another host, so Nova needs equal paths everywhere.
    """
    layout.this_host.mkdir(exist_ok=True)
    _call("unshare", _CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", layout.host(host), layout.this_host], check=True)


def _call(function: str, *arguments: int) -> None:
    # The os module has these calls only from Python 3.12.
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
