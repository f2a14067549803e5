"""Nova's and Keystone's part of a snapshot."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Iterable

from keystoneauth1 import exceptions as keystone
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud.calls import Calls, from_keystone, listed, proxy
from nvlink_sched.cloud.limits import Limits
from nvlink_sched.fleet import snapshot
from nvlink_sched.model import times, windows
from nvlink_sched.model.migrations import UNFINISHED

HYPERVISORS_PER_PAGE = 100

# Every view works without Keystone's lists, so its refusal is not an error.
_NO_IDENTITY = (
    sdk.ForbiddenException,
    sdk.NotFoundException,
    sdk.ServiceDisabledException,
    keystone.EndpointNotFound,
)


def hypervisors(calls: Calls) -> list[Any]:
    """Nova queries its database for each node, so only a short page is answered in good time.

    Nova drops unmapped nodes from a page, which then has no link to the next and may be empty.
    """

    def page(**query: object) -> Any:
        return calls.get("compute", "/os-hypervisors/detail", **query)["hypervisors"]

    found: list[Any] = []
    after: dict[str, str] = {}
    while more := page(limit=HYPERVISORS_PER_PAGE, **after) or page(**after):
        found += more
        after = {"marker": more[-1]["id"]}
    return found


def _host_of_service(service: Any, node_id: str = "", node: str = "") -> snapshot.Host:
    return snapshot.Host(
        id=node_id,
        name=service["host"],
        node=node,
        zone=service.get("zone") or "",
        enabled=service["status"] != "disabled",
        up=service.get("state") == "up",
        disabled_reason=service.get("disabled_reason") or "",
    )


def hosts(calls: Calls, earlier: Iterable[snapshot.Host] = ()) -> list[snapshot.Host]:
    """Compute nodes, without what Placement knows of them.

    While a cell is down, Nova lists only the services. Their hosts then have no ``id``, and those
    of that cell have no ``zone`` either.

    :param earlier: the hosts of an earlier read. If they account for every service, the slow list
        of hypervisors is not needed.
    """
    services = calls.get("compute", "/os-services", binary="nova-compute")["services"]
    if any(service["status"] == "UNKNOWN" for service in services):
        return [_host_of_service(service) for service in services]
    known = [host for host in earlier if host.zone]
    if known and sorted({host.name for host in known}) == sorted(s["host"] for s in services):
        by_name = {service["host"]: service for service in services}
        return [_host_of_service(by_name[host.name], host.id, host.node) for host in known]
    zones = {service["host"]: service.get("zone") or "" for service in services}
    return [
        snapshot.Host(
            id=node["id"],
            name=node["service"]["host"],
            node=node["hypervisor_hostname"],
            zone=zones.get(node["service"]["host"], ""),
            enabled=node["status"] == "enabled",
            up=node["state"] == "up",
            disabled_reason=node["service"].get("disabled_reason") or "",
        )
        for node in hypervisors(calls)
    ]


def aggregates(calls: Calls) -> tuple[snapshot.Aggregate, ...]:
    return tuple(
        snapshot.Aggregate(each.name, tuple(each.hosts or ()), each.metadata or {}, int(each.id))
        for each in listed(calls.connection.compute.aggregates)
    )


def flavor_of(body: Any) -> snapshot.Flavor:
    return snapshot.Flavor(
        id=body.get("id", ""),
        name=body.get("name") or body.get("original_name", ""),
        vcpus=body.get("vcpus", 0),
        ram_mib=body.get("ram", 0),
        disk_gib=body.get("disk", 0),
        ephemeral_gib=body.get("ephemeral") or body.get("OS-FLV-EXT-DATA:ephemeral", 0),
        swap_mib=body.get("swap") or 0,
        extra_specs=body.get("extra_specs", {}),
        public=body.get("os-flavor-access:is_public", True),
        description=body.get("description") or "",
    )


def visible_flavors(connection: Connection, of_all_projects: bool) -> list[snapshot.Flavor]:
    """The public flavors and the project's own; for an administrator, optionally all."""
    # To Nova, "public" also covers the private flavors of the caller's project.
    found = listed(connection.compute.flavors, is_public="None" if of_all_projects else "True")
    return [flavor_of(each.to_dict(original_names=True, ignore_none=True)) for each in found]


def flavors(calls: Calls) -> tuple[snapshot.Flavor, ...]:
    def with_access(flavor: snapshot.Flavor) -> snapshot.Flavor:
        if flavor.public or not flavor.aliases:
            return flavor
        try:
            access = listed(calls.connection.compute.get_flavor_access, flavor.id)
        except sdk.NotFoundException:  # Deleted meanwhile.
            access = []
        return dataclasses.replace(flavor, projects=tuple(each["tenant_id"] for each in access))

    return tuple(calls.each(with_access, visible_flavors(calls.connection, of_all_projects=True)))


