"""GPU limits, which are Keystone's unified limits on the compute service."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from openstack.connection import Connection

from nvlink_sched.cloud import writes
from nvlink_sched.cloud.calls import Calls, from_keystone, proxy
from nvlink_sched.fleet.snapshot import Limit, limits_in_force
from nvlink_sched.model import versions

UNLIMITED = -1
STASH_PREFIX = "nvlink-sched-stash:"
"""Goes before the name of a resource whose limits are stashed. Nova asks for no such resource."""

_LIMITS_IN_A_CALL = 100
_CLASS = "class:"
_LEGACY_NAMES = {
    "instances": "servers",
    "cores": "class:VCPU",
    "ram": "class:MEMORY_MB",
    "key_pairs": "server_key_pairs",
    "metadata_items": "server_metadata_items",
    "server_group_members": "server_group_members",
}


class LimitChange(NamedTuple):
    """A change of one limit. None means no entry, so that a project has the default."""

    project_id: str | None
    resource_class: str
    old: int | None
    new: int | None

    @property
    def action(self) -> str:
        if self.old == self.new:
            return "keep"
        return "create" if self.old is None else "delete" if self.new is None else "update"


@dataclasses.dataclass(frozen=True)
class _Entry:
    id: str
    limit: int


class Limits:
    """The limits as they were when read. A project id of None stands for the default limit."""

    def __init__(self, cloud: Connection) -> None:
        self._identity = proxy(cloud, "identity")
        self._calls = Calls(cloud)
        service, region = _compute_service(cloud)
        defaults = from_keystone(self._identity.registered_limits, service_id=service)
        # Nova reads the limits of its own region or of none, as its [oslo_limit] says. The
        # defaults that already exist show which applies.
        regions = {each.region_id for each in defaults}
        if None in regions and region not in regions:
            region = None
        self._scope = {"service_id": service, **({"region_id": region} if region else {})}
        self.stash = Stash(cloud, self._scope)
        self._entries: dict[tuple[str | None, str], _Entry] = {
            (None, each.resource_name): _Entry(each.id, each.default_limit)
            for each in defaults
            if each.region_id == region
        }
        if not defaults:
            return  # Keystone takes a project's limit only for a resource that has a default.
        for each in from_keystone(self._identity.limits, service_id=service):
            if each.project_id and each.region_id == region:
                entry = _Entry(each.id, each.resource_limit)
                self._entries[each.project_id, each.resource_name] = entry

    def on_classes(self) -> tuple[Limit, ...]:
        """Every limit on a resource class."""
        return tuple(
            Limit(name[len(_CLASS) :], entry.limit, project_id)
            for (project_id, name), entry in self._entries.items()
            if name.startswith(_CLASS)
        )

    def registered(self) -> frozenset[str]:
        """Keystone's names of the resources that have a default."""
        return frozenset(name for project_id, name in self._entries if project_id is None)

    @property
    def has_stash(self) -> bool:
        """Whether a change of a default has been cut short."""
        return any(name.startswith(STASH_PREFIX) for name in self.registered())

    def get(self, project_id: str | None, resource_class: str) -> int | None:
        entry = self._entries.get((project_id, _CLASS + resource_class))
        return entry.limit if entry else None

    def in_force(self, project_id: str | None, resource_class: str) -> Limit | None:
        limits = (
            Limit(resource_class, limit, owner)
            for owner in (None, project_id)
            if (limit := self.get(owner, resource_class)) is not None
        )
        return limits_in_force(limits, project_id).get(resource_class)

    def projects(self, resource_class: str) -> set[str]:
        """The ids of the projects that have a limit of their own."""
        return {key for key, name in self._entries if key and name == _CLASS + resource_class}

    def plan(
        self, project_id: str | None, resource_class: str, limit: int | None
    ) -> list[LimitChange]:
        changes = [
            LimitChange(project_id, resource_class, self.get(project_id, resource_class), limit)
        ]
        if project_id and limit is not None and self.get(None, resource_class) is None:
            # Keystone takes a project's limit only where there is a default.
            changes.insert(0, LimitChange(None, resource_class, None, UNLIMITED))
        return changes

    def apply(self, change: LimitChange) -> None:
        identity, name = self._identity, _CLASS + change.resource_class
        entry = self._entries.get((change.project_id, name))
        new = {**self._scope, "resource_name": name}
        if change.project_id is None:
            if entry is None:
                identity.create_registered_limit(**new, default_limit=change.new)
            elif change.new is None:
                identity.delete_registered_limit(entry.id)
            else:
                self.stash.change_default(entry.id, name, change.new)
        elif entry is None:
            identity.create_limit(**new, project_id=change.project_id, resource_limit=change.new)
        elif change.new is None:
            identity.delete_limit(entry.id)
        else:
            identity.update_limit(entry.id, resource_limit=change.new)

    def why_ignored(self) -> Iterator[str]:
        """The reasons that this cloud's Nova would not enforce a GPU limit."""
        newest = self._calls.newest_version("compute")
        if not versions.enforces_gpu_limits(newest):
            yield (
                f"it counts GPUs only from Nova 34, and this is older (microversion {newest}). "
                "It does count mediated slices."
            )
        if not self.are_in_use():
            yield (
                "it does not read Keystone's limits. Set [quota] driver = "
                "nova.quota.UnifiedLimitsDriver, and [oslo_limit], in its nova.conf."
            )

    def are_in_use(self) -> bool:
        """Whether Nova's quotas are these limits."""
        # No call names the quota driver. But the unified driver shows Keystone's defaults as its
        # own, and 0 for each default that Keystone lacks.
        path = f"/os-quota-sets/{self._calls.connection.current_project_id}/defaults"
        shown = self._calls.get("compute", path)["quota_set"]
        defaults = ((old, self._entries.get((None, name))) for old, name in _LEGACY_NAMES.items())
        return all(shown[old] == (entry.limit if entry else 0) for old, entry in defaults)

    def unset_quotas(self) -> set[str]:
        """The legacy names of the quotas that Nova shows as 0 only because they have no limit."""
        unset = {old for old, name in _LEGACY_NAMES.items() if (None, name) not in self._entries}
        return unset if unset and self.are_in_use() else set()


def _compute_service(cloud: Connection) -> tuple[str, str | None]:
    auth: Any = cloud.session.auth
    endpoint = auth.get_access(cloud.session).service_catalog.endpoint_data_for(
        service_type="compute",
        interface=cloud.config.get_interface("compute"),
        region_name=cloud.config.get_region_name("compute") or None,
    )
    return endpoint.service_id, endpoint.region_name


class Stash:
    """Changes a default limit, which Keystone refuses while any project has a limit of its own.

    The projects' limits are copied to a second resource in Keystone, deleted, and made again
    afterwards. So a run that is killed loses no limit, and the next run restores them.
    """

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
                    **self._scope, resource_name=STASH_PREFIX + name, default_limit=0
                )
                self._copy(own, STASH_PREFIX + name)
                self._delete(own)
            self._identity.update_registered_limit(registered_id, default_limit=limit)
        finally:
            self.give_back()

    def give_back(self) -> None:
        """Restore the stashed limits, except to a project that has been given a new limit."""
        for stash in self._listed(self._identity.registered_limits):
            if stash.resource_name.startswith(STASH_PREFIX):
                name = stash.resource_name[len(STASH_PREFIX) :]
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
