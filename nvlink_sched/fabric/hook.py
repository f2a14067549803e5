"""What the hook script runs: ``python -m nvlink_sched.fabric.hook OPERATION SETTINGS < XML``.

It activates a partition as its guest starts, and deactivates the partition as the guest stops. A
claim is written before Fabric Manager is asked, and dropped after Fabric Manager has answered. So
whenever the hook is killed, the next start on those GPUs, or ``fabric sync``, can tell what was
left behind.

A refusal can reach a tenant as a server's fault, so no refusal names a host or another guest.

This module and the modules that it imports need the standard library only. Standard output stays
empty, since libvirt would take any output for a new domain.
"""

from __future__ import annotations

import sys

from nvlink_sched import exceptions
from nvlink_sched.fabric import fmpm, guests, session, state
from nvlink_sched.fabric.guests import Guest
from nvlink_sched.fabric.settings import Settings, loads


def prepare(settings: Settings, guest: Guest, runner: fmpm.Runner = fmpm.run) -> None:
    """Activate the partition that is exactly the guest's GPUs, or raise."""
    if guest.modules:
        session.patiently(settings, runner, lambda locked: _activate(locked, guest))


def started(settings: Settings, guest: Guest, runner: fmpm.Runner = fmpm.run) -> None:
    """Note that the start is over. From here on, libvirt's files say whether the guest lives."""
    if not guest.modules:
        return
    with session.begin(settings, runner) as locked:
        if all(each.uuid != guest.uuid for each in locked.guests):
            raise exceptions.Error(
                f"{settings.libvirt_run_dir} does not list this guest, so its partition would "
                "pass for unused. Install the hook with the right --libvirt-run-dir."
            )
        numbers = [number for number in _claimed(locked.claims, guest) if locked.owner(number)]
        if not numbers:
            raise exceptions.Error("The guest lost its partition while starting. Start it again.")
        for number in numbers:
            locked.record(number, guest, state.RUNNING)


def release(settings: Settings, guest: Guest, runner: fmpm.Runner = fmpm.run) -> None:
    """Deactivate the partitions that the guest has claimed.

    The guest's XML does not show them: libvirt also releases a guest that was refused another
    guest's GPUs, and Nova unplugs a guest's GPUs before a suspend.
    """
    if not _claimed(state.read(settings.state_dir), guest):
        return
    with session.begin(settings, runner) as locked:
        for number in _claimed(locked.claims, guest):
            locked.record(number, guest, state.STOPPED)
        _release_claims(locked, guest, locked.client.partitions())


def _activate(locked: session.Session, guest: Guest) -> None:
    table = locked.client.partitions()
    wanted = next((each for each in table if each.modules == guest.modules), None)
    if wanted is None:
        addresses = ", ".join(locked.settings.addresses(guest.modules))
        modules = ", ".join(map(str, sorted(guest.modules)))
        raise exceptions.Error(
            f"GPUs {addresses} (modules {modules}) are no Fabric Manager partition, so they "
            "would have no NVLink. Compare the host's topology file with `fmpm -l`."
        )
    overlapping = [each for each in table if each.modules & wanted.modules]
    for partition in overlapping:
        held = partition is wanted or partition.active or locked.owner(partition.id)
        if held and locked.users(partition) - {guest.uuid}:
            raise exceptions.Error(
                f"Partition {wanted.id} cannot be activated: another guest uses GPUs of partition "
                f"{partition.id}. Run `nvlink-sched fabric status` on the host."
            )
    for partition in overlapping:
        locked.free(partition)
    # A release may have been missed, and a resize on the same host changes a guest's GPUs.
    _release_claims(locked, guest, table)
    locked.record(wanted.id, guest, state.STARTING)
    try:
        locked.client.activate(wanted.id)
    except fmpm.Failed:
        # The claim stays, since the request may yet take effect, but it blocks no other guest.
        locked.record(wanted.id, guest, state.STOPPED)
        raise


def _release_claims(locked: session.Session, guest: Guest, table: list[fmpm.Partition]) -> None:
    for number in _claimed(locked.claims, guest):
        for partition in table:
            if partition.id == number and locked.users(partition) <= {guest.uuid}:
                locked.free(partition)
        locked.forget(number)


def _claimed(claims: dict[int, state.Claim], guest: Guest) -> list[int]:
    return [number for number, claim in claims.items() if claim.uuid == guest.uuid]


OPERATIONS = {"prepare": prepare, "restore": prepare, "started": started, "release": release}


def main(operation: str, stored: str) -> int:
    """Act on one of libvirt's events, for the guest whose XML is on standard input."""
    try:
        host = loads(stored)
        OPERATIONS[operation](host, guests.parse(sys.stdin.buffer.read(), host))
    except exceptions.Error as error:
        # libvirt puts standard error into the error that Nova logs.
        print(f"nvlink-sched: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
