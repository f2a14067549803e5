"""Turn a new job's command, script, environment and volumes into what its servers are made with."""

from __future__ import annotations

import base64
import shlex
from typing import Any

import msgspec
from openstack import exceptions as sdk
from openstack.connection import Connection
from werkzeug import exceptions as http

from nvlink_sched.files.text import quote
from nvlink_sched.queue import schema, user_data

_NEED_A_COMMAND = {
    "env": "--env",
    "volumes": "--volume",
    "restarts": "--restarts",
    "array": "--array",
}
_DESCRIBE_SERVERS = (
    *("image", "command", "script", "key_name", "security_groups", "server_group", "user_data"),
    *("config_drive", "metadata", "volume_gib", "segment_size", "networks"),
)


def command_of(new: schema.NewJob) -> str | None:
    if new.command is None and new.script:
        # The shell runs a script that does not name its interpreter.
        return shlex.quote(f"./{new.script.name}")
    return new.command


def check(new: schema.NewJob, limit_s: float | None, settings: Any) -> None:
    """Refuse options that do not go together."""
    if new.own_servers and (
        len(new.flavors) > 1 or any(getattr(new, name) for name in _DESCRIBE_SERVERS)
    ):
        raise http.BadRequest(
            "With --own-servers, give one --flavor. Leave the image, a command and the other "
            "options of the servers out."
        )
    if not (new.image or new.own_servers):
        raise http.BadRequest("A job needs an --image.")
    if (command := command_of(new)) is None:
        if given := [option for name, option in _NEED_A_COMMAND.items() if getattr(new, name)]:
            raise http.BadRequest(f"{given[0]} needs --command or --script.")
        return
    if not command.strip():
        raise http.BadRequest("The command is empty.")
    if new.networks is None:
        raise http.BadRequest(
            "A command needs a network: its servers learn their ranks from the metadata service."
        )
    check_time_limit(limit_s, settings)
    if taken := sorted(name for name in new.env if name.startswith("NVLINK_")):
        raise http.BadRequest(
            f"The queue sets the variables that begin with NVLINK_. Rename {taken[0]}."
        )
    if taken := sorted(key for key in new.metadata if key.startswith("nvlink_")):
        raise http.BadRequest(
            f"The queue sets the metadata that begins with nvlink_. Rename {quote(taken[0])}."
        )
    if len({each.path.rstrip("/") for each in new.volumes}) < len(new.volumes):
        raise http.BadRequest("Two volumes have the same path. Give each its own, as NAME:/path.")


def check_time_limit(limit_s: float | None, settings: Any) -> None:
    if limit_s is not None and limit_s <= settings.notice_seconds:
        raise http.BadRequest(
            f"A command gets its notice {settings.notice_seconds:g} s before its time limit, so it "
            "would never run. Give it a longer limit."
        )


def add_to(server: dict[str, Any], cloud: Connection, new: schema.NewJob) -> None:
    """Change the ``server`` of a create call. A job without a command or an idle limit keeps it."""
    command = command_of(new)
    if command is None and new.idle_limit_s is None:
        return
    volumes = [
        _volume(cloud, each, is_shared=new.count > 1 or bool(new.array)) for each in new.volumes
    ]
    work = {
        "command": command,
        "script": msgspec.to_builtins(new.script),
        "env": new.env,
        "volumes": volumes,
    }
    combined = user_data.combined(new.user_data, work if command else None)
    server["user_data"] = base64.b64encode(combined).decode()
    if volumes:
        image = {"source_type": "image", "uuid": server["imageRef"], "boot_index": 0}
        root = {**image, "destination_type": "local", "delete_on_termination": True}
        kept = {
            "source_type": "volume",
            "destination_type": "volume",
            "delete_on_termination": False,
        }
        mappings = server.setdefault("block_device_mapping_v2", [root])
        mappings += ({**kept, "uuid": each["id"], "boot_index": -1} for each in volumes)


def _volume(cloud: Connection, wanted: schema.Volume, is_shared: bool) -> dict[str, object]:
    """Several servers get a volume read-only, since an ordinary file system has one writer."""
    name = quote(wanted.volume)
    try:
        found = cloud.block_storage.find_volume(wanted.volume, ignore_missing=True)
    except sdk.DuplicateResource:
        raise http.BadRequest(f"More than one volume is named {name}. Give its id.") from None
    if found is None:
        raise http.BadRequest(f"There is no volume {name}. See 'openstack volume list'.")
    if is_shared and not found.is_multiattach:
        raise http.BadRequest(
            f"Several servers can share the volume {name} only if its type is multiattach."
        )
    # Other jobs may have a multiattach volume too.
    return {"id": found.id, "path": wanted.path, "read_only": bool(found.is_multiattach)}
