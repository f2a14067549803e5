"""Which guest owns which partition, and the lock around every change."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from typing import Iterator, Mapping, NamedTuple

from nvlink_sched import exceptions

VERSION = 1
FILE = "fabric.json"

STARTING, RUNNING, STOPPED = PHASES = ("starting", "running", "stopped")

START_SECONDS = 600
"""How long a start may take. libvirt resets each GPU before it lists the guest as running."""


class Damaged(exceptions.Error):
    """The state file cannot be trusted. ``fabric sync`` builds it anew."""


class Claim(NamedTuple):
    uuid: str
    name: str
    phase: str
    since: float
    """On the monotonic clock, which all processes of one boot share."""

    @property
    def starting(self) -> bool:
        return self.phase == STARTING and time.monotonic() - self.since < START_SECONDS


def read(folder: str) -> dict[int, Claim]:
    """Claims by partition id. Needs no lock, since the file is replaced whole."""
    path = os.path.join(folder, FILE)
    try:
        with open(path, "rb") as stream:
            stored = json.load(stream)
        if int(stored["version"]) != VERSION:
            raise exceptions.InputError(
                path, None, f"is of version {stored['version']}. Upgrade nvlink-sched."
            )
        claims = {int(number): _claim(**claim) for number, claim in stored["partitions"].items()}
        return claims if stored["boot_id"] == boot_id() else {}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise exceptions.InputError.unreadable(path, error) from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path}: is damaged. Run `nvlink-sched fabric sync --apply`.") from error


def write(folder: str, claims: Mapping[int, Claim]) -> None:
    # Imported late: a guest whose devices are not GPUs never gets here.
    from nvlink_sched.files import atomic

    partitions = {number: claim._asdict() for number, claim in sorted(claims.items())}
    stored = {"version": VERSION, "boot_id": boot_id(), "partitions": partitions}
    atomic.write(os.path.join(folder, FILE), json.dumps(stored, indent=2) + "\n")


@contextlib.contextmanager
def lock(folder: str, deadline: float) -> Iterator[int]:
    """Hold the host's one lock. Partitions overlap, so a lock for each partition would not do."""
    path = os.path.join(folder, "fabric.lock")
    try:
        os.makedirs(folder, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise exceptions.Error(f"{path}: cannot lock: {error.strerror}. Work as root.") from error
    try:
        while not _try_lock(descriptor):
            if time.monotonic() >= deadline:
                raise exceptions.Error(
                    f"{path}: timed out waiting for another call to Fabric Manager. "
                    "See its log, or raise --timeout."
                )
            time.sleep(0.05)
        yield descriptor
    finally:
        # Closing is not enough where a wrapper of fmpm left a process behind.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as stream:
        return stream.read().strip()


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _claim(uuid: str, name: str, phase: str, since: float) -> Claim:
    if phase not in PHASES or not isinstance(uuid, str):
        raise ValueError(phase)
    return Claim(uuid, str(name), phase, float(since))
