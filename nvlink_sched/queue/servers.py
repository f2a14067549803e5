"""A job's servers, as Nova shows them to the queue at this moment."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, Collection, Mapping

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched.cloud import read_nova
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import specs

SHELVED = "SHELVED_OFFLOADED"
HINTS_VERSION = "2.100"
"""From this microversion on, Nova shows a server's scheduler hints, to its owner too."""

_RUNNING, _PAUSED = 1, 3
_POWERING_ON = ("spawning", "unshelving", "powering-on", "unrescuing")


class LockHolder(enum.Enum):
    OWNER = enum.auto()
    QUEUE = enum.auto()
    ADMINISTRATOR = enum.auto()


@dataclasses.dataclass(frozen=True)
class ServerStatus:
    id: str
    name: str
    project_id: str
    status: str
    task: str | None
    vm_state: str | None
    power_state: int | None
    host: str | None
    is_host_down: bool
    launched_at: str
    """When it last became active after a build, an unshelve or a move; empty if it never has."""
    locked: bool
    flavor: Flavor
    metadata: Mapping[str, str]
    is_volume_backed: bool
    fault: Mapping[str, Any] | None
    address: str = ""
    """A fixed address on its first network; IPv4 if it has one."""

    @property
    def is_reachable(self) -> bool:
        """A server in a cell that does not answer has the status UNKNOWN."""
        return not self.is_host_down and self.status != "UNKNOWN"

    @property
    def is_off(self) -> bool:
        """Whether the guest does not run, and is not about to."""
        if self.is_off_its_host:
            return True
        is_coming = self.status == "BUILD" or self.task in _POWERING_ON
        return not is_coming and self.power_state not in (_RUNNING, _PAUSED, None)

    @property
    def is_off_its_host(self) -> bool:
        """The server holds no GPU. A failed unshelve can leave ERROR and an endless task."""
        is_shelved = self.status == SHELVED and not self.task
        return is_shelved or (self.status == "ERROR" and not self.host)

    @property
    def has_never_run(self) -> bool:
        """The build failed or has no host yet. On a host, a guest may run before it is active."""
        return self.status in ("BUILD", "ERROR") and not (self.launched_at or self.host)


def read(cloud: Connection, server_ids: Collection[str]) -> dict[str, ServerStatus]:
    """The status of each of these servers that still exists, by id."""
    if not server_ids:
        return {}  # Each healthy job gets here in each cycle, so start no thread pool.
    calls = Calls(cloud)
    found = read_nova.server_bodies(calls, server_ids)
    bodies = [body for body in found if body["status"] != "SOFT_DELETED"]
    down = set()
    # A disabled host shows as in maintenance, whether or not it is alive.
    if any(body.get("host_status") not in ("UP", "") for body in bodies):
        services = calls.get("compute", "/os-services", binary="nova-compute")["services"]
        down = {each["host"] for each in services if each.get("state") == "down"}
    return {body["id"]: _server(body, down) for body in bodies}


def _server(body: Any, down_hosts: set[str]) -> ServerStatus:
    # Nova can go on naming the host of a server that it has offloaded.
    is_shelved = body["status"] == SHELVED and not body.get("OS-EXT-STS:task_state")
    host = None if is_shelved else body.get("OS-EXT-SRV-ATTR:host")
    return ServerStatus(
        id=body["id"],
        name=body.get("name", ""),
        project_id=body.get("tenant_id", ""),
        status=body["status"],
        task=body.get("OS-EXT-STS:task_state"),
        vm_state=body.get("OS-EXT-STS:vm_state"),
        power_state=None if body["status"] == "UNKNOWN" else body["OS-EXT-STS:power_state"],
        host=host,
        is_host_down=host in down_hosts,
        launched_at=body.get("OS-SRV-USG:launched_at") or "",
        locked=bool(body.get("locked")),
        flavor=read_nova.flavor_of(body.get("flavor") or {}),
        metadata=body.get("metadata", {}),
        is_volume_backed=body.get("image") == "",
        fault=body.get("fault"),
        address=_address(body),
    )


def _address(body: Any) -> str:
    first: list[Any] = next(iter((body.get("addresses") or {}).values()), [])
    fixed = [each for each in first if each.get("OS-EXT-IPS:type") != "floating"]
    return str(min(fixed, key=lambda each: each["version"])["addr"]) if fixed else ""


def hold_hints(cloud: Connection, server_id: str) -> list[str]:
    """The values of the hint that opens a hold, with which a server was created."""
    response = cloud.compute.get(f"/servers/{server_id}", microversion=HINTS_VERSION)
    if response.status_code == 404:
        return []
    sdk.raise_from_response(response)
    hints = response.json()["server"].get("scheduler_hints") or {}
    return list(hints.get(specs.HOLD_HINT, ()))


def lock_holder(cloud: Connection, server: ServerStatus) -> LockHolder | None:
    """Nova does not show whose a lock is, but its record of actions does."""
    if not server.locked:
        return None
    lock = next((each for each in _actions(cloud, server) if each["action"] == "lock"), None)
    if lock and lock["user_id"] == cloud.current_user_id:
        return LockHolder.QUEUE
    is_owners = lock is not None and lock["project_id"] == server.project_id
    return LockHolder.OWNER if is_owners else LockHolder.ADMINISTRATOR


def was_locked_on_the_shelf(cloud: Connection, server: ServerStatus) -> bool:
    """Whether an administrator locked a server after it was shelved, and so wants it left there."""
    if lock_holder(cloud, server) is not LockHolder.ADMINISTRATOR:
        return False
    names = (each["action"] for each in _actions(cloud, server))
    return next((name for name in names if name in ("lock", "shelve")), "lock") == "lock"


def _actions(cloud: Connection, server: ServerStatus) -> list[Any]:
    """The server's instance actions, newest first."""
    return Calls(cloud).pages(f"/servers/{server.id}/os-instance-actions", "instanceActions")


def shelf_images(cloud: Connection, server_id: str, project_id: str) -> list[Any]:
    """The images that shelving has made of a server, finished or not.

    Anyone can name any server in an image, so only images of its project or of the queue count.
    """
    query = {"instance_uuid": server_id, "visibility": "all", "limit": 1000}
    return [
        image
        for image in Calls(cloud).get("image", "/images", **query)["images"]
        if image["owner"] in (project_id, cloud.current_project_id)
        and image.get("instance_uuid") == server_id
        and (image["name"] or "").endswith("-shelved")
    ]


def has_saved_disk(cloud: Connection, server: ServerStatus) -> bool:
    """Whether a shelved server's root disk still exists."""
    if server.is_volume_backed:
        return True
    images = shelf_images(cloud, server.id, server.project_id)
    return any(image["status"] in ("active", "deactivated") for image in images)
