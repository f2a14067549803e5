"""Schedule one request: Nova's own path without GPUs, and attempts until it is settled with."""

from __future__ import annotations

import random
import time
from typing import Any, Callable, Sequence

import nova.conf
from keystoneauth1 import exceptions as keystone
from nova import exception
from nova.scheduler import utils
from oslo_log import log as logging
from oslo_serialization import jsonutils

from nvlink_sched.model import jobs, refusals, specs
from nvlink_sched.scheduler import attempt, cliques, demand, moves, query, seam, turns, weigher

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

NovaSelects = Callable[[Any, Any], Any]

_BACKOFF_S = 0.25


def schedule(
    scheduler: Any, context: Any, spec: Any, servers: Sequence[str] | None, select: NovaSelects
) -> Any:
    if utils.request_is_rebuild(spec):
        return select(scheduler, spec)
    dropped: list[str] = []
    if moves.source_cell(spec):
        spec, dropped = demand.follow_flavor(spec)

    if demand.asks_for_gpus(spec):
        try:
            selections = _Request(scheduler, context, spec, servers or (), select).settle()
        except (query.Unavailable, keystone.ClientException) as error:
            LOG.error("Refusing a request for GPUs, because Placement failed: %s", error)
            raise exception.NoValidHost(reason=refusals.UNAVAILABLE) from None
    else:
        selections = select(scheduler, spec)

    if dropped:
        # nova-conductor looks up each request group of its own copy of the spec.
        for selection in (each for per_server in selections for each in per_server):
            candidate = jsonutils.loads(selection.allocation_request)
            candidate["mappings"].update(dict.fromkeys(dropped, (selection.compute_node_uuid,)))
            selection.allocation_request = jsonutils.dumps(candidate)
    return selections


class _Request:
    def __init__(
        self, scheduler: Any, context: Any, spec: Any, servers: Sequence[str], select: NovaSelects
    ) -> None:
        self._scheduler = scheduler
        self._spec = spec
        self._servers = len(servers) or spec.num_instances
        self._select = select
        self._placement = query.Placement(scheduler.placement_client, context, demand.needs(spec))
        self._move = moves.Move(context, spec) if moves.source_cell(spec) else None
        self._job = None
        if specs.wants_one_clique(spec.flavor.extra_specs):
            self._job = cliques.Job(self._placement, spec, servers, self._move)

    def settle(self) -> Any:
        races = 0
        excluded: set[str] = set()
        shortlist = self._shortlist()
        while races < CONF.nvlink.race_attempts:
            rule = jobs.CliqueRule(self._job.cliques(), excluded) if self._job else None
            current = attempt.Attempt(
                self._placement,
                self._scheduler.host_manager,
                self._servers,
                self._move,
                rule,
                shortlist,
            )
            try:
                with turns.take(self._placement.needs[0].resource_class):
                    selections = self._run(current)
            except exception.NoValidHost:
                if not current.queries:
                    raise
                if current.shortened:
                    shortlist = 0
                    continue
                if current.clique and not current.claims.contended:
                    excluded.add(current.clique)
                    continue
                # A job is in two cliques only while racing members back off.
                if not current.claims.contended and not (rule and len(rule.occupied) > 1):
                    raise exception.NoValidHost(reason=self._why(current, rule)) from None
            else:
                if selections is not None:
                    return selections
            races += 1
            time.sleep(random.uniform(0, _BACKOFF_S * races))
        split = rule and len(rule.occupied) > 1
        raise exception.NoValidHost(reason=refusals.JOB_SPLIT if split else refusals.CONTENDED)

    def _shortlist(self) -> int:
        """How many hosts to try first, where our weigher would put the same ones on top."""
        hosts = self._scheduler.host_manager
        alone = self._servers == 1 and not self._job and not self._spec.instance_group
        packs = (
            CONF.nvlink.weight_multiplier > 0
            and any(isinstance(each, weigher.NVLinkWeigher) for each in hosts.weighers)
            and not any(weigher.MULTIPLIER_KEY in a.metadata for a in hosts.aggs_by_id.values())
        )
        return int(CONF.nvlink.shortlist) if alone and packs else 0

    def _run(self, current: attempt.Attempt) -> Any:
        """Nova's selections, or None where a racing member took the job to another clique."""
        double = seam.stand_in(
            self._scheduler, current.query, current.claims.claim, current.filter_hosts
        )
        token = attempt.CURRENT.set(current)
        try:
            # Nova writes its choices into the spec, and another attempt must not inherit them.
            selections = self._select(double, self._spec.obj_clone())
            # Each member claims before it looks, so of two that race, at least one sees the other.
            if self._job and self._job.cliques() - {current.clique}:
                current.claims.release()
                return None
            if self._servers > 1:
                _separate_alternates(selections, current)
            return selections
        except BaseException:
            current.claims.release()
            raise
        finally:
            attempt.CURRENT.reset(token)

    def _why(self, current: attempt.Attempt, rule: jobs.CliqueRule | None) -> str:
        gpu_needs = [need for need in self._placement.needs if need.is_gpu]
        for need in reversed(gpu_needs):
            model, sizes = self._placement.free_sizes(current.queries[0], need)
            if need.amount not in sizes:
                return refusals.no_group(model, need.amount, sizes)
        if current.fit is None or (rule and rule.excluded):
            if current.unsafe_moves:
                return refusals.unsafe_move(model, need.amount)
            return refusals.LAGGING if current.lagging else refusals.no_room(model, need.amount)
        if rule is None:
            return refusals.too_many(model, need.amount, self._servers, current.fit)
        short = refusals.clique_full if rule.occupied else refusals.no_clique
        return short(model, need.amount, self._servers, current.fit)


def _separate_alternates(selections: Any, current: attempt.Attempt) -> None:
    """Nova gives every server the same alternate candidates, of which one could claim each."""
    for per_server in selections:
        for alternate in per_server[1:] if isinstance(per_server, list) else ():
            if candidate := current.claims.set_aside(alternate.compute_node_uuid):
                alternate.allocation_request = jsonutils.dumps(candidate)
