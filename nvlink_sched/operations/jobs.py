"""Start all of a job's servers on one flavor of one cloud, or leave none behind."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import re
import uuid
from typing import Any, Callable, Mapping, Sequence

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection, writes
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.model import jobs as model_jobs
from nvlink_sched.model import refusals
from nvlink_sched.operations import polling, signals

DELETE_TIMEOUT_S = 600
MAX_SEGMENTS = 256
SEGMENT_KEY = "nvlink_segment"
"""In a server's metadata: the number of its segment, from 1."""
_NO_HOST = "No valid host was found."
_ABOUT_QUOTA = re.compile("[Qq]uota|over limit|number of ports exceeded")


class ServerFailed(exceptions.Error):
    """A server ended in ERROR, or did not become active in time."""


class OverQuota(exceptions.DoesNotFit):
    """Nova refused the request because it exceeds the project's quota."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The servers that one ``launch`` asks for.

    Images, networks and the server group go by name or id: each cloud has its own ids.
    """

    name: str
    count: int
    image: str
    networks: tuple[str, ...] | None = ()
    """Empty: Nova chooses. None: no network."""
    key_name: str | None = None
    security_groups: tuple[str, ...] = ()
    server_group: str | None = None
    zone: str | None = None
    user_data: bytes | None = None
    config_drive: bool = False
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    timeout_s: float = 1800
    host: str | None = None
    """Only an administrator may name a host."""
    tags: tuple[str, ...] = ()
    volume_gib: int | None = None
    """Boot each server from a new volume of this size, which is deleted with it."""
    segment_size: int | None = None
    """Split the job into parts of this many servers. Each part shares a clique."""

    def __post_init__(self) -> None:
        if self.segment_size and self.server_group:
            raise exceptions.Error(
                "A server group stays in one clique, so it cannot be split into segments. "
                "Leave out --server-group or --segment-size."
            )
        if self.segment_size and self.count > MAX_SEGMENTS * self.segment_size:
            raise exceptions.Error(f"A job has at most {MAX_SEGMENTS} segments. Make them larger.")

    @property
    def segments(self) -> list[int]:
        """The number of servers in each segment. The last segment takes what is left."""
        return model_jobs.segments(self.count, self.segment_size)


def look_up(kind: str, find: Callable[..., Any], given: str) -> Any:
    """The SDK's record of something that a person has given by name or id."""
    try:
        found = find(given, ignore_missing=True)
    except sdk.DuplicateResource:
        raise exceptions.Error(f"More than one {kind} is named {given}. Give its id.") from None
    if found is None:
        raise exceptions.Error(f"There is no {kind} {given}. See 'openstack {kind} list'.")
    return found


def request(cloud: Connection, job: Job) -> dict[str, Any]:
    """The body of the job's create call in this cloud, without the flavor."""

    networks: Any = "none" if job.networks is None else "auto"
    if job.networks:
        networks = [
            {"uuid": look_up("network", cloud.network.find_network, n).id} for n in job.networks
        ]
    if job.key_name:
        look_up("keypair", cloud.compute.find_keypair, job.key_name)
    optional = {
        "key_name": job.key_name,
        "security_groups": [{"name": name} for name in job.security_groups],
        "availability_zone": job.zone,
        "user_data": base64.b64encode(job.user_data or b"").decode(),
        "config_drive": job.config_drive,
        "metadata": dict(job.metadata),
        "host": job.host,
    }
    server = {
        "name": job.name,
        "imageRef": look_up("image", cloud.image.find_image, job.image).id,
        "networks": networks,
        # One request, which the scheduler places whole or not at all.
        "min_count": job.count,
        "max_count": job.count,
        **{key: value for key, value in optional.items() if value},
    }
    if job.volume_gib:
        root = {"source_type": "image", "uuid": server["imageRef"], "boot_index": 0}
        volume = {"destination_type": "volume", "volume_size": job.volume_gib}
        mapping = {**root, **volume, "delete_on_termination": True}
        server.update(imageRef="", block_device_mapping_v2=[mapping])
    if job.server_group is None:
        return {"server": server}
    group = look_up("server group", cloud.compute.find_server_group, job.server_group).id
    return {"server": server, "os:scheduler_hints": {"group": group}}


def creates(
    body: Mapping[str, Any], flavor_id: str, tags: Sequence[str], segment_size: int | None
) -> list[dict[str, Any]]:
    """The bodies of a job's create calls, from what ``request`` gave."""
    server = {**body["server"], "flavorRef": flavor_id, "tags": list(tags)}
    if not segment_size:
        return [{**body, "server": server}]
    counts = enumerate(model_jobs.segments(server["max_count"], segment_size), start=1)
    return [{**body, "server": _segment(server, number, count)} for number, count in counts]


def send(cloud: Connection, path: str, body: Mapping[str, Any]) -> Any:
    """Ask Nova to create or unshelve servers, and return its answer.

    :raises exceptions.DoesNotFit: for want of GPUs or of quota.
    """
    try:
        return writes.send(cloud, "compute", "POST", path, body)
    except sdk.HttpException as error:
        said = " ".join(str(error.details).split())
        if error.response is not None and refusals.HEADER in error.response.headers:
            raise exceptions.DoesNotFit(said) from error
        if error.status_code == 403 and _ABOUT_QUOTA.search(said):
            raise OverQuota(_over_quota(said)) from error
        raise


def new_tag() -> str:
    return f"nvlink-job-{uuid.uuid4().hex[:16]}"


