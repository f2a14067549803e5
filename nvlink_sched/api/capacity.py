"""Whether a flavor fits now: what it would ask of Placement, and what Placement has free.

A worker's requests share their reads of the fleet, so that asking often costs no more. A large
fleet is read at most once in ``[nvlink] read_interval``. Availability is told from the last read.
A create is refused only by a read that began after it arrived, and so may wait for the next read.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import Any, Callable, Hashable, Mapping, NamedTuple, TypeVar, cast
from urllib import parse

import nova.conf
from nova import objects
from nova import utils as nova_utils
from nova.pci import request as pci_request
from nova.scheduler import request_filter, utils
from nova.scheduler.client import report

from nvlink_sched import aliases
from nvlink_sched.model import (
    fit,
    flavors,
    holds,
    jobs,
    providers,
    specs,
    summaries,
    traits,
    verdict,
)
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.nova_common import cells, reads, survey
from nvlink_sched.nova_common.types import Context, Flavor, PlacementClient, RequestSpec

CONF = nova.conf.CONF

T = TypeVar("T")

SCOPING_FILTERS = (
    "require_tenant_aggregate",
    "map_az_to_placement_aggregate",
    "isolate_aggregates",
)
"""Nova's request filters that choose aggregates. The last one is for isolated aggregates."""


class GpuRequest(NamedTuple):
    demand: Demand
    member_of: tuple[str, ...]
    """The aggregates that the server may go to, as values of Placement's parameter of that name."""
    hold_keys: frozenset[str] = frozenset()
    """The server may take the devices that are held under these keys."""


def gpu_request(
    context: Context,
    flavor: Flavor,
    zone: str | None,
    volume_backed: bool = False,
    image: Callable[[], Mapping[str, object] | None] = dict,
) -> GpuRequest | None:
    """None for a flavor without GPUs of ours. Raises what Nova raises for a broken flavor.

    :param image: gives Glance's record. An image's traits can open an isolated aggregate to the
        request. Where it gives None, every isolated aggregate counts as open.
    """
    devices = aliases.device_needs(pci_request.get_pci_requests_from_flavor(flavor).requests)
    devices += flavors.mediated_needs(flavor.extra_specs)
    if not any(need.is_gpu for need in devices):
        return None
    spec = objects.RequestSpec(
        flavor=flavor,
        project_id=context.project_id,
        availability_zone=zone or CONF.default_schedule_zone,
        is_bfv=volume_backed,
    )
    request = utils.ResourceRequest.from_request_spec(spec)
    unpinned = None
    if request.cpu_pinning_requested:
        fallback = utils.ResourceRequest.from_request_spec(spec, enable_pinning_translate=False)
        unpinned = _of_the_host(fallback.merged_resources(), flavor)
    host = request.get_request_group(None)
    demand = dataclasses.replace(
        Demand.of(devices, _of_the_host(request.merged_resources(), flavor)),
        required=frozenset(host.required_traits) - {traits.INTERLOCK},
        forbidden=frozenset(host.forbidden_traits),
        one_clique=specs.wants_one_clique(flavor.extra_specs),
        queue_only=specs.is_queue_only(flavor.extra_specs),
        unpinned=unpinned,
        isolate=request.group_policy == "isolate",
    )
    record = image() if CONF.scheduler.enable_isolated_aggregate_filtering else None
    if record is not None:
        spec.image = objects.ImageMeta.from_dict(record)
        of_image = spec.image.properties.get("traits_required") or ()
        # Nova counts the aliases' traits too.
        spec.image.properties.traits_required = [*of_image, *demand.alias_traits]
    member_of = _member_of(context, spec, isolate=record is not None)
    keys = holds.keys_without_hint(context.project_id, flavor.flavorid, demand.queue_only)
    return GpuRequest(demand, member_of, keys)


def _of_the_host(resources: Mapping[str, int], flavor: Flavor) -> dict[str, int]:
    mediated = specs.mediated_counts(flavor.extra_specs)
    return {name: amount for name, amount in resources.items() if name not in mediated}


