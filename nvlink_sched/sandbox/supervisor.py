"""The process that owns a sandbox's services, and takes them with it when it ends.

It imports Nova once and forks each Nova service from itself, which is most of why a sandbox
starts quickly. For that it must stay single-threaded. ``control`` is its client.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
import traceback
from typing import Any, NoReturn

from nvlink_sched.sandbox import control, services
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.real import namespaces

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    def __init__(self, listener: socket.socket, lock: int) -> None:
        self._layout = SandboxFiles()
        self._listener = listener
        self._lock = lock
        self._reserved: list[socket.socket] = []
        self._pids: dict[str, int] = {}
        self._exits: dict[int, int] = {}
        self._attached = True

    def serve(self) -> None:
        """Answer requests until told to end, or until the starter dies without detaching."""
        while True:
            watched = [self._listener.fileno(), *([0] if self._attached else [])]
            if 0 in select.select(watched, [], [])[0]:
                return
            peer, _ = self._listener.accept()
            # A client that was interrupted halfway must not end the sandbox.
            with contextlib.suppress(OSError, ValueError), peer, peer.makefile("rw") as stream:
                peer.settimeout(10)
                verb, *arguments = json.loads(stream.readline())
                self._reap()
                print(json.dumps(getattr(self, f"do_{verb}")(*arguments)), file=stream)

    def do_detach(self) -> None:
        self._attached = False

    def do_port(self) -> int:
        """Reserve a free port. The supervisor binds it, but only a service listens on it."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self._reserved.append(holder)
        return int(holder.getsockname()[1])

    def do_network(self) -> str:
        """Make a network namespace that ends with the sandbox, and give a path to it."""
        return f"/proc/{os.getpid()}/fd/{namespaces.new_network()}"

    def do_status(self) -> dict[str, Any]:
        return {name: [pid, self._exits.get(pid)] for name, pid in self._pids.items()}

    def do_start(self, name: str, argv: list[str] | None, environment: dict[str, str]) -> None:
        self._layout.ready(name).unlink(missing_ok=True)
        if argv is None and not services.preload(name):
            argv = [sys.executable, "-m", services.__name__, name]
        pid = os.fork()
        if not pid:
            self._run_in_child(name, argv, environment)
        self._pids[name] = pid
        self._exits.pop(pid, None)

    def do_stop(self, name: str) -> None:
        """Kill a service with its workers. As in a real cloud, they keep no state in memory."""
        pid = self._pids[name]
        if pid not in self._exits:
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            self._exits[pid] = os.waitpid(pid, 0)[1]

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                self._exits[child[0]] = child[1]

    def _run_in_child(
        self, name: str, argv: list[str] | None, environment: dict[str, str]
    ) -> NoReturn:
        status = 1
        try:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            os.setpgid(0, 0)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.close(self._lock)
            for inherited in (self._listener, *self._reserved):
                inherited.close()
            log = os.open(self._layout.log(name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.environ.update(environment)
            if argv:
                os.execvp(argv[0], argv)
            services.run(name)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def main() -> None:
    listener, lock = map(int, sys.argv[1:])
    os.umask(0o077)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        Supervisor(socket.socket(fileno=listener), lock).serve()
    except Exception:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        control.kill_all(SandboxFiles())
        os._exit(0)


if __name__ == "__main__":
    main()
