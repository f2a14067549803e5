"""The claims, the running guests and Fabric Manager, as seen while the lock is held."""

from __future__ import annotations

import contextlib
import time
from typing import Callable, Iterator, TypeVar

from nvlink_sched import exceptions
from nvlink_sched.fabric import fmpm, guests, state
from nvlink_sched.fabric.settings import Settings

T = TypeVar("T")


class Session:
    def __init__(self, settings: Settings, client: fmpm.Client, rebuild: bool) -> None:
        self.settings = settings
        self.client = client
        self.damaged = False
        try:
            self.claims = state.read(settings.state_dir)
        except state.Damaged:
            if not rebuild:
                raise
            self.claims, self.damaged = {}, True
        self.guests = guests.running(settings)

    def record(self, number: int, guest: guests.Guest, phase: str) -> None:
        self.claims[number] = state.Claim(guest.uuid, guest.name, phase, time.monotonic())
        self.save()

    def forget(self, number: int) -> None:
        if self.claims.pop(number, None):
            self.save()

    def save(self) -> None:
        state.write(self.settings.state_dir, self.claims)

    def owner(self, number: int) -> state.Claim | None:
        """A partition's claim, unless its guest is gone."""
        claim = self.claims.get(number)
        if claim is None or claim.phase == state.STOPPED:
            return None
        alive = claim.starting or any(guest.uuid == claim.uuid for guest in self.guests)
        return claim if alive else None

    def users(self, partition: fmpm.Partition) -> set[str]:
        """The UUIDs of the guests that would lose links if a partition went down."""
        found = {guest.uuid for guest in self.guests if guest.modules & partition.modules}
        owner = self.owner(partition.id)
        return found | {owner.uuid} if owner else found

    def free(self, partition: fmpm.Partition) -> None:
        if partition.active:
            self.client.deactivate(partition.id)
        self.forget(partition.id)

    def restore(self) -> bool:
        """Tell a restarted Fabric Manager what is active. Return whether it took the list."""
        owners = {number: claim.uuid for number in self.claims if (claim := self.owner(number))}
        if any(guest.modules and guest.uuid not in owners.values() for guest in self.guests):
            raise exceptions.Error(
                "Fabric Manager is not ready, and cannot be told which partitions are active: a "
                "running guest's is not on record. If this lasts, stop that guest, or give the "
                "list with `fmpm --set-activated-list`."
            )
        try:
            self.client.restore(owners)
        except fmpm.Failed:
            return False
        return True


@contextlib.contextmanager
def begin(
    settings: Settings, runner: fmpm.Runner, rebuild: bool = False, deadline: float | None = None
) -> Iterator[Session]:
    """With ``rebuild``, a damaged state file counts as an empty one."""
    deadline = deadline or time.monotonic() + settings.timeout
    with state.lock(settings.state_dir, deadline) as lock:
        yield Session(settings, fmpm.Client(settings.fmpm, deadline, lock, runner), rebuild)


def patiently(
    settings: Settings,
    runner: fmpm.Runner,
    work: Callable[[Session], T],
    rebuild: bool = False,
    on_restore: Callable[[], None] = lambda: None,
) -> T:
    """Do ``work``. If Fabric Manager is starting or has restarted, restore it and try again."""
    deadline = time.monotonic() + settings.timeout
    pause = 0.0
    while True:
        with begin(settings, runner, rebuild, deadline) as session:
            try:
                return work(session)
            except fmpm.NotReady:
                # Give up a little early, so that the error is NotReady and not a time-out.
                if time.monotonic() + pause + 1 >= deadline:
                    raise
                if session.restore():
                    on_restore()
        time.sleep(pause)
        pause = 1.0
