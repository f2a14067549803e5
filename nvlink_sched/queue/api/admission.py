"""Refuse at once what could never run, however long it waited."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Mapping, Sequence

import msgspec
from openstack import exceptions as sdk
from openstack.connection import Connection
from werkzeug import exceptions as http

from nvlink_sched.cloud import quotas, read_nova
from nvlink_sched.files.text import quote
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import specs, versions
from nvlink_sched.queue import job_needs, prerequisites, servers
from nvlink_sched.queue.api.calls import Call
from nvlink_sched.queue.policy import host_masks
from nvlink_sched.queue.policy.cluster_state import ClusterState
from nvlink_sched.queue.store import rows
from nvlink_sched.queue.store.records import Ask, Grants, JobRecord, Problem, Terms
from nvlink_sched.queue.watcher import View
from nvlink_sched.reports import usage

RECENT_S = 900
"""A read of the fleet this old may admit a request. A refusal needs a new read."""


def flavors(cloud: Connection, keys: Sequence[str]) -> list[Flavor]:
    """Look flavors up by name or id, among those that the tenant may use."""
    try:
        usable = read_nova.visible_flavors(cloud, of_all_projects=False)
    except sdk.ForbiddenException:
        usable = []
    found = []
    for key in dict.fromkeys(keys):
        matching = [f for f in usable if f.id == key] or [f for f in usable if f.name == key]
        if not matching:
            raise http.BadRequest(f"There is no flavor {quote(key)}. See 'flavor list'.")
        found.append(matching[0])
    return found


def admit_job(call: Call, cloud: Connection, body: Mapping[str, Any], terms: Terms) -> int:
    """Check a new job, and remove the flavors that could never serve it from ``terms``.

    :param cloud: a connection as the job's owner.
    :returns: the job's number of GPUs with its first flavor.
    """
    usable, reasons = [], []
    try:
        image = prerequisites.image_of(cloud, body) if body else prerequisites.JobImage({}, None)
    except prerequisites.Unmet as cause:
        raise http.BadRequest(str(cause)) from None
    for flavor in terms.ask.flavors:
        try:
            prerequisites.check_flavor(flavor, image, terms, call.project_id)
            usable.append(flavor)
        except prerequisites.Unmet as cause:
            reasons.append(str(cause))
    if not usable:
        raise http.BadRequest(reasons[0])
    terms.ask.flavors, terms.ask.image_traits = usable, image.required_traits
    with call.service.database.reading() as connection:
        grants = rows.grants(connection).get(call.project_id, Grants())
    terms.ask, gpus = admit(call, terms.ask, grants.user_caps.get(call.caller.user_id or "", {}))
    if terms.own_servers:
        version = call.service.watcher.view(RECENT_S).snapshot.compute_version
        if not versions.at_least(version, servers.HINTS_VERSION):
            raise http.BadRequest("--own-servers needs a Nova that shows a server's hints.")
        return gpus
    quota = quotas.without_gpus(call.service.logins.own, call.project_id)
    try:
        with contextlib.suppress(prerequisites.NotYet):
            prerequisites.check_request(cloud, body, terms, quota)
    except prerequisites.LargerThanQuota as cause:
        raise http.Conflict(f"This can never fit. {cause}") from None
    except prerequisites.Unmet as cause:
        raise http.BadRequest(str(cause)) from None
    return gpus


def admit_resumption(call: Call, job: JobRecord) -> None:
    """Check that a job has servers to resume. A server that is still being shelved is accepted."""
    own, cleanups = call.service.logins.own, job.progress.cleanups
    found = servers.read(own, job.progress.servers)
    kept = [each for each in found.values() if not each.has_never_run]
    if not kept:
        raise http.Conflict("The job has no server left to go on with. Submit a new one.")
    if any(each.problem is Problem.UNSHELVABLE for each in cleanups.values()):
        raise http.Conflict("One of its servers cannot be shelved. Start or delete that yourself.")
    try:
        prerequisites.check_shelved(own, [each for each in kept if each.id not in cleanups])
    except prerequisites.Unmet as cause:
        raise http.Conflict(str(cause)) from None


def admit(call: Call, ask: Ask, caps: Mapping[str, int]) -> tuple[Ask, int]:
    """The request with only those flavors that could serve it, and the GPUs of the first.

    :param caps: by model, the most GPUs that the caller may have.
    """
    most = call.service.settings.max_servers
    if ask.count > most:
        raise http.BadRequest(f"The queue takes at most {most} servers at once. Split the work.")
    if ask.segment_size and not all(specs.wants_one_clique(f.extra_specs) for f in ask.flavors):
        raise http.BadRequest("Segments need a flavor that keeps its servers in one clique.")
    for max_age_s in (RECENT_S, 0):
        view = call.service.watcher.view(max_age_s)
        reasons = [_why_never(call, view, ask, flavor, caps) for flavor in ask.flavors]
        if not any(reasons):
            break
    possible = [flavor for flavor, reason in zip(ask.flavors, reasons) if reason is None]
    if not possible:
        lines = (f"{flavor.name}: {why}" for flavor, why in zip(ask.flavors, reasons))
        raise http.Conflict(f"This can never fit. {' '.join(lines)}")
    gpus = job_needs.job_need(view.fleet, ask, possible[0]).gpus
    return msgspec.structs.replace(ask, flavors=possible), gpus


def _why_never(
    call: Call, view: View, ask: Ask, flavor: Flavor, caps: Mapping[str, int]
) -> str | None:
    need = job_needs.job_need(view.fleet, ask, flavor)
    if not need.demand.gpus:
        return "No host that the queue may use has GPUs for this flavor."
    state = ClusterState(host_masks.of_fleet(view.fleet, lambda _: None), 0)
    # Members of a server group may leave, so their hosts rule nothing out for ever.
    need = need._replace(hosts=None, avoid=frozenset())
    if not state.fits_when_empty(need, all_in_service=True):
        where = f"zone {ask.zone}" if ask.zone else "cloud"
        together = " in one clique" if need.demand.one_clique else ""
        count = "one server" if ask.count == 1 else f"{ask.count} servers{together}"
        if ask.image_traits:
            count += f" whose image requires {', '.join(ask.image_traits)}"
        return f"Even the empty {where} would not hold {count}. Ask for less."
    for model, gpus in usage.gpus_of(flavor, view.fleet.demands).items():
        if gpus * ask.count > caps.get(model, math.inf):
            return f"It takes {gpus * ask.count} {model} GPUs, and your cap is {caps[model]}."
    limits = job_needs.quota(call.service.logins.own, view.fleet, call.project_id).limits
    too_much = excess(view.fleet, job_needs.quota_cost(need, flavor), limits)
    return too_much and f"It takes {too_much}."


def excess(fleet: Fleet, cost: Mapping[str, int], limits: Mapping[str, int]) -> str | None:
    """Name the first resource of which the quota has too little, as the end of a sentence."""
    models = fleet.demands.models
    for name, amount in cost.items():
        if amount > limits.get(name, amount):
            what = f"{models[name]} GPUs" if name in models else name
            return f"{amount} {what}, and your project's quota is {limits[name]}"
    return None
