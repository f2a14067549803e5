"""NVLinkFilter, which refuses to start a scheduler that could not keep the guarantee."""

from __future__ import annotations

from typing import Iterable, Sequence

import nova.conf
from nova.scheduler import filters

from nvlink_sched import conf, exceptions
from nvlink_sched.nova_common import checks
from nvlink_sched.nova_common.types import HostState, RequestSpec, Scheduler
from nvlink_sched.scheduler import attempt, request, seam

CONF = nova.conf.CONF


class NVLinkFilter(filters.BaseHostFilter):
    """Passes the hosts that have a free NVLink group, and lists those groups best first.

    Nova builds only the filters that are enabled, so this is the switch for the whole plugin.
    """

    RUN_ON_REBUILD = False

    def __init__(self) -> None:
        conf.register_opts(CONF)
        _check_at_start()
        seam.install(request.schedule, _is_enabled)

    def filter_all(
        self, filter_obj_list: Iterable[HostState], spec_obj: RequestSpec
    ) -> Iterable[HostState]:
        current = attempt.CURRENT.get()
        return filter_obj_list if current is None else current.expand(filter_obj_list, spec_obj)

    def host_passes(self, host_state: HostState, spec_obj: RequestSpec) -> bool:
        return bool(self.filter_all([host_state], spec_obj))


def _is_enabled(scheduler: Scheduler) -> bool:
    return any(isinstance(each, NVLinkFilter) for each in scheduler.host_manager.enabled_filters)


def _order_problems(enabled: Sequence[str]) -> list[str]:
    classes = filters.HostFilterHandler().get_matching_classes(
        CONF.filter_scheduler.available_filters
    )
    of_candidates = {
        cls.__name__ for cls in classes if issubclass(cls, filters.CandidateFilterMixin)
    }
    # A second NVLinkFilter would bring back the candidates that others rejected.
    last = max((at for at, name in enumerate(enabled) if name == "NVLinkFilter"), default=0)
    return [
        f"{name} runs before NVLinkFilter, so it would never see the GPUs chosen. "
        "Put NVLinkFilter first in [filter_scheduler] enabled_filters, once."
        for name in enabled[:last]
        if name in of_candidates
    ]


def _check_at_start() -> None:
    checks.require(
        seam.differences(), "take NVLinkFilter out of [filter_scheduler] enabled_filters"
    )
    problems = _order_problems(CONF.filter_scheduler.enabled_filters)
    if not CONF.filter_scheduler.pci_in_placement:
        problems.append(
            "NVLinkFilter needs [filter_scheduler] pci_in_placement = true. "
            "Set it for nova-api, nova-conductor and nova-scheduler."
        )
    if problems:
        raise exceptions.Error(" ".join(problems))
