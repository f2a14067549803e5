"""Ask Placement an easy question, and read each host's devices from the answer.

Placement lists every permutation of a host's GPUs, 40,320 for eight, and cuts the list at 1,000.
So the PCI request groups stay out of the query. Its ``provider_summaries`` still describe every
provider of each host that fits the rest of the request.
"""

from __future__ import annotations

import functools
from typing import Any, Iterable, Sequence

from keystoneauth1 import exceptions as keystone
from nova import exception
from oslo_log import log as logging

from nvlink_sched.model import providers, refusals, traits
from nvlink_sched.scheduler import demand, offer, seam

LOG = logging.getLogger(__name__)

_TREE_VERSION = "1.14"
CONSUMER_VERSION = "1.28"


class Unavailable(Exception):
    """Placement gave no usable answer."""


@functools.lru_cache(maxsize=4096)
def _warn_once(root: str, resource_class: str, problem: str) -> None:
    LOG.warning(
        "An NVLink group of %s on resource provider %s is out of service: %s. "
        "Run 'nvlink-sched doctor'.",
        resource_class,
        root,
        problem,
    )


class Placement:
    """The questions that one request puts to Placement."""

    def __init__(self, client: Any, context: Any, needs: Sequence[demand.Need]) -> None:
        self.client = client
        self.context = context
        self.needs = needs
        self.version: str | None = None

    def get(self, url: str, version: str) -> Any:
        try:
            reply = self.client.get(url, version=version, global_request_id=self.context.global_id)
        except keystone.ClientException as error:
            raise Unavailable(f"GET {url}: {error}") from error
        if reply.status_code != 200:
            raise Unavailable(f"GET {url}: status {reply.status_code}")
        return reply.json()

    def allocations(self, consumer: str) -> dict[str, Any]:
        """What a server or a migration holds, by provider."""
        return dict(self.get(f"/allocations/{consumer}", CONSUMER_VERSION)["allocations"])

    def _candidates(self, request: Any) -> tuple[list[offer.Candidate], providers.Summaries]:
        try:
            answer = self.client.get_allocation_candidates(self.context, request)
        except keystone.ClientException as error:
            raise Unavailable(f"allocation candidates: {error}") from error
        if not answer or answer[0] is None:
            raise Unavailable("no answer to the query for allocation candidates")
        candidates, summaries, self.version = answer
        return candidates, summaries

    def shape(self, request: Any) -> Any:
        shaped = seam.without_groups(request, {g for need in self.needs for g in need.groups})
        shaped.get_request_group(None).required_traits.discard(traits.INTERLOCK)
        if shaped.merged_resources().keys() & {need.resource_class for need in self.needs}:
            raise exception.NoValidHost(reason=refusals.ASKED_TWICE)
        return shaped

    def _cordoned(self, root: str, summaries: providers.Summaries) -> frozenset[str]:
        if not traits.cordoned(summaries[root]["traits"]):
            return frozenset()
        tree = self.get(f"/resource_providers?in_tree={root}", _TREE_VERSION)
        return providers.cordoned_ids(summaries[root]["traits"], tree["resource_providers"])

    def offers(self, shaped: Any) -> dict[str, offer.Offer]:
        """The hosts that fit a shaped request and have a free group, by root provider."""
        candidates, summaries = self._candidates(shaped)
        stock = [providers.devices(summaries, need.resource_class) for need in self.needs]
        found: dict[str, offer.Offer] = {}
        for base in candidates:
            # A provider that shares storage has a root of its own, with no GPU below it.
            for root in {summaries[uuid]["root_provider_uuid"] for uuid in base["allocations"]}:
                if root not in found and all(root in by_root for by_root in stock):
                    found[root] = offer.Offer(root, self.needs, shaped.group_policy == "isolate")
                    cordoned = self._cordoned(root, summaries)
                    for need, by_root in zip(self.needs, stock):
                        found[root].stock(need, by_root[root], cordoned)
                if root in found:
                    found[root].bases.append(base)
                    found[root].room += _room(base, summaries)

        for root, host in found.items():
            for resource_class, gpus in host.gpus.items():
                for problem in gpus.problems:
                    _warn_once(root, resource_class, problem)
        return {root: host for root, host in found.items() if all(host.promise())}

    def refresh(self, root: str, queries: Iterable[Any]) -> offer.Offer | None:
        """One host's offer as it is now."""
        for shaped in queries:
            narrowed = seam.without_groups(shaped, set())
            narrowed.get_request_group(None).in_tree = root
            if fresh := self.offers(narrowed).get(root):
                return fresh
        return None

    def free_sizes(self, shaped: Any, need: demand.Need) -> tuple[str, frozenset[int]]:
        """A GPU's model name, and the group sizes free where the request may go.

        The first answer cannot tell: a host short of GPUs is mostly short of CPUs too.
        """
        probe = seam.only_resources(shaped, {need.resource_class: 1})
        try:
            _, summaries = self._candidates(probe)
        except Unavailable:
            # Placement rejects a query for a class that no host has ever reported.
            known = self.get("/resource_classes", _TREE_VERSION)["resource_classes"]
            if need.resource_class in {each["name"] for each in known}:
                raise
            summaries = {}
        model = need.alias
        sizes: set[int] = set()
        for root, found in providers.devices(summaries, need.resource_class).items():
            model = next(iter(traits.facts(traits.MODEL, found[0].traits)), model)
            unfit = {gpu.id for gpu in found if not any(w <= gpu.traits for w in need.wants)}
            sizes |= providers.host_gpus(found, self._cordoned(root, summaries) | unfit).sizes()
        return model, frozenset(sizes)


def _room(base: offer.Candidate, summaries: providers.Summaries) -> int:
    return int(
        min(
            (held["capacity"] - held["used"]) // amount
            for uuid, allocation in base["allocations"].items()
            for resource_class, amount in allocation["resources"].items()
            for held in [summaries[uuid]["resources"][resource_class]]
        )
    )
