"""The scheduler plugin. Nova loads filters by dotted path, so these functions list ours."""

from __future__ import annotations

from typing import NoReturn

from stevedore import extension


def _fail(_manager: object, _entry_point: object, error: BaseException) -> NoReturn:
    raise error


def _plugins(namespace: str) -> list[type]:
    manager: extension.ExtensionManager[type] = extension.ExtensionManager(
        namespace, on_load_failure_callback=_fail
    )
    return [found.plugin for found in manager]


def all_filters() -> list[type]:
    """For ``[filter_scheduler] available_filters``."""
    return _plugins("nvlink_sched.filters")


def all_weighers() -> list[type]:
    """For ``[filter_scheduler] weight_classes``."""
    return _plugins("nvlink_sched.weighers")
