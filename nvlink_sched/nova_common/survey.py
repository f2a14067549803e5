"""Ask Placement which hosts have a GPU free, whatever else they lack."""

from __future__ import annotations

from typing import Any, Iterable, Protocol, Sequence

from nvlink_sched.model import providers, traits

VERSION = "1.36"
_ENABLED = f"!{traits.DISABLED}"


class Unavailable(Exception):
    """Placement gave no usable answer."""


class Get(Protocol):
    """Reads one path of Placement's API, and raises ``Unavailable``."""

    def __call__(self, path: str, **query: Any) -> Any: ...


def in_aggregates(required: Iterable[str], forbidden: Iterable[str]) -> tuple[str, ...]:
    """The values of Placement's ``member_of``.

    :param required: each is a comma-separated list of aggregates, of which a host must be in one.
    """
    values = [f"in:{any_of}" for any_of in required]
    if none_of := ",".join(sorted(forbidden)):
        values.append(f"!in:{none_of}")
    return tuple(values)


def hosts(
    get: Get, classes: Iterable[str], member_of: Sequence[str], only: str | None = None
) -> dict[str, Any]:
    """The provider summaries of enabled hosts with one unit of any of some classes free."""
    summaries: dict[str, Any] = {}
    for name in classes:
        if only:
            summaries.update(some_hosts(get, name, member_of, only))
        else:
            summaries.update(_all_hosts(get, name, member_of))
    return summaries


def _roots(get: Get, **query: Any) -> set[str]:
    listed = get("/resource_providers", **query)["resource_providers"]
    return {provider["root_provider_uuid"] for provider in listed}


def with_free(get: Get, resource_class: str) -> set[str]:
    """All hosts with one unit of a class free. Placement never cuts a list of providers off."""
    return _roots(get, resources=f"{resource_class}:1")


def within(get: Get, roots: set[str], member_of: Sequence[str]) -> set[str]:
    """Those of some hosts that are enabled and in some aggregates."""
    if not roots:
        return roots
    return roots & _roots(get, resources="MEMORY_MB:1", required=_ENABLED, member_of=member_of)


def some_hosts(
    get: Get, resource_class: str, member_of: Sequence[str] = (), only: str | None = None
) -> dict[str, Any]:
    """The provider summaries of enabled hosts with one unit of a class free.

    Each free unit is a candidate, and Placement's ``max_allocation_candidates`` cuts the answer
    off without saying so.

    :param member_of: the aggregates to look in, as values of Placement's parameter.
    :param only: ask about just this host.
    """
    try:
        answer = get(
            "/allocation_candidates",
            resources=f"{resource_class}:1",
            root_required=_ENABLED,
            member_of=member_of,
            in_tree=[only] if only else [],
        )
    except Unavailable:
        if providers.is_known_class(resource_class, get("/resource_classes")):
            raise
        return {}
    return dict(answer["provider_summaries"])


def _all_hosts(get: Get, resource_class: str, member_of: Sequence[str]) -> dict[str, Any]:
    """As ``some_hosts``, with those that Placement cut off."""
    found = some_hosts(get, resource_class, member_of)
    if not found:
        return found
    missing = within(get, with_free(get, resource_class) - found.keys(), member_of)
    if missing:
        # This has one candidate for each host, so it reaches much further.
        summaries = some_hosts(get, "MEMORY_MB", member_of).items()
        found.update(item for item in summaries if item[1]["root_provider_uuid"] in missing)
    for root in missing - found.keys():
        found.update(some_hosts(get, resource_class, member_of, root))
    return found
