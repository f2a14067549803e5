"""What the middleware uses of Nova's internals, checked when nova-api loads it."""

from __future__ import annotations

from nvlink_sched import aliases
from nvlink_sched.api import capacity
from nvlink_sched.nova_common import checks, jobs

_CALLS = {
    "nova.api.openstack.common:get_id_from_href": "href",
    "nova.api.openstack.wsgi:Request.set_api_version_request": "self",
    "nova.api.openstack.wsgi:Fault.__init__": "self exception",
    "nova.compute.api:API.get": "self context instance_id",
    "nova.context:RequestContext.can": "self action target fatal",
    "nova.image.glance:API.get": "self context id_or_uri",
    "nova.policy:init": "",
    "nova.scheduler.client.report:SchedulerReportClient.__init__": "self adapter",
    "nova.scheduler.client.report:SchedulerReportClient.get": "self url version global_request_id",
    "nova.scheduler.utils:ResourceRequest.from_request_spec": (
        "cls request_spec enable_pinning_translate"
    ),
    "nova.scheduler.utils:ResourceRequest.get_request_group": "self ident",
    "nova.scheduler.utils:ResourceRequest.merged_resources": "self",
    "nova.utils:get_ksa_adapter": "service_type",
    **{
        f"nova.scheduler.request_filter:{name}": "ctxt request_spec"
        for name in capacity.SCOPING_FILTERS
    },
    **aliases.CALLS,
    **jobs.CALLS,
}


def check() -> None:
    """:raises exceptions.Error: on a Nova that differs."""
    differences = list(checks.call_differences(_CALLS))
    if not hasattr(checks.find("nova.scheduler.utils:ResourceRequest")(), "cpu_pinning_requested"):
        differences.append("ResourceRequest has no cpu_pinning_requested")
    if "_ENFORCER" not in vars(checks.find("nova:policy")):
        differences.append("nova.policy has no _ENFORCER")
    checks.require(differences, "take the nvlink filter out of api-paste.ini")