def _member_of(context: Context, spec: RequestSpec, isolate: bool) -> tuple[str, ...]:
    for name in SCOPING_FILTERS if isolate else SCOPING_FILTERS[:-1]:
        getattr(request_filter, name)(context.elevated(), spec)
    destination = spec.requested_destination if "requested_destination" in spec else None
    if destination is None:
        return ()
    return survey.in_aggregates(
        destination.aggregates or (), destination.forbidden_aggregates or ()
    )


def connect() -> PlacementClient:
    """A client of our own, so that its time limit applies to none of Nova's calls."""
    adapter = nova_utils.get_ksa_adapter("placement")
    adapter.session.timeout = CONF.nvlink.placement_timeout
    client: PlacementClient = report.SchedulerReportClient(adapter)
    return client


class PlacementReader:
    """Asks Placement and the cells each question once, and keeps the answers."""

    def __init__(self, client: PlacementClient, context: Context) -> None:
        self._client = client
        self._context = context
        self._answers: dict[str, Any] = {}
        self._inventories: dict[Hashable, list[HostInventory]] = {}
        self._big_enough: dict[str, frozenset[str]] = {}
        # Before Python 3.12, `cached_property` would make all readers wait for one's silent cell.
        self._out_of_service = functools.lru_cache(maxsize=1)(self._ask_out_of_service)
        self._reachable = functools.lru_cache(maxsize=1)(self._ask_reachable)

    def with_empty_cache(self) -> PlacementReader:
        return PlacementReader(self._client, self._context)

    def get(self, path: str, **query: Any) -> Any:
        """Read one path of Placement's API."""
        url = f"{path}?{parse.urlencode(query, doseq=True)}"
        if url not in self._answers:
            reply = self._client.get(
                url, version=survey.VERSION, global_request_id=self._context.global_id
            )
            if reply.status_code != 200:
                raise survey.Unavailable(f"GET {url}: status {reply.status_code}")
            self._answers[url] = reply.json()
        return self._answers[url]

    def tree(self, root: str) -> Any:
        """The providers of one host."""
        return self.get("/resource_providers", in_tree=root)["resource_providers"]

    def inventories(self, wanted: GpuRequest, only: str | None = None) -> list[HostInventory]:
        """The enabled hosts that a request may go to and that have one of its GPUs free.

        :param only: ask about just this host.
        """
        gpus = tuple(wanted.demand.gpus)
        classes = tuple(need.resource_class for need in wanted.demand.devices)
        key = (gpus, classes, wanted.member_of, only)
        if key not in self._inventories:
            answer = survey.hosts(self.get, gpus, wanted.member_of, only)
            found = summaries.inventories(answer, classes, time.time(), self.tree, self.get)
            self._inventories[key] = list(found.values())
        if not wanted.hold_keys:
            return self._inventories[key]
        return [each.opened(wanted.hold_keys) for each in self._inventories[key]]

    def checked_inventories(self, wanted: GpuRequest) -> list[HostInventory]:
        """As ``inventories``, with the hosts marked that are down or too small."""
        inventories = self.inventories(wanted)
        down = self.down if inventories else frozenset()
        return [self._checked(each, wanted, each.id in down) for each in inventories]

    def _checked(self, host: HostInventory, wanted: GpuRequest, is_down: bool) -> HostInventory:
        if is_down or not (self._out_of_service().complete or host.id in self._reachable()):
            return dataclasses.replace(host, state="down")
        able = self.big_enough(fit.charged(wanted.demand, host))
        return host if able is None or host.id in able else dataclasses.replace(host, spare={})

    def big_enough(self, resources: Mapping[str, int]) -> frozenset[str] | None:
        """The hosts that can give one server these CPUs and this memory; None for any host.

        Summaries leave out ``max_unit``, and an overcommitted host has more spare than that.
        """
        wanted = ",".join(
            f"{name}:{resources[name]}" for name in providers.ROOT_CLASSES if name in resources
        )
        if not wanted:
            return None
        if wanted not in self._big_enough:
            listed = self.get("/resource_providers", resources=wanted)["resource_providers"]
            self._big_enough[wanted] = frozenset(provider["uuid"] for provider in listed)
        return self._big_enough[wanted]

    @property
    def down(self) -> frozenset[str]:
        """The hosts that ComputeFilter rejects."""
        return frozenset(self._out_of_service().found)

    def _ask_out_of_service(self) -> cells.Answers:
        return cells.ask_all(self._context, functools.partial(cells.hosts_down, or_disabled=True))

    def _ask_reachable(self) -> frozenset[str]:
        nodes = cells.ask_all(self._context, objects.ComputeNodeList.get_all).found
        return frozenset(node.uuid for node in nodes)


