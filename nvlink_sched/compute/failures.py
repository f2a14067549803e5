"""Cordon a device that kept a guest from starting, so that the next server gets another."""

from __future__ import annotations

import time

import nova.conf
import tenacity
from nova import exception
from oslo_log import log as logging

from nvlink_sched.compute import protocols
from nvlink_sched.compute.blame import Blamed
from nvlink_sched.model import cordons, traits
from nvlink_sched.nova_common.types import Context

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_CLIENT = "nova.scheduler.client.report:SchedulerReportClient"
CALLS = {
    f"{_CLIENT}.get": "self url version",
    f"{_CLIENT}.get_provider_traits": "self context rp_uuid",
    "nova.objects.compute_node:ComputeNode.get_by_id": "cls context compute_id",
}


# Every claim on the host raises its generation, so a conflict is ordinary.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(exception.ResourceProviderUpdateConflict),
    stop=tenacity.stop_after_attempt(10),
    wait=tenacity.wait_random_exponential(0.1, max=2),
    reraise=True,
)
def cordon(client: protocols.ReportClient, context: Context, root: str, blamed: Blamed) -> None:
    """:param root: the UUID of the host's root provider."""
    now = client.get_provider_traits(context, root)
    if blamed.address in traits.cordoned(now.traits):
        return
    if option := _limit_reached(client, now.traits):
        LOG.error(
            "Device %s failed a guest's start, and stays in service because [nvlink] %s is "
            "reached: %s",
            blamed.address,
            option,
            blamed.said,
        )
        return
    note = cordons.Note(blamed.address, True, int(time.time()), blamed.said)
    wanted = now.traits - cordons.note_traits(now.traits, [blamed.address])
    wanted |= {traits.cordon_trait(blamed.address), note.trait}
    client.set_traits_for_provider(context, root, wanted, generation=now.generation)
    LOG.error(
        "Cordoned device %s, which failed a guest's start. 'nvlink-sched gpu uncordon' returns "
        "it: %s",
        blamed.address,
        blamed.said,
    )


def _limit_reached(client: protocols.ReportClient, root_traits: set[str]) -> str | None:
    """The option whose limit is reached. Many failures at once have a cause other than a device."""
    here = sum(note.failed for note in cordons.notes(root_traits).values())
    if here >= CONF.nvlink.max_failed_per_host:
        return "max_failed_per_host"
    listed = client.get(f"/traits?name=startswith:{cordons.FAILED}&associated=true", version="1.6")
    if len(listed.json()["traits"]) >= CONF.nvlink.max_failed_in_cloud:
        return "max_failed_in_cloud"
    return None
