"""Carry out a drain: take a host or its GPUs out of service, move the servers, and check."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

from openstack.connection import Connection

from nvlink_sched.cloud import compute_services, cordons
from nvlink_sched.fleet.fleet import find_host
from nvlink_sched.fleet.moves import DEFAULT_PERMISSIONS, MovePermissions
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.operations.maintenance import cordon, drain_plan, mover, outcomes, resume


class Drained(NamedTuple):
    rows: list[outcomes.MoveRow]
    empty: bool


def run(
    cloud: Connection,
    read: Callable[[], Snapshot],
    host_name: str,
    timeout_s: float,
    tell: Callable[[str], None],
    gpus: Sequence[str] = (),
    permissions: MovePermissions = DEFAULT_PERMISSIONS,
) -> Drained:
    """Empty a host, and take up the moves off it that an interrupted run left unconfirmed.

    :param read: reads the cloud as it is at that moment.
    :param timeout_s: for each step of one move.
    :param gpus: numbers or addresses. Only these are cordoned and emptied; the host stays enabled.
    """
    snapshot = read()
    host = find_host(snapshot, host_name)
    steps = cordon.plan(snapshot, host, gpus, cordon=True)
    addresses = [step.address for step in steps]
    # Both branches read again, because a server may have landed during the first read.
    if uncordoned := [step.address for step in steps if step.action != "none"]:
        cordons.write(cloud, host.id, uncordoned, True, mover.DISABLED_REASON)
        tell(f"Cordoned {', '.join(uncordoned)}.")
        snapshot = read()
    elif host.enabled and not gpus:
        compute_services.disable(cloud, host.name, mover.DISABLED_REASON)
        tell(f"Disabled {host.name}.")
        snapshot = read()

    drained = empty(cloud, read, host, timeout_s, tell, addresses, permissions, snapshot)
    if gpus:
        enable = f"nvlink-sched gpu uncordon {host.name} {' '.join(addresses)} --apply"
    else:
        _check_cordons(cloud, host, tell)
        enable = f"openstack compute service set --enable {host.name} nova-compute"
    tell(f"To put it back in service: {enable}")
    return drained


def empty(
    cloud: Connection,
    read: Callable[[], Snapshot],
    host: Host,
    timeout_s: float,
    tell: Callable[[str], None],
    addresses: Sequence[str],
    permissions: MovePermissions,
    snapshot: Snapshot | None = None,
) -> Drained:
    """Move the servers off a host, or off some of its GPUs, that is out of service already."""
    user = cloud.current_user_id
    fleet, begun = resume.take_up(snapshot or read(), user, lambda m: m.source.id == host.id)
    plan = drain_plan.plan(fleet, host, addresses, permissions)
    rows = mover.carry_out(cloud, fleet, [*begun, *plan.moves], timeout_s, tell)
    rows += drain_plan.report_staying(fleet, host, plan, tell)
    if not all(row.status == "moved" for row in rows):
        return Drained(rows, False)
    left = [server.name for server in drain_plan.servers_on(read(), host, addresses)]
    what = " and ".join(addresses) or host.name
    tell(f"Still on it: {', '.join(left)}." if left else f"{what} is empty.")
    return Drained(rows, not left)


def _check_cordons(cloud: Connection, host: Host, tell: Callable[[str], None]) -> None:
    """Report cordons that changed during the drain.

    nova-compute writes back old traits if it is disabled in the middle of its periodic update.
    """
    now = cordons.read(cloud, host.id)
    for address in sorted(now ^ host.cordoned):
        state, verb = ("now", "uncordon") if address in now else ("no longer", "cordon")
        tell(
            f"{address} is {state} cordoned. If nobody meant that: "
            f"nvlink-sched gpu {verb} {host.name} {address} --apply"
        )
