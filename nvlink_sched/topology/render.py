"""The nova.conf options that a topology needs."""

from __future__ import annotations

import json

from nvlink_sched import exceptions
from nvlink_sched.model import topology as model
from nvlink_sched.model import traits


def _aliases(topology: model.Topology) -> str:
    return "".join(
        "alias = "
        + json.dumps(
            {
                "name": name,
                "resource_class": gpu.placement_class,
                "traits": traits.MANAGED,
                "device_type": gpu.device_type,
            }
        )
        + "\n"
        for name, gpu in topology.models.items()
    )


def controller(topology: model.Topology) -> str:
    """For nova-api, nova-conductor and nova-scheduler."""
    return (
        "[filter_scheduler]\n"
        "pci_in_placement = true\n"
        "available_filters = nova.scheduler.filters.all_filters\n"
        "available_filters = nvlink_sched.scheduler.all_filters\n"
        "enabled_filters = NVLinkFilter,ComputeFilter,ComputeCapabilitiesFilter,"
        "ImagePropertiesFilter,ServerGroupAntiAffinityFilter,ServerGroupAffinityFilter,"
        "PciPassthroughFilter,NUMATopologyFilter\n"
        "weight_classes = nova.scheduler.weights.all_weighers,"
        "nvlink_sched.scheduler.all_weighers\n"
        "\n[pci]\n" + _aliases(topology)
    )


def compute(topology: model.Topology, host: str) -> str:
    """For one host's nova-compute."""
    kind = topology.kind_of(host)
    if kind is None:
        raise exceptions.Error(f"The topology has no host {host!r}.")
    return (
        "[pci]\nreport_in_placement = true\n"
        + _aliases(topology)
        + "".join(
            "device_spec = "
            + json.dumps(
                {
                    "address": gpu.address,
                    "resource_class": gpu.placement_class,
                    "traits": ",".join(kind.gpu_traits(gpu, host)),
                }
            )
            + "\n"
            for gpu in kind.gpus
        )
    )
