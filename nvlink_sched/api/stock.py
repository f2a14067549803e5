"""What Placement and the cells say is free. A reader asks each question once."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Hashable, Mapping
from urllib import parse

import nova.conf
from nova import objects, utils
from nova.scheduler.client import report

from nvlink_sched.api.ask import Wanted
from nvlink_sched.model import fit, providers, stock
from nvlink_sched.nova_common import cells, survey
from nvlink_sched.nova_common.types import Context, PlacementClient

CONF = nova.conf.CONF


def connect() -> PlacementClient:
    """A client of our own, so that its time limit applies to none of Nova's calls."""
    adapter = utils.get_ksa_adapter("placement")
    adapter.session.timeout = CONF.nvlink.placement_timeout
    client: PlacementClient = report.SchedulerReportClient(adapter)
    return client


class Reader:
    def __init__(self, client: PlacementClient, context: Context) -> None:
        self._client = client
        self._context = context
        self._answers: dict[str, Any] = {}
        self._stocks: dict[Hashable, list[stock.Stock]] = {}
        self._big_enough: dict[str, frozenset[str]] = {}
        # Before Python 3.12, `cached_property` would make all readers wait for one's silent cell.
        self._out_of_service = functools.lru_cache(maxsize=1)(self._ask_out_of_service)
        self._reachable = functools.lru_cache(maxsize=1)(self._ask_reachable)

    def anew(self) -> Reader:
        """One that has read nothing yet."""
        return Reader(self._client, self._context)

    def get(self, path: str, **query: Any) -> Any:
        """One path of Placement's API."""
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

    def stocks(self, wanted: Wanted, only: str | None = None) -> list[stock.Stock]:
        """The enabled hosts that a request may go to and that have one of its GPUs free.

        :param only: ask about just this host.
        """
        gpus = tuple(wanted.demand.gpus)
        classes = tuple(need.resource_class for need in wanted.demand.devices)
        key = (gpus, classes, wanted.member_of, only)
        if key not in self._stocks:
            summaries = survey.hosts(self.get, gpus, wanted.member_of, only)
            found = stock.of_summaries(summaries, classes, self.tree, self.get)
            self._stocks[key] = list(found.values())
        if wanted.hold_key is None:
            return self._stocks[key]
        return [each.opened([wanted.hold_key]) for each in self._stocks[key]]

    def judged_stocks(self, wanted: Wanted) -> list[stock.Stock]:
        """As ``stocks``, with what summaries do not show: hosts that are down, or too small."""
        stocks = self.stocks(wanted)
        down = self.down if stocks else frozenset()
        return [self._judged(each, wanted, each.id in down) for each in stocks]

    def _judged(self, host: stock.Stock, wanted: Wanted, is_down: bool) -> stock.Stock:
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
