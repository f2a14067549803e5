"""Ask Placement for everything but the PCI devices, and read the devices from the summaries.

Placement lists every permutation of a host's GPUs, 40,320 for eight, and cuts the list at 1,000.
So the PCI request groups stay out of the query. Its ``provider_summaries`` still describe every
provider of each host that fits the rest of the request.
"""

from __future__ import annotations

import copy
import functools
import time
from typing import Any, Iterable, Mapping, Sequence
from urllib import parse

from keystoneauth1 import exceptions as keystone
from nova import exception
from oslo_log import log as logging

from nvlink_sched.model import fit, holds, providers, refusals, traits
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.summaries import inventories
from nvlink_sched.nova_common import survey
from nvlink_sched.nova_common.types import (
    AllocationRequest,
    Context,
    PlacementClient,
    Reply,
    ResourceRequest,
)
from nvlink_sched.scheduler import demand
from nvlink_sched.scheduler.constraints import hold_access
from nvlink_sched.scheduler.placement import candidates, claim_lock, ports, queries

LOG = logging.getLogger(__name__)

_TREE_VERSION = "1.14"
CONSUMER_VERSION = "1.28"
_ANY_TRAIT_VERSION = "1.39"
_TRAITS_PER_QUERY = 16
"""So many fit in a request line of 4 KiB."""

