"""NVLinkFilter."""

from __future__ import annotations

from typing import Any, Iterable

import nova.conf
from nova.scheduler import filters

from nvlink_sched import conf
from nvlink_sched.scheduler import attempt, request, seam, startup


class NVLinkFilter(filters.BaseHostFilter):
    """Passes the hosts that have a free NVLink group, and lists those groups best first.

    Nova builds only the filters that are enabled, so this is the switch for the whole plugin.
    """

    RUN_ON_REBUILD = False

    def __init__(self) -> None:
        conf.register_opts(nova.conf.CONF)
        startup.check()
        seam.install(request.schedule, _is_enabled)

    def filter_all(self, filter_obj_list: Iterable[Any], spec_obj: Any) -> Iterable[Any]:
        current = attempt.CURRENT.get()
        return filter_obj_list if current is None else current.expand(filter_obj_list, spec_obj)

    def host_passes(self, host_state: Any, spec_obj: Any) -> bool:
        return bool(self.filter_all([host_state], spec_obj))


def _is_enabled(scheduler: Any) -> bool:
    return any(isinstance(each, NVLinkFilter) for each in scheduler.host_manager.enabled_filters)
