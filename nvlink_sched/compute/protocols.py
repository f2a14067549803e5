"""What only the compute part uses of Nova's objects. ``nova_common.types`` has the rest."""

from __future__ import annotations

import datetime
from typing import Iterable, Mapping, MutableMapping, Protocol, Sequence, TypedDict

from nvlink_sched.nova_common.types import Context, Flavor, PciRequests, Reply


class ImageMeta(Protocol):
    properties: Mapping[str, object]
    disk_format: str

    def __contains__(self, field: str) -> bool: ...


class PciDevice(Protocol):
    address: str
    vendor_id: str
    product_id: str
    numa_node: int | None
    compute_node_id: int
    instance_uuid: str | None


class Instance(Protocol):
    uuid: str
    host: str
    vm_state: str
    launched_at: datetime.datetime | None
    flavor: Flavor
    image_meta: ImageMeta
    pci_requests: PciRequests | None
    system_metadata: MutableMapping[str, str]

    def get_pci_devices(self, source: int) -> Sequence[PciDevice]: ...


class Migration(Protocol):
    status: str
    source_compute: str
    dest_compute: str | None


class Allocation(TypedDict):
    resources: Mapping[str, int]


Allocations = Mapping[str, Allocation]
"""By the UUID of the provider."""


class Provider(Protocol):
    name: str
    parent_uuid: str | None
    inventory: Mapping[str, Mapping[str, float]]
    traits: set[str]


class ProviderTree(Protocol):
    def exists(self, name_or_uuid: str) -> bool: ...

    def data(self, name_or_uuid: str) -> Provider: ...

    def get_provider_uuids(self, name_or_uuid: str) -> list[str]: ...

    def add_traits(self, name_or_uuid: str, *traits: str) -> None: ...

    def update_traits(self, name_or_uuid: str, traits: set[str]) -> bool: ...

    def update_inventory(self, name_or_uuid: str, inventory: Mapping[str, object]) -> bool: ...

    def remove(self, name_or_uuid: str) -> None: ...


class TraitInfo(Protocol):
    traits: set[str]
    generation: int


class ReportClient(Protocol):
    _provider_tree: ProviderTree

    def get(self, url: str, version: str) -> Reply: ...

    def get_provider_traits(self, context: Context, rp_uuid: str) -> TraitInfo: ...

    def set_traits_for_provider(
        self, context: Context, rp_uuid: str, traits: Iterable[str], generation: int
    ) -> None: ...


class PciStats(Protocol):
    pools: Sequence[Mapping[str, str | int | None]]

    def to_device_pools_obj(self) -> object: ...


class PciTracker(Protocol):
    stats: PciStats
    pci_devs: Iterable[PciDevice]

    def free_instance(self, context: Context, instance: Instance) -> None: ...


class ComputeNode(Protocol):
    pci_device_pools: object


class ResourceTracker(Protocol):
    host: str
    provider_tree: ProviderTree
    pci_tracker: PciTracker
    compute_nodes: Mapping[str, ComputeNode]

    def _update(self, context: Context, compute_node: ComputeNode) -> None: ...


class DeviceSpec(Protocol):
    product_id: str

    def get_tags(self) -> Mapping[str, str]: ...


class Whitelist(Protocol):
    def get_devspec(self, pci_dev: PciDevice) -> DeviceSpec | None: ...


class NodeDevice(Protocol):
    def XMLDesc(self, flags: int) -> str: ...


class LibvirtHost(Protocol):
    def list_pci_devices(self) -> list[str]: ...

    def device_lookup_by_name(self, name: str) -> NodeDevice: ...

    def get_guest(self, instance: Instance) -> Guest: ...


class VirtApi(Protocol):
    reportclient: ReportClient


class LibvirtDriver(Protocol):
    virtapi: VirtApi
    provider_tree: ProviderTree | None
    _host: LibvirtHost


class AddressBits(Protocol):
    mode: str | None


class DeviceConfig(Protocol):
    def to_xml(self) -> str: ...


class Guest(Protocol):
    def get_xml_desc(self, dump_inactive: bool = False) -> str: ...

    def attach_device(self, conf: DeviceConfig, *, live: bool) -> None: ...

    def detach_device(self, conf: DeviceConfig, *, live: bool) -> None: ...
