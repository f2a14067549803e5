"""What one read of a cloud saw. Every view is a pure function of a ``Snapshot``."""

# The file codec evaluates the fields' annotations, which Python 3.8 can only do in this spelling.
# ruff: noqa: UP006, UP045
from __future__ import annotations

import collections
import dataclasses
import datetime
from functools import cached_property, lru_cache
from typing import Callable, FrozenSet, Iterable, Mapping, Optional, Tuple

from nvlink_sched.fleet.queue_state import QueueJob, QueueState
from nvlink_sched.model import cordons, providers, published, slices, specs, traits, versions
from nvlink_sched.model.holds import Hold, on_providers
from nvlink_sched.model.holds import parse as parse_hold
from nvlink_sched.model.inventory import Bounds, HostInventory


@dataclasses.dataclass(frozen=True)
class Inventory:
    """One resource class of a host's root provider, in Placement's terms."""

    total: int
    used: int = 0
    reserved: int = 0
    allocation_ratio: float = 1.0
    min_unit: int = 1
    max_unit: int = 2**31 - 1
    step_size: int = 1

    @property
    def capacity(self) -> int:
        return int((self.total - self.reserved) * self.allocation_ratio)

    @property
    def free(self) -> int:
        return max(0, self.capacity - self.used)


_model_name = lru_cache(maxsize=4096)(traits.model_name)


@dataclasses.dataclass(frozen=True)
class Device:
    """The provider of a GPU of ours, a NIC or others' vGPUs; or one slice: see ``slice_units``."""

    id: str
    address: str
    """Lower case, such as ``0000:18:00.0``. A slice has its GPU's."""
    resource_class: str
    traits: FrozenSet[str] = frozenset()
    """Without the trait that Nova puts on every PCI device."""
    capacity: int = 1
    """0 for a reserved GPU."""
    used: int = 0
    consumer: Optional[str] = None
    """The server or migration that holds a GPU. ``Snapshot.consumers`` has any other."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "traits", providers.shared_traits(frozenset(self.traits)))

    @property
    def model(self) -> str:
        return _model_name(self.resource_class, self.traits)

    @property
    def is_slice(self) -> bool:
        return slices.on_its_gpu(self.traits) > 0


@dataclasses.dataclass(frozen=True)
class Host:
    id: str
    """Its root provider's UUID."""
    name: str
    """The compute service's host, which servers and aggregates name."""
    node: str = ""
    """The hypervisor's and the root provider's name."""
    zone: str = ""
    enabled: bool = True
    up: bool = True
    traits: FrozenSet[str] = frozenset()
    inventories: Mapping[str, Inventory] = dataclasses.field(default_factory=dict)
    """By resource class. A host without devices has only each capacity, as ``total``, and what is
    used. If it has no vCPU to spare, it may have neither these nor traits."""
    devices: Tuple[Device, ...] = ()
    """In PCI order."""
    cell: str = ""
    """Its cell's UUID, where the middleware tells it."""
    disabled_reason: str = ""

    @cached_property
    def gpus(self) -> tuple[Device, ...]:
        """The devices that this project places, slices too."""
        return tuple(device for device in self.devices if traits.MANAGED in device.traits)

    @cached_property
    def cordoned(self) -> frozenset[str]:
        """PCI addresses, those of vanished GPUs too."""
        return traits.cordoned(self.traits)

    @cached_property
    def cordon_notes(self) -> Mapping[str, cordons.Note]:
        """By PCI address."""
        return cordons.notes(self.traits)

    @property
    def failures(self) -> list[cordons.Note]:
        """The devices that nova-compute has cordoned."""
        return sorted(note for note in self.cordon_notes.values() if note.failed)

    @cached_property
    def inventory(self) -> HostInventory:
        """The state of the host and its devices. ``Fleet`` adds aggregates and occupants to it."""
        by_class: dict[str, list[providers.Provider]] = {}
        for each in self.devices:
            provider = providers.Provider(each.id, each.traits, each.capacity, each.used)
            by_class.setdefault(each.resource_class, []).append(provider)
        return HostInventory.build(
            self.id,
            by_class,
            root_traits=self.traits,
            addresses={each.id: each.address for each in self.devices},
            is_up=self.up,
            is_enabled=self.enabled,
            name=self.name,
            zone=self.zone,
            spare={name: each.capacity - each.used for name, each in self.inventories.items()},
            bounds={
                name: Bounds(each.min_unit, min(each.max_unit, each.capacity), each.step_size)
                for name, each in self.inventories.items()
            },
            holds=self._holds_by_device(),
        )

    @property
    def state(self) -> str:
        return self.inventory.state

    def _holds_by_device(self) -> dict[str, list[Hold]]:
        """A hold names a provider, and here each slice of a provider is a device of its own."""

        def units_of(provider: str) -> list[Device]:
            return [each for each in self.devices if slices.provider_of(each.id) == provider]

        def list_consumers(provider: str) -> list[str]:
            return [each.consumer for each in units_of(provider) if each.consumer]

        found: dict[str, list[Hold]] = {}
        ids = (each.id for each in self.devices)
        # No time is given, since a read of the cloud leaves out the holds that have lapsed.
        for provider, own in on_providers(self.traits, ids, list_consumers=list_consumers).items():
            units = units_of(provider)
            # Holds go from the last slice down, as servers are assigned from the first one up.
            idle_first = sorted(units, key=lambda each: (each.used, -units.index(each)))
            found.update((unit.id, [hold]) for unit, hold in zip(idle_first, own))
        return found

    @cached_property
    def slices_per_gpu(self) -> Mapping[str, int]:
        """By the resource class of its slices, the most that one of its GPUs is cut into."""
        counts = {(gpu.resource_class, slices.on_its_gpu(gpu.traits)) for gpu in self.gpus}
        return {name: count for name, count in sorted(counts) if count}