_USAGES_PER_READ = 3
"""A query for one host costs Placement about as much as the usages of this many providers."""
HOSTS_PER_READ = 16
"""A query for one host costs Placement about as much as this many hosts in one for the fleet."""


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

    def __init__(
        self, client: PlacementClient, context: Context, needs: Sequence[demand.PciNeed]
    ) -> None:
        self.client = client
        self.context = context
        self.needs = needs
        self.classes = tuple(need.resource_class for need in needs)
        self.access = hold_access.HoldAccess()
        self.version: str | None = None
        self.single_reads: list[tuple[float, HostInventory]] = []
        """The hosts that were read one by one, each with the time when it was asked for."""

    def _reply(self, url: str, version: str) -> Reply:
        try:
            return self.client.get(url, version=version, global_request_id=self.context.global_id)
        except keystone.ClientException as error:
            raise survey.Unavailable(f"Placement failed on GET {url}: {error}") from error
        finally:
            claim_lock.keep_alive()

    def _ask(self, path: str, **query: Any) -> Any:
        return self.get(f"{path}?{parse.urlencode(query, doseq=True)}", survey.VERSION)

    def get(self, url: str, version: str) -> Any:
        reply = self._reply(url, version)
        if reply.status_code != 200:
            raise survey.Unavailable(f"Placement failed on GET {url}: status {reply.status_code}")
        return reply.json()

    def allocations(self, consumer: str) -> dict[str, Any]:
        """What a server or a migration holds, by provider."""
        return dict(self.get(f"/allocations/{consumer}", CONSUMER_VERSION)["allocations"])

    def used(self, root: str, classes: Mapping[str, str]) -> dict[str, int]:
        """How much of one class is in use on each of some providers of a host."""
        tree = {}
        if len(classes) > _USAGES_PER_READ:
            # A host that is disabled or has no memory left is not in this answer.
            tree = survey.some_hosts(self._ask, "MEMORY_MB", only=root)

        def of_provider(uuid: str, name: str) -> int:
            if name in tree.get(uuid, {}).get("resources", ()):
                return int(tree[uuid]["resources"][name]["used"])
            usages = self.get(f"/resource_providers/{uuid}/usages", CONSUMER_VERSION)["usages"]
            return int(usages.get(name, 0))

        return {uuid: of_provider(uuid, name) for uuid, name in classes.items()}

    def _candidates(
        self, request: ResourceRequest
    ) -> tuple[list[AllocationRequest], dict[str, Any]]:
        try:
            answer = self.client.get_allocation_candidates(self.context, request)
        except keystone.ClientException as error:
            raise survey.Unavailable(
                f"Placement failed on allocation candidates: {error}"
            ) from error
        claim_lock.keep_alive()
        candidates, summaries, version = answer or (None, {}, None)
        if candidates is not None:
            self.version = version
            return candidates, dict(summaries)
        # Nova's client hides the status. 400 means a class or a trait that no host has ever had.
        url = f"/allocation_candidates?{request.to_querystring()}"
        if self._reply(url, survey.VERSION).status_code != 400:
            raise survey.Unavailable(
                "Placement gave no answer to the query for allocation candidates"
            )
        return [], {}

    def shape(self, request: ResourceRequest) -> ResourceRequest:
        """Nova's query, without its PCI devices, its limit and the interlock."""
        shaped = queries.without_groups(request, {g for need in self.needs for g in need.groups})
        shaped.get_request_group(None).required_traits.discard(traits.INTERLOCK)
        queries.drop_empty_group(shaped)
        if shaped.merged_resources().keys() & set(self.classes):
            raise exception.NoValidHost(reason=refusals.ASKED_TWICE)
        return shaped

    def _inventories(self, summaries: providers.Summaries) -> dict[str, HostInventory]:
        def list_tree(root: str) -> Any:
            found = self.get(f"/resource_providers?in_tree={root}", _TREE_VERSION)
            return found["resource_providers"]

        found = inventories(summaries, self.classes, time.time(), list_tree, self._ask)
        if self.access.is_ordinary:
            return found
        return {root: self.access.applied_to(each) for root, each in found.items()}

    def _bases(
        self, shaped: ResourceRequest, summaries: dict[str, Any]
    ) -> dict[str, list[AllocationRequest]]:
        """Placement's candidates by root provider. Its summaries are added to ``summaries``."""
        candidates, described = self._candidates(shaped)
        summaries.update(described)
        found: dict[str, list[AllocationRequest]] = {}
        for base in candidates:
            for root in {summaries[uuid]["root_provider_uuid"] for uuid in base["allocations"]}:
                found.setdefault(root, []).append(base)
        return found

    def hosts(self, shaped: ResourceRequest) -> dict[str, candidates.HostCandidates]:
        """The hosts that fit a shaped request and have such devices, free or not, by root."""
        summaries: dict[str, Any] = {}
        by_port = ports.Ports(shaped)
        answers = [self._bases(part, summaries) for part in by_port.queries()]
        found = {}
        # A provider that shares storage has a root of its own, with no GPU below it.
        for root, inventory in self._inventories(summaries).items():
            host = candidates.HostCandidates(root, self.needs, shaped.group_policy == "isolate")
            host.inventory, host.summaries = inventory, summaries
            own = [answer.get(root, []) for answer in answers]
            host.bases = own[0] if len(own) == 1 else by_port.join(own, host.holds)
            if host.bases:
                host.count_servers()
                self._warn_of_broken_groups(host)
                found[root] = host
        return found

    def one_host(
        self, shaped: ResourceRequest, root: str, sharing: Iterable[queries.Shared] = ()
    ) -> candidates.HostCandidates | None:
        """As ``hosts``, for one host.

        :param sharing: the ways in which it has used sharing providers. Each costs a query, so
            only the first that has room is taken. No refusal rests on this.
        """
        claim_lock.reacquire()
        began = time.monotonic()
        for shared in sharing or [frozenset()]:
            narrowed, required, forbidden = queries.narrowed(shaped, root, shared)
            if host := self.hosts(narrowed).get(root):
                host.bases = list(map(queries.without_shared_groups, host.bases))
                self.single_reads.append((began, host.inventory))
                has = host.inventory.traits
                return host if required <= has and not forbidden & has else None
        return None

    def roots_with_its_holds(self, most: int) -> set[str] | None:
        """The hosts that have a hold which this request can open. None if there are too many."""
        listed = self._ask("/traits", name=f"startswith:{traits.HOLD}")["traits"]
        parsed = ((name, holds.parse(name)) for name in listed)
        own = [name for name, hold in parsed if hold and hold[0].key in self.access.keys]
        # A starting job's own hold is enough for it, however large its project's guarantee is.
        own = holds.traits_of_kind(own, holds.Kind.STARTING) or own
        if len(own) > most:
            return None
        roots: set[str] = set()
        for at in range(0, len(own), _TRAITS_PER_QUERY):
            any_of = ",".join(own[at : at + _TRAITS_PER_QUERY])
            reply = self._reply(f"/resource_providers?required=in:{any_of}", _ANY_TRAIT_VERSION)
            # A trait may have been deleted meanwhile. A read of the fleet will tell.
            if reply.status_code != 200:
                return None
            roots.update(each["uuid"] for each in reply.json()["resource_providers"])
        return roots if len(roots) <= most else None

    def _warn_of_broken_groups(self, host: candidates.HostCandidates) -> None:
        for resource_class in host.demand.gpus:
            for problem in host.inventory.groups(resource_class).problems:
                _warn_once(host.root, resource_class, problem)

    def log_dropped(self, host: str, obstacle: fit.Obstacle) -> None:
        """:param host: its name, or before Nova has read it, its root provider's UUID."""
        LOG.debug(
            "Dropped a host for request %s (%s): %s %s.",
            *(self.context.request_id, obstacle.cause.value, host, obstacle.text),
        )

    def read_again(self, host: candidates.HostCandidates) -> candidates.HostCandidates | None:
        """One host as it is now; None where it has no GPU free.

        The request's own query will not do: narrowed to one host, it misses a shared disk.
        """
        claim_lock.reacquire()
        began = time.monotonic()
        tree = survey.some_hosts(self._ask, self.needs[0].resource_class, only=host.root)
        if not tree:
            return None
        host.summaries.update(tree)
        for shared in host.base_providers - tree.keys():
            usages = self._ask(f"/resource_providers/{shared}/usages")["usages"]
            for name, inventory in host.summaries[shared]["resources"].items():
                inventory["used"] = usages.get(name, 0)
        fresh = copy.copy(host)
        fresh.inventory = self._inventories(tree)[host.root]
        fresh.count_servers()
        self.single_reads.append((began, fresh.inventory))
        return fresh

    def inventories_in_scope(
        self, shaped: ResourceRequest, known: Mapping[str, HostInventory]
    ) -> list[HostInventory]:
        """The hosts that a request may go to and that have one of its GPUs free.

        This explains a refusal. The first answer cannot: a host that is short of GPUs is mostly
        short of CPUs too, and so is not in it.

        :param known: the hosts of that answer, which need not be read again.
        """
        scope = queries.host_group(shaped)
        required = map(",".join, scope.aggregates)
        member_of = survey.in_aggregates(required, scope.forbidden_aggregates)
        gpus = [need.resource_class for need in self.needs if need.is_gpu]
        usable = {r: each for r, each in known.items() if each.devices.keys() >= set(gpus)}
        if affordable := len(usable) // HOSTS_PER_READ:
            with_free = {root for name in gpus for root in survey.with_free(self._ask, name)}
            others = survey.within(self._ask, with_free - usable.keys(), member_of)
            if len(others) <= affordable:
                trees = (survey.hosts(self._ask, gpus, member_of, root) for root in others)
                read = [each for tree in trees for each in self._inventories(tree).values()]
                return read + [each for root, each in usable.items() if root in with_free]
        summaries = survey.hosts(self._ask, gpus, member_of, scope.in_tree)
        return list(self._inventories(summaries).values())
