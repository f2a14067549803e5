"""Racing launches on MariaDB and RabbitMQ, with two scheduler workers. Each prints its figures."""

import collections
import concurrent.futures
import contextlib
import os
import random
import time

import psutil

from nvlink_sched.model import traits
from nvlink_sched.sandbox import control, options
from nvlink_sched.topology import examples
from tests.sandbox import base

SEED = int(os.environ.get("NVLINK_SEED", "1"))
PATIENCE_S = 1200


def production(hosts):
    return options.Options(
        examples.hgx(hosts),
        production=True,
        # Every request must reach the schedulers.
        middleware=False,
        # Nova's default: how long a conductor waits for a scheduler that was killed.
        controller_conf="[DEFAULT]\nrpc_response_timeout = 60\n",
    )


class RaceTestCase(base.SandboxTestCase):
    mix = {}
    """Servers by size, filling the fleet. They fit in any order, if each takes the tightest set."""

    def setUp(self):
        super().setUp()
        self.nvlink("flavor", "publish", "--apply")
        self.flavors = {n: self.admin.compute.find_flavor(f"gpu.h100.x{n}") for n in self.mix}
        self.assertEqual({}, self.allocated())
        self.addCleanup(self.clear)

    def sizes(self, rounds):
        sizes = list(collections.Counter(self.mix).elements()) * rounds
        random.Random(SEED).shuffle(sizes)
        return sizes

    def launch(self, sizes):
        def create(size):
            return self.boot(self.flavors[size], base.ALICE, status=None, name=f"x{size}")

        with concurrent.futures.ThreadPoolExecutor(len(sizes)) as pool:
            return list(pool.map(create, sizes))

    def settled(self):
        compute = self.connections[base.ALICE].compute

        def none_building():
            return not list(compute.servers(details=False, status="BUILD"))

        base.wait_for(none_building, "every server to start or fail", PATIENCE_S)
        return list(compute.servers())

    def assertSound(self, servers):
        """Each active server has one group, the one allocated, and no GPU is given twice."""
        allocated = self.allocated()
        active = [server for server in servers if server.status == "ACTIVE"]
        faults = (s.fault["message"][:90] for s in servers if s.status != "ACTIVE")
        print(f"  active: {len(active)}, with {self.gpus_in_use()} GPUs claimed;", _count(faults))
        self.assertEqual({s.id for s in active}, {guest.id for guest in self.sandbox.guests()})
        taken = []
        for server in active:
            self.assertOnOneGroup(server, _size(server))
            guest = self.guest(server)
            gpus = {(guest.host, address) for address in guest.addresses}
            self.assertEqual(allocated[server.id], gpus)
            taken += gpus
        self.assertEqual(len(taken), len(set(taken)))
        # The simulated libvirt, like the real one, would refuse the second taker.
        for log in self.sandbox.layout.logs.glob("nova-compute@*"):
            self.assertNotIn("libvirtError", log.read_text())

    def placement(self, path):
        return self.admin.placement.get(path, microversion="1.36", raise_exc=True).json()

    def gpus_in_use(self):
        project = self.connections[base.ALICE].current_project_id
        return self.placement(f"/usages?project_id={project}")["usages"].get("CUSTOM_GPU_H100", 0)

    def allocated(self):
        """Placement's (host, address) pairs, for each consumer of anything."""
        found = collections.defaultdict(set)
        for provider in self.placement("/resource_providers")["resource_providers"]:
            host, is_gpu, _ = provider["name"].partition("_")
            gpus = {(host, traits.provider_address(provider["name"]))} if is_gpu else set()
            held = self.placement(f"/resource_providers/{provider['uuid']}/allocations")
            for consumer in held["allocations"]:
                found[consumer] |= gpus
        return dict(found)

    def free_sizes(self):
        (kind,) = self.options.topology.kinds
        sizes = set()
        for host in kind.hosts:
            taken = {a for g in self.sandbox.guests() if g.host == host for a in g.addresses}
            free = {gpu.index for gpu in kind.gpus if gpu.address not in taken}
            groups = (*kind.sets, *([index] for index in free))
            sizes |= {len(group) for group in groups if free.issuperset(group)}
        return sizes

    def clear(self):
        self.delete()
        for consumer in self.allocated():
            self.admin.placement.delete(f"/allocations/{consumer}", raise_exc=True)

    @contextlib.contextmanager
    def measured(self, name):
        def cpu_seconds():
            processes = control.processes(self.sandbox.layout)
            return sum(sum(process.cpu_times()[:4]) for process in processes)

        wall, cpu = time.monotonic(), cpu_seconds()
        yield
        print(
            f"\n{name} (seed {SEED}): {time.monotonic() - wall:.0f} s, "
            f"{cpu_seconds() - cpu:.0f} CPU s in the cloud, load {os.getloadavg()[0]:.1f}"
        )


