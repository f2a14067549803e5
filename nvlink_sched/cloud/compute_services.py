"""A host's nova-compute service."""

from __future__ import annotations

from typing import Any

from openstack.connection import Connection

from nvlink_sched.cloud import writes
from nvlink_sched.cloud.calls import Calls


def read(connection: Connection, host_name: str) -> list[Any]:
    found = Calls(connection).get("compute", "/os-services", host=host_name, binary="nova-compute")
    return list(found["services"])


def disable(connection: Connection, host_name: str, reason: str) -> None:
    """Keep new servers off a host. A host that is disabled already keeps its reason."""
    for service in read(connection, host_name):
        if service["status"] != "disabled":
            _change(connection, service, status="disabled", disabled_reason=reason)


def enable(connection: Connection, host_name: str, reason: str) -> None:
    """Undo ``disable``. A host that is disabled for another reason stays so."""
    for service in read(connection, host_name):
        if service["status"] == "disabled" and service["disabled_reason"] == reason:
            _change(connection, service, status="enabled")


def _change(connection: Connection, service: Any, **fields: str) -> None:
    writes.send(connection, "compute", "PUT", f"/os-services/{service['id']}", fields)
