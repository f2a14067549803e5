"""What a cloud offers a member: the flavors that meet a need, and how many fit or are allowed."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import middleware, quotas, read_nova
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet import selectors
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import specs

_WORDS = {"instances": "servers", "cores": "vCPUs", "ram": "MiB of RAM"}


class Allowance(NamedTuple):
    servers: int | None = None
    """How many servers of a flavor the quota allows; None for any number."""
    reason: str = ""
    """Names the tightest limit."""

    def covers(self, servers: int) -> bool:
        return self.servers is None or self.servers >= servers


UNLIMITED = Allowance()


def allowance_of(quota: quotas.Quota, wanted: selectors.GpuFlavor) -> Allowance:
    cost, left = quotas.cost(wanted.flavor, {wanted.resource_class: wanted.gpus}), quota.left
    allowed = {name: max(0, left[name]) // n for name, n in cost.items() if n and name in left}
    if not allowed:
        return UNLIMITED
    name = min(allowed, key=allowed.__getitem__)
    in_use = f", and {used} are in use" if (used := quota.used.get(name)) else ""
    what = _WORDS.get(name, f"{wanted.model} GPUs")
    return Allowance(allowed[name], f"Your project's quota is {quota.limits[name]} {what}{in_use}.")


def why_never(
    cloud: Connection, wanted: selectors.GpuFlavor, servers: int, together: int
) -> str | None:
    """Why a job would not start even if every server of the cloud were deleted.

    :param together: how many of its servers share a clique, if the flavor asks for that.
    """
    most = middleware.ceiling(cloud, wanted.flavor.id)
    if most.servers is not None and most.servers < servers:
        return f"Even the empty cloud would hold only {most.servers} of {servers} servers."
    if most.servers_in_one_clique is not None and most.servers_in_one_clique < together:
        largest = most.servers_in_one_clique
        return f"Even an empty clique would hold only {largest} of {together} servers."
    allowed = allowance_of(quotas.own(cloud)._replace(used={}), wanted)
    return None if allowed.covers(servers) else allowed.reason


class FlavorOffer(NamedTuple):
    gpu_flavor: selectors.GpuFlavor
    room: int | None
    """How many servers of one job fit now; None where the cloud does not tell."""
    reason: str = ""
    """Why no server fits."""
    room_in_all: int | None = None
    """How many fit in all cliques together."""
    allowed: Allowance = UNLIMITED

    @property
    def is_queue_only(self) -> bool:
        """Whether only the queue may start the flavor. Room held by ``defrag`` lifts that."""
        return specs.is_queue_only(self.gpu_flavor.flavor.extra_specs) and not self.room

    def fits(self, servers: int) -> bool | None:
        if not self.allowed.covers(servers):
            return False
        return None if self.room is None else self.room >= servers


def flavors(cloud: Connection, of_all_projects: bool = False) -> list[Flavor]:
    """The public flavors and the project's own; for an administrator, optionally all."""
    Calls(cloud).newest_version("compute")
    return read_nova.visible_flavors(cloud, of_all_projects)


def of(
    cloud: Connection, chosen: Sequence[selectors.GpuFlavor], zone: str | None = None
) -> list[FlavorOffer]:
    known = _availability(cloud, zone) if chosen else {}
    found = []
    for each in chosen:
        forecast = known.get(each.flavor.id)
        if forecast is None:
            found.append(FlavorOffer(each, None))
        else:
            room = forecast.servers_in_one_clique if each.same_clique else forecast.servers
            found.append(FlavorOffer(each, room, forecast.reason, forecast.servers))
    return found


def within_quota(cloud: Connection, found: Sequence[FlavorOffer]) -> list[FlavorOffer]:
    """The offers, with what the caller's quota allows of each."""
    if not found:
        return []
    quota = quotas.own(cloud)
    return [each._replace(allowed=allowance_of(quota, each.gpu_flavor)) for each in found]


def _availability(cloud: Connection, zone: str | None) -> dict[str, middleware.FlavorAvailability]:
    # This is only a forecast, from the optional middleware. Nova still gives the real answer.
    try:
        return {each.id: each for each in middleware.availability(cloud, zone) or ()}
    except (exceptions.Error, sdk.HttpException):
        return {}
