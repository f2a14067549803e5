"""What this project uses of Nova's objects. Nova ships no types of its own."""

from __future__ import annotations

from typing import Any, Dict, Iterable, Mapping, Protocol, Sequence

AllocationRequest = Dict[str, Any]
"""One of Placement's allocation candidates: ``allocations`` and ``mappings``."""


class Context(Protocol):
    project_id: str
    user_id: str
    request_id: str
    global_id: str

    def elevated(self) -> Context: ...

    def can(self, action: str, target: Mapping[str, object], fatal: bool = True) -> bool: ...


class HttpRequest(Protocol):
    environ: Mapping[str, Any]
    method: str
    body: bytes
    GET: Mapping[str, str]

    def set_api_version_request(self) -> None: ...


class Flavor(Protocol):
    flavorid: str
    name: str
    extra_specs: Mapping[str, str]

    def __contains__(self, field: str) -> bool: ...


class PciRequest(Protocol):
    request_id: str
    alias_name: str
    """None, in fact, for a port's request."""
    source: int
    count: int
    spec: Sequence[Mapping[str, str]]
    numa_policy: str


class PciRequests(Protocol):
    requests: list[PciRequest]


class RequestGroup(Protocol):
    requester_id: str
    use_same_provider: bool
    resources: dict[str, int]
    required_traits: set[str]
    forbidden_traits: set[str]
    aggregates: list[list[str]]
    forbidden_aggregates: set[str]
    in_tree: str | None
    provider_uuids: list[str]

    def obj_clone(self) -> RequestGroup: ...


class ResourceRequest(Protocol):
    """Nova's query for allocation candidates. Only ``placement.queries`` uses what is private."""

    group_policy: str | None
    _rg_by_id: dict[str | None, RequestGroup]
    _limit: int | None
    _group_policy: str | None
    _root_required: set[str]
    _root_forbidden: set[str]
    _same_subtree: list[list[str]]

    def get_request_group(self, ident: str | None) -> RequestGroup: ...

    def merged_resources(self) -> dict[str, int]: ...

    def to_querystring(self) -> str: ...


class ServerGroup(Protocol):
    uuid: str
    policy: str
    rules: Mapping[str, str] | None
    members: Sequence[str]
    hosts: Sequence[str] | None

    def __contains__(self, field: str) -> bool: ...


class Cell(Protocol):
    uuid: str


class Destination(Protocol):
    cell: Cell | None
    aggregates: Sequence[str] | None
    forbidden_aggregates: Iterable[str]

    def __contains__(self, field: str) -> bool: ...

    def append_forbidden_aggregates(self, forbidden_aggregates: Iterable[str]) -> None: ...


class ImageProperties(Protocol):
    traits_required: list[str]

    def __contains__(self, field: str) -> bool: ...


class Image(Protocol):
    properties: ImageProperties

    def __contains__(self, field: str) -> bool: ...


class NumaTopology(Protocol):
    def obj_clone(self) -> NumaTopology: ...


class RequestSpec(Protocol):
    """Many fields may be unset, which ``"name" in spec`` tells."""

    project_id: str
    instance_uuid: str
    num_instances: int
    ignore_hosts: Sequence[str] | None
    force_hosts: Sequence[str] | None
    force_nodes: Sequence[str] | None
    flavor: Flavor
    image: Image
    instance_group: ServerGroup | None
    numa_topology: NumaTopology | None
    pci_requests: PciRequests | None
    requested_destination: Destination | None
    requested_resources: list[RequestGroup] | None
    scheduler_hints: Mapping[str, Sequence[str]] | None

    def __contains__(self, field: str) -> bool: ...

    def obj_clone(self) -> RequestSpec: ...

    def generate_request_groups_from_pci_requests(self) -> None: ...


class Server(Protocol):
    uuid: str
    project_id: str
    reservation_id: str


class PciStats(Protocol):
    pools: Sequence[Mapping[str, Any]]


class HostState(Protocol):
    uuid: str
    """Its root provider's."""
    host: str
    cell_uuid: str
    failed_builds: int
    instances: Mapping[str, object]
    numa_topology: object
    pci_stats: PciStats | None
    allocation_candidates: list[AllocationRequest]


class HostFilter(Protocol):
    def host_passes(self, host_state: HostState, spec: RequestSpec) -> bool: ...

    def filter_all(
        self, hosts: Iterable[HostState], spec: RequestSpec
    ) -> Iterable[HostState] | None: ...


class WeighedHost(Protocol):
    obj: HostState


class Aggregate(Protocol):
    uuid: str
    metadata: Mapping[str, str]


class HostManager(Protocol):
    enabled_filters: Sequence[HostFilter]
    weighers: Sequence[object]
    enabled_cells: Sequence[Cell]
    aggs_by_id: Mapping[int, Aggregate]

    def get_filtered_hosts(
        self, hosts: Iterable[HostState], spec_obj: RequestSpec, index: int
    ) -> Iterable[HostState] | None: ...

    def get_weighed_hosts(
        self, hosts: Iterable[HostState], spec_obj: RequestSpec
    ) -> list[WeighedHost]: ...


class Reply(Protocol):
    status_code: int
    text: str

    def json(self) -> Any: ...


class PlacementClient(Protocol):
    def get(self, url: str, version: str, global_request_id: str) -> Reply: ...

    def get_allocation_candidates(
        self, context: Context, resources: ResourceRequest
    ) -> tuple[list[AllocationRequest] | None, Mapping[str, Any], str | None] | None: ...

    def claim_resources(
        self,
        context: Context,
        server: str,
        candidate: AllocationRequest,
        *args: object,
        **kwargs: object,
    ) -> bool: ...

    def remove_provider_tree_from_instance_allocation(
        self, context: Context, server: str, root: str
    ) -> None: ...

    def delete_allocation_for_instance(
        self, context: Context, server: str, force: bool
    ) -> bool: ...


class Scheduler(Protocol):
    placement_client: PlacementClient
    host_manager: HostManager


class Selection(Protocol):
    compute_node_uuid: str
    service_host: str
    cell_uuid: str
    allocation_request: str
    """A ``AllocationRequest``, as JSON."""


Selections = Sequence[Sequence[Selection]]
"""For each server, its host and then its alternates."""
