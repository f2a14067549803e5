"""Read the body of ``POST /servers``, before Nova has validated it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from nova import exception, objects
from nova.api.openstack import common
from nova.image import glance
from oslo_log import log as logging
from oslo_serialization import jsonutils

from nvlink_sched.api import capacity
from nvlink_sched.model import published, specs
from nvlink_sched.nova_common.types import Context, HttpRequest

LOG = logging.getLogger(__name__)


class HalfMade(Exception):
    """The create names a flavor that ``flavor publish`` has not finished."""


class Create(NamedTuple):
    wanted: capacity.GpuRequest
    least: int
    """The create fails unless this many fit. Quota may cut a request down to its minimum."""
    most: int


def parse(request: HttpRequest, context: Context, body: bytes) -> Create | None:
    """None for a create that is not ours to judge, or that Nova will reject by itself.

    :raises HalfMade:
    """
    try:
        return _read(request, context, jsonutils.loads(body))
    except (exception.NovaException, ValueError, LookupError, TypeError) as error:
        # Only the type: the message could quote a body that has a password in it.
        LOG.debug("Leaving a create to Nova, which will explain its %s.", type(error).__name__)
        return None


def _read(request: HttpRequest, context: Context, document: Any) -> Create | None:
    server = dict(document["server"])
    # With the caller's context, Nova finds only the flavors that the caller may use.
    flavor = objects.Flavor.get_by_flavor_id(context, common.get_id_from_href(server["flavorRef"]))
    if published.is_half_made(flavor.flavorid, flavor.name, flavor.extra_specs):
        raise HalfMade
    has_devices = specs.ALIAS in flavor.extra_specs or specs.mediated_counts(flavor.extra_specs)
    if not has_devices or flavor.disabled:
        return None

    zone = server.get("availability_zone") or None
    if ":" in (zone or "") or "host" in server or "hypervisor_hostname" in server:
        return None  # Only the scheduler can word a refusal for one named host.
    caller = {"project_id": context.project_id, "user_id": context.user_id}
    context.can("os_compute_api:servers:create", {**caller, "availability_zone": zone})
    request.set_api_version_request()

    least = int(server.get("min_count", 1))
    most = int(server.get("max_count", least))
    volume_backed = not server.get("imageRef")
    wanted = capacity.gpu_request(
        context, flavor, zone, volume_backed, lambda: _image(context, server)
    )
    if wanted is None or not 1 <= least <= most:
        return None
    hints = document.get("os:scheduler_hints") or document.get("OS-SCH-HNT:scheduler_hints")
    if specs.HOLD_HINT in (hints or ()):
        return None  # The queue has found it room, which only the scheduler can open.
    if "group" in (hints or ()):
        # The group's policy and members decide how many fit, and in which clique.
        anywhere = dataclasses.replace(wanted.demand, one_clique=False)
        return Create(wanted._replace(demand=anywhere), 1, most)
    return Create(wanted, least, most)


def _image(context: Context, server: dict[str, Any]) -> dict[str, object] | None:
    """None where a volume or a port could require traits that cannot be seen from here."""
    networks = server.get("networks")
    has_ports = isinstance(networks, list) and any("port" in each for each in networks)
    if has_ports or not server.get("imageRef"):
        return None
    return dict(glance.API().get(context, server["imageRef"]))
