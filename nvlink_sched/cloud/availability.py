"""Ask nova-api's middleware which GPU flavors fit now. A member's credentials are enough."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from openstack import exceptions as sdk

from nvlink_sched import exceptions

if TYPE_CHECKING:
    from openstack.connection import Connection
    from requests import Response

PATH = "/nvlink/availability"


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
    """Why none fits; empty when one does."""


def read(connection: Connection, zone: str | None = None) -> list[FlavorAvailability] | None:
    """One entry for each GPU flavor that the project may use; None without the middleware."""
    response = connection.compute.get(PATH, params={"availability_zone": zone} if zone else {})
    if response.status_code == 404:
        return None
    if response.status_code in (400, 503):
        raise exceptions.Error(_message(response))
    sdk.raise_from_response(response)
    # A newer middleware may send more fields.
    names = [field.name for field in dataclasses.fields(FlavorAvailability)]
    try:
        entries = response.json()["flavors"]
        return [FlavorAvailability(*(entry[name] for name in names)) for entry in entries]
    except (ValueError, KeyError, TypeError) as error:
        raise exceptions.Error(
            f"{response.url} did not answer with GPU availability. Check the compute endpoint."
        ) from error


def _message(response: Response) -> str:
    """The sentence in one of Nova's faults, which a proxy in front of it would not send."""
    try:
        (fault,) = response.json().values()
        return " ".join(fault["message"].split())
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{response.url} answered HTTP {response.status_code}. Try again later."
