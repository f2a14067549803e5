"""A project's quota, for forecasts. Only Nova decides whether a request is within it."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from keystoneauth1 import exceptions as keystone
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import read_nova
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.snapshot import Flavor, limits_in_force

_NOVAS_LIMITS = {
    "instances": "maxTotalInstances",
    "cores": "maxTotalCores",
    "ram": "maxTotalRAMSize",
    "metadata_items": "maxServerMeta",
    "server_group_members": "maxServerGroupMembers",
}
_NOVAS_USAGE = {"instances": "totalInstancesUsed", "cores": "totalCoresUsed", "ram": "totalRAMUsed"}
_NO_ANSWER = (sdk.SDKException, keystone.ClientException, exceptions.Error)


class Quota(NamedTuple):
    """Only limited resources, by Nova's name (such as ``cores``) or by a GPU's resource class."""

    limits: Mapping[str, int]
    used: Mapping[str, int]

    @property
    def left(self) -> dict[str, int]:
        return {name: limit - self.used.get(name, 0) for name, limit in self.limits.items()}

    def with_gpus(self, limits: Mapping[str, int], used: Mapping[str, int]) -> Quota:
        return Quota({**self.limits, **limits}, {**self.used, **used})


def cost(flavor: Flavor, gpus: Mapping[str, int]) -> dict[str, int]:
    """The quota that one server takes. ``gpus`` has its GPUs by resource class."""
    return {"instances": 1, "cores": flavor.vcpus, "ram": flavor.ram_mib, **gpus}


def without_gpus(cloud: Connection, project_id: str | None = None) -> Quota:
    """A project's quota of everything but GPUs; by default, the caller's project's."""
    calls, whose = Calls(cloud), {"tenant_id": project_id} if project_id else {}
    shown = calls.get("compute", "/limits", **whose)["limits"]["absolute"]
    limits = {name: shown[key] for name, key in _NOVAS_LIMITS.items() if shown[key] >= 0}
    if 0 in limits.values() and (unified := read_nova.all_limits(calls)):
        for name in unified.unset_quotas():
            limits.pop(name, None)
    return Quota(limits, {name: shown[key] for name, key in _NOVAS_USAGE.items() if name in limits})


def counts_shelved_servers(cloud: Connection, project_id: str, quota: Quota) -> bool:
    """Whether a project's shelved servers count in its used cores and RAM.

    They do not where Nova counts usage from Placement, and an unshelve then needs that quota again.
    No call shows that option, so this compares the usage with the sum over all servers.
    """
    limited = [name for name in ("cores", "ram") if name in quota.limits]
    if not limited:
        return True
    listed = Calls(cloud).pages("/servers/detail", "servers", all_tenants=1, project_id=project_id)
    costs = [cost(read_nova.flavor_of(each.get("flavor") or {}), {}) for each in listed]
    return all(quota.used[name] >= sum(each[name] for each in costs) for name in limited)


def own(cloud: Connection) -> Quota:
    """The quota of the caller's project. A member's credentials are enough.

    The quota serves only forecasts, so a cloud that does not answer counts as having no limits.
    """
    try:
        return _own(cloud)
    except _NO_ANSWER:
        return Quota({}, {})


def _own(cloud: Connection) -> Quota:
    found, known = without_gpus(cloud), read_nova.all_limits(Calls(cloud))
    in_force = limits_in_force(known.on_classes() if known else (), cloud.current_project_id)
    limits = {
        name: each.limit
        for name, each in in_force.items()
        if name.startswith("CUSTOM_") and each.limit >= 0
    }
    if not (known and limits) or any(known.why_ignored()):
        return found
    return found.with_gpus(limits, own_usage(cloud) or {})


def own_usage(cloud: Connection) -> dict[str, int] | None:
    """What the caller's project holds, by resource class.

    None where Placement does not tell, as in a cloud that keeps it from tenants.
    """
    try:
        answer = Calls(cloud).get("placement", "/usages", project_id=cloud.current_project_id)
    except _NO_ANSWER:
        return None
    return dict(answer["usages"])
