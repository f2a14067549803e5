"""``explain`` for a member: what Nova, the middleware and their own quota tell them."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from openstack.connection import Connection

from nvlink_sched.cloud import read_nova
from nvlink_sched.fleet import fleet, selectors
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.operations import offers


class CheckRow(NamedTuple):
    check: str
    """``server``, ``flavor``, ``room`` or ``quota``."""
    ok: bool | None
    """None where the cloud does not tell."""
    reason: str


def explain(cloud: Connection, subject: str, count: int, zone: str | None) -> list[CheckRow]:
    """:param subject: a flavor, or else a server of the caller's project, by name or id."""
    flavors = offers.flavors(cloud)
    named = fleet.matching(flavors, subject)
    server = None if named else read_nova.find_server(cloud, subject)
    if server is None:
        names = (each.flavor.name for each in selectors.gpu_flavors(flavors))
        flavor = fleet.only("GPU flavor or server", subject, named, names)
        return list(_launch_now(cloud, flavor, count, zone))
    if server.status != "ERROR":
        return [CheckRow("server", True, f"It is {server.status}, and was not refused.")]

    # Nova shows a member this much of a fault.
    said = " ".join((server.fault or {}).get("message", "Nova gave no reason.").split())
    rows = [CheckRow("server", False, said)]
    current = fleet.matching(flavors, server.flavor.original_name)
    if not current:
        return [*rows, CheckRow("flavor", False, "Its flavor is no longer offered to you.")]
    return [*rows, *_launch_now(cloud, current[0], count, zone)]


def _launch_now(
    cloud: Connection, flavor: Flavor, count: int, zone: str | None
) -> Iterator[CheckRow]:
    chosen = offers.of(cloud, selectors.Selector(flavor=flavor.id).select([flavor]), zone)
    if not chosen:
        yield CheckRow("flavor", False, f"{flavor.name} asks for no GPUs.")
        return
    (offer,) = offers.within_quota(cloud, chosen)
    if offer.room is None:
        yield CheckRow("room", None, "This cloud does not tell what is free.")
    elif offer.room >= count:
        yield CheckRow("room", True, f"Servers of {flavor.name} that fit now: {offer.room}.")
    else:
        yield CheckRow(
            "room", False, offer.reason or f"Only {offer.room} of {count} servers fit now."
        )
    yield CheckRow(
        "quota", offer.allowed.covers(count), offer.allowed.reason or "No limit applies."
    )
