"""A simulated Fabric Manager behind the command line of NVIDIA's ``fmpm``.

``python -m nvlink_sched.sandbox.fmpm FILE -l`` works on the state in ``FILE``. It opens no socket.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import sys
import time
from typing import Iterable, Iterator, Sequence

from nvlink_sched.files import atomic

BAD_PARAMETER = -1
NOT_SUPPORTED = -3
UNINITIALIZED = -4
IN_USE = -7
NOT_CONFIGURED = -8
NO_CONNECTION = -9
NVLINK_ERROR = -10
ID_IN_USE = -17
ID_NOT_IN_USE = -18
OVERLAP = -24

_OPERATIONS = {
    "-l": "get partition list",
    "-a": "activate partition",
    "-d": "deactivate partition",
    "--set-activated-list": "set activated partitions",
}


@dataclasses.dataclass
class FabricState:
    partitions: list[list[int]]
    """The module ids of each partition. A partition's id is its position in this list."""
    active: list[int] = dataclasses.field(default_factory=list)
    hostname: str = "127.0.0.1"
    mode: str = "up"
    """``up``, ``down``, ``initialising``, or ``restarted``: awaiting the active partitions."""
    old_codes: bool = False
    """Answer "already active" and "not active" as older versions do."""
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    """By flag, such as ``-a``: ``error``, ``hang``, ``ignore`` (claim success and do nothing),
    ``error-after`` or ``hang-after`` (take effect first)."""


class Simulator:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)

    @property
    def command(self) -> tuple[str, ...]:
        """What stands in for ``fmpm``."""
        return (sys.executable, "-m", "nvlink_sched.sandbox.fmpm", self.path)

    def create(self, partitions: Iterable[Iterable[int]]) -> None:
        self._write(FabricState([sorted(modules) for modules in partitions]))

    def read(self) -> FabricState:
        with open(self.path, encoding="utf-8") as stream:
            return FabricState(**json.load(stream))

    @contextlib.contextmanager
    def edit(self) -> Iterator[FabricState]:
        with open(self.path + ".lock", "w", encoding="utf-8") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.read()
            before = dataclasses.asdict(state)
            yield state
            if dataclasses.asdict(state) != before:
                self._write(state)

    def run(self, command: Sequence[str], seconds: float = 0, lock: int = -1) -> tuple[int, str]:
        """A ``fabric.fmpm.Runner`` that starts no process. A hang is an instant time-out."""
        words = iter(command[len(self.command) :])
        hostname, flag, value = "127.0.0.1", "", ""
        try:
            for word in words:
                if word == "--hostname":
                    hostname = next(words)
                elif word in _OPERATIONS:
                    flag, value = word, "" if word == "-l" else next(words)
                else:
                    raise ValueError(word)
            numbers = [int(item) for item in value.split(",") if item]
            if not flag or (flag in ("-a", "-d") and len(numbers) != 1):
                raise ValueError(flag)
        except (StopIteration, ValueError):
            return BAD_PARAMETER % 256, "Invalid argument.\n"

        with self.edit() as state:
            if state.mode == "down" or hostname != state.hostname:
                return NO_CONNECTION % 256, "Failed to connect to Fabric Manager instance.\n"
            fault = state.faults.get(flag, "")
            code = _apply(state, flag, numbers) if not fault or fault.endswith("-after") else 0
        if fault.startswith("hang"):
            raise TimeoutError
        code = NVLINK_ERROR if fault.startswith("error") else code
        if code:
            return code % 256, f"Failed to {_OPERATIONS[flag]}. fmReturn: {code}\n"
        return 0, _listing(state) if flag == "-l" and not fault else ""

    def _write(self, state: FabricState) -> None:
        atomic.write(self.path, json.dumps(dataclasses.asdict(state)) + "\n")


def _apply(state: FabricState, flag: str, numbers: list[int]) -> int:
    restoring = flag == "--set-activated-list"
    if state.mode == "initialising" or (state.mode == "restarted" and not restoring):
        return NOT_CONFIGURED
    if any(not 0 <= number < len(state.partitions) for number in numbers):
        return BAD_PARAMETER
    if restoring:
        if state.mode != "restarted":
            return NOT_SUPPORTED
        if _overlap(state, set(numbers)):
            return BAD_PARAMETER
        state.mode, state.active = "up", sorted(set(numbers))
    elif flag == "-a":
        if numbers[0] in state.active:
            return IN_USE if state.old_codes else ID_IN_USE
        if _overlap(state, state.active + numbers):
            return OVERLAP
        state.active = sorted(state.active + numbers)
    elif flag == "-d":
        if numbers[0] not in state.active:
            return UNINITIALIZED if state.old_codes else ID_NOT_IN_USE
        state.active.remove(numbers[0])
    return 0


def _overlap(state: FabricState, numbers: Iterable[int]) -> bool:
    modules = [module for number in numbers for module in state.partitions[number]]
    return len(modules) != len(set(modules))


def _listing(state: FabricState) -> str:
    entries = [
        {
            "partitionId": number,
            "isActive": int(number in state.active),
            "numGpus": len(modules),
            "gpuInfo": [
                {"physicalId": module, "uuid": "", "pciBusId": "00000000:00:00.0"}
                for module in modules
            ],
        }
        for number, modules in enumerate(state.partitions)
    ]
    return json.dumps({"numPartitions": len(entries), "partitionInfo": entries}) + "\n"


def main(path: str, *arguments: str) -> int:
    simulator = Simulator(path)
    try:
        status, output = simulator.run([*simulator.command, *arguments])
    except TimeoutError:
        time.sleep(3600)
        return 1
    print(output, end="")
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
