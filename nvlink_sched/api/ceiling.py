"""``GET /nvlink/ceiling``: how many servers of a flavor the cloud would hold if it were empty.

Placement lists a GPU that is in use only by its traits, so this counts GPUs, and nothing else. The
figure is never too low: waiting for more servers than that is in vain.
"""

from __future__ import annotations

import collections
import time
from typing import NamedTuple, Sequence

import nova.conf
from nova import exception, objects

from nvlink_sched.api import capacity, policy
from nvlink_sched.conf import policies
from nvlink_sched.model import slices, specs, traits
from nvlink_sched.nova_common import reads
from nvlink_sched.nova_common.types import Context

CONF = nova.conf.CONF


class Ceiling(NamedTuple):
    """None where it cannot be known."""

    servers: int | None = None
    servers_in_one_clique: int | None = None


def show(
    reader: capacity.PlacementReader,
    context: Context,
    flavor_id: str,
    shared: reads.SharedReads[Ceiling],
) -> dict[str, object]:
    policy.allows(context, policies.AVAILABILITY, context.project_id)
    try:
        # With the caller's context, Nova finds only the flavors that the caller may use.
        flavor = objects.Flavor.get_by_flavor_id(context, flavor_id)
    except exception.FlavorNotFound:
        raise exception.Invalid("Give the id of a flavor that you may use as 'flavor'.") from None
    wanted, model = capacity.gpu_request(context, flavor, None), flavor.extra_specs.get(specs.MODEL)
    described = flavor.extra_specs.get(specs.RESOURCE_CLASS)
    may_lack_our_trait = described in CONF.nvlink.resource_classes
    if not (wanted and model) or list(wanted.demand.gpus) != [described] or may_lack_our_trait:
        return {"ceiling": Ceiling()._asdict()}

    key = (model, wanted.demand.size, wanted.demand.one_clique)
    oldest = time.monotonic() - CONF.nvlink.read_interval
    found = shared.get(key, lambda: _count(reader, *key), lambda read: read.ended >= oldest)
    return {"ceiling": found.value._asdict()}


def _count(reader: capacity.PlacementReader, model: str, gpus: int, one_clique: bool) -> Ceiling:
    def in_use(prefix: str) -> list[str]:
        return list(reader.get("/traits", name=f"startswith:{prefix}", associated="true")["traits"])

    def servers(required: Sequence[str]) -> int:
        listed = reader.get("/resource_providers", required=",".join(required))
        hosts = collections.Counter(p["root_provider_uuid"] for p in listed["resource_providers"])
        return sum(count // gpus for count in hosts.values())

    def most_slices(count_trait: str) -> int:
        """Too high where a GPU's slices are several providers, as mediated ones are."""
        providers = servers([count_trait, traits.fact(traits.MODEL, model)])
        return providers * slices.on_its_gpu(frozenset([count_trait]))

    if slices.name_of(model) and (most := sum(map(most_slices, in_use(traits.SLICES)))):
        return Ceiling(most)
    # A GPU that does not state its model may be of this one.
    others = set(in_use(traits.MODEL)) - {traits.fact(traits.MODEL, model)}
    of_model = [traits.MANAGED, *(f"!{trait}" for trait in sorted(others))]
    if not one_clique:
        return Ceiling(servers(of_model))
    by_clique = [servers([*of_model, clique]) for clique in in_use(traits.CLIQUE)]
    return Ceiling(sum(by_clique), max(by_clique, default=0))
