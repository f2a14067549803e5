"""``GET /nvlink/availability``: how many servers of each of a project's GPU flavors fit now."""

from __future__ import annotations

import nova.conf
from nova import exception, objects
from oslo_log import log as logging

from nvlink_sched.api import capacity, policy
from nvlink_sched.conf import policies
from nvlink_sched.model import refusals
from nvlink_sched.nova_common import reads
from nvlink_sched.nova_common.types import Context

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_QUEUE_ONLY = refusals.Refusal(refusals.Code.QUEUE_ONLY, refusals.QUEUE_ONLY)


def index(
    reader: capacity.PlacementReader,
    context: Context,
    zone: str | None,
    shared: reads.SharedReads[capacity.FleetRead],
) -> dict[str, object]:
    fleet = capacity.FleetReads(reader, shared)
    policy.allows(context, policies.AVAILABILITY, context.project_id)
    if zone and not _is_zone(context, zone):
        raise exception.Invalid("The requested availability zone is not available")
    # To Nova, "public" also covers the private flavors of the caller's project.
    usable = objects.FlavorList.get_all(context, filters={"is_public": True, "disabled": False})
    entries = []
    for flavor in usable:
        try:
            wanted = capacity.gpu_request(context, flavor, zone)
        except (exception.NovaException, ValueError) as error:
            LOG.warning("Flavor %s is left out of GPU availability: %s", flavor.name, error)
            continue
        if wanted is not None:
            read = fleet.recent(wanted)
            found = read.judge(wanted)
            if wanted.demand.queue_only and not read.has_hold_for(wanted):
                found = found._replace(servers=0, servers_in_one_clique=0, refusal=_QUEUE_ONLY)
            entries.append(
                {
                    "id": flavor.flavorid,
                    "name": flavor.name,
                    "model": found.model,
                    "gpus": wanted.demand.size,
                    "fits": found.refusal is None,
                    "servers": found.servers,
                    "servers_in_one_clique": found.servers_in_one_clique,
                    "reason": found.refusal.message if found.refusal else "",
                    "reason_code": found.refusal.code.value if found.refusal else "",
                }
            )
    entries.sort(key=lambda entry: (entry["model"], entry["gpus"], entry["name"]))
    return {"flavors": entries}


def _is_zone(context: Context, zone: str) -> bool:
    named = objects.AggregateList.get_by_metadata(context, key="availability_zone", value=zone)
    return bool(named) or zone == CONF.default_availability_zone