def _server(body: Any) -> snapshot.Server:
    # A server in a cell that is down has little more than an id and the status UNKNOWN.
    return snapshot.Server(
        id=body["id"],
        name=body.get("name", ""),
        project_id=body.get("tenant_id", ""),
        flavor=flavor_of(body.get("flavor") or {}),
        host=body.get("OS-EXT-SRV-ATTR:host"),
        status=body["status"],
        task_state=body.get("OS-EXT-STS:task_state"),
        locked=bool(body.get("locked")),
        zone=body.get("OS-EXT-AZ:availability_zone") or "",
        volume_backed=body.get("image") == "",
        updated_at=body.get("updated") or "",
        reservation_id=body.get("OS-EXT-SRV-ATTR:reservation_id") or "",
        created_at=body.get("created") or "",
        tags=tuple(body.get("tags", ())),
        user_id=body.get("user_id", ""),
        maintenance=body.get("metadata", {}).get(windows.METADATA_KEY, ""),
    )


def servers(calls: Calls) -> list[snapshot.Server]:
    return [_server(body) for body in calls.pages("/servers/detail", "servers", all_tenants=1)]


def changed_servers(calls: Calls, since: float) -> list[snapshot.Server]:
    """Deleted servers too. A change to only a server's tags or metadata does not count."""
    query = {"all_tenants": 1, "changes-since": times.iso(since)}
    return [_server(body) for body in calls.pages("/servers/detail", "servers", **query)]


def server(calls: Calls, server_id: str) -> snapshot.Server | None:
    """Also finds what the list leaves out: a soft-deleted server, or one in a cell that is down."""
    body = calls.find("compute", f"/servers/{server_id}")
    return _server(body["server"]) if body else None


def server_bodies(calls: Calls, server_ids: Iterable[str]) -> list[Any]:
    """Nova's record of each of these servers that still exists. Costs a call per server."""
    found = calls.each(lambda each: calls.find("compute", f"/servers/{each}"), server_ids)
    return [each["server"] for each in found if each]


def find_server(connection: Connection, key: str) -> Any:
    """The SDK's record of a server, by name or id. An administrator also finds other projects'."""
    try:
        found = connection.compute.find_server(key)
        with contextlib.suppress(sdk.ForbiddenException):
            found = found or connection.compute.find_server(key, all_projects=True)
    except sdk.DuplicateResource:
        raise exceptions.Error(f"More than one server is named {key}. Give its id.") from None
    return found


def groups(calls: Calls) -> tuple[snapshot.ServerGroup, ...]:
    # This list has no "next" link, and its page size is the operator's to set.
    found: list[Any] = []
    query = {"all_projects": "true"}
    while page := calls.get("compute", "/os-server-groups", **query)["server_groups"]:
        found += page
        query["offset"] = str(len(found))
    return tuple(
        snapshot.ServerGroup(
            id=each["id"],
            name=each["name"],
            policy=each["policy"],
            members=tuple(each["members"]),
            max_per_host=int((each["rules"] or {}).get("max_server_per_host", 1)),
        )
        for each in found
    )


def migrations(calls: Calls) -> tuple[snapshot.Migration, ...]:
    # By status, because the unfiltered list is the cloud's whole history.
    compute = calls.connection.compute
    lists = calls.each(lambda status: listed(compute.migrations, status=status), UNFINISHED)
    found = {
        each.uuid: snapshot.Migration(
            id=each.uuid,
            server_id=each.server_id,
            kind=each.migration_type or "migration",
            status=each.status,
            source=each.source_compute,
            destination=each.dest_compute,
            user_id=each.user_id,
        )
        for of_status in lists
        for each in of_status
    }
    return tuple(found.values())


def project_names(cloud: Connection) -> dict[str, str]:
    """Names by id, of every project for an administrator, and of their own for a member."""
    auth: Any = cloud.session.auth
    access = auth.get_access(cloud.session)
    return {access.project_id: access.project_name, **projects(Calls(cloud))}


def projects(calls: Calls) -> dict[str, str]:
    try:
        identity = proxy(calls.connection, "identity")
        return {each.id: each.name for each in from_keystone(identity.projects)}
    except _NO_IDENTITY:
        return {}


def user_names(calls: Calls, user_ids: Iterable[str]) -> dict[str, str]:
    """Names by id, of the users that Keystone shows to the caller.

    This costs a call for each user, since a directory behind Keystone can be too large to list.
    """

    def name_of(user_id: str) -> str | None:
        try:
            return str(calls.get("identity", f"/users/{user_id}")["user"]["name"])
        except _NO_IDENTITY:
            return None

    wanted = sorted(set(filter(None, user_ids)))
    return {key: name for key, name in zip(wanted, calls.each(name_of, wanted)) if name}


def user_id(connection: Connection, given: str, must_exist: bool) -> str:
    """The id of a user who is given by name or id."""
    try:
        return str(proxy(connection, "identity").find_user(given, ignore_missing=False).id)
    except sdk.DuplicateResource:
        raise exceptions.Error(f"Several domains have a user named {given}. Give an id.") from None
    except sdk.NotFoundException:
        if must_exist:
            raise exceptions.Error(
                f"There is no user {given}. See 'openstack user list'."
            ) from None
        return given


def all_limits(calls: Calls) -> Limits | None:
    try:
        return Limits(calls.connection)
    except _NO_IDENTITY:
        return None
