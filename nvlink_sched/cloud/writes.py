"""One call that changes a cloud. Unlike a read it is never retried: it may have taken effect."""

from __future__ import annotations

from typing import Any

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched.cloud import calls

_GLANCE_PATCH = "application/openstack-images-v2.1-json-patch"


def send(connection: Connection, service: str, method: str, path: str, body: Any = None) -> Any:
    """The JSON of the answer, where it has any."""
    headers = {"Content-Type": _GLANCE_PATCH} if (service, method) == ("image", "PATCH") else {}
    response = calls.proxy(connection, service).request(
        path, method, json=body, headers=headers, microversion=calls.VERSIONS[service]
    )
    sdk.raise_from_response(response)
    return response.json() if response.content else None
