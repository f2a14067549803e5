"""Start, ask and end the supervisor of a sandbox."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import subprocess
import sys
import time
from typing import Any, Iterator

import psutil

from nvlink_sched import exceptions
from nvlink_sched.sandbox.layout import SandboxFiles

_TAG = "NVLINK_SANDBOX"
"""An environment variable of every process of a sandbox. It finds orphaned processes too."""

# Everything else stays out: OS_* would override the services' options, and a proxy would be used.
_INHERITED = ("LANG", "LC_ALL", "LD_LIBRARY_PATH", "PATH", "TMPDIR", "TZ", "HOME")


def launch(layout: SandboxFiles) -> subprocess.Popen[bytes]:
    """Start a supervisor in an emptied directory.

    Until it is told to detach, it ends when this process does, however that happens.
    """
    layout.claim()
    with layout.marker.open() as lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise exceptions.Error(
                f"A sandbox is already running in {layout.root}. "
                "Run `sandbox down` first, or name another directory with --dir."
            ) from None
        kill_all(layout)
        layout.reset()
        with _address(layout) as address:
            listener.bind(address)
        listener.listen()
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _INHERITED or name.startswith("PYTHON")
        }
        # Without SPT_NOENV, a worker that sets its title overwrites the tag.
        environment.update({_TAG: str(layout.root), "SPT_NOENV": "1", "PYTHONUNBUFFERED": "1"})
        passed = (listener.fileno(), lock.fileno())
        with layout.log("supervisor").open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "nvlink_sched.sandbox.supervisor", *map(str, passed)],
                cwd=layout.root,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=passed,
                start_new_session=True,
            )


def ask(layout: SandboxFiles, verb: str, *arguments: object) -> Any:
    try:
        with socket.socket(socket.AF_UNIX) as peer, _address(layout) as address:
            peer.settimeout(600)
            peer.connect(address)
            with peer.makefile("rw") as stream:
                print(json.dumps([verb, *arguments]), file=stream, flush=True)
                return json.loads(stream.readline())
    except (OSError, ValueError) as error:
        log = layout.log("supervisor")
        crashed = log.exists() and b"Traceback" in log.read_bytes()
        hint = f"See {log}." if crashed else "Run `sandbox up`."
        raise NotRunning(f"No sandbox is running in {layout.root}. {hint}") from error


class NotRunning(exceptions.Error):
    """The directory has no supervisor."""


def processes(layout: SandboxFiles) -> list[psutil.Process]:
    """Every live process of this sandbox but the caller."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_TAG) == str(layout.root) and process.pid != os.getpid():
                found.append(process)
    return found


def kill_all(layout: SandboxFiles) -> None:
    # Repeat, because a process can fork between the listing and the kill.
    while found := processes(layout):
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        while any(map(_alive, found)):
            time.sleep(0.02)


def _alive(process: psutil.Process) -> bool:
    try:
        # A process shows as a zombie as soon as its first thread has gone.
        dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return bool(process.is_running() and not dead)
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def _address(layout: SandboxFiles) -> Iterator[str]:
    """A path to the control socket that stays within the limit of 107 bytes."""
    folder = os.open(layout.run, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/control"
    finally:
        os.close(folder)
