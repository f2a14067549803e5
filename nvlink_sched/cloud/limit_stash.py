"""Change a default limit, which Keystone refuses while any project has a limit of its own.

Those limits are copied to a second resource in Keystone, deleted, and made again afterwards. So a
run that is killed loses none, and the next one gives them back.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from openstack.connection import Connection

from nvlink_sched.cloud import writes
from nvlink_sched.cloud.calls import from_keystone, proxy

PREFIX = "nvlink-sched-stash:"
"""Before the name of the resource whose limits it keeps. Nova asks for no such resource."""

_LIMITS_IN_A_CALL = 100


class Stash:
    def __init__(self, cloud: Connection, scope: Mapping[str, str]) -> None:
        """:param scope: the limits' ``service_id``, and their ``region_id`` if they have one."""
        self._cloud = cloud
        self._identity = proxy(cloud, "identity")
        self._scope = scope

    def change_default(self, registered_id: str, name: str, limit: int) -> None:
        own = self._listed(self._identity.limits, resource_name=name)
        try:
            if own:
                self._identity.create_registered_limit(
                    **self._scope, resource_name=PREFIX + name, default_limit=0
                )
                self._copy(own, PREFIX + name)
                self._delete(own)
            self._identity.update_registered_limit(registered_id, default_limit=limit)
        finally:
            self.give_back()

    def give_back(self) -> None:
        """Restore what is stashed, except to a project that has a limit again."""
        for stash in self._listed(self._identity.registered_limits):
            if stash.resource_name.startswith(PREFIX):
                name = stash.resource_name[len(PREFIX) :]
                kept = self._listed(self._identity.limits, resource_name=stash.resource_name)
                own = self._listed(self._identity.limits, resource_name=name)
                have = {each.project_id or each.domain_id for each in own}
                self._copy([k for k in kept if (k.project_id or k.domain_id) not in have], name)
                self._delete(kept)
                self._identity.delete_registered_limit(stash.id)

    def _listed(self, listing: Any, **query: str) -> list[Any]:
        found = from_keystone(listing, service_id=self._scope["service_id"], **query)
        return [each for each in found if each.region_id == self._scope.get("region_id")]

    def _copy(self, limits: Sequence[Any], name: str) -> None:
        fields = ("project_id", "domain_id", "description", "resource_limit")
        copies = [
            {
                **{field: each[field] for field in fields if each[field] is not None},
                **self._scope,
                "resource_name": name,
            }
            for each in limits
        ]
        for start in range(0, len(copies), _LIMITS_IN_A_CALL):
            body = {"limits": copies[start : start + _LIMITS_IN_A_CALL]}
            writes.send(self._cloud, "identity", "POST", "/limits", body)

    def _delete(self, limits: Sequence[Any]) -> None:
        for each in limits:
            self._identity.delete_limit(each.id)