def ceilings(wanted: GpuRequest, inventories: list[HostInventory]) -> list[jobs.HostCount]:
    """For each host, a number of servers that no scheduler could exceed."""
    demand = wanted.demand
    return [
        jobs.HostCount(each.id, fit.clique(demand, each), verdict.ceiling(demand, each))
        for each in inventories
    ]


class FleetRead:
    """One read of the hosts with some GPU models free, and what has been worked out from it."""

    def __init__(self, reader: PlacementReader, wanted: GpuRequest) -> None:
        self._reader = reader
        self._worked_out: reads.SharedReads[Any] = reads.SharedReads()
        inventories = reader.inventories(wanted)
        self.is_large = len(inventories) > reads.FEW_HOSTS
        self._hold_keys = {key for each in inventories for key in each.hold_by_key}

    def has_hold_for(self, wanted: GpuRequest) -> bool:
        return not wanted.hold_keys.isdisjoint(self._hold_keys)

    def _shared_form(self, wanted: GpuRequest) -> GpuRequest:
        """Projects for which nothing is held get the same answers."""
        return wanted if self.has_hold_for(wanted) else wanted._replace(hold_keys=frozenset())

    def _once(self, key: Hashable, work: Callable[[], T]) -> T:
        return cast(T, self._worked_out.get(key, work, lambda _read: True).value)

    def ceilings(self, wanted: GpuRequest) -> list[jobs.HostCount]:
        wanted = self._shared_form(wanted)
        return self._once(repr(wanted), lambda: ceilings(wanted, self._reader.inventories(wanted)))

    def judge(self, wanted: GpuRequest, servers: int = 1) -> verdict.Verdict:
        wanted = self._shared_form(wanted)

        def work() -> verdict.Verdict:
            return verdict.judge(wanted.demand, self._reader.checked_inventories(wanted), servers)

        return self._once((repr(wanted), servers), work)


def _pause_after(read: FleetRead) -> float:
    return float(CONF.nvlink.read_interval) if read.is_large else 0.0


def shared_reads() -> reads.SharedReads[FleetRead]:
    return reads.SharedReads(_pause_after)


class FleetReads:
    """One request's access to the reads that its worker shares."""

    def __init__(self, reader: PlacementReader, shared: reads.SharedReads[FleetRead]) -> None:
        self._reader = reader
        self._shared = shared
        self._arrived = time.monotonic()

    def recent(self, wanted: GpuRequest) -> FleetRead:
        return self._get(
            wanted, lambda read: read.ended + _pause_after(read.value) >= self._arrived
        )

    def fresh(self, wanted: GpuRequest) -> FleetRead:
        return self._get(wanted, lambda read: read.began >= self._arrived)

    def _get(
        self, wanted: GpuRequest, will_do: Callable[[reads.Read[FleetRead]], bool]
    ) -> FleetRead:
        key = (tuple(wanted.demand.gpus), wanted.member_of)
        return self._shared.get(
            key, lambda: FleetRead(self._reader.with_empty_cache(), wanted), will_do
        ).value
