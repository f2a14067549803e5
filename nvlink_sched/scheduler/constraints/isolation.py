"""Keep a request off the hosts that are set aside for another project, or for GPU flavors.

Nova's isolated aggregates are not enough. They are off by default, and they admit any request that
requires the hosts' trait, which a member can make a request do with a property of an image.
"""

from __future__ import annotations

from nova import exception, objects
from oslo_log import log as logging

from nvlink_sched.model import isolation, refusals
from nvlink_sched.nova_common.types import Context, HostManager, RequestSpec
from nvlink_sched.scheduler.constraints import moves

LOG = logging.getLogger(__name__)


def keep_off_isolated_hosts(host_manager: HostManager, context: Context, spec: RequestSpec) -> None:
    """Change the scheduler's own copy of a request so that it cannot land on such a host.

    :raises exception.NoValidHost: for a new server whose image asks for such hosts.
    """
    of_flavor = isolation.required_by(spec.flavor.extra_specs)
    of_image = _traits_required_by_image(spec)
    foreign = isolation.of_other_projects(of_image, spec.project_id, spec.flavor.extra_specs)
    if foreign and not moves.source_cell(spec):
        LOG.info(
            "Refused request %s: its image requires %r, which is not its project's trait.",
            *(context.request_id, min(foreign)),
        )
        raise exception.NoValidHost(reason=refusals.IMAGE_ASKS_FOR_OTHER_HOSTS)
    if foreign:
        # A server that exists already must still be able to leave its host.
        of_image = [trait for trait in of_image if trait not in foreign]
        spec.image.properties.traits_required = of_image

    closed = [
        aggregate.uuid
        for aggregate in list(host_manager.aggs_by_id.values())
        if isolation.required_by(aggregate.metadata) - {*of_flavor, *of_image}
    ]
    if closed:
        destination = spec.requested_destination if "requested_destination" in spec else None
        spec.requested_destination = destination = destination or objects.Destination()
        destination.append_forbidden_aggregates(closed)


def _traits_required_by_image(spec: RequestSpec) -> list[str]:
    """For a server that boots from a volume, Nova gives the volume's image metadata here."""
    if "image" not in spec or not spec.image or "properties" not in spec.image:
        return []
    properties = spec.image.properties
    return list(properties.traits_required) if "traits_required" in properties else []
