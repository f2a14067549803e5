"""Write cordons, which are traits of a host's root provider."""

from __future__ import annotations

from typing import Collection

import tenacity
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched.cloud import writes
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.model import traits


# nova-compute and every claim raise the provider's generation, so a conflict is ordinary.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(sdk.ConflictException),
    stop=tenacity.stop_after_attempt(10),
    wait=tenacity.wait_random_exponential(0.1, max=2),
    reraise=True,
)
def write(connection: Connection, host_id: str, addresses: Collection[str], cordon: bool) -> None:
    """Add or remove the cordons of some GPUs in one step, and keep the host's other traits."""
    names = {traits.cordon_trait(address) for address in addresses}
    for name in names if cordon else ():
        writes.send(connection, "placement", "PUT", f"/traits/{name}")
    path = f"/resource_providers/{host_id}/traits"
    body = writes.send(connection, "placement", "GET", path)
    present = set(body["traits"])
    body["traits"] = sorted(present | names if cordon else present - names)
    writes.send(connection, "placement", "PUT", path, body)


def read(connection: Connection, host_id: str) -> frozenset[str]:
    """The addresses that are cordoned now."""
    body = Calls(connection).get("placement", f"/resource_providers/{host_id}/traits")
    return traits.cordoned(body["traits"])
