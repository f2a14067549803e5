"""Call the routes that our middleware adds to nova-api."""

# msgspec evaluates the fields' annotations, which Python 3.8 can only do in this spelling.
# ruff: noqa: UP006, UP045
from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Dict, FrozenSet, List, Mapping, Optional, TypeVar

import msgspec
from openstack import exceptions as sdk
from openstack.connection import Connection
from requests import Response

from nvlink_sched import exceptions
from nvlink_sched.model import flavors

T = TypeVar("T")


def get(
    connection: Connection,
    path: str,
    what: str,
    kind: type[T],
    query: Mapping[str, str] | None = None,
) -> T | None:
    """A route's answer, checked against a type; None where the cloud lacks the middleware.

    :param what: names the answer in an error.
    """
    response = connection.compute.get(path, params=query or {})
    if response.status_code == 404:
        return None
    if response.status_code in (400, 503):
        raise exceptions.Error(_message(response))
    sdk.raise_from_response(response)
    try:
        # A newer middleware may send more fields, which this ignores.
        return msgspec.json.decode(response.content, type=kind)
    except msgspec.DecodeError as error:
        raise exceptions.Error(
            f"{response.url} did not answer with {what}. Check the compute endpoint."
        ) from error


def _message(response: Response) -> str:
    """The message of a Nova fault. A proxy in front of Nova answers in another form."""
    try:
        (fault,) = response.json().values()
        return " ".join(fault["message"].split())
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{response.url} answered HTTP {response.status_code}. Try again later."


def _get_optional(
    connection: Connection, path: str, kind: type[T], query: Mapping[str, str] | None = None
) -> T | None:
    """Like ``get``, but returns None after any error. For answers that are optional."""
    try:
        return get(connection, path, "what was asked", kind, query)
    except (exceptions.Error, sdk.HttpException):
        return None


def availability(
    connection: Connection, zone: str | None = None
) -> list[FlavorAvailability] | None:
    """One entry for each GPU flavor that the project may use; None without the middleware.

    A member's credentials are enough.
    """
    query = {"availability_zone": zone} if zone else {}
    found = get(connection, "/nvlink/availability", "GPU availability", _Availability, query)
    return found.flavors if found else None


def aliases(connection: Connection) -> dict[str, flavors.Alias]:
    """nova-api's PCI aliases by name; empty where the cloud does not report them."""
    found = _get_optional(connection, "/nvlink/aliases", _Aliases)
    return {
        each.name: flavors.Alias(each.resource_class, each.is_gpu, each.traits)
        for each in (found.aliases if found else ())
    }


def cells(connection: Connection) -> dict[str, str]:
    """The id of each host's cell, by the host's name. Empty where the cloud does not tell."""
    found = _get_optional(connection, "/nvlink/cells", _Cells)
    return {host: cell.id for cell in (found.cells if found else ()) for host in cell.hosts}


def ceiling(connection: Connection, flavor_id: str) -> Ceiling:
    """The most servers of a flavor that the cloud would hold if it were empty."""
    found = _get_optional(connection, "/nvlink/ceiling", _Ceiling, {"flavor": flavor_id})
    return found.ceiling if found else Ceiling()


def server(connection: Connection, server_id: str) -> dict[str, Any] | None:
    """A server's devices, in the form of ``model.attached.as_json``."""
    found = get(connection, f"/nvlink/servers/{server_id}", "a server's devices", _Server)
    return found.server if found else None


class Ceiling(msgspec.Struct):
    """A count is None where the cloud does not report it."""

    servers: Optional[int] = None
    servers_in_one_clique: Optional[int] = None


class _Ceiling(msgspec.Struct):
    ceiling: Ceiling


class _Cell(msgspec.Struct):
    id: str
    hosts: List[str]


class _Cells(msgspec.Struct):
    cells: List[_Cell]


class _Alias(msgspec.Struct):
    name: str
    resource_class: str
    traits: FrozenSet[str]
    is_gpu: bool


class _Aliases(msgspec.Struct):
    aliases: List[_Alias]


class _Server(msgspec.Struct):
    server: Dict[str, Any]


if TYPE_CHECKING:
    from openstack.connection import Connection


@dataclasses.dataclass(frozen=True)
class FlavorAvailability:
    id: str
    name: str
    model: str
    gpus: int
    fits: bool
    servers: int
    """How many more servers fit, if no other flavor is launched."""
    servers_in_one_clique: int
    reason: str
    """Why no server fits; empty when a server does."""


class _Availability(msgspec.Struct):
    flavors: List[FlavorAvailability]
