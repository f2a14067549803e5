"""Which of a topology's NICs an existing nova.conf gives to Neutron, so that we leave them."""

from __future__ import annotations

from nvlink_sched.model import topology as model
from nvlink_sched.novaconf import devicespec
from nvlink_sched.novaconf.parsing import NovaConf, Setting
from nvlink_sched.topology.hardware import nic_products
from nvlink_sched.topology.survey import Warn


def remaining_nics(kind: model.HostKind, existing: NovaConf, warn: Warn) -> list[model.NicSpec]:
    """The NICs of a kind that may be offered through an alias."""
    remaining = []
    for nic in kind.nics:
        if setting := _claim(nic, existing):
            warn(
                f"{setting.where}: this gives NIC {nic.address}, or functions of its card, to "
                "Neutron, so the NIC is left out. If that is not meant, narrow the entry's address."
            )
        else:
            remaining.append(nic)
    return remaining


def _claim(nic: model.NicSpec, existing: NovaConf) -> Setting | None:
    """As in Nova, the first entry that covers a device decides."""
    for setting in existing.device_specs():
        for entry in devicespec.entries(setting):
            devicespec.refuse_devname(setting, entry)
            with devicespec.reading(setting):
                if "physical_network" not in entry:
                    if devicespec.matches(entry, nic):
                        return None
                elif _may_cover_card(entry, nic):
                    return setting
    return None


def _may_cover_card(entry: devicespec.Entry, nic: model.NicSpec) -> bool:
    """Whether an entry covers a NIC, another port of its card, or their virtual functions.

    Passing the NIC through would take its virtual functions away. They are on its bus, under a
    product id of their own, so any id that is not known as another card's may be theirs.
    """
    product = str(entry.get("product_id", "*")).lower()
    if product != nic.product_id and nic_products.is_known(nic.vendor_id, product):
        return False
    return devicespec.matches_bus({**entry, "product_id": "*"}, nic)
