"""The options of nova.conf other than its PCI entries. Most belong to the controllers."""

from __future__ import annotations

import re
from typing import Iterator

from nvlink_sched import exceptions
from nvlink_sched.doctor import flavors
from nvlink_sched.doctor.evidence import CONTROLLERS, Evidence, Finding, Service
from nvlink_sched.files.lists import listed
from nvlink_sched.model import versions
from nvlink_sched.operations.publish import isolation

_SECTION = "filter_scheduler"
_NOVA_FILTERS = "nova.scheduler.filters.all_filters"
_OUR_FILTERS = "nvlink_sched.scheduler.all_filters"
_NOVA_WEIGHERS = "nova.scheduler.weights.all_weighers"
_OUR_WEIGHERS = "nvlink_sched.scheduler.all_weighers"
_OURS = "NVLinkFilter"
_PCI = "PciPassthroughFilter"
_NUMA = "NUMATopologyFilter"
_UNIFIED_LIMITS = "nova.quota.UnifiedLimitsDriver"
_SWITCHES = (
    ("filter_scheduler", "pci_in_placement"),
    ("pci", "report_in_placement"),
    ("scheduler", "enable_isolated_aggregate_filtering"),
)
_LISTS = (
    ("filter_scheduler", "enabled_filters"),
    ("filter_scheduler", "weight_classes"),
    ("nvlink", "resource_classes"),
)
_SYNTAX_REMEDY = "A comment needs a line of its own, and an indented line continues the one above."


def check(evidence: Evidence) -> Iterator[Finding]:
    yield from _misread_values(evidence)
    for service in evidence.running(*CONTROLLERS):
        if not service.is_on(_SECTION, "pci_in_placement"):
            yield Finding(
                "placement-off",
                service.where(_SECTION, "pci_in_placement"),
                "pci_in_placement is not on. nova-api, nova-conductor and nova-scheduler need it.",
                "In [filter_scheduler]: pci_in_placement = true",
            )
    for service in evidence.running("scheduler"):
        yield from _available(service)
        yield from _enabled(service, evidence)
        yield from _weighers(service)
    yield from _isolation(evidence)
    yield from _quota(evidence)
    yield from _unregistered_limits(evidence)


def _available(service: Service) -> Iterator[Finding]:
    settings = service.conf.all(_SECTION, "available_filters")
    where = service.where(_SECTION, "available_filters")
    paths = [setting.value for setting in settings] or [_NOVA_FILTERS]
    remedy = (
        f"In [filter_scheduler], on two lines: available_filters = {_NOVA_FILTERS} "
        f"and available_filters = {_OUR_FILTERS}"
    )
    joined = [each for each in settings if "," in each.value or len(each.value.split()) != 1]
    for setting in joined:
        problem = "available_filters takes exactly one path a line. nova-scheduler would not start."
        yield Finding("filters-unavailable", setting.where, problem, remedy)
    if joined:
        return
    if not any(path.startswith("nova.") for path in paths):
        problem = "Setting available_filters replaces its default, so Nova's own filters are gone."
        yield Finding("filters-unavailable", where, problem, remedy)
    if not any(path == _OUR_FILTERS or path.endswith(f".{_OURS}") for path in paths):
        problem = f"available_filters lacks {_OUR_FILTERS}, so Nova cannot load {_OURS}."
        yield Finding("filters-unavailable", where, problem, remedy)


def _enabled(service: Service, evidence: Evidence) -> Iterator[Finding]:
    enabled = service.items(_SECTION, "enabled_filters") or []
    where = service.where(_SECTION, "enabled_filters")
    needed = {
        _OURS: "nothing keeps a server's GPUs in one NVLink group",
        _PCI: "a host is chosen without asking Nova's PCI tracker, and builds fail there",
    }
    if any(gpus and flavors.numa_nodes(flavor) for flavor, gpus in flavors.gpu_counts(evidence)):
        needed[_NUMA] = "GPU flavors with a NUMA layout get GPUs that nova-compute then rejects"
    for name, effect in needed.items():
        if name not in enabled:
            place = "first" if name == _OURS else "last"
            remedy = f"Add {name} {place} in [filter_scheduler] enabled_filters."
            yield Finding("filter-missing", where, f"{name} is not enabled, so {effect}.", remedy)

    last = max((at for at, name in enumerate(enabled) if name == _OURS), default=0)
    early = [name for name in (_PCI, _NUMA) if name in enabled[:last]]
    if early:
        problem = f"{_OURS} runs after {listed(early)}. nova-scheduler would not start."
        yield Finding("filter-order", where, problem, f"Put {_OURS} first, once.")


