"""The options for slices that are mediated devices, laid over an operator's own mdev types."""

from __future__ import annotations

from typing import Iterator

from nvlink_sched.model import slices, traits
from nvlink_sched.model import topology as model
from nvlink_sched.novaconf import pci_entries
from nvlink_sched.novaconf.parsing import NovaConf, Setting


def enabled_types(conf: NovaConf) -> Setting | None:
    return conf.last("devices", "enabled_mdev_types", ("devices", "enabled_vgpu_types"))


def of_type(conf: NovaConf, mdev_type: str, key: str) -> Setting | None:
    return conf.last(f"mdev_{mdev_type}".lower(), key, (f"vgpu_{mdev_type}".lower(), key))


def _is_ours(conf: NovaConf, mdev_type: str) -> bool:
    named = of_type(conf, mdev_type, "mdev_class")
    name = traits.model_name(named.value) if named else ""
    return bool(named and slices.name_of(name) and traits.resource_class(name) == named.value)


def nova_options(kind: model.HostKind, existing: NovaConf) -> Iterator[tuple[str, str, str]]:
    """The section, key and value of each of Nova's options for mediated devices."""
    by_type: dict[str, list[model.SlicedGpu]] = {}
    for sliced in kind.sliced:
        if sliced.is_mediated:
            by_type.setdefault(sliced.slicing.mdev_type, []).append(sliced)
    enabled = enabled_types(existing)
    before = enabled.as_list() if enabled else []
    theirs = [name for name in before if not _is_ours(existing, name)]
    if enabled and (both := sorted(by_type.keys() & theirs)):
        raise enabled.error(
            f"{both[0]} is in use for other vGPUs, and a type has only one resource class. "
            "Empty those GPUs, and take the type out of this list."
        )
    if by_type or theirs != before:
        yield "devices", "enabled_mdev_types", ",".join([*theirs, *by_type])
    for name, members in by_type.items():
        # List only as many functions as there are slices: Nova counts each listed function as free.
        addresses = (address for sliced in members for address in sliced.functions)
        yield f"mdev_{name}", "device_addresses", ",".join(addresses)
        yield f"mdev_{name}", "mdev_class", members[0].each.placement_class


def entries(kind: model.HostKind) -> list[pci_entries.Fields]:
    """For ``[nvlink] mediated_slices``."""
    return [
        {"addresses": sliced.functions, "traits": ",".join(kind.slice_traits(sliced))}
        for sliced in kind.sliced
        if sliced.is_mediated
    ]
