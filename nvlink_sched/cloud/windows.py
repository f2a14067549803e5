"""Write maintenance windows: their traits, their hosts' services, and their servers' metadata."""

from __future__ import annotations

import contextlib
import threading

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched.cloud import compute_services, host_traits, writes
from nvlink_sched.cloud import holds as cloud_holds
from nvlink_sched.fleet.snapshot import Host
from nvlink_sched.model import holds, windows
from nvlink_sched.model.windows import Window

_WRITING = threading.Lock()


def replace(connection: Connection, host: Host, old: Window | None, new: Window | None) -> bool:
    """Add, change or remove a host's window. Returns False if another has changed it first."""
    before, after = (each.traits if each else set() for each in (old, new))
    # Hosts share a window's traits, so one host's change must not delete what another's has made.
    with _WRITING:
        host_traits.create(connection, after)
        is_done = host_traits.change(connection, host.id, after, before - after, only_with=before)
        host_traits.delete_unused(connection, before - after if is_done else after)
    return is_done


def close_or_open(connection: Connection, host: Host) -> None:
    """Disable a host while it has a window that has begun, and otherwise put it back in service."""
    own = host_traits.read(connection, host.id)
    if any(each.has_begun for each in windows.of_host(own)):
        compute_services.disable(connection, host.name, windows.DISABLED_REASON)
    else:
        compute_services.enable(connection, host.name, windows.DISABLED_REASON)
    if held := holds.traits_of_kind(own, holds.Kind.MAINTENANCE):
        cloud_holds.change(connection, host.id, remove=held)


def announce(connection: Connection, server_id: str, text: str) -> None:
    """Set a server's announcement, or withdraw it with an empty text."""
    path = f"/servers/{server_id}/metadata"
    # The server may be gone or busy by now, or its owner may have filled its metadata.
    with contextlib.suppress(sdk.NotFoundException, sdk.ConflictException, sdk.ForbiddenException):
        if text:
            body = {"metadata": {windows.METADATA_KEY: text}}
            writes.send(connection, "compute", "POST", path, body)
        else:
            writes.send(connection, "compute", "DELETE", f"{path}/{windows.METADATA_KEY}")
