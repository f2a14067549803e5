"""What Nova will ask of a job besides GPUs, as far as that can be known without a start.

The API checks this at submit, and the engine again before a job holds, preempts or starts.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any, Collection, Mapping, NamedTuple
from urllib import parse

from keystoneauth1 import exceptions as keystone
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.cloud.quotas import Quota
from nvlink_sched.files.text import quote
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import isolation, refusals
from nvlink_sched.queue import run_metadata, servers
from nvlink_sched.queue.store.records import Terms

_METADATA_KEY = re.compile(r"[a-zA-Z0-9\-_:. ]+")
_LONGEST_NAME = 235
"""Nova allows 255 characters, and adds the numbers of a server and a segment, and "-shelved"."""
_LONGEST_SHUTDOWN_S = 3600
_CANNOT_BE_SHELVED = ("hw:tpm_version", "accel:device_profile")


class Unmet(exceptions.Error):
    """The job can never start as it is."""


class LargerThanQuota(Unmet):
    """The job is larger than its project's whole quota."""


class NotYet(Unmet):
    """The job can start once somebody has changed something."""


class QuotaFull(NotYet):
    """The job would fit in its project's quota if less of the quota were used."""


class JobImage(NamedTuple):
    properties: Mapping[str, Any]
    """Glance's record."""
    volume_gib: int | None
    """The size of each server's boot volume; None where the servers boot from a local disk."""

    @property
    def required_traits(self) -> list[str]:
        named = (key.partition(":") for key, v in self.properties.items() if v == "required")
        return sorted(trait for prefix, _, trait in named if prefix == "trait")


def image_of(cloud: Connection, body: Mapping[str, Any]) -> JobImage:
    """The image that the ``body`` of a job's create call names, if a job can use it."""
    root, *_ = body["server"].get("block_device_mapping_v2") or [{}]
    found = Calls(cloud).find("image", f"/images/{body['server']['imageRef'] or root['uuid']}")
    if found is None:
        raise Unmet("Its image has been deleted.")
    if found["status"] != "active":
        raise NotYet(f"Its image is {found['status']}, and not active.")
    shutdown_s = str(found.get("os_shutdown_timeout", ""))
    if shutdown_s.isdecimal() and int(shutdown_s) > _LONGEST_SHUTDOWN_S:
        raise Unmet(
            f"The image's os_shutdown_timeout lets a guest outlast its time limit by {shutdown_s} "
            f"s. Make it at most {_LONGEST_SHUTDOWN_S}."
        )
    return JobImage(found, root.get("volume_size"))


def check_flavor(flavor: Flavor, image: JobImage, terms: Terms, project_id: str) -> None:
    """Check that a server of this flavor and image can start, and can give its GPUs back."""
    properties, disk_gib = image.properties, image.volume_gib or flavor.disk_gib
    if flavor.ram_mib < (properties.get("min_ram") or 0):
        raise Unmet(f"The image needs more RAM than {flavor.name} has.")
    needs_gib = max(properties.get("min_disk") or 0, (properties.get("size") or 0) / (1 << 30))
    if 0 < disk_gib < needs_gib:
        raise Unmet(f"The image needs a larger root disk than {disk_gib} GiB.")
    if isolation.of_other_projects(image.required_traits, project_id, flavor.extra_specs):
        raise Unmet(refusals.IMAGE_ASKS_FOR_OTHER_HOSTS)
    if terms.delete_servers:
        return
    if "hw_tpm_version" in properties:
        raise Unmet("Nova cannot shelve a server whose image has a vTPM. Add --delete-servers.")
    if any(key in _CANNOT_BE_SHELVED for key in flavor.extra_specs):
        raise Unmet(f"Nova cannot shelve servers of flavor {flavor.name}. Add --delete-servers.")
    if flavor.ephemeral_gib and not terms.discard_ephemeral:
        raise Unmet(
            f"Flavor {flavor.name} has an ephemeral disk, which Nova destroys when the queue "
            "shelves a server. To allow that, add --discard-ephemeral or --delete-servers."
        )


def check_request(cloud: Connection, body: Mapping[str, Any], terms: Terms, quota: Quota) -> None:
    """Check the create call as the job's owner. ``NotYet`` is raised only if all else passes."""
    calls, server = Calls(cloud), body["server"]
    own_items = run_metadata.most_items(terms.ask.count) if terms.command else 0
    _check_texts(server, quota, own_items + bool(terms.ask.segment_size))
    key_name = server.get("key_name")
    if key_name and not calls.find("compute", f"/os-keypairs/{parse.quote(key_name, safe='')}"):
        raise Unmet(f"Its keypair {quote(key_name)} has been deleted.")
    full = [_check_server_group(calls, terms, quota)]
    # A cloud without Neutron is left to Nova.
    with contextlib.suppress(sdk.ServiceDisabledException, keystone.EndpointNotFound):
        if server["networks"] != "none":
            full.append(_check_networks(calls, server))
    _check_volumes(calls, server)
    if sentence := next(filter(None, full), None):
        raise QuotaFull(sentence)


