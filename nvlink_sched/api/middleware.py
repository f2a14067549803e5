"""A paste filter for nova-api: refuses a create that cannot fit, and serves ``/nvlink/``."""

from __future__ import annotations

import functools
import heapq
import re
from typing import Any, Callable

import nova.conf
import webob
import webob.dec
import webob.exc
from keystoneauth1 import exceptions as keystone
from nova import exception
from nova.api.openstack import wsgi
from oslo_log import log as logging

from nvlink_sched import conf
from nvlink_sched.api import availability, capacity, ceiling, create, listings, seam, servers
from nvlink_sched.model import jobs, refusals, verdict
from nvlink_sched.nova_common import reads, survey
from nvlink_sched.nova_common.types import Context, HttpRequest, PlacementClient

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

# Older catalogs have the project's id in the compute endpoint.
_ROUTE = re.compile(
    r"(?:/(?P<project>[0-9a-f-]+))?"
    r"/(?P<resource>servers|nvlink/(?:availability|aliases|ceiling|cells)"
    r"|nvlink/servers/(?P<id>[0-9a-f-]{36}))"
)
_MOST_HOSTS_READ = 8
"""A create that needs more hosts than these waits for a read of the fleet."""


def filter_factory(_global_conf: Any, **_local_conf: Any) -> Callable[[Any], Middleware]:
    """For ``paste.filter_factory`` in nova-api's api-paste.ini."""
    conf.register_opts(CONF)
    seam.check()
    return Middleware


class Middleware:
    def __init__(self, application: Any) -> None:
        self.application = application
        self._shared = capacity.shared_reads()
        self._ceilings: reads.SharedReads[ceiling.Ceiling] = reads.SharedReads()
        self._emptiest: dict[tuple[object, ...], list[str]] = {}
        """For each kind of request, the host that last held the most. It only saves time."""

    @functools.cached_property
    def _placement(self) -> PlacementClient:
        return capacity.connect()

    @webob.dec.wsgify(RequestClass=wsgi.Request)  # type: ignore[untyped-decorator]
    def __call__(self, request: HttpRequest) -> Any:
        route = _ROUTE.fullmatch(request.environ.get("PATH_INFO", ""))
        if route is None:
            return self.application
        context = request.environ.get("nova.context")
        if context is None:
            LOG.warning("The nvlink filter does nothing before keystonecontext in api-paste.ini.")
        elif route["project"] in (None, context.project_id):
            is_ours = route["resource"] != "servers"
            if request.method == "GET" and is_ours:
                return self._serve(request, context, route)
            if request.method == "POST" and not is_ours and CONF.nvlink.refuse_early:
                return self._create(request, context)
        return self.application

    def _serve(self, request: HttpRequest, context: Context, route: re.Match[str]) -> Any:
        try:
            return webob.Response(json=self._document(request, context, route))
        except exception.Forbidden as error:
            fault = webob.exc.HTTPForbidden(explanation=error.format_message())
        except exception.InstanceNotFound as error:
            fault = webob.exc.HTTPNotFound(explanation=error.format_message())
        except exception.Invalid as error:
            fault = webob.exc.HTTPBadRequest(explanation=error.format_message())
        except Exception:
            LOG.exception("Could not answer GET /%s.", route["resource"])
            fault = webob.exc.HTTPServiceUnavailable(explanation=refusals.UNAVAILABLE)
        return wsgi.Fault(fault)

    def _document(self, request: HttpRequest, context: Context, route: re.Match[str]) -> object:
        if route["resource"] == "nvlink/aliases":
            return listings.pci_aliases(context)
        if route["resource"] == "nvlink/cells":
            return listings.hosts_by_cell(context)
        reader = capacity.PlacementReader(self._placement, context)
        if route["resource"] == "nvlink/ceiling":
            return ceiling.show(reader, context, request.GET.get("flavor", ""), self._ceilings)
        if route["id"]:
            return servers.show(reader, context, route["id"])
        zone = request.GET.get("availability_zone")
        return availability.index(reader, context, zone, self._shared)

    def _create(self, request: HttpRequest, context: Context) -> Any:
        # Not under the `try`: a body over the size limit must fail here, not go on half read.
        body = request.body
        try:
            asked = create.parse(request, context, body)
            refusal = self._refusal(context, asked) if asked else None
        except create.HalfMade:
            refusal = refusals.Refusal(refusals.Code.HALF_MADE, refusals.HALF_MADE)
        except (survey.Unavailable, keystone.ClientException) as error:
            LOG.warning("Leaving a create to the scheduler, as its check failed: %r", error)
            return self.application
        except Exception:
            LOG.exception("Leaving a create to the scheduler, as its check failed unexpectedly.")
            return self.application
        if refusal is None:
            return self.application
        code = refusal.code.value
        LOG.info("Refused request %s (%s): %s", context.request_id, code, refusal.message)
        headers = {refusals.HEADER: code}
        return wsgi.Fault(webob.exc.HTTPConflict(explanation=refusal.message, headers=headers))

    def _refusal(self, context: Context, asked: create.Create) -> refusals.Refusal | None:
        """The reason to refuse a create, if it is certain that the servers cannot fit."""
        reader = capacity.PlacementReader(self._placement, context)
        fleet, wanted = capacity.FleetReads(reader, self._shared), asked.wanted

        if wanted.demand.queue_only and not fleet.fresh(wanted).has_hold_for(wanted):
            return refusals.Refusal(refusals.Code.QUEUE_ONLY, refusals.QUEUE_ONLY)

        def may_fit(counts: list[jobs.HostCount]) -> bool:
            return verdict.total(counts, wanted.demand.one_clique) >= asked.least

        def fits_now(hosts: list[str]) -> bool:
            """One host's answer is quick at any fleet size."""
            counts: list[jobs.HostCount] = []
            for host in hosts:
                counts += capacity.ceilings(wanted, reader.inventories(wanted, host))
                if may_fit(counts):
                    return True
            return False

        def emptiest_of(read: capacity.FleetRead) -> list[jobs.HostCount]:
            """The scheduler fills these hosts last."""
            counts = (each for each in read.ceilings(wanted) if each.servers)
            found = heapq.nlargest(_MOST_HOSTS_READ, counts, key=lambda c: (c.servers, c.host))
            self._emptiest[kind] = [each.host for each in found[:1]]
            return found

        kind = (wanted.demand.devices, wanted.member_of)
        if fits_now(self._emptiest.get(kind, [])):
            return None
        # An earlier read only says where to look, since others may have taken those GPUs since.
        likely = emptiest_of(fleet.recent(wanted))
        if may_fit(likely) and fits_now([each.host for each in likely]):
            return None
        read = fleet.fresh(wanted)
        emptiest_of(read)
        return None if may_fit(read.ceilings(wanted)) else read.judge(wanted, asked.most).refusal