class TestExactFill(RaceTestCase):
    options = production(hosts=12)
    mix = {1: 46, 2: 13, 4: 4, 8: 1}

    def test_64_launches_fill_the_fleet_exactly(self):
        with self.measured("exact fill"):
            self.launch(self.sizes(1))
            servers = self.settled()
        self.assertSound(servers)
        self.assertEqual([], [(s.name, s.fault) for s in servers if s.status != "ACTIVE"])
        self.assertEqual(64, len(servers))
        self.assertEqual(96, sum(len(guest.addresses) for guest in self.sandbox.guests()))


class TestOverload(RaceTestCase):
    options = production(hosts=12)
    mix = TestExactFill.mix

    def test_twice_as_many_as_fit(self):
        with self.measured("twice as many"):
            self.launch(self.sizes(2))
            servers = self.settled()
        self.assertSound(servers)
        self.assertEqual({guest.id for guest in self.sandbox.guests()}, set(self.allocated()))
        self.assertEqual([], self.nvlink_json("audit"))

        # Nothing was freed, so a group that is free now was free at each refusal.
        refused = [server for server in servers if server.status == "ERROR"]
        self.assertTrue(refused)
        for server in refused:
            self.assertIn("No valid host", server.fault["message"])
            self.assertNotIn(_size(server), self.free_sizes(), server.fault["message"])
        self.delete()
        self.assertEqual({}, self.allocated())

    def test_a_scheduler_is_killed_and_placement_restarts(self):
        sizes = self.sizes(2)
        scheduler = next(s for s in self.sandbox.services() if s.name == "nova-scheduler")
        workers = psutil.Process(scheduler.pid).children()
        self.assertEqual(2, len(workers))

        with self.measured("with failures"), concurrent.futures.ThreadPoolExecutor() as pool:
            before = [self.wait(server) for server in self.launch(sizes[:4])]
            in_use = self.gpus_in_use()
            launching = pool.submit(self.launch, sizes[4:-12])
            base.wait_for(lambda: self.gpus_in_use() > in_use, "claims", PATIENCE_S)
            workers[0].kill()
            base.wait_for(lambda: self.gpus_in_use() > in_use + 5, "more claims", PATIENCE_S)
            self.sandbox.restart("placement")
            after = {server.id for server in self.launch(sizes[-12:])}
            launching.result()
            servers = self.settled()
        self.assertSound(servers)
        for server in before:
            self.wait(server)
        for server in servers:
            if server.id in after and server.status != "ACTIVE":
                self.assertIn("No host has", server.fault["message"])

        left_behind = set(self.allocated()) - {guest.id for guest in self.sandbox.guests()}
        findings = self.nvlink_json("audit", exits=int(bool(left_behind)))
        print(f"  left behind: {len(left_behind)}; audit:", _count(f["kind"] for f in findings))
        self.assertEqual(left_behind, {finding["consumer"] for finding in findings})


def _size(server):
    return int(server.name[1:])


def _count(items):
    return dict(collections.Counter(items))
