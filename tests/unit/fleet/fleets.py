"""Build snapshots by hand, for tests and benchmarks."""

import collections
import dataclasses
import random

from nvlink_sched.fleet import slice_units, snapshot
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.model import specs, traits
from tests import machines

VCPUS, RAM_MIB, DISK_GIB = 8, 1024, 10
"""One GPU's share of a host."""
NEW_LIBVIRT = frozenset({"COMPUTE_ADDRESS_SPACE_PASSTHROUGH", "COMPUTE_ADDRESS_SPACE_EMULATED"})


def flavor(count, model="h100", name=None, extra=None, **fields):
    name = name or f"gpu.{model}.x{count}"
    sizes = {"vcpus": VCPUS * count, "ram_mib": RAM_MIB * count, "disk_gib": DISK_GIB * count}
    extra = {specs.ALIAS: f"{model}:{count}", specs.INTERLOCK: "required", **(extra or {})}
    return snapshot.Flavor(f"id-{name}", name, extra_specs=extra, **{**sizes, **fields})


def clique_flavor(count, model="gb200"):
    return flavor(count, model, f"gpu.{model}.x{count}.clique", {specs.CLIQUE: "same"})


class Builder:
    def __init__(self, *flavors):
        self.flavors = flavors or tuple(flavor(count) for count in (1, 2, 4, 8))
        self.hosts, self.kinds = {}, {}
        self.servers, self.consumers = [], []

    def host(self, name, kind=machines.HGX, clique=None, pins=True, cordoned=(), **fields):
        kind = self.kinds[name] = dataclasses.replace(kind, cliques={name: clique})
        reserved = fields.pop("reserved", ())
        devices = tuple(
            snapshot.Device(
                f"{name}/{gpu.index}",
                gpu.address,
                gpu.placement_class,
                frozenset(kind.gpu_traits(gpu, name) + [traits.PINNED_MOVES] * pins),
                capacity=int(gpu.index not in reserved),
            )
            for gpu in kind.unsliced.gpus
        )
        for sliced in kind.sliced:
            own = frozenset(kind.slice_traits(sliced) + [traits.PINNED_MOVES] * pins)
            what = (sliced.gpu.address, sliced.each.placement_class, own)
            parents = sliced.functions if sliced.is_mediated else [sliced.gpu.address]
            each = sliced.slicing.count // len(parents)
            devices += tuple(snapshot.Device(f"{name}/{at}", *what, each) for at in parents)
        devices = (
            tuple(sorted(devices, key=lambda device: device.address)) if kind.sliced else devices
        )
        shares = {"VCPU": VCPUS, "MEMORY_MB": RAM_MIB, "DISK_GB": DISK_GIB}
        stock = {key: snapshot.Inventory(share * len(kind.gpus)) for key, share in shares.items()}
        cordons = {traits.cordon_trait(devices[index].address) for index in cordoned}
        self.hosts[name] = snapshot.Host(
            f"id-{name}",
            name,
            name,
            **{
                "zone": "az1",
                **fields,
                "devices": devices + fields.get("devices", ()),
                "traits": frozenset(cordons.union(fields.get("traits", NEW_LIBVIRT))),
                "inventories": {**stock, **fields.get("inventories", {})},
            },
        )
        return self

    def vanish(self, name, index):
        """nova-compute deletes the provider of a GPU that drops off the bus."""
        left = tuple(each for each in self.hosts[name].devices if each.id != f"{name}/{index}")
        self.hosts[name] = dataclasses.replace(self.hosts[name], devices=left)
        return self

    def allocate(self, consumer, host, gpus, of=None, project="p1"):
        of = of or flavor(len(gpus))
        root = {"VCPU": of.vcpus, "MEMORY_MB": of.ram_mib, "DISK_GB": of.disk_gib}
        held = (self.hosts[host].devices[index] for index in gpus)
        allocations = {f"id-{host}": root, **{gpu.id: {gpu.resource_class: 1} for gpu in held}}
        self.consumers.append(snapshot.Consumer(consumer, project, allocations))
        return self

    def server(self, name, host, gpus, of=None, project="p1", **fields):
        """Its id is its name."""
        of = of or flavor(len(gpus), self.kinds[host].gpus[gpus[0]].model)
        fields = {"host": host, "zone": self.hosts[host].zone, **fields}
        fields["host"] = fields.pop("nova_host", host)
        self.servers.append(snapshot.Server(name, fields.pop("label", name), project, of, **fields))
        return self.allocate(name, host, gpus, of, project)

    def snapshot(self, **fields):
        used, holder = collections.Counter(), {}
        for consumer in self.consumers:
            for provider, amounts in consumer.allocations.items():
                holder[provider] = consumer.id
                used.update({(provider, name): amount for name, amount in amounts.items()})

        def in_use(host):
            inventories = {
                name: dataclasses.replace(each, used=used[host.id, name])
                for name, each in host.inventories.items()
            }
            devices = tuple(
                dataclasses.replace(
                    each, used=used[each.id, each.resource_class], consumer=holder[each.id]
                )
                if each.id in holder
                else each
                for each in host.devices
            )
            return dataclasses.replace(host, inventories=inventories, devices=devices)

        made = snapshot.Snapshot(
            **{
                "taken_at": "2026-01-01T12:00:00+00:00",
                "compute_version": "2.104",
                "hosts": tuple(map(in_use, self.hosts.values())),
                "flavors": self.flavors,
                "servers": tuple(self.servers),
                "consumers": tuple(self.consumers),
                "projects": {"p1": "alpha", "p2": "beta"},
                **fields,
            }
        )
        return slice_units.assign_slices(made)

    def fleet(self, **fields):
        return Fleet(self.snapshot(**fields))


def scatter(builder, host, rng, load, sizes=(1, 1, 2, 2, 4, 8), **fields):
    """Put servers on random groups of a host, as a long history would have."""
    kind = builder.kinds[host]
    free = {gpu.index for gpu in kind.gpus}
    for _ in range(20):
        groups = machines.free_groups(kind, free, rng.choice(sizes))
        if groups and len(free) > (1 - load) * len(kind.gpus):
            taken = rng.choice(groups)
            free -= taken
            name = f"job-{len(builder.servers)}"
            builder.server(name, host, sorted(taken), project=rng.choice(["p1", "p2"]), **fields)


def large(hosts, seed=1):
    """HGX hosts in three zones, about 70% full and none empty, with a little of every trouble."""
    rng = random.Random(seed)
    builder = Builder()
    for number in range(hosts):
        name = f"gpu-{number:04}"
        cordoned = [rng.randrange(8)] if number % 40 == 13 else []
        trouble = {"enabled": number % 70 != 20, "up": number % 110 != 31}
        builder.host(name, zone=f"az{number * 3 // hosts + 1}", cordoned=cordoned, **trouble)
        if number % 400 == 5:
            builder.server(f"legacy-{number}", name, [0, 1])
        else:
            scatter(builder, name, rng, rng.uniform(0.1, 0.95))
    return builder.snapshot()
