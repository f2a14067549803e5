"""The Keystone trusts through which the queue acts for a tenant.

A job or a sweep has a trust of its own, which the queue deletes afterwards. An application
credential cannot make one, so it names a *standing* trust that its user has made, which stays.
"""

from __future__ import annotations

from typing import Any

from openstack.connection import Connection

from nvlink_sched.cloud.calls import Calls
from nvlink_sched.queue import schema


def is_standing(cloud: Connection, trust_id: str) -> bool:
    found = Calls(cloud).find("identity", f"/OS-TRUST/trusts/{trust_id}")
    return found is not None and schema.STANDING_TRUST_MARK in found["trust"]


def standing(cloud: Connection, queue_id: str, user_id: str, project_id: str) -> list[str]:
    """The ids of a user's standing trusts for a project."""
    listed: list[Any] = Calls(cloud).get("identity", "/OS-TRUST/trusts", trustor_user_id=user_id)[
        "trusts"
    ]
    return [
        each["id"]
        for each in listed
        if (each.get(schema.STANDING_TRUST_MARK), each.get("project_id"), each["trustor_user_id"])
        == (queue_id, project_id, user_id)
    ]
