"""One host's ``device_spec`` entries: those of the topology's devices, then its existing ones."""

from __future__ import annotations

from typing import Any, Sequence

from nvlink_sched.files import text
from nvlink_sched.model import slices, traits
from nvlink_sched.model import topology as model
from nvlink_sched.novaconf import pci_entries
from nvlink_sched.novaconf.parsing import NovaConf, Setting
from nvlink_sched.topology.hardware import nic_products
from nvlink_sched.topology.survey import Warn

_NUMBERED = (traits.RAIL, traits.CARD, traits.ROSTER, traits.SLICES)


def entries(
    kind: model.HostKind, host: str, existing: NovaConf, warn: Warn
) -> list[pci_entries.Fields]:
    """The topology's entries go first, because the first entry that matches a device wins."""
    nics = remaining_nics(kind, existing, warn)
    gpus = kind.unsliced.gpus
    companions = [companion for gpu in gpus for companion in gpu.companions]
    of_sliced = [function for sliced in kind.sliced for function in _functions(sliced)]
    if kind.sliced:
        _require_narrow(kind, existing)
    inherited, kept = _read_existing([*gpus, *nics, *companions, *of_sliced], existing, warn)
    _require_readable(existing)

    gpu_entries: list[pci_entries.Fields] = []
    companion_entries: list[pci_entries.Fields] = []
    for gpu in gpus:
        # A companion is offered only where the operator already offers it.
        offered = [each for each in gpu.companions if each.address in inherited]
        card = [traits.fact(traits.CARD, gpu.index)] if offered else []
        fields = {"address": gpu.address, "resource_class": gpu.placement_class}
        gpu_entries.append(
            _merged(fields, kind.gpu_traits(gpu, host) + card, inherited.get(gpu.address, {}))
        )
        companion_entries += (
            _merged({"address": each.address}, card, inherited[each.address]) for each in offered
        )
    nic_entries = [
        _merged(_nic_fields(nic), nic.placement_traits, inherited.get(nic.address, {}))
        for nic in nics
    ]
    # libvirt would move a managed function to vfio-pci, and so destroy its vGPU.
    slice_entries = [
        _merged(
            {"address": address, "resource_class": sliced.each.placement_class, "managed": "no"},
            kind.slice_traits(sliced),
            inherited.get(address, {}),
        )
        for sliced in kind.sliced
        if not sliced.is_mediated
        for address in sliced.functions
    ]
    return [*gpu_entries, *slice_entries, *nic_entries, *companion_entries, *kept]


def _require_readable(existing: NovaConf) -> None:
    """nova-compute does not start with an invalid entry, even if it is for another device."""
    for setting in existing.device_specs():
        for entry in pci_entries.device_spec(setting):
            if entry.fault:
                raise setting.error(
                    f"Nova rejects this {setting.key}: {entry.fault}. Correct the line."
                )


def _functions(sliced: model.SlicedGpu) -> list[model.Companion]:
    """A sliced GPU itself, and its slices' virtual functions, which have its PCI ids."""
    gpu = sliced.gpu
    addresses = (gpu.address, *sliced.slicing.vfs)
    return [model.Companion(address, gpu.vendor_id, gpu.product_id) for address in addresses]


def _require_narrow(kind: model.HostKind, existing: NovaConf) -> None:
    for setting in existing.device_specs():
        for entry in pci_entries.json_objects(setting):
            with pci_entries.reading(setting):
                hit = [
                    sliced.gpu.address
                    for sliced in kind.sliced
                    if any(pci_entries.matches(entry, each) for each in _functions(sliced))
                ]
            if hit and not pci_entries.is_for_one_device(entry):
                raise setting.error(
                    f"this also matches the sliced GPU {hit[0]}, and nova-compute does not start "
                    "with both a GPU and its slices. Delete the line, or give it one address."
                )


def _read_existing(
    devices: Sequence[pci_entries.Device], existing: NovaConf, warn: Warn
) -> tuple[dict[str, pci_entries.Fields], list[pci_entries.Fields]]:
    """The entry that covers each of our devices, by address, and the entries to keep."""
    reported = existing.last("pci", "report_in_placement")
    inherited: dict[str, pci_entries.Fields] = {}
    kept = []
    for setting in existing.device_specs():
        if setting.key != "device_spec":
            warn(f"{setting.where}: delete {setting.key}. Its entries are now in device_spec.")
        for entry in pci_entries.json_objects(setting):
            pci_entries.refuse_devname(setting, entry)
            with pci_entries.reading(setting):
                covered = [device for device in devices if pci_entries.matches(entry, device)]
            for device in covered:
                if device.address not in inherited and reported and reported.as_bool():
                    _require_class(setting, entry, device)
                inherited.setdefault(device.address, entry)
            was_a_slice = slices.on_its_gpu(frozenset(pci_entries.traits(entry)))
            if not (was_a_slice or (covered and pci_entries.is_for_one_device(entry))):
                kept.append(_ungrouped(setting, entry, warn))
    return inherited, kept