@dataclasses.dataclass(frozen=True)
class Aggregate:
    name: str
    hosts: Tuple[str, ...] = ()
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    id: int = 0


@dataclasses.dataclass(frozen=True)
class Flavor:
    id: str
    """Empty for the copy that a server carries."""
    name: str
    vcpus: int
    ram_mib: int
    disk_gib: int = 0
    ephemeral_gib: int = 0
    swap_mib: int = 0
    extra_specs: Mapping[str, str] = dataclasses.field(default_factory=dict)
    public: bool = True
    projects: Tuple[str, ...] = ()
    """Who may use a private flavor. Read only for flavors with a PCI alias."""
    description: str = ""

    @property
    def is_half_made(self) -> bool:
        return published.is_half_made(self.id, self.name, self.extra_specs)

    @cached_property
    def aliases(self) -> dict[str, int]:
        """Devices by alias name; none where Nova could not read the spec either.

        A mediated slice needs no alias, and stands under the name of its model.
        """
        mediated = specs.mediated_counts(self.extra_specs).items()
        try:
            by_alias = specs.alias_counts(self.extra_specs)
            return {**{traits.model_name(name): count for name, count in mediated}, **by_alias}
        except ValueError:
            return {}


@dataclasses.dataclass(frozen=True)
class Server:
    id: str
    name: str
    project_id: str
    flavor: Flavor
    host: Optional[str] = None
    status: str = "ACTIVE"
    task_state: Optional[str] = None
    locked: bool = False
    zone: str = ""
    volume_backed: bool = False
    updated_at: str = ""
    reservation_id: str = ""
    """The same for the servers of one create request."""
    tags: Tuple[str, ...] = ()
    created_at: str = ""
    user_id: str = ""
    maintenance: str = ""
    """What its metadata says of its host's next maintenance window."""

    @property
    def is_running(self) -> bool:
        return self.status != "SHUTOFF"

    @property
    def takes_metadata(self) -> bool:
        """Whether Nova lets its metadata and its tags be changed now."""
        return self.status in ("ACTIVE", "SHUTOFF", "PAUSED", "SUSPENDED")


@dataclasses.dataclass(frozen=True)
class ServerGroup:
    id: str
    name: str
    policy: str
    members: Tuple[str, ...] = ()
    max_per_host: int = 1
    """Under the anti-affinity policy."""


