"""``server show``."""

from __future__ import annotations

import argparse
from typing import Any

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import snapshots
from nvlink_sched.files.text import quote
from nvlink_sched.fleet import fleet
from nvlink_sched.fleet.snapshot import Snapshot
from nvlink_sched.model import attached, windows
from nvlink_sched.reports import server as report

_NO_MIDDLEWARE = (
    "This cloud shows a server's GPUs only to administrators. Ask yours to add the nvlink filter "
    "to nova-api's api-paste.ini."
)


class Show(base.ShowOne):
    """Show a server's GPUs, which of them are linked, its NICs, and its job's clique.

    The server's owner may run it. An administrator also sees the host, the clique and
    the PCI addresses. A job is the server's server group, or else its create request.
    Exits 1 if the server's GPUs are not one NVLink group.
    """

    audience = base.Audience.TENANTS
    example = """
        server show train-1
        server show train-1 -f json
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("server", metavar="SERVER", help="a name or an id")
        snapshots.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> Any:
        if args.snapshot is None:
            fields = self._from_cloud(args)
        else:
            fields = _from_snapshot(snapshots.read(self, args), args.server)
        self.exit_code = int(fields.get("one_group") is False)
        if args.formatter not in ("json", "yaml"):
            fields["devices"] = "\n".join(map(_line, fields["devices"]))
            fields = {name: value for name, value in fields.items() if value is not None}
        return list(fields), list(fields.values())

    def _from_cloud(self, args: argparse.Namespace) -> dict[str, Any]:
        from openstack import exceptions as sdk

        from nvlink_sched.cloud import middleware, read_nova

        cloud = self.connect()
        server = read_nova.find_server(cloud, args.server)
        if server is None:
            raise exceptions.Error(
                f"There is no server {quote(args.server)}. 'openstack server list' names them."
            )
        found = middleware.server(cloud, server.id)
        if found is not None:
            announced = (server.metadata or {}).get(windows.METADATA_KEY)
            return {**_basics(server), **found, "maintenance": announced}
        try:
            return _from_snapshot(snapshots.read(self, args, cloud), server.id)
        except sdk.ForbiddenException:
            raise exceptions.Error(_NO_MIDDLEWARE) from None


def _from_snapshot(snapshot: Snapshot, key: str) -> dict[str, Any]:
    names = (each.name for each in snapshot.servers)
    server = fleet.only("GPU server", key, fleet.matching(snapshot.servers, key), names)
    found = attached.as_json(report.describe(fleet.Fleet(snapshot), server))
    return {**_basics(server), **found, "maintenance": server.maintenance or None}


def _basics(server: Any) -> dict[str, str]:
    return {"id": server.id, "name": server.name, "status": server.status}


def _line(device: dict[str, Any]) -> str:
    parts = [f"{device['name']}: {device['model']}"]
    if device["address"]:
        parts[0] += f" at {device['address']}"
    if device.get("host_gpu") is not None:
        parts.append(f"GPU {device['host_gpu']} of its host")
    if device["linked_to"]:
        parts.append(f"linked to {' '.join(device['linked_to'])}")
    if device["beside"]:
        parts.append(f"beside {' '.join(device['beside'])}")
    return ", ".join(parts)
