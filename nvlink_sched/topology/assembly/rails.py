"""Find a host's rails, and choose which of their NICs go to guests.

A rail is a PCIe switch that has GPUs, with the NICs under that switch.

The host loses a NIC that it passes through, and saved output does not show which ones it needs. So
unless the operator chooses, only NICs that look like the GPUs' own network are taken: one product
that is beside most GPUs, with no more cards on a rail than it has GPUs. A storage or management NIC
is on few rails, or is one card too many on its rail. What is left out gets a note that says why.
"""

from __future__ import annotations

import collections
from typing import Any, Mapping, NamedTuple, Sequence

import networkx

from nvlink_sched import exceptions
from nvlink_sched.files import text
from nvlink_sched.model import topology as model
from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.hardware import nic_products
from nvlink_sched.topology.survey import PciDevice

UNKNOWN_MODEL = "unknown"
"""The model of a NIC that can be shown by its name, but not written."""
_CHOOSE = "To choose the NICs yourself, give --nics."


class Rail(NamedTuple):
    gpus: list[int]
    nics: list[PciDevice]
    """The RDMA NICs under the switch, whether or not they should go to guests."""
    unplaced: list[str]
    """The names of more NICs, whose address or ids no input gives."""


def find(survey: surveys.Survey, gpus: Mapping[int, surveys.Sighting]) -> list[Rail]:
    """The rails in the order of their GPUs, so that equal hosts number their rails alike."""
    devices = [survey.devices.get(gpu.address or "") for gpu in gpus.values()]
    if all(device and device.switch is not None for device in devices):
        return _from_tree(survey, gpus)
    return _from_matrix(survey, gpus)


def _from_tree(survey: surveys.Survey, gpus: Mapping[int, surveys.Sighting]) -> list[Rail]:
    rails: dict[str | None, Rail] = {}
    for index, gpu in sorted(gpus.items()):
        if switch := survey.devices[gpu.address or ""].switch:
            rails.setdefault(switch, Rail([], [], [])).gpus.append(index)
    for _, device in sorted(survey.devices.items()):
        if device.switch in rails and _is_rdma_nic(device, survey):
            if device.product_id:
                rails[device.switch].nics.append(device)
            else:
                rails[device.switch].unplaced.append(device.address)
    return list(rails.values())


def _from_matrix(survey: surveys.Survey, gpus: Mapping[int, surveys.Sighting]) -> list[Rail]:
    """Sharing a switch is transitive, so a rail is whatever PIX and PXB cells connect.

    That also joins two GPUs whose own cell shows their NVLink, through the NIC beside both.
    """
    graph: Any = networkx.Graph()
    for matrix in survey.matrices:
        graph.add_edges_from(matrix.same_switch)
    rails = []
    for members in networkx.connected_components(graph):
        rail = Rail(sorted(member for member in members if isinstance(member, int)), [], [])
        if len({gpus[index].numa_node for index in rail.gpus} - {None}) > 1:
            survey.warn(
                f"The matrix puts GPUs {names.ranges(rail.gpus)} under one PCIe switch, but on "
                "several NUMA nodes. No rails are taken from it."
            )
            return []
        for name in sorted(member for member in members if isinstance(member, str)):
            device = survey.devices.get(survey.rdma_devices.get(name, ""))
            if device is None or not device.product_id:
                rail.unplaced.append(name)
            elif _is_rdma_nic(device, survey) and device not in rail.nics:
                rail.nics.append(device)
        rails.append(rail)
    return sorted(rails, key=lambda rail: rail.gpus)


def _is_rdma_nic(device: PciDevice, survey: surveys.Survey) -> bool:
    return device.is_nic and (
        device.vendor_id == nic_products.MELLANOX
        or device.class_id == surveys.INFINIBAND
        or device.address in survey.rdma_devices.values()
    )


def choose_nics(
    rails: Sequence[Rail],
    gpu_count: int,
    survey: surveys.Survey,
    wanted: Sequence[str] | None,
    notes: list[str],
) -> tuple[model.NicSpec, ...]:
    """Choose the NICs for guests.

    :param wanted: the words of --nics, or None without that option.
    :param notes: gains the remarks that the operator should read.
    """
    if wanted is not None and list(wanted) == ["none"]:
        return ()
    if unplaced := [name for rail in rails for name in rail.unplaced]:
        notes.append(
            f"Left out NIC {', '.join(unplaced)}: no input gives their PCI address and ids. "
            f"Add the output of {_missing_output(survey)}."
        )
    usual = _usual_product(rails, gpu_count)
    named = _named(rails, survey, wanted or ())

    chosen = {}
    left_out = collections.defaultdict(list)
    for number, rail in enumerate(rails):
        for nic in rail.nics:
            if wanted is None:
                reason = _objection(nic, rail, usual, survey)
            elif nic.address in named:
                reason = None  # The operator knows better than we do whether the host needs it.
            elif _model(nic) in wanted:
                reason = _unusable(nic, survey)
            else:
                reason = "--nics does not name these"
            if reason:
                left_out[reason].append(f"{nic.address} ({_model(nic)})")
            else:
                chosen[nic.address] = _spec(nic, number)
    host_nics = [at for at, device in survey.devices.items() if device.is_nic and at not in chosen]
    if wanted is None and chosen and not host_nics:
        left_out["no input shows another NIC for the host itself"] += chosen
        chosen = {}

    if chosen:
        notes.append(
            f"{len(chosen)} NICs go to guests with the GPUs of their rails. Check that the host "
            "needs none of them; `--nics none` leaves them all out."
        )
    if any(survey.devices[address].sriov is None for address in chosen):
        notes.append(
            "The NICs' device_type is the usual one. "
            "`nvlink-sched topology check` on the host confirms it."
        )
    for reason, members in left_out.items():
        remedy = f" {_CHOOSE}" if wanted is None else ""
        notes.append(f"Left out NIC {', '.join(members)}: {reason}.{remedy}")
    return tuple(sorted(chosen.values(), key=lambda nic: (nic.rail, nic.address)))


