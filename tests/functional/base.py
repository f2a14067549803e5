"""Drives servers through Nova's API, and judges them by their guest XML."""

import contextlib
import threading
import time
import uuid
from xml.etree import ElementTree

import fixtures
from nova import objects
from nova.tests.functional.api import client

from nvlink_sched.model import specs, traits
from nvlink_sched.scheduler.placement import candidate_cache, claim_lock
from nvlink_sched.scheduler.placement.client import Placement
from tests import machines
from tests.functional import cloud

IMAGE = "155d900f-4e14-4e4c-a73d-069cbf4541e6"
PINNED = {"hw:cpu_policy": "dedicated"}


class TestCase(cloud.Cloud):
    def setUp(self):
        super().setUp()
        self._flavors = {}
        self.placement.put(f"/traits/{traits.INTERLOCK}", {}, version="1.6")

    def flavor(self, gpus, extra=None, vcpus=1, ram=512):
        """``gpus`` is a count of h100, or the text of an alias spec."""
        alias = f"h100:{gpus}" if isinstance(gpus, int) else gpus
        wanted = {specs.ALIAS: alias, specs.INTERLOCK: "required"} if gpus else {}
        wanted = {key: value for key, value in {**wanted, **(extra or {})}.items() if value}
        key = (tuple(sorted(wanted.items())), vcpus, ram)
        if key not in self._flavors:
            name = f"f{len(self._flavors)}"
            # As the SDK does. From 2.86 on, Nova's validator rejects hw:maxphysaddr_mode.
            with fixtures.MockPatchObject(self.api_fixture.admin_api, "microversion", "2.61"):
                self._flavors[key] = self._create_flavor(
                    name, name, ram, vcpus, disk=1, ephemeral=0, extra_spec=wanted or None
                )
        return self._flavors[key]

    def until(self, probe, what):
        deadline, pause = time.monotonic() + 240, 0.05
        while not (found := probe()):
            self.assertLess(time.monotonic(), deadline, f"waited too long for {what}")
            time.sleep(pause)
            pause = min(1, pause * 1.3)
        return found

    def is_idle(self):
        """No RPC call or build is under way: cheaper to ask than the API."""
        return not self.busy

    def settle(self, server, passing=()):
        def probe():
            if not self.is_idle():
                return None
            now = self.api.get_server(server["id"])
            waiting = (
                now["status"] in ("BUILD", "SHELVED", *passing) or now["OS-EXT-STS:task_state"]
            )
            return None if waiting or (now["status"] == "ERROR" and "fault" not in now) else now

        return self.until(probe, f"server {server['id']}")

    def submit(self, gpus, extra=None, vcpus=1, ram=512, count=1, group=None, hints=(), **body):
        body = {"name": "s", "imageRef": IMAGE, "networks": "none", **body}
        body["flavorRef"] = self.flavor(gpus, extra, vcpus, ram)
        if count > 1:
            body.update(min_count=count, max_count=count, return_reservation_id=True)
        hints = dict(hints, **({"group": group} if group else {}))
        hints = {"os:scheduler_hints": hints} if hints else {}
        reply = self.api.api_post("/servers", {"server": body, **hints}).body
        if count == 1:
            return [reply["server"]]
        return self.api.get_servers(False, {"reservation_id": reply["reservation_id"]})

    def boot_many(self, count, *args, **kwargs):
        return [self.settle(server) for server in self.submit(*args, count=count, **kwargs)]

    def boot(self, *args, **kwargs):
        return self.boot_many(1, *args, **kwargs)[0]

    def race(self, *requests):
        """Submit requests, each a dict for ``submit``, as to so many scheduler workers.

        They all see the same free GPUs.
        """
        barrier, hosts = threading.Barrier(len(requests)), Placement.hosts
        arrived = []

        def in_step(placement, shaped):
            found = hosts(placement, shaped)
            if len(arrived) < len(requests):
                arrived.append(placement)
                barrier.wait(120)
            return found

        apart = fixtures.MockPatchObject(claim_lock, "held", contextlib.nullcontext)
        strangers = fixtures.MockPatchObject(
            candidate_cache, "of_worker", lambda _worker: candidate_cache.CandidateCache()
        )
        with apart, strangers, fixtures.MockPatchObject(Placement, "hosts", in_step):
            submitted = [self.submit(**request) for request in requests]
            return [[self.settle(server) for server in servers] for servers in submitted]

    def act(self, server, action, body=None):
        try:
            self.api.post_server_action(server["id"], {action: body})
        except client.OpenStackApiException as error:
            # Some releases answer a move that finds no host at once, and others later.
            if "No valid host" not in str(error):
                raise
        # Confirming sets no task state.
        return self.settle(server, ["VERIFY_RESIZE"] if action == "confirmResize" else [])

    def resize(self, server, *args, **kwargs):
        return self.act(server, "resize", {"flavorRef": self.flavor(*args, **kwargs)})

    def shelve(self, server):
        host = self.host(server)
        server = self.act(server, "shelve")
        self.catch_up(host)
        return server

    def catch_up(self, host):
        """Plain nova-compute holds a server's GPUs if it left after a move, or a refused one."""
        if host and host not in self.pinned:
            refused = {"status": "error", "source_compute": host}
            with self.cell_of(host) as in_cell:
                for migration in objects.MigrationList.get_by_filters(in_cell, refused):
                    migration.status = "failed"
                    migration.save()
            self.run_periodic_update(host)

    def evacuate(self, server):
        """Fail the server's host, evacuate this one server, and bring the host back."""
        host = self.host(server)
        self.set_down(host, True)
        server = self.act(server, "evacuate", {})
        self.restart_host(host)
        self.set_down(host, False)
        self.catch_up(host)
        if server["status"] == "SHUTOFF":
            server = self.act(server, "os-start")
        return server

    def refusals(self):
        """What the scheduler said of moves, which leave no fault on a server that is running."""
        return self.stdlog.logger.output

    def delete(self, *servers):
        for server in servers:
            self.api.delete_server(server["id"])

        def gone():
            listed = self.is_idle() and {s["id"] for s in self.api.get_servers(False)} | {None}
            return listed and not listed & {server["id"] for server in servers}

        self.until(gone, "deletion")

    def server_group(self, policy, **rules):
        body = {"name": "g", "policy": policy, **({"rules": rules} if rules else {})}
        return self.api.post_server_groups(body)["id"]

    def occupy(self, host, *indices):
        """Allocate GPUs to a stranger in Placement; returns a function that frees them."""
        by_address, consumer = self.providers(host), str(uuid.uuid4())
        gpus = [self.kinds[host].gpus[index] for index in indices]
        held = {by_address[gpu.address]: {"resources": {gpu.placement_class: 1}} for gpu in gpus}
        body = {"allocations": held, "project_id": "p", "user_id": "u", "consumer_generation": None}
        reply = self.placement.put(f"/allocations/{consumer}", body, version="1.28")
        self.assertEqual(204, reply.status)
        return lambda: self.placement.delete(f"/allocations/{consumer}")

    @staticmethod
    def host(server):
        return server["OS-EXT-SRV-ATTR:host"]

    def defined_as(self, server):
        connection = self.computes[self.host(server)].driver._host.get_connection()
        return connection.lookupByUUIDString(server["id"]).defined_as

    def addresses(self, server):
        xml = ElementTree.fromstring(self.defined_as(server))
        return sorted(
            "0000:{:02x}:00.0".format(int(address.get("bus"), 16))
            for address in xml.findall("devices/hostdev/source/address")
        )

    def gpus(self, server, model=None):
        """The indices of the GPUs in a guest's XML."""
        attached = self.addresses(server)
        found = (gpu for gpu in self.kinds[self.host(server)].gpus if gpu.address in attached)
        return {gpu.index for gpu in found if model in (None, gpu.model)}

    def allocation(self, consumer):
        return self.placement.get(f"/allocations/{consumer}").body["allocations"]

    def assertOnOneGroup(self, server, status="ACTIVE"):
        """The guest has what its flavor asks for, and Nova and Placement name the same devices."""
        self.assertEqual(status, server["status"], server.get("fault"))
        host, attached = self.host(server), self.addresses(server)
        asked = specs.alias_counts(server["flavor"]["extra_specs"])
        self.assertEqual(sum(asked.values()), len(attached))
        for model in {gpu.model for gpu in self.kinds[host].gpus}:
            indices = self.gpus(server, model)
            self.assertEqual(
                sum(n for a, n in asked.items() if a.split("-")[0] == model), len(indices)
            )
            self.assertTrue(not indices or machines.is_group(self.kinds[host], indices), indices)

        held = self.allocation(server["id"])
        self.assertEqual(
            attached, sorted(a for a, rp in self.providers(host).items() if rp in held)
        )
        recorded = {d.address for d in self.pci_records(host) if d.instance_uuid == server["id"]}
        if status == "VERIFY_RESIZE":
            # On the same host, the old GPUs stay recorded until the resize is confirmed.
            self.assertLessEqual(set(attached), recorded)
        else:
            self.assertEqual(set(attached), recorded)

    def assertEachOnOneGroup(self, servers):
        for server in servers:
            self.assertOnOneGroup(server)
        used = [(self.host(s), address) for s in servers for address in self.addresses(s)]
        self.assertEqual(len(used), len(set(used)))

    def assertNothingLeaked(self, servers):
        """Placement holds devices for these servers only."""
        expected = {(self.host(s), address) for s in servers for address in self.addresses(s)}
        held = {
            (host, address)
            for host in self.kinds
            for address, uuid in self.providers(host).items()
            if any(self._get_provider_usages(uuid).values())
        }
        self.assertEqual(expected, held)

    def assertRefused(self, server, *words):
        self.assertEqual("ERROR", server["status"])
        message = server["fault"]["message"]
        for expected in ("No valid host", *words):
            self.assertIn(expected, message)
        self.assertNotRegex(message, r"host\d")
        self.assertEqual({}, self.allocation(server["id"]))
