"""The traits of a host's root provider, where cordons and project marks are kept."""

from __future__ import annotations

import contextlib
from typing import Collection

import tenacity
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched.cloud import writes
from nvlink_sched.cloud.calls import Calls


def read(connection: Connection, host_id: str) -> frozenset[str]:
    return frozenset(Calls(connection).get("placement", _path(host_id))["traits"])


# nova-compute and every claim raise the provider's generation, so a conflict is ordinary.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(sdk.ConflictException),
    stop=tenacity.stop_after_attempt(10),
    wait=tenacity.wait_random_exponential(0.1, max=2),
    reraise=True,
)
def change(
    connection: Connection,
    host_id: str,
    add: Collection[str] = (),
    remove: Collection[str] = (),
    only_with: Collection[str] = (),
) -> bool:
    """Add and remove traits in one step, and keep the others. The traits to add must exist.

    :param only_with: change nothing, and return False, unless the host has these traits.
    """
    body = Calls(connection).get("placement", _path(host_id))
    if not set(only_with).issubset(body["traits"]):
        return False
    body["traits"] = sorted({*body["traits"], *add}.difference(remove))
    writes.send(connection, "placement", "PUT", _path(host_id), body)
    return True


def create(connection: Connection, names: Collection[str]) -> None:
    """Make the traits exist in Placement."""
    for name in names:
        writes.send(connection, "placement", "PUT", f"/traits/{name}")


def delete_unused(connection: Connection, names: Collection[str]) -> None:
    """Delete the traits from Placement, which refuses for a trait that some host still has.

    Placement would otherwise keep each name for ever, and it reads all names for every request.
    """
    for name in names:
        with contextlib.suppress(sdk.ConflictException, sdk.NotFoundException):
            writes.send(connection, "placement", "DELETE", f"/traits/{name}")


def _path(host_id: str) -> str:
    return f"/resource_providers/{host_id}/traits"
