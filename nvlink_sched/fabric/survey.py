"""Compare the guests, the claims and Fabric Manager, and mend the differences."""

from __future__ import annotations

from typing import NamedTuple

from nvlink_sched.fabric import fmpm, state
from nvlink_sched.fabric.guests import Guest
from nvlink_sched.fabric.session import Session

OK = "ok"
STARTING = "starting"
STRANDED = "stranded"
STALE = "stale"
UNRECORDED = "unrecorded"
INACTIVE = "inactive"
MISMATCHED = "mismatched"
SPLIT = "split"

ACTIONS = {STRANDED: "deactivate", STALE: "forget", UNRECORDED: "record", INACTIVE: "activate"}
"""What ``mend`` does about each status. The other differences need a person."""


class Row(NamedTuple):
    status: str
    partition: fmpm.Partition | None
    guest: Guest | None
    claim: state.Claim | None

    @property
    def fine(self) -> bool:
        return self.status in (OK, STARTING)


def rows(locked: Session) -> list[Row]:
    """A row for each active, claimed or needed partition, and each guest without a partition."""
    table = locked.client.partitions()
    partitions = {guest: _partition_of(locked, table, guest) for guest in locked.guests}
    found = []
    for partition in table:
        guest = next((guest for guest, own in partitions.items() if own is partition), None)
        claim = locked.claims.get(partition.id)
        if guest or claim or partition.active:
            found.append(Row(_status(locked, partition, guest), partition, guest, claim))
    found += [Row(SPLIT, None, g, None) for g, own in partitions.items() if g.modules and not own]
    return found


def mend(locked: Session) -> list[tuple[Row, str | None]]:
    """Act on each difference. Return each with the error, if any, that kept it from being fixed."""
    found = [row for row in rows(locked) if not row.fine]
    errors: dict[int, str] = {}
    for row in found:
        if row.partition and row.guest:
            locked.record(row.partition.id, row.guest, state.RUNNING)
    if locked.damaged:
        locked.save()
    statuses = {row.status for row in found}
    # A restarted Fabric Manager may list all as inactive while the links still carry traffic.
    if INACTIVE in statuses and not statuses & {SPLIT, MISMATCHED}:
        locked.restore()
    # Deactivate first: a stranded partition may overlap a partition that is needed.
    todo = [row for row in rows(locked) if row.status in ACTIONS] if found else []
    for row in sorted(todo, key=lambda row: row.status == INACTIVE):
        assert row.partition
        try:
            if row.status == INACTIVE:
                locked.client.activate(row.partition.id)
            elif row.status in (STRANDED, STALE):
                locked.free(row.partition)
        except fmpm.NotReady:
            raise
        except fmpm.Failed as error:
            errors[row.partition.id] = str(error)
    return [(row, errors.get(row.partition.id) if row.partition else None) for row in found]


def _partition_of(
    locked: Session, table: list[fmpm.Partition], guest: Guest
) -> fmpm.Partition | None:
    for partition in table:
        owner = locked.owner(partition.id)
        # Around a suspend, Nova unplugs and plugs the GPUs one at a time.
        if owner and owner.uuid == guest.uuid and guest.modules <= partition.modules:
            return partition
    return next((partition for partition in table if partition.modules == guest.modules), None)


def _status(locked: Session, partition: fmpm.Partition, guest: Guest | None) -> str:
    owner = locked.owner(partition.id)
    if guest:
        if not partition.active:
            return INACTIVE
        return OK if owner and owner.uuid == guest.uuid else UNRECORDED
    if owner and owner.starting:
        return STARTING
    if not partition.active:
        return STALE
    return MISMATCHED if locked.users(partition) else STRANDED
