"""The cloud's ``[pci] alias`` entries: the existing aliases, then an alias for each new model."""

from __future__ import annotations

from typing import Union

from nvlink_sched.files import text
from nvlink_sched.model import topology as model
from nvlink_sched.model import traits
from nvlink_sched.novaconf import pci_entries
from nvlink_sched.novaconf.parsing import NovaConf, Setting
from nvlink_sched.novaconf.pci_entries import Entry, checked_alias, rejected_aliases
from nvlink_sched.topology.survey import Warn

_Device = Union[model.GpuSpec, model.NicSpec]


def entries(
    topology: model.Topology, existing: NovaConf, warn: Warn
) -> tuple[list[pci_entries.Fields], list[str]]:
    """The aliases, and the GPU classes that an old alias asks for without our trait."""
    sliced = topology.slice_models.items()
    as_functions = {name: each.each for name, each in sliced if not each.is_mediated}
    models: dict[str, _Device] = {**topology.models, **as_functions, **topology.nic_models}
    by_class = {device.placement_class: device for device in models.values()}
    by_ids = {
        (device.vendor_id, device.product_id): device
        for kind in topology.kinds
        for device in _devices(kind)
    }
    kept: list[Entry] = []
    taken, unmarked = set(), []
    for setting in existing.aliases():
        for alias in pci_entries.json_objects(setting):
            name = str(alias.get("name", "")).strip()
            vendor, product = (str(alias.get(key, "")).lower() for key in pci_entries.IDS)
            asks = pci_entries.resource_class(alias, vendor, product)
            wanted = by_class.get(asks)
            if name in models:
                _require_match(setting, alias, asks, models[name])
            elif wanted is None and (vendor, product) in by_ids:
                noun = pci_entries.noun(by_ids[vendor, product])
                warn(
                    f"{setting.where}: alias {text.quote(name)} asks for class {text.quote(asks)}, "
                    f"so it will not find the topology's {noun}s. To keep it working, give them "
                    "that resource_class in the topology file."
                )
            is_gpu = isinstance(wanted, model.GpuSpec)
            if is_gpu and traits.MANAGED not in pci_entries.traits(alias):
                unmarked.append(asks)
            ids = _ids(topology, wanted.model) if wanted and not product else {}
            if ids.keys() - alias.keys():
                # This is safe under running servers: the alias still finds the same devices.
                head = {key: alias[key] for key in alias if key != "device_type"}
                alias = {**head, **ids, **alias}
                warn(
                    f"{setting.where}: alias {text.quote(name)} gets PCI ids, by which Nova tells "
                    "GPUs from other devices. Change it on the controllers and on every compute."
                )
            taken.add(name)
            # An alias that is only repeated, as in two files of one service, is written once.
            if all(alias != each.fields for each in kept):
                kept.append(checked_alias(setting, alias))
    # The output turns PCI in Placement on, under which Nova rejects aliases that it took before.
    if rejection := next(rejected_aliases(kept), None):
        raise rejection.alias.setting.error(f"{rejection.problem} {rejection.remedy}")
    new = [new_alias(topology, device) for name, device in models.items() if name not in taken]
    return [*(each.fields for each in kept), *new], unmarked


def new_alias(topology: model.Topology, device: _Device) -> pci_entries.Fields:
    return {
        "name": device.model,
        "resource_class": device.placement_class,
        **({"traits": traits.MANAGED} if isinstance(device, model.GpuSpec) else {}),
        **_ids(topology, device.model),
        "device_type": device.device_type,
    }


def _devices(kind: model.HostKind) -> list[_Device]:
    return [*kind.gpus, *kind.nics]


def _ids(topology: model.Topology, name: str) -> dict[str, str]:
    """The PCI ids for a model's alias.

    Nova matches an alias to a host's devices by ids and device type, and disregards the class.
    Without ids, Nova would count a NIC as one of these GPUs. The vendor id prevents that, and lets
    the model gain products later. The alias needs a product id only if another model shares a host
    with this model, and an alias can hold only one product id.
    """
    if name in topology.slice_models:
        return {"vendor_id": topology.slice_models[name].gpu.vendor_id}
    kinds = [kind for kind in topology.kinds if any(each.model == name for each in _devices(kind))]
    devices = [device for kind in kinds for device in _devices(kind)]
    own = [device for device in devices if device.model == name]
    ids = {"vendor_id": own[0].vendor_id}
    if len(own) < len(devices) and len({device.product_id for device in own}) == 1:
        ids["product_id"] = own[0].product_id
    return ids if len({device.vendor_id for device in own}) == 1 else {}


def _require_match(setting: Setting, alias: pci_entries.Fields, asks: str, device: _Device) -> None:
    """Servers keep the alias that they were made with, so its meaning is never changed."""
    name, noun = device.model, pci_entries.noun(device)
    if asks != device.placement_class:
        raise setting.error(
            f"alias {name} asks for class {text.quote(asks)}, and the topology's {name} is "
            f"{device.placement_class}. In the topology file, give the {noun}s that "
            "resource_class or another model name."
        )
    if alias.get("device_type", "type-PCI") != device.device_type:
        raise setting.error(
            f"alias {name} cannot match a {device.device_type} {noun}. Give it "
            f'"device_type": "{device.device_type}", or correct the topology file.'
        )
