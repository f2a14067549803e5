"""NVLinkWeigher."""

from __future__ import annotations

from typing import Sequence

import nova.conf
from nova.scheduler import utils, weights

from nvlink_sched import conf
from nvlink_sched.nova_common.types import HostState, RequestSpec, WeighedHost
from nvlink_sched.scheduler import attempt
from nvlink_sched.scheduler.constraints import server_groups

CONF = nova.conf.CONF

MULTIPLIER_KEY = "nvlink_weight_multiplier"


class NVLinkWeigher(weights.BaseHostWeigher):
    """Prefers the host whose best group breaks up the fewest large groups."""

    def __init__(self) -> None:
        conf.register_opts(CONF)

    def weight_multiplier(self, host_state: HostState) -> float:
        if attempt.CURRENT.get() is None:
            return 0.0
        return float(
            utils.get_weight_multiplier(host_state, MULTIPLIER_KEY, CONF.nvlink.weight_multiplier)
        )

    def weigh_objects(
        self, weighed_obj_list: Sequence[WeighedHost], weight_properties: RequestSpec
    ) -> list[float]:
        current = attempt.CURRENT.get()
        if current is None:
            return [0.0] * len(weighed_obj_list)
        ranks = [
            (self._soft_policy_cost(weighed.obj, weight_properties), current.rank(weighed.obj))
            for weighed in weighed_obj_list
        ]
        # Nova scales weights to 0..1. Even steps keep the smallest one above its own weighers.
        steps = {rank: -float(step) for step, rank in enumerate(sorted(set(ranks)))}
        return [steps[rank] for rank in ranks]

    def _soft_policy_cost(self, host_state: HostState, spec: RequestSpec) -> int:
        """A soft server group policy comes first: our multiplier would drown Nova's for it."""
        cost = server_groups.soft_cost(host_state, spec)
        return -cost if cost and self.weight_multiplier(host_state) < 0 else cost

    def _weigh_object(self, host_state: HostState, weight_properties: RequestSpec) -> float:
        raise NotImplementedError("Hosts are weighed against each other, in weigh_objects.")