class LaunchAttempt:
    """One try at a job. Its servers get a new tag, which finds them if Nova's answer is lost."""

    def __init__(self, cloud: Connection, job: Job, tell: Callable[[str], None]) -> None:
        self._cloud = cloud
        self._job = job
        self._tell = tell
        self.tag = new_tag()

    def run(self, body: Mapping[str, Any], flavor_id: str) -> list[Any]:
        """Nova's records of the servers, all active.

        :raises exceptions.DoesNotFit: for want of GPUs or of quota.
        """
        tags = [self.tag, *self._job.tags]
        try:
            for each in creates(body, flavor_id, tags, self._job.segment_size):
                # An interrupted call could create its servers after the clean-up had listed them.
                with signals.deferred():
                    send(self._cloud, "/servers", each)
            return self._wait()
        except BaseException as error:
            clean_up(self._cloud, self.tag, error, self._tell)
            raise

    def _wait(self) -> list[Any]:
        count, told, seen, failing = self._job.count, 0, 0, False

        def all_active() -> list[Any]:
            nonlocal told, seen, failing
            servers = tagged(self._cloud, self.tag)
            failed = [server for server in servers if server["status"] == "ERROR"]
            # Nova may record the fault a moment after the status.
            if failed and ("fault" in failed[0] or failing):
                raise fault(failed[0])
            failing = bool(failed)
            if len(servers) < seen:
                raise exceptions.Error("One of the job's servers was deleted while it started.")
            seen = len(servers)
            active = sum(server["status"] == "ACTIVE" for server in servers)
            if active != told:
                self._tell(f"Active: {active} of {count}.")
                told = active
            return servers if active == count else []

        if servers := polling.until(all_active, self._job.timeout_s):
            return sorted(servers, key=lambda server: numbers_in(server["name"]))
        raise ServerFailed(
            f"Only {told} of {count} servers were active after {self._job.timeout_s:g} s. "
            "Raise --timeout, or ask your administrator."
        )


def numbers_in(name: str) -> list[int]:
    return list(map(int, re.findall("[0-9]+", name)))


def _segment(server: Mapping[str, Any], number: int, count: int) -> dict[str, Any]:
    """To the scheduler, each create request is a job of its own, and so gets a clique."""
    return {
        **server,
        "name": f"{server['name']}-{number}" + ("-1" if count == 1 else ""),
        "min_count": count,
        "max_count": count,
        "metadata": {**server.get("metadata", {}), SEGMENT_KEY: str(number)},
    }


def tagged(cloud: Connection, tag: str, **scope: object) -> list[Any]:
    """Nova's records of the servers that have a tag; by default, of this project's."""
    listed = Calls(cloud).pages("/servers/detail", "servers", tags=tag, **scope)
    # Nova ignores a filter that it does not allow, and callers delete the servers returned here.
    return [server for server in listed if tag in server.get("tags", ())]


def clean_up(
    cloud: Connection, tag: str, cause: BaseException, tell: Callable[[str], None]
) -> None:
    """Delete the servers with a tag after a failure. If that fails too, report both errors."""
    try:
        delete_tagged(cloud, tag, tell)
    except (Exception, KeyboardInterrupt) as error:
        why = connection.describe(cause) or str(cause) or "Interrupted."
        trouble = connection.describe(error) or str(error) or "Interrupted."
        raise exceptions.Error(
            f"{why}\nThe job's servers may still exist: {trouble} Delete those that "
            f"'openstack server list --tags {tag}' shows."
        ) from error


def delete_tagged(cloud: Connection, tag: str, tell: Callable[[str], None]) -> None:
    """Delete the servers with a tag, and wait until they are gone."""
    told = False

    def all_gone() -> bool:
        nonlocal told
        servers = tagged(cloud, tag)
        for server in servers:
            if server.get("OS-EXT-STS:task_state") != "deleting":
                with contextlib.suppress(sdk.NotFoundException, sdk.ConflictException):
                    delete(cloud, server["id"])
        if servers and not told:
            told = True
            with contextlib.suppress(OSError):  # The terminal may have been closed.
                tell(f"Deleting the servers of this attempt: {len(servers)}.")
        return not servers

    if not polling.until(all_gone, DELETE_TIMEOUT_S):
        raise exceptions.Error(f"Nova has not deleted them after {DELETE_TIMEOUT_S} s.")


def delete(cloud: Connection, server_id: str) -> None:
    path = f"/servers/{server_id}"
    try:
        # Where deletes are soft, a plain delete would keep the GPUs.
        writes.send(cloud, "compute", "POST", f"{path}/action", {"forceDelete": None})
    except sdk.ForbiddenException:
        writes.send(cloud, "compute", "DELETE", path)


def _over_quota(said: str) -> str:
    """Shorten Nova's message, which lists each unset limit as an exceeded limit of 0."""
    listed = re.findall(r"Resource (\S+) is over limit of (\d+) due to current usage (\d+)", said)
    real = [each for each in listed if each[1] != "0"]
    real = real or [each for each in listed if "CUSTOM_" in each[0]] or listed
    parts = [f"{name} is limited to {limit}, and {used} are in use" for name, limit, used in real]
    return f"Over your project's quota: {'; '.join(parts)}." if parts else said


def fault(server: Any) -> exceptions.Error:
    """Why a server is in ERROR. It is ``DoesNotFit`` where waiting could help."""
    said = " ".join(server.get("fault", {}).get("message", "Nova gave no reason.").split())
    if said.startswith(_NO_HOST) and not refusals.needs_operator(said):
        return exceptions.DoesNotFit(said[len(_NO_HOST) :].strip() or said)
    return ServerFailed(f"{server['name']} failed: {said}")
