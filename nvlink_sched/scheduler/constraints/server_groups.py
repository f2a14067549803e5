"""What a server group's policy means for one host."""

from __future__ import annotations

from nvlink_sched.nova_common.types import HostState, RequestSpec

_SOFT_POLICIES = {"soft-anti-affinity": 1, "soft-affinity": -1}


def _policy(spec: RequestSpec) -> str:
    return spec.instance_group.policy if spec.instance_group else ""


def wants_one_host(spec: RequestSpec) -> bool:
    return _policy(spec) == "affinity"


def keeps_apart(spec: RequestSpec) -> bool:
    return _policy(spec) in ("anti-affinity", "soft-anti-affinity")


def hosts_to_join(spec: RequestSpec) -> list[str]:
    """The names of the hosts that have members, where the policy draws a server to them."""
    group = spec.instance_group
    draws = group is not None and group.policy in ("affinity", "soft-affinity")
    return list(set(group.hosts or ())) if group and draws and "hosts" in group else []


def _members_on(state: HostState, spec: RequestSpec) -> set[str]:
    return set(state.instances) & set(spec.instance_group.members if spec.instance_group else ())


def allowed(spec: RequestSpec, servers: int, state: HostState | None = None) -> int:
    """How many of some servers the policy lets onto a host; without a state, an empty one."""
    if spec.instance_group is None or _policy(spec) != "anti-affinity":
        return servers
    most = int((spec.instance_group.rules or {}).get("max_server_per_host", 1))
    there = _members_on(state, spec) - {spec.instance_uuid} if state else set()
    return min(servers, max(0, most - len(there)))


def soft_cost(state: HostState, spec: RequestSpec) -> int:
    """Orders hosts under a soft policy, lowest first. It is 0 for a host without members."""
    sign = _SOFT_POLICIES.get(_policy(spec))
    return sign * len(_members_on(state, spec)) if sign else 0
