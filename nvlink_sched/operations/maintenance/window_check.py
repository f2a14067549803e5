"""Run ``verify`` on a host that is about to return from a maintenance window."""

from __future__ import annotations

import secrets
from typing import Callable

from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import compute_services, host_traits
from nvlink_sched.cloud import holds as cloud_holds
from nvlink_sched.fleet import slots
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import holds, specs, traits, windows
from nvlink_sched.operations import jobs, polling
from nvlink_sched.operations.verify import results, servers
from nvlink_sched.operations.verify.run import REFUSED, Verifier

_ENABLING_S = 180
_SERVER_TIMEOUT_S = 1800


def run(
    cloud: Connection,
    read: Callable[[], Snapshot],
    host: Host,
    image: str,
    tell: Callable[[str], None],
) -> None:
    """Raise unless the host passes.

    Nova starts servers only on an enabled host, so a hold keeps its GPUs from everybody else.
    """
    if not host.up:
        raise exceptions.Error("The host is down.")
    hint, tag = secrets.token_hex(16), f"{servers.TAG}-{holds.tag(host.id).lower()}"
    hold = holds.Hold(
        holds.Kind.MAINTENANCE, holds.key_for_hint(cloud.current_project_id or "", hint)
    )
    # A runner that was interrupted has left its hold and its servers.
    earlier = holds.traits_of_kind(host.traits, holds.Kind.MAINTENANCE)
    cloud_holds.change(cloud, host.id, hold.traits(each.id for each in host.gpus), earlier)
    jobs.delete_tagged(cloud, tag, tell)
    compute_services.enable(cloud, host.name, windows.DISABLED_REASON)
    polling.until(lambda: traits.DISABLED not in host_traits.read(cloud, host.id), _ENABLING_S)

    snapshot = read().without_holds(lambda each: each == hold)
    host = snapshot.host_by_id[host.id]
    for slot in slots.incomplete(host):
        if slot.address not in host.cordoned:
            raise exceptions.Error(f"It did not pass: {slot.name} has vanished.")
    flavors = [each for each in Fleet(snapshot).flavors if specs.SLICES not in each.extra_specs]
    made = servers.VerifyServers(cloud, snapshot, image, (), _SERVER_TIMEOUT_S, tag, hint)
    rows = Verifier(made, tell, keep_console=lambda *_: None).each_group(host, flavors)
    for row in rows:
        if row.result == results.FAILED or row.problem.startswith(REFUSED):
            raise exceptions.Error(f"It did not pass with {row.flavor}. {row.problem}")
    if not any(row.result == results.PASSED for row in rows):
        raise exceptions.Error("None of its groups was free to be verified.")
