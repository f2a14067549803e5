"""What Placement and the cells say is free, read once for each API request."""

from __future__ import annotations

import functools
from typing import Any, Mapping, NamedTuple
from urllib import parse

import nova.conf
from nova import context as nova_context
from nova import exception, objects, servicegroup, utils
from nova.scheduler.client import report

from nvlink_sched.api.ask import Ask, Gpus
from nvlink_sched.model import hosts, providers, traits

CONF = nova.conf.CONF

_VERSION = "1.36"
_ROOT_CLASSES = ("VCPU", "PCPU", "MEMORY_MB")


class Unavailable(Exception):
    """Placement gave no usable answer."""


class Host(NamedTuple):
    id: str
    traits: frozenset[str]
    spare: Mapping[str, int]
    """By resource class, over its whole provider tree."""
    gpus: Mapping[str, hosts.HostGpus]
    """By resource class. Only GPUs that the request can use count as free."""


def connect() -> Any:
    """A client of our own, so that its time limit applies to none of Nova's calls."""
    adapter = utils.get_ksa_adapter("placement")
    adapter.session.timeout = CONF.nvlink.placement_timeout
    return report.SchedulerReportClient(adapter)


class Stock:
    def __init__(self, client: Any, context: Any) -> None:
        self._client = client
        self._context = context
        self._answers: dict[str, Any] = {}

    def _get(self, path: str, **query: Any) -> Any:
        """None where Placement has never heard of a resource class in the query."""
        url = f"{path}?{parse.urlencode(query, doseq=True)}"
        if url not in self._answers:
            reply = self._client.get(
                url, version=_VERSION, global_request_id=self._context.global_id
            )
            if reply.status_code == 400 and "No such resource class" in reply.text:
                return None
            if reply.status_code != 200:
                raise Unavailable(f"GET {url}: status {reply.status_code}")
            self._answers[url] = reply.json()
        return self._answers[url]

    def hosts(self, ask: Ask, gpus: Gpus, only: str | None = None) -> list[Host]:
        """The enabled hosts that the request may go to and that have one such GPU free."""
        answer = self._get(
            "/allocation_candidates",
            resources=f"{gpus.resource_class}:1",
            root_required="!COMPUTE_STATUS_DISABLED",
            member_of=ask.member_of,
            in_tree=[only] if only else [],
        )
        trees: dict[str, dict[str, Any]] = {}
        for uuid, summary in answer["provider_summaries"].items() if answer else ():
            trees.setdefault(summary["root_provider_uuid"], {})[uuid] = summary
        return [self._host(ask, root, tree) for root, tree in trees.items()]

    def _host(self, ask: Ask, root: str, tree: providers.Summaries) -> Host:
        root_traits = frozenset(tree[root]["traits"])
        cordoned: frozenset[str] = frozenset()
        if traits.cordoned(root_traits):
            named = self._get("/resource_providers", in_tree=root)["resource_providers"]
            cordoned = providers.cordoned_ids(root_traits, named)

        pools = {}
        for gpus in ask.gpus:
            found = providers.devices(tree, gpus.resource_class).get(root, [])
            unfit = {gpu.id for gpu in found if not any(want <= gpu.traits for want in gpus.wants)}
            pools[gpus.resource_class] = providers.host_gpus(found, cordoned | unfit)

        spare: dict[str, int] = {}
        for summary in tree.values():
            for name, held in summary["resources"].items():
                spare[name] = spare.get(name, 0) + max(0, held["capacity"] - held["used"])
        return Host(root, root_traits, spare, pools)

    def big_enough(self, resources: Mapping[str, int]) -> frozenset[str] | None:
        """The hosts that can give one server these CPUs and this memory; None for any host.

        Summaries leave out ``max_unit``, and an overcommitted host has more spare than that.
        """
        wanted = ",".join(
            f"{name}:{resources[name]}" for name in _ROOT_CLASSES if name in resources
        )
        if not wanted:
            return None
        answer = self._get("/resource_providers", resources=wanted)
        return frozenset(provider["uuid"] for provider in answer["resource_providers"])

    @functools.cached_property
    def down(self) -> frozenset[str]:
        """The hosts that ComputeFilter rejects. Placement does not know that a host is down."""
        cells = nova_context.scatter_gather_skip_cell0(self._context.elevated(), _down_in_cell)
        answers = (a for a in cells.values() if not nova_context.is_cell_failure_sentinel(a))
        return frozenset().union(*answers)


def _down_in_cell(context: Any) -> set[str]:
    heartbeat = servicegroup.API()
    found: set[str] = set()
    for service in objects.ServiceList.get_by_binary(context, "nova-compute", True):
        if service.disabled or not heartbeat.service_is_up(service):
            try:
                nodes = objects.ComputeNodeList.get_all_by_host(context, service.host)
            except exception.ComputeHostNotFound:
                continue
            found.update(node.uuid for node in nodes)
    return found