def _host_use(nic: PciDevice, devices: Mapping[str, PciDevice]) -> str | None:
    """How the host uses a NIC's card, as far as the inputs show."""
    card = [other for other in devices.values() if other.card == nic.card]
    if interfaces := [name for other in card for name in other.interfaces_up]:
        return f"the host has its card's interface {interfaces[0]} up"
    if any(other.virtual_functions or other.is_virtual for other in card):
        return "its card has virtual functions enabled, as for Neutron's ports"
    return None


def _missing_output(survey: surveys.Survey) -> str:
    """Placing a NIC takes either the PCI tree, or its RDMA name and a plain list of devices."""
    has_tree = any(device.switch is not None for device in survey.devices.values())
    if has_tree or survey.rdma_devices:
        return "`lspci -Dnn`"
    if any(device.is_nic and device.product_id for device in survey.devices.values()):
        return "`ls -l /sys/class/infiniband`, or of `sudo lspci -Dnnvv`"
    return "`sudo lspci -Dnnvv`"


def _product(nic: PciDevice) -> tuple[str, str, str]:
    """The class tells a card in InfiniBand mode from the same card used for Ethernet."""
    return nic.vendor_id, nic.product_id, nic.class_id


def _usual_product(rails: Sequence[Rail], gpu_count: int) -> tuple[str, str, str] | None:
    """The one product that is on several rails, and beside more than half of the GPUs."""
    gpus_beside = collections.defaultdict(list)
    for rail in rails:
        for product in set(map(_product, rail.nics)):
            gpus_beside[product].append(len(rail.gpus))
    usual = [
        product
        for product, counts in gpus_beside.items()
        if len(counts) > 1 and sum(counts) > gpu_count / 2
    ]
    return usual[0] if len(usual) == 1 else None


def _objection(
    nic: PciDevice, rail: Rail, usual: tuple[str, str, str] | None, survey: surveys.Survey
) -> str | None:
    """Why a NIC stays with the host when the operator does not choose."""
    if reason := _unusable(nic, survey):
        return reason
    if usual is None:
        return "no one product is beside most GPUs on several rails, so these may be the host's own"
    if _product(nic) != usual:
        return "most rails have another product, so these may be the host's own or for storage"
    idle = [each for each in rail.nics if not _host_use(each, survey.devices)]
    if len({each.card for each in idle if _product(each) == usual}) > len(rail.gpus):
        return "their rail has more such cards than GPUs, so one may be the host's own"
    return None


def _unusable(nic: PciDevice, survey: surveys.Survey) -> str | None:
    if not names.nova_accepts(nic.address):
        return "Nova takes no PCI domain above ffff"
    return _host_use(nic, survey.devices)


def _named(rails: Sequence[Rail], survey: surveys.Survey, wanted: Sequence[str]) -> set[str]:
    """The addresses of the NICs that are named one by one, by address or as an RDMA device."""
    models = {nic.address: _model(nic) for rail in rails for nic in rail.nics}
    named = set()
    for word in wanted:
        address = names.address(word) or survey.rdma_devices.get(word, "")
        if address in models:
            named.add(address)
        elif word not in models.values():
            found = ", ".join(f"{address} ({name})" for address, name in models.items())
            raise exceptions.Error(
                f"--nics {text.quote(word)} is no NIC or model on a GPU's rail. "
                + (f"There are {found}." if found else "`topology show --rails` lists the rails.")
            )
    return named


def _model(nic: PciDevice) -> str:
    """SR-IOV is a firmware setting, and one alias cannot match cards with and without it."""
    name = nic_products.model(nic.vendor_id, nic.product_id)
    return f"{name}-no-sriov" if nic.sriov is False else name


def _spec(nic: PciDevice, rail: int) -> model.NicSpec:
    return model.NicSpec(
        address=nic.address,
        model=_model(nic),
        vendor_id=nic.vendor_id,
        product_id=nic.product_id,
        rail=rail,
        device_type="type-PCI" if nic.sriov is False else "type-PF",
    )
