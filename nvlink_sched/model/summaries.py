"""Build each host's ``HostInventory`` from the provider summaries of a Placement answer."""

from __future__ import annotations

import collections
from typing import Any, Callable, Collection, Iterable, Mapping

from nvlink_sched.model import holds, providers, traits
from nvlink_sched.model.inventory import HostInventory
from nvlink_sched.model.providers import Provider, Summaries


def inventories(
    summaries: Summaries,
    classes: Collection[str],
    now: float,
    list_tree: Callable[[str], Iterable[Mapping[str, Any]]],
    get: Callable[[str], Any],
) -> dict[str, HostInventory]:
    """The hosts that have some PCI device of these classes, by the UUID of their root provider.

    :param now: Unix time. Holds that have lapsed by then do not count.
    :param list_tree: gives the providers under a root. Summaries carry no names, and so no
        addresses. It is called for each host that has a cordon.
    :param get: reads a path of Placement's API. It is called for each GPU on which a reservation's
        job has a slice.
    """

    def list_consumers(provider: str) -> Iterable[str]:
        return list(get(f"/resource_providers/{provider}/allocations")["allocations"])

    trees: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for uuid, summary in summaries.items():
        trees[summary["root_provider_uuid"]][uuid] = summary

    found = {}
    for root, tree in trees.items():
        devices = {name: members for name in classes if (members := _providers(tree, name))}
        if not devices:
            continue
        root_traits = _traits(tree[root])
        named = list_tree(root) if traits.cordoned(root_traits) else ()
        found[root] = HostInventory.build(
            root,
            devices,
            root_traits=root_traits,
            addresses={
                each["uuid"]: providers.pci_address(each["name"], _traits(tree[each["uuid"]]))
                for each in named
                if each["uuid"] in tree
            },
            spare=_spare(tree, leave_out=classes),
            holds=holds.on_providers(root_traits, tree, now, list_consumers),
        )
    return found


def _traits(summary: Mapping[str, Any]) -> frozenset[str]:
    return providers.shared_traits(frozenset(summary["traits"]))


def _providers(tree: Summaries, resource_class: str) -> list[Provider]:
    return [
        Provider(uuid, _traits(summary), counted["capacity"], counted["used"])
        for uuid, summary in tree.items()
        if (counted := summary["resources"].get(resource_class))
    ]


def _spare(tree: Summaries, leave_out: Collection[str]) -> dict[str, int]:
    spare: dict[str, int] = {}
    for summary in tree.values():
        for name, counted in summary["resources"].items():
            if name not in leave_out:
                spare[name] = spare.get(name, 0) + max(0, counted["capacity"] - counted["used"])
    return spare
