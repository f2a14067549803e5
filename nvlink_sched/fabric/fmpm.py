"""Fabric Manager, through NVIDIA's ``fmpm`` client."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import subprocess
import time
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence, Tuple

from nvlink_sched import exceptions

# fmpm exits with Fabric Manager's negative return code, modulo 256.
_NOT_READY = (248, 234)
_MEANINGS = {
    255: "it knows no such partition",
    253: "it does not support this; is it running with FABRIC_MODE=1?",
    251: "it timed out",
    250: "fmpm was built for another version of it",
    248: "it is still initialising, or waits for the list of active partitions",
    247: "it cannot be reached",
    246: "an NVLink failed",
    234: "it is not ready",
    232: "the partition overlaps an active one",
}

Runner = Callable[[Sequence[str], float, int], Tuple[int, str]]
"""Takes a command, the seconds it has and the lock's descriptor. Gives exit status and output."""


class Failed(exceptions.Error):
    """Fabric Manager did not do what it was asked."""


class NotReady(Failed):
    """Fabric Manager is starting, or has restarted and waits for the list of active partitions."""


class Partition(NamedTuple):
    id: int
    modules: frozenset[int]
    active: bool
    bus_ids: Mapping[int, str]
    """PCI addresses by module id. Zero from H100 on. With a service VM, they are that VM's."""


class Client:
    """Valid while the lock is held, and until ``deadline`` on the monotonic clock."""

    def __init__(self, command: Sequence[str], deadline: float, lock: int, runner: Runner) -> None:
        self._command = command
        self._deadline = deadline
        self._lock = lock
        self._runner = runner

    def partitions(self) -> list[Partition]:
        return parse(self._call("list its partitions", "-l"))

    def activate(self, number: int) -> None:
        self._switch(number, True, f"activate partition {number}", "-a")

    def deactivate(self, number: int) -> None:
        self._switch(number, False, f"deactivate partition {number}", "-d")

    def restore(self, numbers: Iterable[int]) -> None:
        # fmpm reads a lone comma as no partitions, and unlike "" it survives ssh.
        listed = ",".join(map(str, sorted(numbers))) or ","
        self._call("take the list of active partitions", "--set-activated-list", listed)

    def _switch(self, number: int, active: bool, what: str, flag: str) -> None:
        """Check the result in the partition list: the codes for "already so" vary by version."""
        failure = Failed(f"Fabric Manager did not {what}, though fmpm reported success.")
        try:
            self._call(what, flag, str(number))
        except Failed as error:
            # After a failed activation, the links may be half trained, whatever the list says.
            if active or time.monotonic() >= self._deadline:
                raise
            failure = error
        if any(each.id == number and each.active for each in self.partitions()) != active:
            raise failure

    def _call(self, what: str, *arguments: str) -> str:
        problem = f"Fabric Manager did not {what}"
        seconds = self._deadline - time.monotonic()
        try:
            if seconds <= 0:
                raise TimeoutError
            status, output = self._runner([*self._command, *arguments], seconds, self._lock)
        except TimeoutError:
            raise Failed(f"{problem}: timed out. See its log, or raise --timeout.") from None
        except OSError as error:
            raise Failed(f"{problem}: cannot run {self._command[0]}: {error.strerror}.") from error
        if status == 0:
            return output
        # A wrapper such as ssh has exit codes of its own.
        meaning = _MEANINGS.get(status) if "Failed to" in output else None
        said = " ".join("".join(c if c.isprintable() else " " for c in output).split())[:200]
        message = f"{problem}: {meaning or 'fmpm failed'} (exit {status}: {said or 'no output'})."
        raise (NotReady if status in _NOT_READY else Failed)(message)


def parse(output: str) -> list[Partition]:
    """Read what ``fmpm -l`` prints."""
    try:
        # A wrapper may print a banner around it.
        listing, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
        found = []
        for entry in listing["partitionInfo"] or ():
            gpus = {int(gpu["physicalId"]): gpu.get("pciBusId", "") for gpu in entry["gpuInfo"]}
            active = bool(int(entry["isActive"]))
            found.append(Partition(int(entry["partitionId"]), frozenset(gpus), active, gpus))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Failed(f"fmpm -l printed no partition list, but {output[:80]!r}.") from error
    return sorted(found, key=lambda partition: partition.id)


def run(command: Sequence[str], seconds: float, lock: int) -> tuple[int, str]:
    """The real ``Runner``.

    If this process is killed, fmpm goes on. So fmpm shares the lock, which keeps its request from
    landing on the next owner's partition. It also has an alarm of its own, so that it cannot keep
    the lock for ever.
    """
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],
        start_new_session=True,
        preexec_fn=lambda: signal.alarm(math.ceil(seconds) + 1),
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise TimeoutError from None
    return process.returncode, output.decode(errors="replace")