def _weighers(service: Service) -> Iterator[Finding]:
    paths = service.items(_SECTION, "weight_classes") or [_NOVA_WEIGHERS]
    where = service.where(_SECTION, "weight_classes")
    if not any(path == _OUR_WEIGHERS or path.endswith(".NVLinkWeigher") for path in paths):
        problem = "NVLinkWeigher is not loaded, so small servers spread and break up large groups."
        remedy = f"In [filter_scheduler]: weight_classes = {_NOVA_WEIGHERS},{_OUR_WEIGHERS}"
        if paths != [_NOVA_WEIGHERS]:
            remedy = f"Add {_OUR_WEIGHERS} to weight_classes."
        yield Finding("weigher-missing", where, problem, remedy)
    elif all(path.startswith("nvlink_sched.") for path in paths):
        problem = "Setting weight_classes replaces its default, so Nova's own weighers are gone."
        yield Finding("weigher-missing", where, problem, f"Add {_NOVA_WEIGHERS} to the list.")


def _isolation(evidence: Evidence) -> Iterator[Finding]:
    aggregates = evidence.snapshot.aggregates if evidence.snapshot else ()
    ours = [aggregate.name for aggregate in aggregates if isolation.is_ours(aggregate)]
    option = ("scheduler", "enable_isolated_aggregate_filtering")
    # The scheduler plugin enforces these aggregates by itself, but the middleware asks Nova.
    for service in evidence.running("api"):
        if ours and not service.is_on(*option):
            problem = f"Availability counts the hosts of {listed(ours)} for every flavor."
            remedy = f"In [scheduler]: {option[1]} = true"
            yield Finding("isolation-off", service.where(*option), problem, remedy)


def _unregistered_limits(evidence: Evidence) -> Iterator[Finding]:
    """Under unified limits, a resource without a registered limit can have a limit of 0."""
    snapshot = evidence.snapshot
    if snapshot is None or snapshot.default_limits is None:
        return
    asked = {"servers", "class:VCPU", "class:MEMORY_MB", "class:DISK_GB"}
    asked.update(f"class:{name}" for name in snapshot.counted_in_quota(evidence.gpu_classes))
    for service in evidence.running("api"):
        driver = service.conf.last("quota", "driver")
        if driver is None or driver.value != _UNIFIED_LIMITS:
            continue
        strategy = service.conf.last("quota", "unified_limits_resource_strategy")
        named = service.items("quota", "unified_limits_resource_list")
        chosen = {"servers"} if named is None else set(named)
        required = asked - chosen if strategy and strategy.value == "ignore" else asked & chosen
        if not versions.has_limit_strategies(snapshot.compute_version):
            required = asked
        if missing := sorted(required - snapshot.default_limits):
            yield Finding(
                "limit-unregistered",
                driver.where,
                f"Keystone has no registered limit on {listed(missing)}, so Nova takes it for 0 "
                "and answers each create with 403.",
                "Run `nova-manage limits migrate_to_unified_limits`, or for each: openstack "
                "registered limit create --service nova --region REGION --default-limit -1 NAME",
            )


def _quota(evidence: Evidence) -> Iterator[Finding]:
    snapshot = evidence.snapshot
    if snapshot is None:
        return
    limited = {each.resource_class for each in snapshot.limits if each.limit >= 0}
    limited &= evidence.gpu_classes
    if not limited:
        return
    problem = f"The unified limit on {listed(sorted(limited))} is not enforced"
    if ignored := limited - snapshot.counted_in_quota(limited):
        yield Finding(
            "quota-ignored",
            "Keystone",
            f"The unified limit on {listed(sorted(ignored))} is not enforced: Nova counts an "
            "alias's GPUs only from release 34.",
            "Upgrade Nova. Until then, limit GPUs through private flavors and the cores quota.",
        )
    for service in evidence.running("api"):
        driver = service.conf.last("quota", "driver")
        if driver is None or driver.value != _UNIFIED_LIMITS:
            yield Finding(
                "quota-ignored",
                service.where("quota", "driver"),
                f"{problem}: Nova uses its legacy quotas.",
                f"In [quota]: driver = {_UNIFIED_LIMITS}",
            )


def _misread_values(evidence: Evidence) -> Iterator[Finding]:
    """Find options that look right to a person, and that Nova reads otherwise."""
    for service in evidence.services:
        for setting in filter(None, (service.conf.last(*option) for option in _SWITCHES)):
            try:
                setting.as_bool()
            except exceptions.InputError:
                problem = f"{setting.key} is neither true nor false, and Nova rejects it."
                yield Finding("option-invalid", setting.where, problem, _SYNTAX_REMEDY)
        for setting in filter(None, (service.conf.last(*option) for option in _LISTS)):
            items = enumerate(setting.as_list(), 1)
            wrong = [number for number, item in items if not re.fullmatch(r"[\w.]+", item)]
            if wrong:
                problem = f"Item {wrong[0]} of {setting.key} is not one name."
                yield Finding("option-invalid", setting.where, problem, _SYNTAX_REMEDY)
