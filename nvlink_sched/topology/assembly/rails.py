"""Find a host's rails: the PCIe switches that have GPUs, each with the NICs under it."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import networkx

from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.hardware import nic_products


class Rail(NamedTuple):
    gpus: list[int]
    nics: list[surveys.PciDevice]
    """Its RDMA NICs, whether or not they should go to guests."""
    unplaced: list[str]
    """The names of more NICs, whose address or ids no input gives."""


def find(survey: surveys.Survey, gpus: Mapping[int, surveys.Sighting]) -> list[Rail]:
    """In the order of their GPUs, so that equal hosts number their rails alike."""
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


def _is_rdma_nic(device: surveys.PciDevice, survey: surveys.Survey) -> bool:
    return device.is_nic and (
        device.vendor_id == nic_products.MELLANOX
        or device.class_id == surveys.INFINIBAND
        or device.address in survey.rdma_devices.values()
    )