def _require_class(setting: Setting, entry: pci_entries.Fields, device: pci_entries.Device) -> None:
    if isinstance(device, model.Companion):
        return  # It keeps whichever class it has.
    now = pci_entries.resource_class(entry, device.vendor_id, device.product_id)
    if now != device.placement_class:
        noun = pci_entries.noun(device)
        raise setting.error(
            f"this reports {noun} {device.address} as {text.quote(now)}, and nova-compute does not "
            f"start when a {noun} in use changes class. Give the {noun}s that resource_class in "
            "the topology file, or empty the host and delete this line."
        )


def _nic_fields(nic: model.NicSpec) -> dict[str, str]:
    """Without the ids, Nova takes a NIC's address to stand for its virtual functions too."""
    return {
        "address": nic.address,
        "vendor_id": nic.vendor_id,
        "product_id": nic.product_id,
        "resource_class": nic.placement_class,
    }


def _merged(
    fields: dict[str, str], our_traits: list[str], old: pci_entries.Fields
) -> dict[str, Any]:
    """A device keeps the tags and foreign traits of the entry that used to cover it."""
    foreign = [name for name in pci_entries.written_traits(old) if not _is_ours(name)]
    entry = {**fields, "traits": ",".join([*our_traits, *foreign])}
    tags = {key: old[key] for key in old if key not in (*entry, "vendor_id", "product_id")}
    return {**entry, **tags}


def _ungrouped(setting: Setting, entry: pci_entries.Fields, warn: Warn) -> pci_entries.Fields:
    """Drop an entry's numbered traits.

    GPUs, groups, rails and cards are numbered anew, so an old number could name the wrong thing.
    """
    written = pci_entries.written_traits(entry)
    sound = [name for name in written if not _is_numbered_anew(pci_entries.custom(name))]
    if sound == written:
        return entry
    warn(
        f"{setting.where}: the topology lacks this device, so it is kept but is in no group and "
        "on no rail. To stop offering it, delete its line once no server uses it."
    )
    return {**entry, "traits": ",".join(sound)}


def _is_numbered_anew(trait: str) -> bool:
    return traits.claims_a_group(trait) or trait.startswith(_NUMBERED)


def _is_ours(name: str) -> bool:
    """Whether we write this trait. An operator's own CUSTOM_NVLINK_PAIR_0 may be in use."""
    trait = pci_entries.custom(name)
    facts = (traits.CLIQUE, traits.MODEL, traits.VENDOR, traits.ARCHITECTURE, traits.MEMORY_MIB)
    return (
        trait in (traits.MANAGED, traits.PINNED_MOVES, traits.WHOLE)
        or _is_numbered_anew(trait)
        or trait.startswith((*facts, traits.NUMA))
    )


def remaining_nics(kind: model.HostKind, existing: NovaConf, warn: Warn) -> list[model.NicSpec]:
    """The NICs of a kind that may be offered through an alias."""
    remaining = []
    for nic in kind.nics:
        if setting := _neutron_setting(nic, existing):
            warn(
                f"{setting.where}: this gives NIC {nic.address}, or functions of its card, to "
                "Neutron, so the NIC is left out. If that is not meant, narrow the entry's address."
            )
        else:
            remaining.append(nic)
    return remaining


def _neutron_setting(nic: model.NicSpec, existing: NovaConf) -> Setting | None:
    """The setting that gives a NIC to Neutron. As in Nova, the first matching entry decides."""
    for setting in existing.device_specs():
        for entry in pci_entries.json_objects(setting):
            pci_entries.refuse_devname(setting, entry)
            with pci_entries.reading(setting):
                if "physical_network" not in entry:
                    if pci_entries.matches(entry, nic):
                        return None
                elif _may_cover_card(entry, nic):
                    return setting
    return None


def _may_cover_card(entry: pci_entries.Fields, nic: model.NicSpec) -> bool:
    """Whether an entry covers a NIC, another port of its card, or their virtual functions.

    Passing the NIC through would take its virtual functions away. The functions are on the NIC's
    bus but have another product id, so any id that is not known as another card's may be theirs.
    """
    product = str(entry.get("product_id", "*")).lower()
    if product != nic.product_id and nic_products.is_known(nic.vendor_id, product):
        return False
    return pci_entries.matches_bus({**entry, "product_id": "*"}, nic)
