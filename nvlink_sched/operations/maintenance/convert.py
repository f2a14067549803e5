"""Carry out those steps of ``convert``'s plan that the APIs allow."""

from __future__ import annotations

from typing import Callable

from openstack.connection import Connection

from nvlink_sched.cloud import cordons
from nvlink_sched.fleet.fleet import find_host
from nvlink_sched.fleet.moves import MovePermissions
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model.topology import HostKind
from nvlink_sched.operations.maintenance import drain
from nvlink_sched.operations.maintenance.convert_plan import REASON, ConversionRow, plan


def advance(
    cloud: Connection,
    read: Callable[[], Snapshot],
    kind: HostKind,
    name: str,
    timeout_s: float,
    tell: Callable[[str], None],
    permissions: MovePermissions,
) -> list[ConversionRow]:
    """Take the steps that are possible now, and return the plan as it is afterwards."""

    def replan() -> tuple[Host, list[ConversionRow]]:
        snapshot = read()
        host = find_host(snapshot, name, snapshot.hosts)
        return host, plan(snapshot, kind, name, host)

    def at(step: str) -> list[str]:
        return [row.address for row in rows if row.next == step]

    host, rows = replan()
    if at("cordon"):
        cordons.write(cloud, host.id, at("cordon"), True, REASON)
        tell(f"Cordoned {', '.join(at('cordon'))}.")
        host, rows = replan()
    if at("drain"):
        drain.empty(cloud, read, host, timeout_s, tell, at("drain"), permissions)
        host, rows = replan()
    if at("return"):
        cordons.write(cloud, host.id, at("return"), False, "")
        tell(f"Back in service: {', '.join(at('return'))}. Now run 'nvlink-sched flavor publish'.")
    return [row._replace(next="done") if row.next == "return" else row for row in rows]