@dataclasses.dataclass(frozen=True)
class Migration:
    """A move that is not over. Its id is the consumer that holds the source's resources."""

    id: str
    server_id: str
    kind: str
    status: str
    source: Optional[str] = None
    destination: Optional[str] = None
    user_id: Optional[str] = None
    """Who started it."""


@dataclasses.dataclass(frozen=True)
class Consumer:
    """All that one server or migration holds in Placement, read in one call."""

    id: str
    project_id: str
    allocations: Mapping[str, Mapping[str, int]]
    """Amounts by provider and resource class."""


@dataclasses.dataclass(frozen=True)
class Limit:
    """A unified limit of Keystone's on a resource class."""

    resource_class: str
    limit: int
    """-1 is no limit."""
    project_id: Optional[str] = None
    """None for the registered default."""


def limits_in_force(limits: Iterable[Limit], project_id: str | None) -> dict[str, Limit]:
    """By resource class, a project's own limit where it has one, and otherwise the default."""
    applying = (each for each in limits if each.project_id in (None, project_id))
    defaults_first = sorted(applying, key=lambda each: each.project_id is not None)
    return {each.resource_class: each for each in defaults_first}


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A cloud's hosts, flavors, servers and allocations at one moment."""

    taken_at: str = ""
    """When the read began: UTC, in ISO 8601."""
    cloud: str = ""
    compute_version: str = ""
    """The newest microversion that Nova's API offers."""
    hosts: Tuple[Host, ...] = ()
    """Every compute node, by name."""
    aggregates: Tuple[Aggregate, ...] = ()
    flavors: Tuple[Flavor, ...] = ()
    servers: Tuple[Server, ...] = ()
    """The servers with a PCI alias, on a host with devices, or in a server group with either."""
    groups: Tuple[ServerGroup, ...] = ()
    migrations: Tuple[Migration, ...] = ()
    consumers: Tuple[Consumer, ...] = ()
    """Whatever holds a GPU, and every server with a PCI alias that holds anything."""
    limits: Tuple[Limit, ...] = ()
    projects: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Names by id, where Keystone tells them."""
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Resource classes by PCI alias, as the middleware or the operator gave them."""
    changing: FrozenSet[str] = frozenset()
    """Servers and consumers that changed during the read, so their records may disagree."""
    alias_traits: Mapping[str, FrozenSet[str]] = dataclasses.field(default_factory=dict)
    """The traits that each PCI alias requires, where they are known."""
    gpu_classes: FrozenSet[str] = frozenset()
    """The classes that nova-api takes for ours, also where no GPU has our trait."""
    default_limits: Optional[FrozenSet[str]] = None
    """Every resource that has a registered limit, by Keystone's name; None where it did not say."""
    unseen: Tuple[str, ...] = ()
    """What the read could not see, as sentences."""
    users: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The names of the servers' users by id, where Keystone tells them."""
    queue: Optional[QueueState] = None
    """None where the queue was not asked, or the caller may not ask it."""

    def without_holds(self, chosen: Callable[[Hold], bool]) -> Snapshot:
        """The cloud as it would be if the chosen holds were lifted."""

        def stays(trait: str) -> bool:
            parsed = parse_hold(trait) if trait.startswith(traits.HOLD) else None
            return parsed is None or not chosen(parsed[0])

        hosts = (
            dataclasses.replace(host, traits=frozenset(filter(stays, host.traits)))
            if host.inventory.holds
            else host
            for host in self.hosts
        )
        return dataclasses.replace(self, hosts=tuple(hosts))

    @property
    def unique_project_names(self) -> dict[str, str]:
        """By id. Projects of different domains can share a name, and are then left out."""
        uses = collections.Counter(name.lower() for name in self.projects.values())
        return {key: name for key, name in self.projects.items() if uses[name.lower()] == 1}

    @cached_property
    def hold_keys(self) -> frozenset[str]:
        parsed = (
            parse_hold(trait)
            for host in self.hosts
            for trait in host.traits
            if trait.startswith(traits.HOLD)
        )
        return frozenset(each[0].key for each in parsed if each)

    @cached_property
    def hosts_up(self) -> frozenset[str]:
        """The names of the hosts whose nova-compute is alive."""
        return frozenset(host.name for host in self.hosts if host.up)

    @cached_property
    def gpu_hosts(self) -> tuple[Host, ...]:
        return tuple(host for host in self.hosts if host.gpus)

    @cached_property
    def gpus(self) -> Mapping[str, tuple[Host, Device]]:
        """By provider UUID."""
        return {gpu.id: (host, gpu) for host in self.gpu_hosts for gpu in host.gpus}

    def counted_in_quota(self, classes: Iterable[str]) -> set[str]:
        """The classes, among some of ours, that this Nova counts against unified limits."""
        if versions.enforces_gpu_limits(self.compute_version):
            return set(classes)
        return self._mediated_classes.intersection(classes)

    @cached_property
    def _mediated_classes(self) -> set[str]:
        gpus = (gpu for _, gpu in self.gpus.values())
        return {gpu.resource_class for gpu in gpus if traits.MEDIATED in gpu.traits}

    @cached_property
    def host_by_id(self) -> Mapping[str, Host]:
        return {host.id: host for host in self.hosts}

    @cached_property
    def server_by_id(self) -> Mapping[str, Server]:
        return {server.id: server for server in self.servers}

    @cached_property
    def migration_by_id(self) -> Mapping[str, Migration]:
        return {migration.id: migration for migration in self.migrations}

    @cached_property
    def consumer_by_id(self) -> Mapping[str, Consumer]:
        return {consumer.id: consumer for consumer in self.consumers}

    @cached_property
    def _jobs(self) -> Mapping[str, tuple[Server, ...]]:
        group_of = {member: group.id for group in self.groups for member in group.members}
        jobs: dict[str, list[Server]] = {}
        for each in self.servers:
            jobs.setdefault(group_of.get(each.id) or each.reservation_id or each.id, []).append(
                each
            )
        return {each.id: job for job in map(tuple, jobs.values()) for each in job}

    def job_of(self, server: Server) -> tuple[Server, ...]:
        """The servers of its server group, or else of its create request."""
        return self._jobs.get(server.id, (server,))

    def queue_job_of(self, server: Server) -> QueueJob | None:
        return self.queue.job_by_server.get(server.id) if self.queue else None

    def servers_on(self, host: Host) -> list[Server]:
        return self._servers_by_host.get(host.name, [])

    @cached_property
    def _servers_by_host(self) -> Mapping[str | None, list[Server]]:
        found: dict[str | None, list[Server]] = {}
        # Nova can go on naming the host of a server that it has offloaded.
        for each in (each for each in self.servers if each.status != "SHELVED_OFFLOADED"):
            found.setdefault(each.host, []).append(each)
        return found

    @cached_property
    def time(self) -> float | None:
        """``taken_at`` as Unix time; None for a file that does not have it."""
        try:
            return datetime.datetime.fromisoformat(self.taken_at).timestamp()
        except ValueError:
            return None

    def server_of(self, consumer_id: str | None) -> Server | None:
        """The server that a consumer is, or that it holds GPUs for during a move."""
        migration = self.migration_by_id.get(consumer_id or "")
        return self.server_by_id.get(migration.server_id if migration else consumer_id or "")

    def at_rest(self, server: Server) -> bool:
        """Whether Nova's and Placement's records of a server ought to agree."""
        return not (
            server.task_state
            or server.status in ("BUILD", "VERIFY_RESIZE", "UNKNOWN")
            or server.id in self.changing
            or server.id in self._moving
        )

    @cached_property
    def _moving(self) -> frozenset[str]:
        return frozenset(migration.server_id for migration in self.migrations)

    def held(self, consumer_id: str) -> list[tuple[Host, Device]]:
        """A consumer's GPUs, by host and address."""
        return list(self._held.get(consumer_id, ()))

    @cached_property
    def _held(self) -> Mapping[str, list[tuple[Host, Device]]]:
        gpus = self.gpus
        return {
            consumer.id: sorted(
                [gpus[provider] for provider in consumer.allocations if provider in gpus],
                key=lambda item: (item[0].name, item[1].address),
            )
            for consumer in self.consumers
        }