def _check_volumes(calls: Calls, server: Mapping[str, Any]) -> None:
    mappings = server.get("block_device_mapping_v2", ())
    for volume_id in (each["uuid"] for each in mappings if each["source_type"] == "volume"):
        found = calls.find("block_storage", f"/volumes/{volume_id}")
        if found is None:
            raise Unmet("One of its volumes has been deleted.")
        volume = found["volume"]
        shareable = ("in-use", "reserved") if volume.get("multiattach") else ()
        if volume["status"] not in ("available", *shareable):
            raise NotYet(
                f"The volume {quote(volume['name'] or volume_id)} is {volume['status']}. A server "
                "keeps its volumes until it is deleted, also on the shelf."
            )


def _check_texts(server: Mapping[str, Any], quota: Quota, added_items: int) -> None:
    name, metadata = server["name"], server.get("metadata", {})
    if name != name.strip() or not name.isprintable() or len(name) > _LONGEST_NAME:
        raise Unmet(
            f"A job's name has at most {_LONGEST_NAME} printable characters, and no space at "
            "either end."
        )
    for key in metadata:
        if not _METADATA_KEY.fullmatch(key):
            raise Unmet(
                f"Nova does not take the metadata key {quote(key)}. Use letters, digits, spaces "
                "and any of -_:."
            )
    items = len(metadata) + added_items
    if items > (most := quota.limits.get("metadata_items", items)):
        raise Unmet(f"A server has at most {most} metadata items here. The job needs {items}.")


def _check_server_group(calls: Calls, terms: Terms, quota: Quota) -> str | None:
    """Check the server group. Returns the reason if the job has to wait for room in it."""
    if terms.ask.group is None:
        return None
    found = calls.find("compute", f"/os-server-groups/{terms.ask.group.id}")
    if found is None:
        raise Unmet("Its server group has been deleted.")
    most, members = quota.limits.get("server_group_members"), found["server_group"]["members"]
    return _check_room("servers in a server group", terms.ask.count, len(members), most)


def _check_networks(calls: Calls, server: Mapping[str, Any]) -> str | None:
    """Check the networks. Returns the reason if the job has to wait for quota of ports."""
    project_id = calls.connection.current_project_id

    def listed(kind: str, **query: object) -> list[Any]:
        return list(calls.get("network", f"/{kind}", **query)[kind.replace("-", "_")])

    if server["networks"] == "auto":
        networks = listed("networks", project_id=project_id, shared=False)
        networks += listed("networks", shared=True)
        if len(networks) > 1:
            raise Unmet("The project has several networks. Name one with --network.")
    else:
        wanted = {each["uuid"] for each in server["networks"]}
        networks = listed("networks", id=sorted(wanted))
        if len(networks) < len(wanted):
            raise Unmet("One of its networks has been deleted.")
    for network in networks:
        if not network["subnets"]:
            raise Unmet(f"The network {quote(network['name'] or network['id'])} has no subnet.")

    named = {each["name"] for each in server.get("security_groups", ())} - {"default"}
    groups = listed("security-groups", fields=["id", "name"]) if named else []
    if missing := named - {each[field] for each in groups for field in ("id", "name")}:
        raise Unmet(f"There is no security group {quote(min(missing))}.")

    most = calls.get("network", f"/quotas/{project_id}")["quota"].get("port", -1)
    if most < 0:
        return None
    per_server = 1 if server["networks"] == "auto" else len(server["networks"])
    used = len(listed("ports", project_id=project_id, fields="id"))
    return _check_room("ports", per_server * server["max_count"], used, most)


def _check_room(what: str, wanted: int, used: int, most: int | None) -> str | None:
    if most is None or used + wanted <= most:
        return None
    said = f"It takes {wanted} {what}, and your project's quota is {most}"
    if wanted > most:
        raise LargerThanQuota(f"{said}.")
    return f"{said}, of which {used} are in use."


def check_shelved(cloud: Connection, found: Collection[servers.ServerStatus]) -> None:
    """Check that Nova can unshelve these servers. ``cloud`` is the queue's own login."""
    for server in found:
        if server.status == "ERROR":
            raise Unmet(f"Server {server.name} is in ERROR. Delete it to go on without it.")
        if server.status != servers.SHELVED or server.task:
            raise NotYet(f"Server {server.name} is not on the shelf. Shelve or delete it.")
        if not servers.has_saved_disk(cloud, server):
            raise Unmet(
                f"The image {server.name}-shelved, which had that server's disk, has been deleted "
                "or renamed. Delete the server to go on without it."
            )
        if servers.was_locked_on_the_shelf(cloud, server):
            raise NotYet(f"An administrator has locked server {server.name}.")
