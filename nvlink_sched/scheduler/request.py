"""Schedule one request: by Nova's own code if it has no GPUs of ours, or else by our attempts."""

from __future__ import annotations

import contextlib
import time
from typing import Callable, Sequence

import nova.conf
from keystoneauth1 import exceptions as keystone
from nova import exception
from nova.scheduler import utils
from oslo_log import log as logging
from oslo_serialization import jsonutils

from nvlink_sched.model import published, refusals, specs, verdict
from nvlink_sched.model.refusals import Code, Refusal
from nvlink_sched.nova_common import jobs as nova_jobs
from nvlink_sched.nova_common import survey
from nvlink_sched.nova_common.types import Context, RequestSpec, Scheduler, Selection, Selections
from nvlink_sched.scheduler import attempt, demand, host_states, retry, seam, weigher
from nvlink_sched.scheduler.constraints import cliques, hold_access, isolation, moves
from nvlink_sched.scheduler.placement import candidate_cache, candidate_source, claim_lock, client

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_REBUILD_HINT = "_nova_check_type"

NovaSelects = Callable[[Scheduler, RequestSpec], Selections]


def schedule(
    scheduler: Scheduler,
    context: Context,
    spec: RequestSpec,
    servers: Sequence[str] | None,
    select: NovaSelects,
) -> Selections:
    if utils.request_is_rebuild(spec):
        if "force_hosts" in spec and spec.force_hosts:
            return select(scheduler, spec)
        # A real rebuild names its host. Older Novas let a member send the hint that marks one, and
        # would then skip Placement and the filters.
        hints = (spec.scheduler_hints or {}).items()
        spec.scheduler_hints = {name: values for name, values in hints if name != _REBUILD_HINT}
    isolation.keep_off_isolated_hosts(scheduler.host_manager, context, spec)
    flavor = spec.flavor
    # A server that has such a flavor already must still be able to leave its host.
    is_half_made = published.is_half_made(flavor.flavorid, flavor.name, flavor.extra_specs)
    if is_half_made and not moves.keeps_flavor(context, spec):
        LOG.info("Refused request %s: flavor %s is half made.", context.request_id, flavor.name)
        raise exception.NoValidHost(reason=refusals.HALF_MADE)
    dropped: list[str] = []
    if moves.source_cell(spec):
        spec, dropped = demand.follow_flavor(spec)

    if demand.asks_for_gpus(spec):
        try:
            selections = _Request(scheduler, context, spec, servers or (), select).settle()
        except (survey.Unavailable, nova_jobs.CellDown, keystone.ClientException) as error:
            LOG.error("Refused request %s for GPUs: %s", context.request_id, error)
            in_cell = isinstance(error, nova_jobs.CellDown)
            reason = refusals.CELL_DOWN if in_cell else refusals.UNAVAILABLE
            raise exception.NoValidHost(reason=reason) from None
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
        self,
        scheduler: Scheduler,
        context: Context,
        spec: RequestSpec,
        servers: Sequence[str],
        select: NovaSelects,
    ) -> None:
        self._scheduler = scheduler
        self._request_id = context.request_id
        self._spec = spec
        self._servers = len(servers) or spec.num_instances
        self._select = select
        self._placement = client.Placement(scheduler.placement_client, context, demand.needs(spec))
        self._move = moves.MovingServer(context, spec) if moves.source_cell(spec) else None
        self._placement.access = hold_access.of(spec, self._move)
        self._job = None
        if specs.wants_one_clique(spec.flavor.extra_specs):
            self._job = cliques.CliqueJob(self._placement, spec, servers, self._move)
        self._cache = candidate_cache.of_worker(scheduler.host_manager)
        self._states = host_states.HostStateLoader(scheduler.host_manager, context)
        self._since = time.monotonic()
        """A refusal may not rest on anything that Placement said before this time."""
        self._attempts: list[attempt.SchedulingAttempt] = []

    def settle(self) -> Selections:
        outcome = self._try_its_hold_first()
        # Looking for these holds only now lets other requests keep their shared reads.
        access = self._placement.access
        keys = hold_access.keys_without_hint(self._spec) - access.keys
        is_refused = not isinstance(outcome, retry.Placed)
        if is_refused and any(map(self._attempts[-1].source.shows_hold, keys)):
            self._placement.access = access._replace(keys=access.keys | keys)
            outcome = self._try()
        if isinstance(outcome, retry.Placed):
            self._log_placed(outcome.selections)
            return outcome.selections
        code, message = self._refusal(outcome)
        LOG.info(
            "Refused request %s (%s) on attempt %d: %s",
            *(self._request_id, code.value, len(self._attempts), message),
        )
        raise exception.NoValidHost(reason=message)

    def _try_its_hold_first(self) -> retry.Final:
        """Try the request's own hold first. On other GPUs, its project would have those as well."""
        access = self._placement.access
        if access.keys and not access.only_held:
            self._placement.access = access._replace(only_held=True)
            outcome = self._try()
            if isinstance(outcome, retry.Placed):
                return outcome
            self._placement.access = access
        return self._try()

    def _try(self) -> retry.Final:
        return retry.settle(self._attempt, self._shortlist(), CONF.nvlink.race_attempts)

    def _packs(self) -> bool:
        """Whether our weigher puts the hosts that waste least on top."""
        hosts = self._scheduler.host_manager
        return (
            CONF.nvlink.weight_multiplier > 0
            and any(isinstance(each, weigher.NVLinkWeigher) for each in hosts.weighers)
            and not any(weigher.MULTIPLIER_KEY in a.metadata for a in hosts.aggs_by_id.values())
        )

    def _shortlist(self) -> int:
        """How many hosts to try first; 0 for all."""
        spec, length = self._spec, int(CONF.nvlink.shortlist)
        is_forced = any(f in spec and getattr(spec, f) for f in ("force_hosts", "force_nodes"))
        if is_forced or not length or not self._packs():
            return 0
        return max(length, int(CONF.filter_scheduler.host_subset_size))

    def _attempt(self, settings: retry.AttemptSettings) -> retry.Outcome:
        # Such a job tends to fill its clique, so the cache would leave it no alternates.
        is_whole_job = self._job is not None and self._servers > 1
        may_use_cache = settings.may_use_cache and (
            self._placement.access.only_held or (settings.shortlist > 0 and not is_whole_job)
        )
        current = attempt.SchedulingAttempt(
            placement=self._placement,
            host_manager=self._scheduler.host_manager,
            servers=self._servers,
            move=self._move,
            shortlist=settings.shortlist,
            source=candidate_source.CandidateSource(
                self._placement, self._cache, self._since, may_use_cache, self._servers
            ),
            states=self._states,
            rehearse=settings.rehearse,
        )
        self._attempts.append(current)
        outcome = None
        has_begun = False
        with contextlib.ExitStack() as until_done:

            def begin() -> None:
                """The fleet is read before this, so that no other request waits for that."""
                nonlocal has_begun
                if not has_begun:
                    has_begun = True
                    until_done.enter_context(claim_lock.held(self._placement.classes[0]))
                    if self._job:
                        current.cliques = self._job.rule()._replace(
                            excluded=settings.failed_cliques
                        )

            token = attempt.CURRENT.set(current)
            try:
                outcome = self._run_nova(current, begin)
                return outcome
            finally:
                self._finish_attempt(current, outcome)
                attempt.CURRENT.reset(token)

    def _run_nova(
        self, current: attempt.SchedulingAttempt, begin: Callable[[], None]
    ) -> retry.Outcome:
        stand_in = seam.stand_in(
            self._scheduler, current.query, current.claims.claim, current.filter_hosts
        )
        reorder = current.best_first if self._packs() else list
        seam.steer(stand_in, begin, current.weigh_hosts, reorder)
        try:
            # Nova writes its choices into the spec, and another attempt must not inherit them.
            selections = self._select(stand_in, self._spec.obj_clone())
        except candidate_source.FleetNeeded:
            return retry.CacheFailed()
        except exception.NoValidHost:
            if not current.queries:
                raise  # It was refused before any host was looked at, with a reason of its own.
            if current.source.is_fresh:
                begin()  # The request whose turn it is may be about to give GPUs back.
            rule = current.cliques
            if self._job and rule and not rule.occupied and self._job.cliques():
                return retry.LostRace()  # Another member was first, and took part of the room.
            return current.failure()
        # Each member claims before it looks, so of two that race, at least one sees the other.
        if self._job and self._job.cliques() - {current.clique}:
            return retry.LostRace()
        current.spread_alternates(_listed(selections), self._spec)
        return retry.Placed(selections)

    def _finish_attempt(
        self, current: attempt.SchedulingAttempt, outcome: retry.Outcome | None
    ) -> None:
        """Give back what a failed attempt claimed, and update the worker's cache."""
        if self._placement.access.is_ordinary:
            for read in self._placement.single_reads:
                self._cache.note_read(*read)
        self._placement.single_reads.clear()
        if isinstance(outcome, retry.Placed):
            for granted in current.claims.granted:
                self._cache.note_claim(granted.host.root, set(granted.choice.providers[0]))
        else:
            current.claims.release()
        if current.claims.gave_back:
            self._cache.note_release()
        if not isinstance(outcome, retry.CacheFailed):
            self._since = time.monotonic()

    def _refusal(self, outcome: retry.LostRace | retry.NoFit) -> Refusal:
        if isinstance(outcome, retry.LostRace):
            if outcome.job_is_split:
                return Refusal(Code.JOB_SPLIT, refusals.JOB_SPLIT)
            return Refusal(Code.CONTENDED, refusals.CONTENDED)
        last = self._attempts[-1]
        wanted, inventories = last.source.demand, last.source.survey()
        access = self._placement.access
        if access.only_held and not any(
            access.keys & each.hold_by_key.keys() for each in inventories
        ):
            return Refusal(Code.QUEUE_ONLY, refusals.QUEUE_ONLY)
        return verdict.refusal(
            wanted, inventories, self._servers, outcome.most, last.cliques, outcome.causes
        )

    def _log_placed(self, selections: Selections) -> None:
        names = {first.compute_node_uuid: first.service_host for first, *_ in _listed(selections)}
        for granted in self._attempts[-1].claims.granted:
            lost = ", ".join(f"{count} of {size}" for size, count in granted.choice.groups_lost)
            LOG.info(
                "Placed server %s of request %s on %s with %s; free groups lost: %s; "
                "attempt %d, claim %d.",
                granted.server,
                self._request_id,
                names.get(granted.host.root, granted.host.root),
                granted.devices,
                lost or "none",
                len(self._attempts),
                granted.tries,
            )


def _listed(selections: Selections) -> list[list[Selection]]:
    """Callers that ask for no alternates may get bare hosts, which are of no use here."""
    return [per_server for per_server in selections if isinstance(per_server, list)]
